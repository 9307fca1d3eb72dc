"""A data set as the training loop sees it: rows of `(*inputs, target)`, in three splits.

Items that are slow to make are read ahead in other processes.
"""

import hashlib
import itertools
import multiprocessing
import signal
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

from orchestrator.base import trees
from orchestrator.base.randomness import RandomState
from orchestrator.data.augment import Augment
from orchestrator.data.config import DataConfig
from orchestrator.errors import InputError

_CHUNK = 1 << 16
_SCAN_ROWS = 32

_BATCH_SECONDS = 600  # for one batch


parsed_tables: dict[Any, Any] = {}  # table.py's latest, until training begins


class Rows:
    def __init__(self, source: Any, digest: str | None = None, collate: Callable[..., Any] = default_collate) -> None:
        """`digest` identifies rows that were computed, and might be rounded otherwise the next time."""
        self._digest, self._collate = digest, collate
        if type(source) is Subset and type(source.dataset) is TensorDataset:
            source = TensorDataset(*(tensor[list(source.indices)] for tensor in source.dataset.tensors))
        if not hasattr(source, "__len__") or not hasattr(source, "__getitem__"):
            raise InputError(f"A data set needs __len__ and __getitem__, which this {type(source).__name__} lacks.")
        self.source = source
        self.tensors: Sequence[Tensor] | None = source.tensors if type(source) is TensorDataset else None

    def __len__(self) -> int:
        return len(self.source)

    def take(self, indices: Tensor, seed: int = 0) -> list[Any]:
        if self.tensors is not None:
            return [tensor.index_select(0, indices) for tensor in self.tensors]
        # A data set may augment at random. Its draws must not depend on what dropout drew in this process.
        state = RandomState()
        RandomState.seed(seed)
        try:
            items = [self.source[i] for i in indices.tolist()]
        finally:
            state.restore()
        if not isinstance(items[0], tuple | list) or len(items[0]) < 2:
            raise InputError(f"A data set's item must be a tuple (*inputs, target), not a {type(items[0]).__name__}.")
        return list(self._collate(items))

    def batches(self, size: int, workers: int = 0) -> Iterator[list[Any]]:
        """All rows in order, read by `workers` loader processes unless they are tensors already."""
        starts = range(0, len(self), size)
        return read_ahead(partial(self.run_of, size), starts, 0 if self.tensors else workers)

    def run_of(self, count: int, start: int = 0) -> list[Any]:
        """Up to `count` rows in order."""
        return self.take(torch.arange(start, min(start + count, len(self))))

    def targets(self, workers: int = 0) -> Tensor:
        if self.tensors:
            return self.tensors[-1]
        # Copies, because a loader's tensor keeps a file open for as long as it lives.
        return torch.cat([batch[-1].clone() for batch in self.batches(_SCAN_ROWS, workers)])

    def subset(self, indices: np.ndarray) -> "Rows | None":
        return Rows(Subset(self.source, indices.tolist()), collate=self._collate) if len(indices) else None

    def digest(self) -> str:
        """Of all rows if they are tensors, else of the first few."""
        return f"{len(self)} rows, sha256 {(self._digest or _hashed([self.tensors or self.run_of(16)]))[:16]}"

    def whole_digest(self, workers: int) -> str:
        """Reads every row. Text counts too."""
        return _hashed(self.batches(_SCAN_ROWS, workers), with_text=True)[:16]

    def in_float32(self) -> "Rows":
        if self.tensors:
            return Rows(TensorDataset(*map(_single, self.tensors)))
        return Rows(self.source, collate=lambda items: trees.map_tensors(_single, default_collate(items)))


def _single(x: Tensor) -> Tensor:
    return x.float() if x.dtype == torch.float64 else x


def _hashed(batches: Iterable[Any], with_text: bool = False) -> str:
    digest = hashlib.sha256()
    for batch in batches:
        for leaf in trees.flatten(batch)[0]:
            if isinstance(leaf, Tensor):
                for part in leaf.detach().split(_CHUNK):
                    digest.update(part.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
            elif with_text and isinstance(leaf, str):
                digest.update(ascii(leaf).encode())
    return digest.hexdigest()


@dataclass(frozen=True)
class DatasetInfo:
    """What a model needs to know of its data, and a prediction of its units. Stored with the run."""

    task: str
    outputs: int  # classes, or values to predict
    shape: list[int]  # of one row of the first input
    labels: list[str] | None = None  # if the second input is a label
    classes: list[str] | None = None
    center: Any = 0.0  # the target was standardised with these: numbers, or lists for a table's several targets
    scale: Any = 1.0
    table: dict[str, Any] | None = None
    backbone: dict[str, Any] | None = None  # the "center" and "scale" with which its features were standardised
    class_weights: list[float] | None = None
    levels: list[float] | None = None  # the values of black and white in images of more than 8 bits

    def units(self, like: Tensor) -> tuple[Any, Any]:
        """`center` and `scale`, to compute with `like`, whose last axis is over the targets."""
        if isinstance(self.scale, list):
            return like.new_tensor(self.center), like.new_tensor(self.scale)
        return self.center, self.scale

    @property
    def target_names(self) -> list[str]:
        """Of a table's several targets. Else there are none."""
        return (self.table or {}).get("targets", [])

    @property
    def embedded(self) -> dict[int, int]:
        """A table's inputs that hold a category's number, each with its count of categories."""
        learnt = self.table["features"] if self.table else []
        starts = itertools.accumulate(map(width, learnt), initial=0)
        return {at: len(feature["categories"]) for at, feature in zip(starts, learnt) if "embedded" in feature}


def width(feature: dict[str, Any]) -> int:
    """How many inputs one of a table's features is."""
    return len(feature["categories"]) if "categories" in feature and "embedded" not in feature else 1


@dataclass(frozen=True)
class Data:
    train: Rows
    validation: Rows | None
    test: Rows | None
    facts: DatasetInfo
    notes: list[str] = field(default_factory=list)
    augment: Augment | None = None  # for the training rows

    @property
    def splits(self) -> dict[str, Rows]:
        """Those that it has."""
        return {name: rows for name, rows in vars(self).items() if isinstance(rows, Rows)}


def input_summary(rows: Rows) -> list[dict[str, Any]] | None:
    """Each input's type, shape and spread in the first rows, for prediction to check its own against."""
    inputs = rows.run_of(256 if rows.tensors else 32)[:-1]
    if not all(isinstance(x, Tensor) and not x.is_complex() for x in inputs):
        return None
    return [{"dtype": str(x.dtype).removeprefix("torch."), "shape": list(x.shape[1:])} | moments(x) for x in inputs]


def moments(x: Tensor) -> dict[str, float]:
    values = x.double().nan_to_num(0, 0, 0)
    return {"mean": values.mean().item(), "std": values.std(correction=0).item()}


def split(
    count: int, config: DataConfig, repeat: int, with_test: bool, classes: np.ndarray | None = None
) -> list[np.ndarray]:
    """Row numbers for training, validation and test. Repeat k uses the generator's k-th permutation.

    With `config.folds`, `repeat` is the fold that validates, and every fold has the same test rows. Folds are
    stratified by `classes`, a code for each row.
    """
    generator = np.random.RandomState(config.split_seed)
    for _ in range(1 if config.folds > 1 else repeat + 1):
        order = generator.permutation(count)
    known = round((1 - config.test_fraction) * count) if with_test else count
    if config.folds > 1:
        if known < max(config.folds, 4):
            raise InputError(f"{known} rows are too few for data.folds={config.folds}. Add rows, or lower data.folds.")
        # The rows are dealt out like cards, class after class.
        rows, validating = order[:known], np.zeros(known, bool)
        dealt = np.arange(known) if classes is None else np.argsort(classes[rows], kind="stable")
        validating[dealt[repeat :: config.folds]] = True
        return [rows[~validating], rows[validating], order[known:]]
    train = known - (max(1, round(config.validation_fraction * known)) if config.validation_fraction else 0)
    if train < 2:
        raise InputError(
            f"Of {count} rows, {max(train, 0)} would be left to train on. Add rows, or lower the fractions."
        )
    return np.split(order, [train, known])


def from_datasets(made: Any, config: DataConfig, repeat: int, labels: list[str] | None = None) -> Data:
    """From one data set, which is split here, or from (train, test), or from (train, validation, test)."""
    if not (isinstance(made, tuple) and len(made) in (2, 3) and not isinstance(made[0], Tensor)):
        made = (made,)
    rows, *held_out = map(Rows, made)
    given = dict(zip(("test", "validation"), reversed(held_out)))
    if not len(rows):
        raise InputError("The data set has no rows to train on. Check the arguments that it was given.")
    if "validation" in given and (config.validation_fraction or config.folds > 1):
        raise InputError(
            "This data comes with its own validation rows. Leave out data.validation_fraction and data.folds."
        )
    *inputs, target = rows.tensors or rows.run_of(16)
    if not inputs or not isinstance(target, Tensor):
        raise InputError("A data set's item must be (*inputs, target), with a number or a tensor as the target.")
    shape = list(inputs[0].shape[1:]) if isinstance(inputs[0], Tensor) else []
    if config.task == "regression" or (config.task == "auto" and target.is_floating_point()):
        facts, classes = DatasetInfo("regression", target[0].numel(), shape, labels), None
    else:
        targets = rows.targets(config.workers)
        facts = DatasetInfo("classification", int(targets.max()) + 1, shape, labels)
        names = getattr(rows.source, "classes", None)  # where an ImageFolder has them
        if isinstance(names, list) and len(set(map(str, names))) == len(names) == facts.outputs:
            facts = replace(facts, classes=list(map(str, names)))
        classes = targets.cpu().numpy() if targets.dim() == 1 else None
    parts = split(len(rows), config, repeat, not given, classes)
    train, validation, test = (rows if len(part) == len(rows) else rows.subset(part) for part in parts)
    assert train is not None
    return Data(train, given.get("validation") or validation, given.get("test") or test, facts)


class _Calls:
    def __init__(self, read: Callable[[Any], Any]) -> None:
        self._read = read

    def __getstate__(self) -> bytes:
        """Where processes are not forked, as on macOS and from Python 3.14, pickle alone could not send a closure."""
        return cloudpickle.dumps(self._read)

    def __setstate__(self, state: bytes) -> None:
        self._read = cloudpickle.loads(state)

    def __call__(self, key: Any) -> Any:
        try:
            return self._read(key)
        except InputError as error:  # DataLoader would put a traceback into its message
            return error


def _ignore_signals(_: int) -> None:
    """Ctrl-C and a scheduler's SIGTERM reach every process, and the run needs its loaders until it has a checkpoint."""
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)


def read_ahead(read: Callable[[Any], Any], keys: Any, workers: int, pin: bool = False) -> Generator[Any, None, None]:
    """`read(key)` for each key, in order, from `workers` processes, or from this one if that is 0."""
    if not workers or len(keys) < 2:
        yield from map(read, keys)
        return
    others = set(multiprocessing.active_children())
    with warnings.catch_warnings():
        # More loaders than cores is right for a data set that waits on a disk or a network.
        warnings.filterwarnings("ignore", "This DataLoader will create")
        loader: DataLoader = DataLoader(
            keys,
            batch_size=None,
            num_workers=min(workers, len(keys)),
            collate_fn=_Calls(read),
            pin_memory=pin,
            timeout=_BATCH_SECONDS,
            worker_init_fn=_ignore_signals,
            generator=torch.Generator(),  # or it draws from the global one, which dropout uses
        )
        batches = iter(loader)
    started = set(multiprocessing.active_children()) - others
    try:
        for batch in batches:
            if isinstance(batch, InputError):
                raise batch
            yield batch
    except RuntimeError as error:
        if not str(error).startswith("DataLoader"):
            raise
        raise InputError(
            f"A loader process failed ({error}). If memory or /dev/shm ran out, lower data.workers; "
            "data.workers=0 reads in the run's own process."
        ) from error
    finally:
        del batches  # this asks the processes to end, and waits a few seconds for each
        for process in started:
            process.kill()
