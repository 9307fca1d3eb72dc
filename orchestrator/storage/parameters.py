"""The weights of M look-alike members in one M x P buffer.

                 column 0        column 1   ...  padding
    member 0   [ 0.weight .... | 0.bias .. | ... | 0 0 ]
    member 1   [ 0.weight .... | 0.bias .. | ... | 0 0 ]

The members' own Parameters stay the truth: each is pointed at its cell. Buffers, and parameters that were frozen when
the buffer was made, get an M x shape tensor each instead. If the members differ in width the buffer is *ragged*: a
column is as wide as its largest cell, and a smaller cell lies at its start, contiguous and followed by zeros.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.members.signature import ModuleSignature
from orchestrator.storage import memory
from orchestrator.watch import recording

_ROW_ALIGNMENT = 16  # whole vectors per row, so that a row updates to the same bits alone or in the buffer
_DESCRIPTIONS = (Tensor.data_ptr, attrgetter("shape"), Tensor.is_contiguous)


def _places(tensors: Sequence[Tensor]) -> list[list[Any]]:
    return [list(map(read, tensors)) for read in _DESCRIPTIONS]


class FlatParameters:
    """The tensors of M members, each with K parameters of P elements in all."""

    def __init__(self, signatures: Sequence[ModuleSignature]) -> None:
        first = signatures[0]
        self.size = len(signatures)
        self.cell_shapes = [[parameter.shape for parameter in signature.trainable] for signature in signatures]
        self.shapes = [torch.Size(map(max, zip(*column))) for column in zip(*self.cell_shapes)]
        self.ragged = any(shapes != self.shapes for shapes in self.cell_shapes)
        self.offsets = [0, *accumulate(shape.numel() for shape in self.shapes)]
        self.width = -(-self.offsets[-1] // _ROW_ALIGNMENT) * _ROW_ALIGNMENT
        self.parameters = [parameter for signature in signatures for parameter in signature.trainable]  # M x K
        self.rows = [signature.tensors for signature in signatures]
        with torch.inference_mode(False), torch.no_grad():
            like = first.tensors[0] if first.tensors else torch.empty(0)
            self.flat = torch.zeros(self.size, self.width, dtype=like.dtype, device=like.device)
            self.constants = [torch.empty(self.size, *t.shape, dtype=t.dtype, device=t.device) for t in first.constant]
            # M x shape each, in the order of ModuleSignature.tensors. Of a ragged buffer only their addresses count.
            self.columns = self.split(self.flat) + self.constants
            for parameter, cell in zip(self.parameters, self.cells(self.flat)):
                memory.move(parameter, cell)
            for row, signature in enumerate(signatures):
                for tensor, column in zip(signature.constant, self.constants):
                    memory.move(tensor, column[row])
        self._constant_cells = [tensor for signature in signatures for tensor in signature.constant]
        self.frozen = [t for t in self._constant_cells if isinstance(t, nn.Parameter) and not t.is_inference()]
        self._parameter_places, self._constant_places = _places(self.parameters), _places(self._constant_cells)

    def split(self, flat: Tensor) -> list[Tensor]:
        """N x P as K views of N x shape."""
        return [self.column(flat, k) for k in range(len(self.shapes))]

    def column(self, flat: Tensor, k: int) -> Tensor:
        return flat[:, self.offsets[k] : self.offsets[k + 1]].view(flat.shape[0], *self.shapes[k])

    def cells(self, flat: Tensor) -> list[Tensor]:
        """M x P as one view for each of `parameters`."""
        if self.ragged:
            return [
                row[start : start + shape.numel()].view(shape)
                for row, shapes in zip(flat.unbind(), self.cell_shapes)
                for start, shape in zip(self.offsets, shapes)
            ]
        return [cell for row in zip(*(column.unbind() for column in self.split(flat))) for cell in row]

    @cached_property
    def unused(self) -> Tensor:
        """M x P: True outside the cells."""
        with recording.paused(), torch.inference_mode(False):
            unused = torch.ones(self.size, self.width, dtype=torch.bool, device="cpu")
            for cell in self.cells(unused):
                cell.fill_(False)
            return unused.to(self.flat.device)

    @cached_property
    def padding(self) -> tuple[Tensor, Tensor]:
        """For a ragged buffer, M x P each: where a row with zero-padded cells finds its elements, and which are real.

        Each row of the first is a permutation, so the gradient of a gather by it needs no sums.
        """
        with recording.paused(), torch.inference_mode(False):
            real = torch.zeros(self.size, self.width, dtype=torch.bool, device="cpu")
            stored = ~self.unused.cpu()
            for k, column in enumerate(self.split(real)):
                for padded, shapes in zip(column, self.cell_shapes):
                    padded[tuple(map(slice, shapes[k]))] = True
            places = torch.arange(self.width, device="cpu").expand_as(real)
            source = torch.empty(real.shape, dtype=torch.int64, device="cpu")
            source[real], source[~real] = places[stored], places[~stored]
            return source.to(self.flat.device), real.to(self.flat.device)

    def parameters_moved(self) -> bool:
        """Has one been given other storage or another view of it, as by `.to()` or `p.data = ...`?"""
        return _places(self.parameters) != self._parameter_places

    def constants_moved(self) -> bool:
        return bool(self._constant_cells) and _places(self._constant_cells) != self._constant_places

    def sums(self) -> Tensor:
        """For each member, a number that changes with the bits of its trained weights."""
        with recording.paused():
            return self.flat.view(torch.int32).sum(1, dtype=torch.int32)
