"""From the arguments of `search`, with ranges in Hydra's sweep grammar, to a Request."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import ChoiceSweep, RangeSweep

from orchestrator.cli import compose, grammar
from orchestrator.errors import InputError, choices
from orchestrator.jobs.config import Config
from orchestrator.jobs.runs import folder
from orchestrator.jobs.search import space as spaces
from orchestrator.jobs.search.space import MAX_TRIALS, Categorical, Interval, Request, SearchConfig, Space

# The built-in keys that can vary: the type of a value, and a valid range.
_VARIABLE = {
    "optimizer.lr": (float, "tag(log,interval(1e-4,0.1))"),
    "optimizer.weight_decay": (float, "0,0.01,0.1"),
    "optimizer.momentum": (float, "interval(0.5,0.95)"),
    "model.hidden": (list, "[64],[128,128]"),
    "model.activation": (str, "relu,gelu"),
    "model.dropout": (float, "interval(0,0.3)"),
    "model.bins": (int, "0,8,32"),
    "seed": (int, "range(0,10)"),
}
_STAND_INS = {"model.hidden": "[1]", "model.activation": "relu"}
_OTHER_STAND_INS = {"model.hidden": "[2]", "model.activation": "tanh", "model.dropout": "0.5"}
_OTHER_STAND_INS |= {"optimizer.momentum": "0.5", "model.bins": "2"}
_DEFAULTS = asdict(SearchConfig())
HELP = "\n".join(
    [
        "search keys, with defaults (it also chooses epochs, folds and more for the data; see docs/search.md):",
        *(f"  search.{name}={spaces.text(value)}" for name, value in _DEFAULTS.items()),
        "",
        "ranges, on these keys or on an argument of your own model or optimizer; with none, a default space:",
        *(f"  '{key}={example}'" for key, (_, example) in _VARIABLE.items()),
    ]
)


def resumes_search(arguments: Sequence[str]) -> bool:
    """Do the arguments name a search's folder to resume?"""
    path = grammar.unquoted(grammar.pairs_of(arguments).get("resume", ""))
    return path is not None and "search" in folder.read_record(Path(path).expanduser())


def load(arguments: Sequence[str], own: Path | None = None) -> Request:
    """`own` is a folder with the user's config files."""
    pairs = grammar.pairs_of(arguments)
    settings = {key.removeprefix("search."): pairs.pop(key) for key in list(pairs) if key.startswith("search.")}
    given = compose.given(arguments, own)
    # A config file or a stored run may have a `_target_`. Whether it does is known only once the config is composed.
    maybe_own = {g for g in ("model", "optimizer") if {f"{g}.*", f"{g}._target_", "resume"} & given}
    space: Space = {}
    for key, value in pairs.items():
        if key == "data.path" and "," in value and not Path(value.strip("'\"")).expanduser().exists():
            raise _cannot_vary(key)
        if key not in grammar.LITERAL and (values := _range(key, value, maybe_own)) is not None:
            space[key] = values
    if not {"model", "model._target_", "resume"} & given:
        pairs = {"model": "ensemble"} | pairs
    # Hydra gets one valid value, only to know that the key was set. Each trial puts its own in that place.
    pairs |= {key: _STAND_INS.get(key, "0") for key in space}
    fixed, now = [f"{key}={value}" for key, value in pairs.items()], datetime.now()
    config = compose.load(fixed, own, started=now)
    if own is not None or any("${" in value for value in pairs.values()):
        for key in space:
            other = compose.load([*fixed, f"{key}={_OTHER_STAND_INS.get(key, '1')}"], own, started=now)
            _refuse_interpolations(config, other, key)

    stored = _stored(config)
    for key, values in space.items():
        space[key] = _checked(config, key, values)
    for name in ("lr", "weight_decay"):  # train's list of values per member means the same here
        if len(listed := getattr(config.optimizer, name)) > 1:
            space[f"optimizer.{name}"] = Categorical(list(dict.fromkeys(listed)))
    config = spaces.at_first_values(config, space)
    space = dict(sorted((spaces.parse(stored.get("space", {})) | space).items()))
    search = SearchConfig(**stored.get("options", {}) | {name: _setting(name, v) for name, v in settings.items()})
    return Request(config, search, space, given | set(pairs))


def _refuse_interpolations(config: Config, other: Config, key: str) -> None:
    """The configs were given different values of the searched `key`. What refers to it would never vary."""
    first = config.flat()
    for name, value in other.flat().items():
        if first.get(name) != value and name != "output_dir" and not f"{key}.".startswith(f"{name}."):
            raise InputError(
                f"{name} refers to {key}, which varies, and an interpolation cannot follow it from trial to trial. "
                f"Give {name} a value or a range of its own, or work it out inside your model."
            )


def _stored(config: Config) -> dict[str, Any]:
    if not config.resume:
        return {}
    record = folder.read_record(Path(config.resume).expanduser())
    if "search" not in record:
        raise InputError(f"{config.resume} holds a run of `train`, not a search. Continue it with `train resume=...`.")
    return record["search"]


def _setting(name: str, value: str) -> Any:
    if name not in _DEFAULTS:
        raise InputError(f"Unknown option 'search.{name}'. {choices(name, _DEFAULTS)}")
    parsed = grammar.parsed(f"search.{name}", value)
    if parsed.is_sweep_override():
        raise _cannot_vary(f"search.{name}")
    return parsed.value()


def _refusal(key: str, problem: str) -> InputError:
    if key in _VARIABLE:
        needs = ", with optimizer=sgd" * (key == "optimizer.momentum")
        return InputError(f"The range of {key} {problem}. A valid one is '{key}={_VARIABLE[key][1]}'{needs}.")
    examples = f"'{key}=16,32', '{key}=range(16,65)' and '{key}=interval(0.1,0.5)'"
    return InputError(f"The range of {key} {problem}. Valid ones are {examples}.")


def _cannot_vary(key: str) -> InputError:
    return InputError(
        f"{key} cannot vary in a search: give it one value, or a list in brackets if it takes one. What can vary is "
        f"{', '.join(_VARIABLE)} and any argument of your own model or optimizer, as in "
        f"'optimizer.lr={_VARIABLE['optimizer.lr'][1]}'."
    )


def _range(key: str, value: str, maybe_own: set[str]) -> Categorical | Interval | None:
    """None if the value is an ordinary one."""
    parsed = grammar.try_parse(key, grammar.with_quotes(value))
    if isinstance(parsed, str):
        if key in _VARIABLE or key.startswith(("model.", "optimizer.")):
            raise _refusal(key, f"is malformed: {value} ({parsed})")
        return None  # `compose.load` refuses it
    section, _, name = key.partition(".")
    is_argument = section in maybe_own and name not in ("", "name", "_target_")
    if not parsed.is_sweep_override():
        if key in _VARIABLE and not (is_argument and section == "model"):
            _require_one_value(key, value, parsed.value())
        return None
    if key not in _VARIABLE and not is_argument:
        raise _cannot_vary(key)
    sweep: Any = parsed.value()
    if unknown := set(getattr(sweep, "tags", ())) - {"log"}:
        raise _refusal(key, f"has the tag {min(unknown)!r}, and the only tag is log")
    if parsed.is_interval_sweep():
        return _interval(key, sweep.start, sweep.end, "log" in sweep.tags)
    if isinstance(sweep, RangeSweep):
        return _stepped(key, sweep)
    if not isinstance(sweep, ChoiceSweep):
        raise _refusal(key, f"is {value}, which lists no values")
    return _choice(key, [grammar.parsed(key, one).value() for one in parsed.sweep_string_iterator()])


def _require_one_value(key: str, typed: str, value: Any) -> None:
    """Such as 1e-4..0.1, which is text to Hydra."""
    if value in ("", []):
        raise _refusal(key, "is empty")
    if isinstance(value, str) and _VARIABLE[key][0] is not str and "${" not in value:
        raise _refusal(key, f"is malformed: {typed}")


def _interval(key: str, low: float, high: float, log: bool) -> Interval:
    if not (math.isfinite(low) and math.isfinite(high)):
        raise _refusal(key, "has an end that is not a finite number")
    if low >= high:
        raise _refusal(key, f"is empty, because {low:g} is not below {high:g}")
    if log and low <= 0:
        raise _refusal(key, f"is logarithmic, so it must start above 0, not at {low:g}")
    return Interval(low, high, log, whole=isinstance(low, int))


def _stepped(key: str, sweep: Any) -> Categorical | Interval:
    numbers = sweep.start, sweep.stop, sweep.step
    if not sweep.step or not all(map(math.isfinite, numbers)):
        raise _refusal(key, "needs finite ends and a step other than 0")
    if all(isinstance(number, int) for number in numbers) and sweep.step == 1 and sweep.stop - sweep.start > 1:
        return _interval(key, sweep.start, sweep.stop - 1, "log" in sweep.tags)
    if "log" in sweep.tags:
        raise _refusal(key, "is logarithmic, which needs an interval, or a range of whole numbers with no step")
    return _choice(key, list(itertools.islice(sweep.range(), MAX_TRIALS + 1)))


def _choice(key: str, values: list[Any]) -> Categorical:
    if not values:
        raise _refusal(key, "is empty")
    if len(values) > MAX_TRIALS:
        raise _refusal(key, f"has more than {MAX_TRIALS} values")
    if any(isinstance(value, float) and not math.isfinite(value) for value in values):
        raise _refusal(key, "has a value that is not a finite number")
    return Categorical(list({repr(value): value for value in values}.values()))


def _checked(config: Config, key: str, values: Categorical | Interval) -> Categorical | Interval:
    """The range in the key's own type, if `train` would take each of its values."""
    if spaces.is_own(config, key):
        return values
    if key not in _VARIABLE:
        raise _cannot_vary(key)
    kind = _VARIABLE[key][0]
    if isinstance(values, Interval):
        if kind in (int, list):
            values = _interval(key, math.ceil(values.low), math.floor(values.high), values.log)
        extremes = [values.low, values.high]
    else:
        extremes = values.values
    for value in extremes:
        parts = value if kind is list and isinstance(value, list) else [value]
        if not all(type(part) in {float: (int, float), list: (int,)}.get(kind, (kind,)) for part in parts):
            raise _refusal(key, f"has {spaces.text(value)}, which is of the wrong type")
        try:
            spaces.configured(config, {key: value})
        except InputError as error:
            raise _refusal(key, f"has a value that cannot be used: {str(error).rstrip('.')}") from None
    return values
