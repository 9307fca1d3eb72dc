"""The run folder: one run at a time, never overwritten, and resumed only with the same job."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from orchestrator.base.files import PARTIAL, locked
from orchestrator.errors import InputError, StorageError
from orchestrator.jobs.config import Config

FORMAT = 1
# What may differ between a run and its resumption.
_FREE = (
    *("placement.", "tracking.", "predict.", "compare.", "output", "resume", "run"),
    *("data.path", "data.test_path", "data.workers"),
    *("train.epochs", "train.checkpoint_every", "train.keep_checkpoints", "train.restarts"),
    *("train.independent", "train.capture", "train.compile"),
)


def read_record(folder: Path) -> dict[str, Any]:
    try:
        record = json.loads((folder / "run.json").read_text(encoding="utf-8"))
        version = record["format"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise StorageError(
            f"{folder} holds no readable run.json ({error}). Give the folder that a run printed."
        ) from error
    if not isinstance(version, int) or version > FORMAT:
        raise StorageError(
            f"{folder} has format {version}, and this release reads up to {FORMAT}. Upgrade orchestrator."
        )
    # Stored runs may have two options that had no effect.
    placement, compare = (record["config"].get(section, {}) for section in ("placement", "compare"))
    placement.pop("cuda_graphs", None)
    if placement.get("execution") == "streams":
        placement["execution"] = "auto"
    if "streams" in compare.get("executions", ()):
        compare["executions"] = [one for one in compare["executions"] if one != "streams"] or ["auto"]
    return record


def record_for(
    folder: Path, config: Config, identity: dict[str, Any], facts: dict[str, Any], repeat: int = 0
) -> dict[str, Any]:
    """The content of run.json. `identity` is what must be the same on resuming, beside the options."""
    if not config.resume:
        return {"identity": identity, "facts": facts, "repeat": repeat}
    record = read_record(folder)
    # Some stored runs have no digest of every row.
    comparable = {key: value for key, value in identity.items() if key in record["identity"] or "every row" not in key}
    require_same(folder, record["identity"], comparable)
    return record


def split_kind(config: Config) -> str:
    return "fold" if config.data.folds > 1 else "repeat"


def of_splits(config: Config, folder: Path) -> list[Path]:
    """The run folder of each fold or repeat."""
    return [folder / f"{split_kind(config)}-{n}" for n in range(max(config.data.folds, config.data.repeats))]


def require_unused(folder: Path) -> None:
    if any(
        (folder / name).exists()
        for name in ("run.json", "result.json", "model.safetensors", "checkpoints", "comparison.json")
    ):
        raise StorageError(
            f"{folder} already holds a run. Continue it with resume={folder}, or choose another output_dir."
        )


@contextmanager
def claimed(folder: Path, resuming: bool) -> Iterator[None]:
    with locked(folder):
        if not resuming:
            require_unused(folder)
        for leftover in (
            *folder.glob(f"{PARTIAL}*"),
            *folder.glob(f"checkpoints/{PARTIAL}*"),
            *folder.glob("checkpoints/.tmp*"),
        ):
            leftover.unlink()
        yield


def job_of(config: Config) -> dict[str, Any]:
    """The options that decide the result."""
    return {key: value for key, value in config.flat().items() if not key.startswith(_FREE)}


def require_same(folder: Path, then: dict[str, Any], now: dict[str, Any]) -> None:
    now = json.loads(json.dumps(now))
    differences = [
        f"{key}: was {then.get(key)}, now {now.get(key)}"
        for key in then | now
        # A module's extra state may change its shape as it trains.
        if then.get(key) != now.get(key) and not key.endswith("_extra_state")
    ]
    if differences:
        more = f"\n  and {len(differences) - 8} more" if len(differences) > 8 else ""
        listing = "\n  ".join(differences[:8])
        raise InputError(
            f"Cannot resume {folder}, because the job differs:\n  {listing}{more}\nUndo that, or start a new run."
        )
