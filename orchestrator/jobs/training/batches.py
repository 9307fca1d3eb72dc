"""Which rows each step trains on, and how they reach the device."""

import time
from collections.abc import Generator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from orchestrator.base import trees
from orchestrator.data.augment import Augment
from orchestrator.data.rows import Rows, read_ahead

Source = tuple[int, int]  # a fold, and the seed that shuffles its rows

_RESIDENT_SHARE = 0.25  # of a GPU's free memory; the rest is for activations and optimiser state


def steps_per_epoch(rows: int, batch_size: int) -> int:
    """A last batch of one row would make BatchNorm raise, so that row joins the batch before it."""
    return max(1, -(-rows // batch_size) - (rows % batch_size == 1))


class Order:
    """The rows of each step, from the folds' training rows, which are equally many.

    `train` has one source. In a search each member has its own, and gets the rows that `train` would give it.
    A batch depends on the seed and the step alone. So a checkpoint needs no data position, and a loader process can
    work ahead without changing what is trained on.
    """

    def __init__(self, folds: Mapping[int, Rows], sources: Sequence[Source], batch_size: int) -> None:
        self.shared = len(set(sources)) == 1  # then a batch's tensors are B x ..., and otherwise M x B x ...
        self.folds, self.sources, self._size = folds, sources[:1] if self.shared else sources, batch_size
        self.rows = len(folds[sources[0][0]])
        self.per_epoch = steps_per_epoch(self.rows, batch_size)
        self._epoch = -1

    def alike_from(self, step: int) -> tuple[int, int]:
        """How many batches of this epoch, from `step` on, have the same size; and that size."""
        position = step % self.per_epoch
        whole = self.per_epoch - (self.rows != self.per_epoch * self._size)
        return (whole - position, self._size) if position < whole else (1, self.rows - position * self._size)

    def numbers(self, step: int, count: int = 1) -> Tensor:
        """Steps x sources x B row numbers, for `count` steps that are alike."""
        epoch, position = divmod(step, self.per_epoch)
        if epoch != self._epoch:
            seeds = {seed for _, seed in self.sources}
            by_seed = {seed: np.random.default_rng([seed, epoch]).permutation(self.rows) for seed in seeds}
            self._epoch, self._shuffled = epoch, np.stack([by_seed[seed] for _, seed in self.sources])
        start, size = position * self._size, self.alike_from(step)[1]
        numbers = self._shuffled[:, start : start + count * size].reshape(-1, count, size)
        return torch.from_numpy(numbers.swapaxes(0, 1).copy())

    def read(self, step: int) -> list[Any]:
        """The batch's inputs, and then its target."""
        numbers = dict(zip(self.sources, self.numbers(step)[0]))
        taken = {
            (fold, seed): self.folds[fold].take(own, _seed_of(seed, step)) for (fold, seed), own in numbers.items()
        }
        return self.for_members([taken[source] for source in self.sources])

    def for_members(self, batches: list[list[Any]]) -> list[Any]:
        """One batch from those of the sources."""
        if self.shared:
            return batches[0]
        return [torch.stack(parts) if isinstance(parts[0], Tensor) else list(parts) for parts in zip(*batches)]


def _seed_of(seed: int, step: int) -> int:
    """For a batch's own randomness."""
    return seed * 1_000_003 + step


class Batches:
    """An Order's batches on a device, as the arguments of a scan.

    Rows that fit on the device stay there, and the step picks its batch from them, so that only row numbers travel.
    Other rows come one batch at a time, from `loaders` processes that read ahead up to the step `last`.
    """

    def __init__(self, order: Order, augment: Augment | None, device: torch.device, loaders: int, last: int) -> None:
        self._order, self._augment, self._device, self._loaders, self._last = order, augment, device, loaders, last
        self._resident = _resident(list(order.folds.values()), device)
        self._starts = torch.tensor([[order.rows * list(order.folds).index(fold)] for fold, _ in order.sources])
        self._loaded: Generator[Any, None, None] | None = None
        self.waited = 0.0  # seconds, for rows to be read

    def arguments(self, first: int, count: int) -> list[Any]:
        """For `gather`, with an axis of steps in front. They are for `count` steps that are alike, or for only one."""
        order, rows, moves = self._order, [], None
        if self._resident is None:
            count, rows = 1, trees.map_tensors(lambda tensor: tensor[None], self._read(first))
        numbers = order.numbers(first, count) + self._starts
        if self._augment is not None:
            seeds = [_seed_of(seed, step) for step in range(first, first + count) for _, seed in order.sources]
            moves = torch.cat([self._augment.draw(numbers.shape[-1], seed) for seed in seeds]).view(count, -1, 3)
        return to_device([numbers[:, 0] if order.shared else numbers, moves, *rows], self._device)

    def _read(self, step: int) -> list[Any]:
        began, steps = time.perf_counter(), range(step, self._last)
        self._loaded = self._loaded or read_ahead(self._order.read, steps, self._loaders, self._device.type == "cuda")
        rows = next(self._loaded)
        self.waited += time.perf_counter() - began
        return rows

    def gather(self, numbers: Tensor, moves: Tensor | None, *rows: Any) -> list[Any]:
        """One step's inputs, and then its target."""
        batch = list(rows)
        for tensor in self._resident or ():
            batch.append(tensor.index_select(0, numbers.flatten()).unflatten(0, numbers.shape))
        if self._augment is not None and moves is not None:
            batch[0] = self._augment.apply(batch[0].flatten(0, -4), moves).view(batch[0].shape)
        return batch

    def close(self) -> None:
        if self._loaded is not None:
            self._loaded.close()


def bootstrap_draws(rows: int, members: int, seed: int) -> Tensor:
    """N x M: how often each member's bootstrap sample has each row."""
    generator = torch.Generator().manual_seed(seed)
    draws = [torch.randint(rows, (rows,), generator=generator).bincount(minlength=rows) for _ in range(members)]
    return torch.stack([own.to(torch.uint8) for own in draws], 1)


def _resident(folds: Sequence[Rows], device: torch.device) -> list[Tensor] | None:
    """All the folds' rows, end to end on `device`, if they are tensors and fit there."""
    if folds[0].tensors is None:
        return None
    columns = zip(*(rows.tensors or () for rows in folds))
    tensors = [torch.cat(parts) if len(folds) > 1 else parts[0] for parts in columns]
    if device.type == "cuda":
        free, _ = torch.cuda.mem_get_info(device)
        allowed = torch.cuda.get_per_process_memory_fraction(device) * free * _RESIDENT_SHARE
        if sum(tensor.nbytes for tensor in tensors) > allowed:
            return None
    return [tensor.to(device) for tensor in tensors]


def to_device(batch: Any, device: torch.device) -> Any:
    """The batch on `device`. From pinned memory the copy does not wait for the steps that are still running."""
    if device.type == "cpu":
        return batch

    def moved(tensor: Tensor) -> Tensor:
        source = tensor.pin_memory() if tensor.is_cpu else tensor
        return source.to(device, non_blocking=True)

    return trees.map_tensors(moved, batch)
