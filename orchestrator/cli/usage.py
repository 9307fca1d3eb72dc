"""The text of --help."""

from collections.abc import Collection
from typing import Any

from omegaconf import OmegaConf

from orchestrator.cli import compose
from orchestrator.jobs.config import Config

_PREDICTING = ("run", "output", "predict")
_TRAINING = ("train", "tracking", "loss", "optimizer", "model", "metric", "resume", "output_dir")


def options(command: str) -> str:
    lines = ["groups, as GROUP=NAME or +GROUP=NAME:"]
    lines += [f"  {group:<10} {', '.join(compose.options_in(group, compose.CONF))}" for group in compose.GROUPS]
    lines += ["  Your own model, data, loss, metric or optimizer: GROUP._target_=module.Name GROUP.ARGUMENT=VALUE"]
    lines = [] if command == "export" else [*lines, ""]
    lines += [
        "keys, with defaults"
        + " (for a table, some are chosen from the data; see docs/tables.md)" * (command == "train")
        + ":"
    ]
    hidden = _hidden(command)
    by_choice = _defaults_by_choice()
    for key, value in Config().flat().items():
        if key.partition(".")[0] not in hidden and not key.endswith(".name"):
            others = [
                f"{_text(own)} for {choice}" for choice, own in by_choice.get(key, []) if value not in (own, [own])
            ]
            lines.append(f"  {key}={_text(value)}" + (f"  (but {', '.join(others)})" if others else ""))
    return "\n".join(lines)


def _hidden(command: str) -> tuple[str, ...]:
    if command == "export":
        return tuple(name for name in vars(Config()) if name not in ("run", "output"))
    return (_TRAINING if command == "predict" else _PREDICTING) + (() if command == "compare" else ("compare",))


def unused(command: str, typed: Collection[str]) -> list[str]:
    """Those of the keys that the command takes no notice of."""
    # A run keeps predict.preprocess for its later use, and `predict` can build a model of the user's own.
    used = ["predict.preprocess", *(key for key in typed if key.startswith("model.") and "model._target_" in typed)]
    return [key for key in typed if key.partition(".")[0] in _hidden(command) and key not in used]


def _defaults_by_choice() -> dict[str, list[tuple[str, Any]]]:
    """What each group's config files set, by key."""
    found: dict[str, list[tuple[str, Any]]] = {}
    for group in compose.GROUPS:
        for name in compose.options_in(group, compose.CONF):
            values: Any = OmegaConf.to_container(OmegaConf.load(compose.CONF / group / f"{name}.yaml"))
            for key, value in values.items():
                found.setdefault(f"{group}.{key}", []).append((f"{group}={name}", value))
    return found


def _text(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_text, value))}]"
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
