"""From command-line overrides to a typed Config, through Hydra."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_dir
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from orchestrator.errors import InputError, choices, one_of
from orchestrator.jobs import folder
from orchestrator.jobs.config import SECTIONS, Config

_PACKAGE = Path(__file__).resolve().parents[1]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
GROUPS = ("placement", "model", "data", "loss", "optimizer")
MAX_SWEEP = 1000
_TOP = [field.name for field in fields(Config) if field.name != "targets"]
# These name files and columns. Their values are taken as typed, whatever they mean to Hydra's grammar.
LITERAL = ("output_dir", "resume", "run", "output", "tracking.uri", "tracking.experiment", "predict.pretrained")
LITERAL += tuple(
    f"data.{name}" for name in ("path", "test_path", "target", "route_by", "sheet", "delimiter", "encoding")
)  # type: ignore[assignment]


def options_in(group: str, *folders: Path) -> list[str]:
    return sorted(file.stem for place in folders for file in (place / group).glob("*.yaml"))


def _pair(argument: str) -> tuple[str, str]:
    key, equals, value = argument.lstrip("+").partition("=")
    if not equals:
        raise InputError(f"Expected KEY=VALUE, but got {argument!r}. See --help.")
    return key, value


def sweep(arguments: Sequence[str]) -> list[list[str]]:
    """Hydra's multirun: every combination of the values listed."""
    axes = []
    for key, value in map(_pair, arguments):
        try:
            parsed = None if key in LITERAL else OverridesParser.create().parse_override(f"{key}={value}")
        except HydraException as error:
            raise InputError(f"Could not understand {key}={value}: {error}") from None
        values = parsed.sweep_string_iterator() if parsed and parsed.is_sweep_override() else [value]
        axes.append([f"{key}={one}" for one in itertools.islice(values, MAX_SWEEP + 1)])
    runs = [list(run) for run in itertools.islice(itertools.product(*axes), MAX_SWEEP + 1)]
    if len(runs) > MAX_SWEEP:
        raise InputError(f"This sweep has more than {MAX_SWEEP} runs. List fewer values.")
    return runs


def load(arguments: Sequence[str], own: Path | None = None) -> Config:
    """`own` is a folder with the user's config files, in folders named after the groups."""
    pairs = dict(map(_pair, arguments))
    folders = [CONF] + ([own] if own else [])
    if own is not None and not own.is_dir():
        raise InputError(f"--config-dir {own} is not a folder.")
    for group in GROUPS:
        for name in set(options_in(group, CONF)) & set(options_in(group, *folders[1:])):
            raise InputError(f"{own}/{group}/{name}.yaml has the name of a built-in file, which would win. Rename it.")
        if group in pairs and "," in pairs[group]:
            raise InputError(f"{group}={pairs[group]} lists several values. Add -m to run each of them.")
        if group in pairs:
            one_of(group, pairs[group], options_in(group, *folders))
    literal = {key: _unquoted(value) for key, value in pairs.items() if key in LITERAL}
    overrides = [f"{k}={v}" if k in GROUPS else f"++{k}={v}" for k, v in pairs.items() if k not in literal]
    overrides += [f"hydra.searchpath=['file://{own.resolve()}']"] if own else []
    try:
        with initialize_config_dir(str(CONF), version_base="1.3"):
            tree: Any = OmegaConf.to_container(compose("config", overrides), resolve=True)
    except (HydraException, OmegaConfBaseException) as error:
        cause = str(error).partition("\n")[0]
        remedy = "Write a list as 'key=[a,b]', or add -m to run each value." if "Ambiguous" in cause else "See --help."
        raise InputError(f"Could not understand the options: {cause}. {remedy}") from None
    for key, value in literal.items():
        _set(tree, key, value)
    if tree["resume"]:
        return _typed(*_resumed(tree, pairs))
    if "data" not in pairs and tree["data"].get("target") and "_target_" not in tree["data"]:
        tree["data"]["name"] = "table"
    return _typed(tree, pairs)


def _unquoted(value: str) -> str | None:
    quoted = re.fullmatch(r"""(['"])(.*)\1""", value)
    return quoted[2] if quoted else None if value in ("null", "") else value


def _set(tree: dict[str, Any], key: str, value: Any) -> None:
    section, _, name = key.partition(".")
    if name:
        tree.setdefault(section, {})[name] = value
    else:
        tree[section] = value


def _resumed(tree: dict[str, Any], pairs: dict[str, str]) -> tuple[dict[str, Any], dict[str, str]]:
    """The stored options under those that were typed, and every key that was ever typed for a `_target_`."""
    stored = folder.read_record(Path(tree["resume"]).expanduser())["config"]
    if tree["output_dir"] and Path(tree["output_dir"]).resolve() != Path(tree["resume"]).resolve():
        raise InputError("A resumed run goes on in its own folder. Leave out output_dir, or copy the folder first.")
    earlier: dict[str, str] = {}
    for section, target in stored.pop("targets").items():
        stored[section] = stored.get(section, {}) | target
        earlier |= {f"{section}.{key}": "" for key in target}
    for key in sorted(pairs, key=len):
        section, *rest = key.split(".")
        if section == "placement" or rest or section not in SECTIONS:
            _set(stored, ".".join([section, *rest[:1]]), tree[section][rest[0]] if rest else tree[section])
        else:
            stored[section] |= tree[section] if stored[section]["name"] != tree[section].get("name") else {}
    return stored, earlier | pairs


def _typed(tree: dict[str, Any], pairs: dict[str, str]) -> Config:
    for key in tree:
        meant = [f"{section}.{key}" for section, kind in SECTIONS.items() if key in (f.name for f in fields(kind))]
        if meant and key not in _TOP:
            raise InputError(f"Unknown option {key!r}. Did you mean {' or '.join(meant)}?")
        one_of("option", key, _TOP)
    targets = {}
    for section, kind in SECTIONS.items():
        values = tree.setdefault(section, {})
        if not isinstance(values, dict):
            raise InputError(f"{section} is a group of options, such as {section}.{fields(kind)[0].name}. See --help.")
        types = {field.name: str(field.type) for field in fields(kind)}
        if "_target_" in values and section in (*GROUPS[1:], "metric"):
            targets[section], values = _divided(section, values, types, pairs)
        for key, value in values.items():
            if key not in types:
                raise InputError(
                    f"Unknown option '{section}.{key}'. {choices(key, [name for name in types if name != 'name'])}"
                )
            if types[key].startswith("list") and not isinstance(value, list):
                values[key] = [value]
        tree[section] = _converted(kind, values, f"{section}.")
    top = _converted(Config, {key: value for key, value in tree.items() if key not in SECTIONS}, "")
    return Config(**vars(top) | {section: tree[section] for section in SECTIONS} | {"targets": targets})


def _divided(section: str, values: dict[str, Any], types: dict[str, str], pairs: dict[str, str]) -> tuple[dict, dict]:
    """A section with a `_target_`, as that target with its arguments, and the options that remain ours."""
    ours = {"data": ("name", "task", "test_fraction", "validation_fraction", "split_seed", "repeats")}
    ours |= {"optimizer": ("name", "lr", "weight_decay")}  # type: ignore[dict-item]
    ours |= {"metric": ("name", "mode")}  # type: ignore[dict-item]
    kept = ours.get(section, ("name",))
    # With a `name`, the section began as a built-in file, whose own keys the target has not asked for.
    inherited = [key for key in types if "name" in values and f"{section}.{key}" not in pairs]
    target = {key: value for key, value in values.items() if key not in kept and key not in inherited}
    own = {key: value for key, value in values.items() if key in kept}
    if section == "data":
        own |= {
            k: target[k]
            for k in ("workers", "folds", "flip", "crop")
            if k in target and type(target[k]).__name__ in types[k]
        }
    decay = values.get("weight_decay")
    if section == "optimizer" and (decay == 0 or (decay == [0] and "optimizer.weight_decay" in pairs)):
        target["weight_decay"] = 0.0
    return target, own


def _converted(kind: type, values: dict[str, Any], prefix: str) -> Any:
    text = {key: value for key, value in values.items() if prefix + key in LITERAL and isinstance(value, str)}
    try:
        merged = OmegaConf.merge(OmegaConf.structured(kind), {k: v for k, v in values.items() if k not in text})
        plain: Any = OmegaConf.to_container(merged)
    except OmegaConfBaseException as error:
        raise InputError(f"{prefix}{error.full_key} has the wrong type: {str(error).partition(chr(10))[0]}.") from None
    return kind(**{key: value for key, value in plain.items() if kind is not Config or key not in SECTIONS} | text)
