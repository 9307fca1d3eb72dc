"""Which rows each step trains on, and how they reach the device."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from orchestrator.base import trees
from orchestrator.data.rows import Rows

Batch = tuple[Tensor, int]  # row numbers, and a seed for the data set's own randomness

_RESIDENT_SHARE = 0.25  # of a GPU's free memory; the rest is for activations and optimiser state


def steps_per_epoch(rows: int, batch_size: int) -> int:
    """A last batch of one row would make BatchNorm raise, so that row joins the batch before it."""
    return max(1, -(-rows // batch_size) - (rows % batch_size == 1))


class Order:
    """`order[step]` is that step's batch.

    It is a function of the seed and the step alone, so a checkpoint needs no data position, and a loader process can
    work ahead without changing what is trained on.
    """

    def __init__(self, rows: int, batch_size: int, seed: int) -> None:
        self._rows, self._seed = rows, seed
        self.per_epoch = steps_per_epoch(rows, batch_size)
        self.starts = [n * batch_size for n in range(1, self.per_epoch)]  # of all batches but the first
        self._epoch = -1
        self._batches: Sequence[Tensor] = ()

    def shuffled(self, epoch: int) -> Tensor:
        return torch.from_numpy(np.random.default_rng([self._seed, epoch]).permutation(self._rows))

    def __getitem__(self, step: int) -> Batch:
        epoch, position = divmod(step, self.per_epoch)
        if epoch != self._epoch:
            self._epoch, self._batches = epoch, self.shuffled(epoch).tensor_split(self.starts)
        return self._batches[position], self._seed * 1_000_003 + step


def bootstrap_draws(rows: int, members: int, seed: int) -> Tensor:
    """N x M: how often each member's bootstrap sample has each row."""
    generator = torch.Generator().manual_seed(seed)
    draws = [torch.randint(rows, (rows,), generator=generator).bincount(minlength=rows) for _ in range(members)]
    return torch.stack([own.to(torch.uint8) for own in draws], 1)


def resident(rows: Rows, device: torch.device) -> list[Tensor] | None:
    """All the rows on `device`, if they are tensors and fit there."""
    if rows.tensors is None:
        return None
    if device.type == "cuda":
        free, _ = torch.cuda.mem_get_info(device)
        allowed = torch.cuda.get_per_process_memory_fraction(device) * free * _RESIDENT_SHARE
        if sum(tensor.nbytes for tensor in rows.tensors) > allowed:
            return None
    return [tensor.to(device) for tensor in rows.tensors]


def to_device(batch: Any, device: torch.device) -> Any:
    """The batch on `device`. From pinned memory the copy does not wait for the steps that are still running."""
    if device.type == "cpu":
        return batch

    def moved(tensor: Tensor) -> Tensor:
        source = tensor.pin_memory() if tensor.is_cpu else tensor
        return source.to(device, non_blocking=True)

    return trees.map_tensors(moved, batch)
