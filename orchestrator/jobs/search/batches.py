"""A pack's batches. Each member gets the rows that `train` would give it with its fold and its seed."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from orchestrator.data.rows import Data, Rows, read_ahead
from orchestrator.jobs.config import Config
from orchestrator.jobs.training.batches import Order, resident, to_device


class TrialBatches:
    """If the members share a fold and a seed, a batch's tensors are B x ...; if not, they are M x B x ...

    `folds` are those in the pack, which all have the same sizes, and `sources` has each member's fold and seed.
    Rows that are tensors stay on the device, and a step is given only their numbers.
    """

    def __init__(
        self, folds: dict[int, Data], sources: Sequence[tuple[int, int]], config: Config, device: torch.device
    ) -> None:
        self.shared = len(set(sources)) == 1
        self._sources = sources[:1] if self.shared else sources
        self._train = {fold: data.train for fold, data in folds.items()}
        self._validation = {fold: data.validation for fold, data in folds.items() if data.validation is not None}
        self._size, self._loaders, self._device = config.train.batch_size, config.data.workers, device
        first = folds[sources[0][0]]
        self.rows, self._augment = len(first.train), first.augment
        self._orders = {seed: Order(self.rows, self._size, seed) for _, seed in sources}
        self.per_epoch = self._orders[sources[0][1]].per_epoch
        self._tensors = resident(_end_to_end(list(self._train.values())), device)
        self.resident = self._tensors is not None

    def of_epoch(self, epoch: int) -> Iterator[list[Any]]:
        """The arguments of each step, for `gather`."""
        steps = range(epoch * self.per_epoch, (epoch + 1) * self.per_epoch)
        for step, rows in zip(steps, self._read(steps) if self._tensors is None else self._numbers(steps)):
            yield [self._moves(step), *rows]

    def _read(self, steps: range) -> Iterator[list[Any]]:
        for taken in read_ahead(partial(_take, self._train, self._orders, set(self._sources)), steps, self._loaders):
            yield self._for_members([taken[source] for source in self._sources])

    def _numbers(self, steps: range) -> Iterator[list[Any]]:
        shuffled = {seed: torch.cat([order[step][0] for step in steps]) for seed, order in self._orders.items()}
        starts = {fold: n * self.rows for n, fold in enumerate(self._train)}
        numbers = torch.stack([shuffled[seed] + starts[fold] for fold, seed in self._sources]).to(self._device)
        for part in numbers.tensor_split([n * self._size for n in range(1, self.per_epoch)], 1):
            yield [part[0] if self.shared else part.contiguous()]

    def _moves(self, step: int) -> Tensor | None:
        if self._augment is None:
            return None
        batches = [self._orders[seed][step] for _, seed in self._sources]
        return to_device(torch.cat([self._augment.draw(len(rows), seed) for rows, seed in batches]), self._device)

    def gather(self, moves: Tensor | None, *rows: Any) -> list[Any]:
        """A step's inputs, and then its target. `rows` are those themselves, or their numbers."""
        batch = list(rows)
        if self._tensors is not None:
            (numbers,) = rows
            batch = [tensor.index_select(0, numbers.flatten()).unflatten(0, numbers.shape) for tensor in self._tensors]
        if self._augment is not None and moves is not None:
            batch[0] = self._augment.apply(batch[0].flatten(0, -4), moves).view(batch[0].shape)
        return batch

    def validation(self) -> Iterator[tuple[list[Any], dict[int, Tensor]]]:
        """For each batch, the container's inputs and each fold's target."""
        for batches in zip(*(rows.batches(4 * self._size) for rows in self._validation.values())):
            by_fold = dict(zip(self._validation, batches))
            inputs = self._for_members([by_fold[fold][:-1] for fold, _ in self._sources])
            yield inputs, {fold: batch[-1] for fold, batch in by_fold.items()}

    def _for_members(self, batches: list[list[Any]]) -> list[Any]:
        if self.shared:
            return to_device(batches[0], self._device)
        stacked = [torch.stack(parts) if isinstance(parts[0], Tensor) else list(parts) for parts in zip(*batches)]
        return to_device(stacked, self._device)


def _take(
    train: dict[int, Rows], orders: dict[int, Order], sources: set[tuple[int, int]], step: int
) -> dict[tuple[int, int], list[Any]]:
    return {(fold, seed): train[fold].take(*orders[seed][step]) for fold, seed in sources}


def _end_to_end(folds: Sequence[Rows]) -> Rows:
    if len(folds) == 1:
        return folds[0]
    return Rows(TensorDataset(*map(torch.cat, zip(*(rows.tensors or () for rows in folds)))))
