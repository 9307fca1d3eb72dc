"""From a tree of plain values to a Config, refusing unknown keys and wrong types."""

from collections.abc import Collection
from dataclasses import fields
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from orchestrator.cli.grammar import LITERAL, NAME_LISTS
from orchestrator.errors import InputError, choices, one_of
from orchestrator.jobs.config import SECTIONS, Config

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


def require_section(name: str, values: Any) -> None:
    if not isinstance(values, dict):
        raise InputError(f"{name} is a group of options, such as {name}.{fields(SECTIONS[name])[0].name}. See --help.")


def config(tree: dict[str, Any], typed: Collection[str]) -> Config:
    """`typed` are the keys that the user set, as opposed to the config files."""
    for key in tree:
        meant = [f"{section}.{key}" for section, kind in SECTIONS.items() if key in (f.name for f in fields(kind))]
        if meant and key not in _TOP:
            raise InputError(f"Unknown option {key!r}. Did you mean {' or '.join(meant)}?")
        one_of("option", key, _TOP)
    sections, targets = {}, {}
    for section, kind in SECTIONS.items():
        values = tree.get(section, {})
        require_section(section, values)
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
        if key not in types:
            raise InputError(f"Unknown option '{prefix}{key}'. {choices(key, [n for n in types if n != 'name'])}")
        if prefix + key == "data.target" and isinstance(value, list):  # in a config file
            value = f"[{','.join(map(repr, map(str, value)))}]"
        if types[key].startswith("list") and not isinstance(value, list):
            value = [value]
        parts = value if isinstance(value, list) else [value]
        _require_plain(prefix + key, parts)
        is_text = all(isinstance(part, str) for part in parts) and isinstance(value, list) != (prefix + key in LITERAL)
        if is_text and prefix + key in (*LITERAL, *NAME_LISTS):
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
        _require_plain(prefix + key, merged[key] if isinstance(merged[key], list) else [merged[key]])
    return {key: merged[key] for key in converted} | as_typed


def _require_plain(key: str, parts: list[Any]) -> None:
    for part in parts:
        if isinstance(part, list):
            raise InputError(
                f"{key} has the wrong type: a list inside a list. To try several lists, add -m and write "
                f"'{key}=[32],[64]'."
            )
        if isinstance(part, dict) or part == "???":
            raise InputError(f"{key} has the wrong type: {part} is not one of its values. See --help.")
        if isinstance(part, int) and abs(part) >= 2**63:
            raise InputError(f"{key} is too large: it must be below 2**63, and a real value is far below that.")
