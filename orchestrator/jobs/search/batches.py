"""A pack's batches. Each member gets the rows that `train` would give it with its seed."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from orchestrator.data.rows import Rows
from orchestrator.jobs.training.batches import resident, steps_per_epoch, to_device
from orchestrator.models.embedding import PiecewiseLinear

_MOST_EMBEDDED = 1 << 28  # values. A larger table is embedded a batch at a time.


class Batches:
    """If the members share a seed, a batch's tensors are B x ...; if not, they are M x B x ...

    Rows that are tensors stay on the device, and a step is given only their numbers.
    """

    def __init__(
        self, rows: Rows, seeds: Sequence[int], size: int, embedding: PiecewiseLinear | None, device: torch.device
    ) -> None:
        self.shared = len(set(seeds)) == 1
        self.per_epoch = steps_per_epoch(len(rows), size)
        self._rows, self._size, self._device = rows, size, device
        self._seeds = seeds[:1] if self.shared else seeds
        self._embedding = None if embedding is None else embedding.to(device)
        self._tensors = resident(rows, device)
        self._embedded = False
        if self._tensors and self._embedding and len(rows) * self._embedding.width <= _MOST_EMBEDDED:
            self._tensors[0], self._embedded = self._embedding(self._tensors[0]), True

    def of_epoch(self, epoch: int) -> Iterator[list[Any]]:
        """The arguments of each step, for `gather`."""
        orders = [np.random.default_rng([seed, epoch]).permutation(len(self._rows)) for seed in self._seeds]
        order = torch.from_numpy(np.stack(orders))
        order = order if self._tensors is None else order.to(self._device)
        for n, numbers in enumerate(order.tensor_split([n * self._size for n in range(1, self.per_epoch)], 1)):
            if self._tensors is not None:
                yield [numbers[0] if self.shared else numbers.contiguous()]
                continue
            step = epoch * self.per_epoch + n
            taken = [self._rows.take(own, seed * 1_000_003 + step) for own, seed in zip(numbers, self._seeds)]
            yield to_device(taken[0] if self.shared else [_stacked(parts) for parts in zip(*taken)], self._device)

    def gather(self, *arguments: Any) -> list[Any]:
        """A step's inputs, and then its target."""
        batch = list(arguments)
        if self._tensors is not None:
            (numbers,) = arguments
            batch = [tensor.index_select(0, numbers.flatten()).unflatten(0, numbers.shape) for tensor in self._tensors]
        if self._embedding is not None and not self._embedded:
            batch[0] = self._embedding(batch[0])
        return batch

    def for_all_members(self, inputs: Sequence[Any]) -> list[Any]:
        """Validation inputs, which the members always share, in the form that the container takes."""
        inputs = to_device(list(inputs), self._device)
        if self._embedding is not None:
            inputs[0] = self._embedding(inputs[0])
        if self.shared:
            return inputs
        count = len(self._seeds)
        return [x.expand(count, *x.shape) if isinstance(x, Tensor) else [x] * count for x in inputs]


def _stacked(parts: Sequence[Any]) -> Any:
    return torch.stack(list(parts)) if isinstance(parts[0], Tensor) else list(parts)
