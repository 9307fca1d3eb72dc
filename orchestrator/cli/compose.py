"""From command-line overrides to a typed Config, through Hydra."""

import os
from collections.abc import Sequence
from dataclasses import asdict
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_dir
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from orchestrator.cli import grammar, hydra_keys, schema
from orchestrator.cli.grammar import LITERAL
from orchestrator.errors import InputError, one_of
from orchestrator.jobs.config import SECTIONS, Config
from orchestrator.jobs.runs import folder

_PACKAGE = Path(__file__).resolve().parents[1]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
GROUPS = ("placement", "model", "data", "loss", "optimizer")


def options_in(group: str, *folders: Path) -> list[str]:
    return sorted(file.stem for place in folders for file in (place / group).glob("*.yaml"))


def own_groups(own: Path | None) -> list[str]:
    """Such as `experiment`: the user's folders of config files that are named after none of our options."""
    found = {file.parent.name for file in own.glob("*/*.yaml")} if own else set()
    return sorted(found - {*vars(Config()), "hydra"})


def given(arguments: Sequence[str], own: Path | None) -> frozenset[str]:
    """The keys and groups that the user set, which no default replaces. GROUP.* stands for a file of their own."""
    pairs = _set_by_own_groups(arguments, own) | dict(map(grammar.pair, arguments))
    files = [group for group in GROUPS if own and pairs.get(group) in options_in(group, own)]
    return frozenset({*pairs, *(f"{group}.*" for group in files)})


def _set_by_own_groups(arguments: Sequence[str], own: Path | None) -> dict[str, Any]:
    """What the chosen files of the user's own groups set, and the files that those include."""
    chosen = dict(map(grammar.pair, arguments))
    waiting = [own / group / f"{chosen[group]}.yaml" for group in own_groups(own) if own and group in chosen]
    found: dict[str, Any] = {}
    for file in waiting:
        if not file.is_file() or waiting.count(file) > 2:  # Hydra reports a missing file, or a cycle
            continue
        values: Any = OmegaConf.to_container(OmegaConf.load(file))
        for entry in values.pop("defaults", []):
            for group, name in (entry if isinstance(entry, dict) else {"": entry}).items():
                group = group.removeprefix("override ").strip("/")
                found |= {group: name} if group in GROUPS else {}
                is_own = own is not None and group in own_groups(own)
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
    pairs = dict(map(grammar.pair, arguments))
    pairs = _with_implied_groups(pairs)
    _check_groups(pairs, own)
    try:
        tree = _composed(pairs, own)
        for key in (key for key in pairs if key in LITERAL):
            if key not in grammar.LITERAL_FOR_TABLES or "_target_" not in tree["data"]:
                _set(tree, key, _literal(key, pairs[key]))
        tree = _resolved(tree, number, started or datetime.now())
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"Could not understand the options: {cause}. See --help.") from None
    groups = set(own_groups(own))
    for group in groups & set(tree):
        raise InputError(f'The chosen file in {own}/{group} must begin with the line "# @package _global_".')
    if isinstance(tree["data"], dict) and "_target_" not in tree["data"]:
        for key in (key for key in grammar.NAME_LISTS if key in pairs):
            _set(tree, key, grammar.names(pairs[key], tree["data"][key.removeprefix("data.")]))
        if "data" not in pairs and tree["data"].get("target") and not tree["resume"]:
            tree["data"]["name"] = "table"
    pairs = {key: value for key, value in pairs.items() if not hydra_keys.is_hydras(key) and key not in groups}
    pairs = dict.fromkeys(_set_by_own_groups(arguments, own), "") | pairs
    return schema.config(*_resumed(tree, pairs)) if tree["resume"] else schema.config(tree, pairs)


def _with_implied_groups(pairs: dict[str, str]) -> dict[str, str]:
    """model.backbone stands for heads on a folder of images, unless it is an argument of the user's own model."""
    is_own = {"model._target_", "resume"} & set(pairs) or pairs.get("model", "routed") not in options_in("model", CONF)
    if "model.backbone" not in pairs or is_own:
        return pairs
    return {"model": "ensemble"} | ({"data": "images"} if "data.path" in pairs else {}) | pairs


def _check_groups(pairs: dict[str, str], own: Path | None) -> None:
    folders = [CONF] + ([own] if own else [])
    if own is not None and not own.is_dir():
        raise InputError(f"--config-dir {own} is not a folder.")
    for group in (*GROUPS, *own_groups(own)):
        for name in set(options_in(group, CONF)) & set(options_in(group, *folders[1:])):
            raise InputError(f"{own}/{group}/{name}.yaml has the name of a built-in file, which would win. Rename it.")
        if group in pairs and grammar.parsed(group, pairs[group]).is_sweep_override():
            raise InputError(f"{group}={pairs[group]} lists several values. Add -m to run each of them.")
        if group in pairs:
            one_of(group, pairs[group], options_in(group, *folders))


def _composed(pairs: dict[str, str], own: Path | None) -> dict[str, Any]:
    """The config files under the overrides, not yet interpolated. Literal values are left for the caller."""
    overrides = [f"hydra.searchpath=[{grammar.quoted(f'file://{own.resolve()}')}]"] if own else []
    groups = own_groups(own)
    for key, value in pairs.items():
        if key in GROUPS:
            overrides.append(f"{key}={value}")
        elif key in groups:
            overrides.append(f"+{key}={value}")
        elif key in grammar.LITERAL_FOR_TABLES:
            overrides.append(f"++{key}={value if value.isalnum() and value.isascii() else grammar.quoted(value)}")
        elif key not in LITERAL and not hydra_keys.is_hydras(key):
            if grammar.parsed(key, value).is_sweep_override():
                raise InputError(
                    f"{key}={value} is several values. Write a list as 'key=[a,b]', or add -m to run each value."
                )
            overrides.append(f"++{key}={grammar.for_hydra(key, value)}")
    with initialize_config_dir(str(CONF), version_base="1.3"):
        tree: Any = OmegaConf.to_container(compose("config", overrides, return_hydra_config=True))
    hydra = tree["hydra"]
    described = [f"{key}={value}" for key, value in sorted(pairs.items()) if not hydra_keys.is_hydras(key)]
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
        schema.require_section(section, tree)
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
