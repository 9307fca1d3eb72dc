"""From command-line overrides to a typed Config.

Hydra composes the chosen config files, the typed values go on top, and the tree is interpolated. That becomes the
Config's dataclasses, with unknown keys and wrong types refused.
"""

import os
from collections.abc import Collection, Sequence
from dataclasses import asdict, fields
from datetime import datetime
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_dir
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from orchestrator.cli import grammar
from orchestrator.errors import InputError, choices, one_of
from orchestrator.fallbacks import first_line
from orchestrator.jobs.config import SECTIONS, Config
from orchestrator.jobs.runs import folder

_PACKAGE = Path(__file__).resolve().parents[1]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
GROUPS = ("placement", "model", "data", "loss", "optimizer")

_SWEPT = "hydra.sweeper.params."
_TOP = [field.name for field in fields(Config) if field.name != "targets"]
# The sections that take a `_target_`, each with the keys that remain ours and are not passed to it.
_KEPT = {
    "model": ("name",),
    "loss": ("name",),
    "metric": ("name", "mode"),
    "data": ("name", "task", "test_fraction", "validation_fraction", "split_seed", "repeats"),
    "optimizer": ("name", "lr", "weight_decay"),
}
# These are ours too, and a data set's `_target_` gets those that its signature names.
_SHARED = {"workers": int, "folds": int, "flip": bool, "crop": int}
# No built-in file sets these, and a user's file may have had an argument of that name before they were ours.
_ALWAYS_PASSED = ("backbone", "split_by_time", "split_by_group")


def options_in(group: str, *folders: Path | None) -> list[str]:
    return sorted(file.stem for place in filter(None, folders) for file in (place / group).glob("*.yaml"))


def read(file: Path) -> tuple[list[tuple[str, Any]], dict[str, Any]]:
    """A config file's defaults list as (group, name), with no group for a file beside it, and its values by key."""
    values: Any = OmegaConf.to_container(OmegaConf.load(file))
    chosen = []
    for entry in values.pop("defaults", []):
        for group, name in entry.items() if isinstance(entry, dict) else [("", entry)]:
            if name not in (None, "_self_"):
                chosen.append((group.removeprefix("override ").strip("/"), name))
    return chosen, _dotted(values)


def _dotted(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in tree.items():
        found |= _dotted(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return found


def own_groups(own: Path | None) -> list[str]:
    """Such as `experiment`: the user's folders of config files that are named after none of our options."""
    found = {file.parent.name for file in own.glob("*/*.yaml")} if own else set()
    return sorted(found - {*vars(Config()), "hydra"})


def own_defaults(own: Path | None, arguments: Sequence[str], multirun: bool) -> list[str]:
    """The user's config.yaml, as overrides that go before the typed ones. A resumed run has its own options."""
    typed = grammar.pairs_of(arguments)
    if own is None or not (own / "config.yaml").is_file() or "resume" in typed:
        return []
    try:
        chosen, values = read(own / "config.yaml")
        pairs = dict(chosen)
        if "" in pairs:
            raise TypeError(f"{pairs['']} has no group")
    except (OmegaConfBaseException, yaml.YAMLError, AttributeError, TypeError) as error:
        raise InputError(
            f"Could not understand {own}/config.yaml: {first_line(error)}. It takes options, and a `defaults` list "
            "whose entries are GROUP: NAME."
        ) from None
    for key, value in values.items():
        if key.startswith(_SWEPT):
            pairs |= {key.removeprefix(_SWEPT).lstrip("+"): value} if multirun else {}
        elif key.partition(".")[0] not in typed or key in typed:  # a group that is chosen anew has its own keys
            pairs[key] = grammar.as_typed(key, value)
    unused = ("hydra.run.", "hydra.sweep.") if "output_dir" in typed else "hydra.run." if multirun else "hydra.sweep."
    return [f"{key}={value}" for key, value in pairs.items() if key not in typed and not key.startswith(unused)]


def given(arguments: Sequence[str], own: Path | None) -> frozenset[str]:
    """The keys and groups that the user set, which no default replaces. GROUP.* stands for a file of their own."""
    pairs = _with_own_groups(grammar.pairs_of(arguments), own)
    files = [f"{group}.*" for group in GROUPS if pairs.get(group) in options_in(group, own)]
    return frozenset({*pairs, *files})


def _with_own_groups(pairs: dict[str, str], own: Path | None) -> dict[str, Any]:
    """The pairs, over what is set by the chosen files of the user's own groups and by the files that those include."""
    groups = own_groups(own)
    waiting = [own / group / f"{pairs[group]}.yaml" for group in groups if own and group in pairs]
    found: dict[str, Any] = {}
    for file in waiting:
        if not file.is_file() or waiting.count(file) > 2:  # Hydra reports a missing file, or a cycle
            continue
        chosen, values = read(file)
        found |= {group: name for group, name in chosen if group in GROUPS} | values
        for group, name in chosen:
            waiting.append((own / group if own and group in groups else file.parent) / f"{name}.yaml")
    return found | pairs


def load(
    arguments: Sequence[str], own: Path | None = None, number: int | None = None, started: datetime | None = None
) -> Config:
    """`own` is a folder with the user's config files, in folders named after the groups.

    For a run of a sweep, `number` is its place, and `started` is the time that all the runs share as ${now:...}.
    """
    pairs = _with_implied_groups(grammar.pairs_of(arguments))
    _check_groups(pairs, own)
    try:
        tree = _resolved(_composed(pairs, own, number), number, started or datetime.now())
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise InputError(f"Could not understand the options: {first_line(error, 1000)}. See --help.") from None
    for group in set(own_groups(own)) & set(tree):
        raise InputError(f'The chosen file in {own}/{group} must begin with the line "# @package _global_".')
    typed = [key for key in _with_own_groups(pairs, own) if key.partition(".")[0] in tree]
    if tree["resume"]:
        return _resumed(tree, typed)
    if "data" not in pairs and "_target_" not in tree["data"] and tree["data"].get("target"):
        tree["data"]["name"] = "table"
    return _typed_config(tree, typed)


def _with_implied_groups(pairs: dict[str, str]) -> dict[str, str]:
    """model.backbone stands for heads on a folder of images, unless it is an argument of the user's own model."""
    is_own = {"model._target_", "resume"} & set(pairs) or pairs.get("model", "routed") not in options_in("model", CONF)
    if "model.backbone" not in pairs or is_own:
        return pairs
    return {"model": "ensemble"} | ({"data": "images"} if "data.path" in pairs else {}) | pairs


def _check_groups(pairs: dict[str, str], own: Path | None) -> None:
    if own is not None and not own.is_dir():
        raise InputError(f"--config-dir {own} is not a folder.")
    for group in (*GROUPS, *own_groups(own)):
        for name in set(options_in(group, CONF)) & set(options_in(group, own)):
            raise InputError(f"{own}/{group}/{name}.yaml has the name of a built-in file, which would win. Rename it.")
        if group in pairs:
            if grammar.parsed(group, pairs[group]).is_sweep_override():
                raise InputError(f"{group}={pairs[group]} lists several values. Add -m to run each of them.")
            one_of(group, pairs[group], options_in(group, CONF, own))


def _composed(pairs: dict[str, str], own: Path | None, number: int | None) -> Any:
    """The config files under the typed values, not yet interpolated. Of Hydra's own keys it has those that work."""
    groups = [*GROUPS, *own_groups(own)]
    overrides = [f"{key}={name}" if key in GROUPS else f"+{key}={name}" for key, name in pairs.items() if key in groups]
    if own:
        overrides.append(f"hydra.searchpath=[{grammar.quoted(f'file://{own.resolve()}')}]")
    with initialize_config_dir(str(CONF), version_base="1.3"):
        tree: Any = OmegaConf.to_container(compose("config", overrides, return_hydra_config=True))
    hydra = tree["hydra"]
    described = ",".join(f"{key}={value}" for key, value in sorted(pairs.items()) if not grammar.is_hydras(key))
    job = {"name": hydra["job"]["name"], "num": number or 0, "id": number or 0}
    tree["hydra"] = {
        "run": hydra["run"],
        "sweep": hydra["sweep"],
        "job": job | {"override_dirname": grammar.escaped(described)},
        "runtime": {"cwd": grammar.escaped(os.getcwd()), "choices": hydra["runtime"]["choices"]},
    }
    config = OmegaConf.create(tree)
    own_data = "data._target_" in pairs or "data._target_" in _dotted(tree)
    for key, typed in pairs.items():
        if key in grammar.COMPOSED or not (key in groups or grammar.is_hydras(key)):
            value = grammar.value_of(key, typed, own_data)
            try:
                OmegaConf.update(config, key, value)
            except (OmegaConfBaseException, TypeError, ValueError) as error:
                raise InputError(f"Could not set {key}={typed}: {first_line(error)}. See --help.") from None
    return OmegaConf.to_container(config)


def _resolved(tree: dict[str, Any], number: int | None, started: datetime) -> dict[str, Any]:
    """Interpolated, with the run's folder in output_dir. A key that was left at its default can be named too."""
    if number is None and (named := tree["output_dir"] or tree["resume"] or tree["hydra"]["run"]["dir"]):
        tree["hydra"]["runtime"]["output_dir"] = named if "${" in named else os.path.abspath(os.path.expanduser(named))
    sections = {}
    for name, kind in SECTIONS.items():
        if not isinstance(tree.setdefault(name, {}), dict):
            raise InputError(f"{name} is a group of options, such as {name}.{fields(kind)[0].name}. See --help.")
        sections[name] = asdict(kind()) | tree[name]
    context = OmegaConf.create(tree | sections)

    def hydras(key: str) -> Any:
        if (value := OmegaConf.select(context.hydra, key)) not in (None, ""):
            return value
        if key in ("runtime.output_dir", "run.dir"):
            raise InputError(
                f"${{hydra:{key}}} needs a single run whose folder is named. Set output_dir, and leave out -m"
            )
        raise InputError(f"${{hydra:{key}}} has no value here. Those that have are in docs/commands.md")

    OmegaConf.register_new_resolver("now", started.strftime, replace=True)
    OmegaConf.register_new_resolver("hydra", hydras, replace=True)
    values: Any = OmegaConf.to_container(context, resolve=True)
    for name in SECTIONS:  # without the defaults again
        values[name] = {key: values[name][key] for key in tree[name]}
    hydra = values.pop("hydra")
    named, sweep = values["output_dir"], hydra["sweep"]
    if number is None:
        values["output_dir"] = named or hydra["run"]["dir"] or None
    elif sweep["subdir"] or (sweep["dir"] and not named):
        parent = named or sweep["dir"] or f"runs/{started:%Y%m%d-%H%M%S}"
        values["output_dir"] = f"{parent}/{sweep['subdir'] or number}"
    return values


def _resumed(tree: dict[str, Any], typed: list[str]) -> Config:
    """The stored options, under those of `tree` that were `typed`."""
    stored = folder.read_record(Path(tree["resume"]).expanduser())["config"]
    if tree["output_dir"] and Path(tree["output_dir"]).resolve() != Path(tree["resume"]).resolve():
        raise InputError("A resumed run goes on in its own folder. Leave out output_dir, or copy the folder first.")
    typed_earlier = []
    for section, target in stored.pop("targets").items():
        stored[section] = stored.get(section, {}) | target
        typed_earlier += [f"{section}.{key}" for key in target]
    for key in sorted(typed, key=len):
        section, *path = key.split(".")
        if path and section in SECTIONS:
            stored.setdefault(section, {})[path[0]] = tree[section][path[0]]
        elif section == "placement" or section not in GROUPS:
            stored[section] = tree[section]
        elif stored[section]["name"] != tree[section].get("name"):
            stored[section] |= tree[section]
    return _typed_config(stored, typed + typed_earlier)


def _typed_config(tree: dict[str, Any], typed: Collection[str]) -> Config:
    """`typed` are the keys that the user set, as opposed to the config files."""
    for key in tree:
        meant = [f"{section}.{key}" for section, kind in SECTIONS.items() if key in (f.name for f in fields(kind))]
        if meant and key not in _TOP:
            raise InputError(f"Unknown option {key!r}. Did you mean {' or '.join(meant)}?")
        one_of("option", key, _TOP)
    sections, targets = {}, {}
    for section, kind in SECTIONS.items():
        values = tree.get(section, {})
        if "_target_" in values and section in _KEPT:
            targets[section], values = _divided(section, values, typed)
        sections[section] = kind(**_converted(kind, values, f"{section}."))
    top = _converted(Config, {key: value for key, value in tree.items() if key not in SECTIONS}, "")
    return Config(**top, **sections, targets=targets)


def _divided(section: str, values: dict[str, Any], typed: Collection[str]) -> tuple[dict, dict]:
    """A section with a `_target_`, as that target with its arguments, and the options that remain ours."""
    # With a `name`, the section began as a built-in file, whose own keys the target has not asked for.
    built_in = [field.name for field in fields(SECTIONS[section])] if "name" in values else []
    passed = [key for key in _ALWAYS_PASSED if values.get(key) is not None]
    inherited = [key for key in built_in if f"{section}.{key}" not in typed and key not in passed]
    ours = {key: value for key, value in values.items() if key in _KEPT[section]}
    target = {key: value for key, value in values.items() if key not in ours and key not in inherited}
    if section == "data":
        ours |= {key: target[key] for key, kind in _SHARED.items() if type(target.get(key)) is kind}
    # Our default, [0.0], stands for the class's own default. A zero that was asked for must reach it.
    decay = values.get("weight_decay")
    if section == "optimizer" and (decay == 0 or (decay == [0] and "optimizer.weight_decay" in typed)):
        target["weight_decay"] = 0.0
    return target, ours


def _converted(kind: type, values: dict[str, Any], prefix: str) -> dict[str, Any]:
    """The values in the types of the dataclass's fields."""
    types = {field.name: str(field.type) for field in fields(kind)}
    schema, converted = OmegaConf.structured(kind), {}
    for key, value in values.items():
        name = f"{prefix}{key}"
        if key not in types:
            raise InputError(f"Unknown option '{name}'. {choices(key, [n for n in types if n != 'name'])}")
        if name == "data.target" and isinstance(value, list):  # in a config file
            value = f"[{','.join(map(repr, map(str, value)))}]"
        if types[key].startswith("list") and not isinstance(value, list):
            value = [value]
        _require_plain(name, value)
        if "str" in types[key] and "${" in str(value):
            converted[key] = value  # OmegaConf would interpolate it again
            continue
        try:
            schema[key] = value
            converted[key] = list(schema[key]) if isinstance(value, list) else schema[key]
        except OmegaConfBaseException as error:
            raise InputError(f"{name} has the wrong type: {first_line(error)}.") from None
        _require_plain(name, converted[key])
    return converted


def _require_plain(key: str, value: Any) -> None:
    for part in value if isinstance(value, list) else [value]:
        if isinstance(part, list):
            raise InputError(
                f"{key} has the wrong type: a list inside a list. To try several lists, add -m and write "
                f"'{key}=[32],[64]'."
            )
        if isinstance(part, dict) or part == "???":
            raise InputError(f"{key} has the wrong type: {part} is not one of its values. See --help.")
        if isinstance(part, int) and abs(part) >= 2**63:
            raise InputError(f"{key} is too large: it must be below 2**63, and a real value is far below that.")
