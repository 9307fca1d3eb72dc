"""A pack's batches. Each member gets the rows that `train` would give it with its fold and its seed."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from orchestrator.data.rows import Rows
from orchestrator.jobs.training.batches import Order, resident, to_device


class Batches:
    """If the members share a fold and a seed, a batch's tensors are B x ...; if not, they are M x B x ...

    `train` and `validation` have the rows of each fold in the pack, which all have the same sizes, and `sources` each
    member's fold and seed. Rows that are tensors stay on the device, and a step is given only their numbers.
    """

    def __init__(
        self,
        train: dict[int, Rows],
        validation: dict[int, Rows],
        sources: Sequence[tuple[int, int]],
        size: int,
        device: torch.device,
    ) -> None:
        self.shared = len(set(sources)) == 1
        self._sources = sources[:1] if self.shared else sources
        self._train, self._validation, self._size, self._device = train, validation, size, device
        self.rows = len(train[sources[0][0]])
        self._orders = {seed: Order(self.rows, size, seed) for _, seed in sources}
        self.per_epoch = self._orders[sources[0][1]].per_epoch
        self._tensors = resident(_end_to_end(list(train.values())), device)

    def of_epoch(self, epoch: int) -> Iterator[list[Any]]:
        """The arguments of each step, for `gather`."""
        steps = range(epoch * self.per_epoch, (epoch + 1) * self.per_epoch)
        if self._tensors is None:
            for step in steps:
                taken = {(k, seed): self._train[k].take(*self._orders[seed][step]) for k, seed in set(self._sources)}
                yield self._for_members([taken[source] for source in self._sources])
            return
        shuffled = {seed: torch.cat([order[step][0] for step in steps]) for seed, order in self._orders.items()}
        starts = {fold: n * self.rows for n, fold in enumerate(self._train)}
        numbers = torch.stack([shuffled[seed] + starts[fold] for fold, seed in self._sources]).to(self._device)
        for part in numbers.tensor_split([n * self._size for n in range(1, self.per_epoch)], 1):
            yield [part[0] if self.shared else part.contiguous()]

    def gather(self, *arguments: Any) -> list[Any]:
        """A step's inputs, and then its target."""
        if self._tensors is None:
            return list(arguments)
        (numbers,) = arguments
        return [tensor.index_select(0, numbers.flatten()).unflatten(0, numbers.shape) for tensor in self._tensors]

    def validation(self) -> Iterator[tuple[list[Any], dict[int, Tensor]]]:
        """For each batch, the container's inputs and each fold's target."""
        for batches in zip(*(rows.batches(2 * self._size) for rows in self._validation.values())):
            by_fold = dict(zip(self._validation, batches))
            inputs = self._for_members([by_fold[fold][:-1] for fold, _ in self._sources])
            yield inputs, {fold: batch[-1] for fold, batch in by_fold.items()}

    def _for_members(self, batches: list[list[Any]]) -> list[Any]:
        if self.shared:
            return to_device(batches[0], self._device)
        stacked = [torch.stack(parts) if isinstance(parts[0], Tensor) else list(parts) for parts in zip(*batches)]
        return to_device(stacked, self._device)


def _end_to_end(folds: Sequence[Rows]) -> Rows:
    if len(folds) == 1:
        return folds[0]
    return Rows(TensorDataset(*map(torch.cat, zip(*(rows.tensors or () for rows in folds)))))
