"""Stepping the parameters that are in no stack, in a few calls however many they are.

Small ones are copied into one row, which is stepped as a stack's would be, and are copied back. They keep their own
memory, so nothing that points at them notices. A large one is a row by itself, and is stepped where it is.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate, compress, pairwise

import numpy as np
import torch
from torch import Tensor

from orchestrator.compat.tensors import foreach_copy_
from orchestrator.optim.flat import FlatState, FlatWeights
from orchestrator.storage.gradients import ALL, GRAD, Presence

_LARGE = {"cpu": 1 << 14, "cuda": 1 << 20}  # elements, from which two copies cost more than a call


def can_be_in_a_row(parameter: Tensor) -> bool:
    dense = parameter.layout == torch.strided and (parameter.grad is None or not parameter.grad.is_sparse)
    plain = type(parameter.data) is Tensor and parameter.device.type in _LARGE
    return dense and plain and parameter.is_floating_point() and parameter.numel() > 0


class Row:
    def __init__(self, entries: Sequence[tuple[int, Tensor]], make_state: Callable[..., FlatState]) -> None:
        """Each entry is a parameter with the number of its group."""
        self.parameters = parameters = [parameter for _, parameter in entries]
        offsets = [0, *accumulate(parameter.numel() for parameter in parameters)]

        def cells(flat: Tensor) -> list[Tensor]:
            return [flat[0, start:end].view(p.shape) for (start, end), p in zip(pairwise(offsets), parameters)]

        self._in_place = len(parameters) == 1 and parameters[0].is_contiguous()
        if self._in_place:
            weights = parameters[0].data.view(1, -1)
        else:
            weights, self._grads = (parameters[0].data.new_zeros(1, offsets[-1]) for _ in range(2))
            self._weight_cells, self._grad_cells = cells(weights), cells(self._grads)
        groups = np.array([[group for group, _ in entries]])
        self.state = make_state(FlatWeights(weights, offsets, parameters, cells), groups)

    def step(self) -> None:
        grads = list(map(GRAD, self.parameters))
        present = [grad is not None for grad in grads]
        if not any(present):
            return
        if self._in_place:
            self.state.step(grads[0].contiguous().view(1, -1), ALL)
            torch.autograd.graph.increment_version(self.parameters)
            return
        stepped, cells = list(compress(self.parameters, present)), list(compress(self._weight_cells, present))
        foreach_copy_([*cells, *compress(self._grad_cells, present)], [*stepped, *compress(grads, present)])
        self.state.step(self._grads, ALL if all(present) else Presence(np.array([present])))
        foreach_copy_(stepped, cells)


def in_rows(
    entries: Sequence[tuple[int, Tensor]], kind_of_group: Callable[[int], Hashable]
) -> list[list[tuple[int, Tensor]]]:
    rows = defaultdict(list)
    for group, parameter in entries:
        alone = parameter.numel() >= _LARGE[parameter.device.type]
        rows[id(parameter) if alone else (parameter.dtype, parameter.device, kind_of_group(group))].append(
            (group, parameter)
        )
    return list(rows.values())
