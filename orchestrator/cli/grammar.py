"""KEY=VALUE arguments: Hydra's grammar, widened so that ordinary names and paths need no quotes.

The commands run their jobs themselves, so each of Hydra's own `hydra.*` keys is made to work or is refused.
"""

import json
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from orchestrator.errors import InputError

# These name files and columns. Their values are taken as typed, whatever they mean to Hydra's grammar.
FOLDERS = ("hydra.run.dir", "hydra.sweep.dir", "hydra.sweep.subdir")
OUTPUTS = ("output_dir", "output", "tracking.uri", "tracking.experiment", *FOLDERS)
INTERPOLATED = (*OUTPUTS, "resume", "run", "predict.pretrained", "data.path", "data.test_path")
# As arguments of a data `_target_`, these have Hydra's types.
LITERAL_FOR_TABLES = ("data.delimiter", "data.encoding", "data.split_by_time", "data.split_by_group")
LITERAL = (*INTERPOLATED, "data.target", "data.route_by", "data.sheet", *LITERAL_FOR_TABLES)
NAME_LISTS = ("data.ignore", "data.categorical")

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_CALL = r"\s*[a-z_]+\(.*"  # meant as one of Hydra's functions, so quoting it would hide a mistake

_NO_LOGGING = ("default", "none", "disabled")
# Settings that ask for what the commands do anyway.
_AS_IT_IS = {
    "hydra/launcher": ("basic", "orchestrator"),
    "hydra/sweeper": ("basic",),
    "hydra/job_logging": _NO_LOGGING,
    "hydra/hydra_logging": _NO_LOGGING,
    "hydra.job.chdir": ("false",),
    "hydra.output_subdir": ("null",),
    "hydra.verbose": ("false",),
}
_REASONS = {
    "launcher": "hydra.launcher.placement spreads the runs over cores, GPUs or a cluster. To use a scheduler, submit "
    "one command for each run",
    "sweeper": "-m runs every combination of the values on the command line. To sample ranges, use `search`",
    "searchpath": "name the folder of your config files with --config-dir",
    "chdir": "a run stays in the working directory, so that relative paths hold, and writes to output_dir",
    "output_subdir": "a run's options are in its run.json",
}
LAUNCHER = "hydra.launcher."
COMPOSED = ("hydra.job.name", *FOLDERS)


def pairs_of(arguments: Iterable[str]) -> dict[str, str]:
    pairs = {}
    for argument in arguments:
        key, equals, value = argument.lstrip("+").partition("=")
        if not equals:
            raise InputError(f"Expected KEY=VALUE, but got {argument!r}. See --help.")
        pairs[key] = value
    return pairs


def unquoted(value: str) -> str | None:
    found = re.fullmatch(r"""(['"])(.*)\1""", value)
    return found[2] if found else None if value in ("null", "") else value


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def escaped(text: str) -> str:
    """So that OmegaConf does not interpolate it."""
    return text.replace("${", "\\${")


def as_typed(key: str, value: Any) -> str:
    """A config file's value in the grammar."""
    if isinstance(value, list):
        return f"[{','.join(as_typed('', item) for item in value)}]"
    if isinstance(value, dict):
        return f"{{{','.join(f'{name}:' + as_typed('', item) for name, item in value.items())}}}"
    if isinstance(value, str):
        return f"'{value}'" if key in LITERAL else quoted(value)
    return json.dumps(value)


def items(text: str) -> list[str]:
    """Split at the commas that are outside brackets and outside an item's quotes."""
    found, depth = [""], 0
    for token in re.findall(rf"(?:^|(?<=[,\[]))\s*(?:{_QUOTED})|\\.|.", text, re.DOTALL):
        depth += (token in ("(", "[", "{")) - (token in (")", "]", "}"))
        if token == "," and depth <= 0:
            found.append("")
        else:
            found[-1] += token
    return found


def try_parse(key: str, value: str) -> Override | str:
    """Or the reason why not."""
    try:
        return OverridesParser.create().parse_override(f"{key}={value}")
    except (HydraException, RecursionError) as error:
        return str(error).partition("\nSee https")[0].strip().splitlines()[-1]


def with_quotes(value: str, in_list: bool = False) -> str:
    """Quotes around each part that the grammar rejects."""
    if not isinstance(try_parse("key", f"[{value}]" if in_list else value), str):
        return value
    parts, text = items(value), value.strip()
    if len(parts) > 1:
        return ",".join(with_quotes(part, in_list) for part in parts)
    if text.startswith("[") and text.endswith("]") and text.count("[") < 50:
        return f"[{with_quotes(text[1:-1], in_list=True)}]"
    is_malformed = text.startswith(("[", "{", "'", '"')) or (not in_list and re.fullmatch(_CALL, text))
    return value if is_malformed else quoted(text)


def parsed(key: str, value: str) -> Override:
    found = try_parse(key, with_quotes(value))
    if isinstance(found, str):
        example = f"{key}={quoted(value)}".replace('"', '\\"').replace("$", "\\$")
        raise InputError(f'Could not understand {key}={value}: {found}. If the value is text, write "{example}".')
    return found


def value_of(key: str, typed: str, own_data: bool) -> Any:
    """One value, still to be interpolated. With `own_data`, a table's keys are arguments of a data `_target_`."""
    is_argument = own_data and key in LITERAL_FOR_TABLES and (typed.isalnum() or "${" in typed)
    if key in LITERAL and not is_argument:
        text = unquoted(typed)
        return escaped(text) if text and (key not in INTERPOLATED or os.path.exists(text)) else text
    found = parsed(key, typed)
    if found.is_sweep_override():
        raise InputError(f"{key}={typed} is several values. Write a list as 'key=[a,b]', or add -m to run each value.")
    text = typed.strip()
    if key not in NAME_LISTS or own_data or "${" in text or "\\" in text or text in ("", "null"):
        return found.value()
    # To Hydra, 007, 1.50 and null are not names.
    names = items(text[1:-1]) if text.startswith("[") and text.endswith("]") else [text]
    return [unquoted(name) or name for name in map(str.strip, names) if name]


def is_hydras(key: str) -> bool:
    return key.replace("/", ".").partition(".")[0] == "hydra"


def is_multirun(pairs: Mapping[str, str], flag: bool) -> bool:
    """`flag` is -m. Also refuses the keys that would have no effect."""
    mode = (unquoted(pairs.get("hydra.mode", "")) or "").upper()
    if mode not in ("", "RUN", "MULTIRUN"):
        raise InputError(f"hydra.mode must be RUN or MULTIRUN, but is {pairs['hydra.mode']!r}.")
    if flag and mode == "RUN":
        raise InputError("-m and hydra.mode=RUN contradict each other. Leave out one.")
    multirun = flag or mode == "MULTIRUN"
    for key in filter(is_hydras, pairs):
        is_used = key in (*COMPOSED, "hydra.mode") or key.startswith(LAUNCHER)
        if not is_used and pairs[key].lower() not in _AS_IT_IS.get(key, ()):
            reasons = [reason for word, reason in _REASONS.items() if word in key]
            usable = f"of Hydra's own keys, the commands use only hydra.mode, {LAUNCHER}*, {', '.join(COMPOSED)}"
            raise InputError(f"{key}={pairs[key]} is not supported: {reasons[0] if reasons else usable}.")
    has_run, has_sweep = "hydra.run.dir" in pairs, any(key.startswith("hydra.sweep.") for key in pairs)
    if multirun and has_run and not has_sweep:
        raise InputError("hydra.run.dir is for a single run. With -m, use hydra.sweep.dir or output_dir.")
    if has_sweep and not has_run and not multirun:
        raise InputError("hydra.sweep.dir and hydra.sweep.subdir are for -m. Add it, or use hydra.run.dir.")
    if "output_dir" in pairs and ("hydra.sweep.dir" if multirun else "hydra.run.dir") in pairs:
        raise InputError("output_dir and Hydra's dir both name the run's folder. Leave out one.")
    return multirun
