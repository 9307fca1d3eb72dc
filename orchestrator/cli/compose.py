"""From command-line overrides to a typed Config.

Hydra composes the config files and the overrides into a tree of plain values. That becomes the Config's dataclasses,
with unknown keys and wrong types refused.
"""

import os
from collections.abc import Collection, Sequence
from dataclasses import asdict, fields
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_dir
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from orchestrator.cli import grammar
from orchestrator.cli.grammar import LITERAL, LITERAL_FOR_TABLES, NAME_LISTS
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


def read(file: Path) -> Any:
    return OmegaConf.to_container(OmegaConf.load(file))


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
        values = read(own / "config.yaml")
        chosen = [entry for entry in values.pop("defaults", []) if entry != "_self_"]
        pairs = {key.removeprefix("override ").strip("/"): name for entry in chosen for key, name in entry.items()}
    except (OmegaConfBaseException, YAMLError, AttributeError, TypeError) as error:
        raise InputError(
            f"Could not understand {own}/config.yaml: {first_line(error)}. It takes options, and a `defaults` list "
            "whose entries are GROUP: NAME."
        ) from None
    pairs = {group: str(name) for group, name in pairs.items() if name is not None}
    for key, value in grammar.dotted(values).items():
        if key.startswith(_SWEPT):
            pairs |= {key.removeprefix(_SWEPT).lstrip("+"): str(value)} if multirun else {}
        elif key.partition(".")[0] not in typed or key in typed:  # a group that is chosen anew has its own keys
            pairs[key] = grammar.as_typed(key, value)
    unused = ("hydra.run.", "hydra.sweep.") if "output_dir" in typed else "hydra.run." if multirun else "hydra.sweep."
    return [f"{key}={value}" for key, value in pairs.items() if key not in typed and not key.startswith(unused)]


def launcher(pairs: dict[str, str]) -> dict[str, Any]:
    """The options that are given for it."""
    own = {key: value for key, value in pairs.items() if key.startswith(grammar.LAUNCHER)}
    options = {key.removeprefix(grammar.LAUNCHER): grammar.parsed(key, value).value() for key, value in own.items()}
    return {"placement": "local"} | options if pairs.get("hydra/launcher") == "basic" else options


def as_yaml(config: Config) -> str:
    return yaml.safe_dump(config.tree(), sort_keys=False, allow_unicode=True)


def given(arguments: Sequence[str], own: Path | None) -> frozenset[str]:
    """The keys and groups that the user set, which no default replaces. GROUP.* stands for a file of their own."""
    pairs = _set_by_own_groups(arguments, own) | grammar.pairs_of(arguments)
    files = [group for group in GROUPS if pairs.get(group) in options_in(group, own)]
    return frozenset({*pairs, *(f"{group}.*" for group in files)})


def _set_by_own_groups(arguments: Sequence[str], own: Path | None) -> dict[str, Any]:
    """What the chosen files of the user's own groups set, and the files that those include."""
    chosen = grammar.pairs_of(arguments)
    waiting = [own / group / f"{chosen[group]}.yaml" for group in own_groups(own) if own and group in chosen]
    found: dict[str, Any] = {}
    for file in waiting:
        if not file.is_file() or waiting.count(file) > 2:  # Hydra reports a missing file, or a cycle
            continue
        values = read(file)
        for entry in values.pop("defaults", []):
            for group, name in (entry if isinstance(entry, dict) else {"": entry}).items():
                group = group.removeprefix("override ").strip("/")
                if group in GROUPS:
                    found[group] = name
                is_own = group in own_groups(own)
                waiting += [Path(own or "", group, f"{name}.yaml") if is_own else file.parent / f"{name}.yaml"]
        for key, value in values.items():
            found |= {f"{key}.{name}": one for name, one in value.items()} if isinstance(value, dict) else {key: value}
    return found


def load(
    arguments: Sequence[str], own: Path | None = None, number: int | None = None, started: datetime | None = None
) -> Config:
    """`own` is a folder with the user's config files, in folders named after the groups.

    For a run of a sweep, `number` is its place, and `started` is the time that all the runs share as ${now:...}.
    """
    pairs = _with_implied_groups(grammar.pairs_of(arguments))
    _check_groups(pairs, own)
    try:
        tree = _composed(pairs, own)
        for key, value in pairs.items():
            if key in LITERAL and (key not in LITERAL_FOR_TABLES or "_target_" not in tree["data"]):
                _set(tree, key, _literal(key, value))
        tree = _resolved(tree, number, started or datetime.now())
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"Could not understand the options: {cause}. See --help.") from None
    groups = set(own_groups(own))
    for group in groups & set(tree):
        raise InputError(f'The chosen file in {own}/{group} must begin with the line "# @package _global_".')
    if isinstance(tree["data"], dict) and "_target_" not in tree["data"]:
        for key in pairs.keys() & NAME_LISTS:
            _set(tree, key, grammar.names(pairs[key], tree["data"][key.removeprefix("data.")]))
        if "data" not in pairs and tree["data"].get("target") and not tree["resume"]:
            tree["data"]["name"] = "table"
    pairs = {key: value for key, value in pairs.items() if not grammar.is_hydras(key) and key not in groups}
    pairs = dict.fromkeys(_set_by_own_groups(arguments, own), "") | pairs
    if tree["resume"]:
        tree, pairs = _resumed(tree, pairs)
    return _typed_config(tree, pairs)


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
        if group in pairs and grammar.parsed(group, pairs[group]).is_sweep_override():
            raise InputError(f"{group}={pairs[group]} lists several values. Add -m to run each of them.")
        if group in pairs:
            one_of(group, pairs[group], options_in(group, CONF, own))


def _composed(pairs: dict[str, str], own: Path | None) -> dict[str, Any]:
    """The config files under the overrides, not yet interpolated. Literal values are left for the caller."""
    overrides = [f"hydra.searchpath=[{grammar.quoted(f'file://{own.resolve()}')}]"] if own else []
    groups = own_groups(own)
    for key, value in pairs.items():
        if key in GROUPS:
            overrides.append(f"{key}={value}")
        elif key in groups:
            overrides.append(f"+{key}={value}")
        elif key in LITERAL_FOR_TABLES:
            overrides.append(f"++{key}={value if value.isalnum() and value.isascii() else grammar.quoted(value)}")
        elif key not in LITERAL and not grammar.is_hydras(key):
            if grammar.parsed(key, value).is_sweep_override():
                raise InputError(
                    f"{key}={value} is several values. Write a list as 'key=[a,b]', or add -m to run each value."
                )
            overrides.append(f"++{key}={grammar.for_hydra(key, value)}")
    with initialize_config_dir(str(CONF), version_base="1.3"):
        tree: Any = OmegaConf.to_container(compose("config", overrides, return_hydra_config=True))
    hydra = tree["hydra"]
    described = [f"{key}={value}" for key, value in sorted(pairs.items()) if not grammar.is_hydras(key)]
    job = {"name": pairs.get("hydra.job.name", "orchestrator"), "override_dirname": _escaped(",".join(described))}
    # Hydra's default folders, under outputs/ and multirun/, give way to ours. One that a config file names holds.
    run, sweep = ({"dir": None if "/${now:%Y-%m-%d}/" in (d := hydra[k]["dir"]) else d} for k in ("run", "sweep"))
    runtime = {"cwd": _escaped(os.getcwd()), "choices": hydra["runtime"]["choices"]}
    tree["hydra"] = {"run": run, "sweep": sweep | {"subdir": None}, "job": job, "runtime": runtime}
    return tree


def _escaped(text: str) -> str:
    return text.replace("${", "\\${")


def _literal(key: str, value: str) -> str | None:
    text = grammar.unquoted(value)
    if text and "${" in text and (key not in grammar.INTERPOLATED or os.path.exists(text)):
        return _escaped(text)
    return text


def _hydras(context: Any, key: str) -> Any:
    if (value := OmegaConf.select(context.hydra, key)) is not None:
        return value
    if key in ("runtime.output_dir", "run.dir"):
        raise InputError(f"${{hydra:{key}}} needs a single run whose folder is named. Set output_dir, and leave out -m")
    raise InputError(f"${{hydra:{key}}} has no value here. Those that have are in docs/commands.md")


def _resolved(tree: dict[str, Any], number: int | None, started: datetime) -> dict[str, Any]:
    """Interpolated, with the run's folder in output_dir. A key that was left at its default can be named too."""
    tree["hydra"]["job"] |= {"num": number or 0, "id": number or 0}
    if number is None and (named := tree["output_dir"] or tree["resume"] or tree["hydra"]["run"]["dir"]):
        tree["hydra"]["runtime"]["output_dir"] = (
            os.path.abspath(os.path.expanduser(named)) if "${" not in named else named
        )
    defaults = asdict(Config())
    sections = {name: defaults[name] | tree.get(name, {}) for name in SECTIONS if isinstance(tree.get(name, {}), dict)}
    context = OmegaConf.create(tree | sections)
    OmegaConf.register_new_resolver("now", started.strftime, replace=True)
    OmegaConf.register_new_resolver("hydra", partial(_hydras, context), replace=True)
    values: Any = OmegaConf.to_container(context, resolve=True)
    hydra = values["hydra"]
    resolved = {
        name: {key: values[name][key] for key in tree[name]} if name in sections else values[name]
        for name in tree
        if name != "hydra"
    }
    if number is None:
        resolved["output_dir"] = resolved["output_dir"] or hydra["run"]["dir"]
    elif hydra["sweep"]["subdir"] or (hydra["sweep"]["dir"] and not resolved["output_dir"]):
        parent = resolved["output_dir"] or hydra["sweep"]["dir"] or f"runs/{started:%Y%m%d-%H%M%S}"
        resolved["output_dir"] = f"{parent}/{hydra['sweep']['subdir'] or number}"
    return resolved


def _set(tree: dict[str, Any], key: str, value: Any) -> None:
    *sections, name = key.split(".")
    for section in sections:
        tree = tree.setdefault(section, {})
        _require_section(section, tree)
    tree[name] = value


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
        if section == "placement" or rest or section not in GROUPS:
            _set(stored, ".".join([section, *rest[:1]]), tree[section][rest[0]] if rest else tree[section])
        else:
            stored[section] |= tree[section] if stored[section]["name"] != tree[section].get("name") else {}
    return stored, earlier | pairs


def _require_section(name: str, values: Any) -> None:
    if not isinstance(values, dict):
        raise InputError(f"{name} is a group of options, such as {name}.{fields(SECTIONS[name])[0].name}. See --help.")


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
        _require_section(section, values)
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
    converted, as_typed = {}, {}
    for key, value in values.items():
        name = f"{prefix}{key}"
        if key not in types:
            raise InputError(f"Unknown option '{name}'. {choices(key, [n for n in types if n != 'name'])}")
        if name == "data.target" and isinstance(value, list):  # in a config file
            value = f"[{','.join(map(repr, map(str, value)))}]"
        if types[key].startswith("list") and not isinstance(value, list):
            value = [value]
        _require_plain(name, value)
        is_names = name in NAME_LISTS and all(isinstance(part, str) for part in value)
        if is_names or (name in LITERAL and isinstance(value, str)):
            as_typed[key] = value  # OmegaConf would interpolate it again
        else:
            converted[key] = value
    if not converted:
        return as_typed
    try:
        merged: Any = OmegaConf.to_container(OmegaConf.merge(OmegaConf.structured(kind), converted))
    except OmegaConfBaseException as error:
        raise InputError(f"{prefix}{error.full_key} has the wrong type: {str(error).partition(chr(10))[0]}.") from None
    for key in converted:
        _require_plain(prefix + key, merged[key])
    return {key: merged[key] for key in converted} | as_typed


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
