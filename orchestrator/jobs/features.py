"""`model.backbone`: a data set's images as a frozen model's features, which are computed once and kept."""

import hashlib
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from orchestrator.base.files import cache_folder
from orchestrator.data import pixels
from orchestrator.data.folders import Batches, Reading
from orchestrator.data.rows import Data, DatasetInfo, Rows
from orchestrator.errors import InputError, StorageError
from orchestrator.jobs.config import Config
from orchestrator.models.pretrained import Backbone
from orchestrator.tracking import hardware

FOLDER = "backbone"  # in a run's, with a copy of the model, so that the run needs no hub
_BATCH = 16
_LOCK_SECONDS = 60
_SCHEMA = "CREATE TABLE IF NOT EXISTS features (image BLOB PRIMARY KEY, vector BLOB)"


def backbone_of(config: Config) -> Backbone:
    """A resumed run goes on with its own copy."""
    kept = Path(config.resume or "").expanduser() / FOLDER
    given = Path(str(config.model.backbone)).expanduser()
    folder = kept if config.resume and kept.is_dir() else given
    if not folder.is_dir():
        return _loaded(str(config.model.backbone), tuple(config.data.image_size), ())
    stamps = tuple(file.stat().st_mtime_ns for file in sorted(folder.iterdir()))
    return _loaded(str(folder.resolve()), tuple(config.data.image_size), stamps)


@lru_cache(1)  # for the folds of one command
def _loaded(name: str, size: tuple[int, ...], stamps: tuple[int, ...]) -> Backbone:
    return Backbone(name, size, "data.image_size")


def keep_backbone(config: Config, run: Path) -> None:
    if config.model.backbone and not (run / FOLDER).is_dir():
        unfinished = run / f".{FOLDER}"
        try:
            backbone_of(config).save(unfinished)
            unfinished.rename(run / FOLDER)
        except Exception as error:  # safetensors has an error of its own for a full disk
            raise StorageError(f"Could not write {run / FOLDER}: {error}. Free some space.") from error
        finally:
            shutil.rmtree(unfinished, ignore_errors=True)


def as_features(config: Config, data: Data, stored: DatasetInfo | None) -> Data:
    """`data` has image files, or tensors in [0, 1]. A resumed run gives its `stored` facts."""
    backbone, notes, splits = backbone_of(config), list(data.notes), data.splits
    images = {
        name: rows.source.files if rows.tensors is None else rows.tensors[0].numpy() for name, rows in splits.items()
    }
    levels = data.facts.levels
    scale = str(levels or "").encode()
    keys = {name: [hashlib.sha256(_content(image) + scale).digest() for image in own] for name, own in images.items()}
    by_key = {key: image for name in splits for key, image in zip(keys[name], images[name])}
    with _store(backbone, notes) as store:
        known = _features(backbone, by_key, store, config.data.workers, levels, notes)
    seen = np.stack([known[key] for key in sorted(keys["train"])])
    center = seen.mean(0, np.float64).astype(np.float32)
    scaling: dict[str, Any] = {"center": center.tolist(), "scale": float((seen - center).std()) or 1.0}
    scaling = scaling if stored is None or stored.backbone is None else stored.backbone
    made: dict[str, Any] = {}
    for name, rows in splits.items():
        x = torch.from_numpy(np.stack([known[key] for key in keys[name]])) - torch.tensor(scaling["center"])
        columns = rows.source.columns if rows.tensors is None else rows.tensors[1:]
        digest = hashlib.sha256(b"".join([*keys[name], *(column.numpy().tobytes() for column in columns)]))
        made[name] = Rows(TensorDataset(x / scaling["scale"], *columns), digest.hexdigest())
    return replace(data, **made, facts=replace(data.facts, shape=[len(center)], backbone=scaling), notes=notes)


def rescaled_features(x: Tensor, source: DatasetInfo, to: DatasetInfo) -> Tensor:
    """Features that were standardised as in `source`, as if they had been standardised as in `to`."""
    if source.backbone is None or to.backbone is None or source.backbone == to.backbone:
        return x
    shift = x.new_tensor(source.backbone["center"]) - x.new_tensor(to.backbone["center"])
    return (x * source.backbone["scale"] + shift) / to.backbone["scale"]


def _content(image: Path | np.ndarray) -> bytes:
    if not isinstance(image, Path):
        return f"{torch.Size(image.shape)}".encode() + image.tobytes()
    try:
        return image.read_bytes()
    except OSError as error:
        raise InputError(f"Could not read the image {image}: {error.strerror}. Move it out of the folder.") from error


@contextmanager
def _store(backbone: Backbone, notes: list[str]) -> Iterator[sqlite3.Connection]:
    """The features that this backbone has given so far, by the digest of each image's content."""
    try:
        path = cache_folder() / "features" / f"{backbone.digest().hex()[:32]}.sqlite"
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        store = sqlite3.connect(path, timeout=_LOCK_SECONDS)
        store.execute(_SCHEMA)
    except (OSError, RuntimeError, sqlite3.Error) as error:
        notes.append(
            f"The features are not kept, as the cache cannot be used ({error}). Set XDG_CACHE_HOME to a folder."
        )
        store = sqlite3.connect(":memory:")
        store.execute(_SCHEMA)
    try:
        with closing(store):
            yield store
    except sqlite3.Error as error:
        raise StorageError(f"Could not use the features in {path}: {error}. Delete it, or free some space.") from error


def _features(
    backbone: Backbone,
    images: dict[bytes, Any],
    store: sqlite3.Connection,
    workers: int,
    levels: pixels.Levels,
    notes: list[str],
) -> dict[bytes, np.ndarray]:
    rows = (store.execute("SELECT vector FROM features WHERE image = ?", (key,)).fetchone() for key in images)
    known = {key: np.frombuffer(row[0], np.float32) for key, row in zip(images, rows) if row}
    new = [key for key in images if key not in known]
    notes.append(f"Features: {backbone.description}; {len(new):,} computed, {len(known):,} from the cache.")
    if not new:
        return known
    from orchestrator.tracking import console  # which `orc.load` does not need

    reading = Reading([], on_white=True, processor=backbone.processor, resizes_arrays=True, levels=levels)
    batches = Batches([images[key] for key in new], _BATCH, reading, workers)
    device = hardware.usable_device(console.say)
    backbone.to(device)
    try:
        for n, (batch,) in enumerate(console.counted(batches, len(batches), "features")):
            keys = new[n * _BATCH : (n + 1) * _BATCH]
            with torch.no_grad():
                known.update(zip(keys, backbone(batch.to(device)).cpu().numpy()))
            with store:  # so that an interrupted command keeps what it has done
                store.executemany("REPLACE INTO features VALUES (?, ?)", [(key, known[key].tobytes()) for key in keys])
    finally:
        backbone.cpu()
    return known
