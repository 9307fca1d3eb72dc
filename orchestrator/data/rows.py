"""A data set as the training loop sees it: rows of `(*inputs, target)`, in three splits."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset, default_collate

from orchestrator import trees
from orchestrator.data.config import DataConfig
from orchestrator.errors import InputError
from orchestrator.randomness import RandomState

_CHUNK = 1 << 16


class Rows:
    def __init__(self, source: Any) -> None:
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
        return list(default_collate(items))

    def batches(self, size: int) -> Iterator[list[Any]]:
        return map(self.take, torch.arange(len(self)).split(size))

    def subset(self, indices: np.ndarray) -> "Rows | None":
        return Rows(Subset(self.source, indices.tolist())) if len(indices) else None

    def digest(self) -> str:
        """Of all rows if they are tensors, else of the first few."""
        digest = hashlib.sha256()
        for tensor in self.tensors or trees.tensors(self.take(torch.arange(min(len(self), 16)))):
            for part in tensor.detach().split(_CHUNK):
                digest.update(part.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        return f"{len(self)} rows, sha256 {digest.hexdigest()[:16]}"


@dataclass(frozen=True)
class DatasetInfo:
    """What a model needs to know of its data, and a prediction of its units. Stored with the run."""

    task: str
    outputs: int  # classes, or values to predict
    shape: list[int]  # of one row of the first input
    labels: list[str] | None = None  # if the second input is a label
    classes: list[str] | None = None
    center: float = 0.0  # the target was standardised with these
    scale: float = 1.0
    table: dict[str, Any] | None = None


@dataclass(frozen=True)
class Data:
    train: Rows
    validation: Rows | None
    test: Rows | None
    facts: DatasetInfo
    notes: list[str] = field(default_factory=list)


def split(count: int, config: DataConfig, repeat: int, with_test: bool) -> list[np.ndarray]:
    """Row numbers for training, validation and test. Repeat k uses the generator's k-th permutation."""
    generator = np.random.RandomState(config.split_seed)
    for _ in range(repeat + 1):
        order = generator.permutation(count)
    known = round((1 - config.test_fraction) * count) if with_test else count
    train = known - (max(1, round(config.validation_fraction * known)) if config.validation_fraction else 0)
    if train < 2:
        raise InputError(
            f"Of {count} rows, {max(train, 0)} would be left to train on. Add rows, or lower the fractions."
        )
    return np.split(order, [train, known])


def from_datasets(made: Any, config: DataConfig, repeat: int, labels: list[str] | None = None) -> Data:
    """From one data set, which is split here, or from (train, test)."""
    pair = isinstance(made, tuple) and len(made) == 2 and not isinstance(made[0], Tensor)
    rows, test = map(Rows, made) if pair else (Rows(made), None)
    parts = split(len(rows), config, repeat, with_test=not pair)
    train, validation, held_out = (rows if len(part) == len(rows) else rows.subset(part) for part in parts)
    assert train is not None
    *inputs, target = train.tensors or train.take(torch.arange(min(len(train), 256)))
    if not inputs or not isinstance(target, Tensor):
        raise InputError("A data set's item must be (*inputs, target), with a number or a tensor as the target.")
    shape = list(inputs[0].shape[1:]) if isinstance(inputs[0], Tensor) else []
    if config.task == "regression" or (config.task == "auto" and target.is_floating_point()):
        facts = DatasetInfo("regression", target[0].numel(), shape, labels)
    else:
        targets = [rows.tensors[-1]] if rows.tensors else [batch[-1] for batch in rows.batches(1024)]
        facts = DatasetInfo("classification", int(max(part.max() for part in targets)) + 1, shape, labels)
    return Data(train, validation, test or held_out, facts)
