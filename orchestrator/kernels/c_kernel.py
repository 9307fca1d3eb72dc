"""The kernel for small chains on the CPU: each segment is one call into layers.c."""

import ctypes
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from orchestrator.compat.dispatch import active_modes, mode_count
from orchestrator.compat.tensors import is_plain_memory
from orchestrator.kernels import native
from orchestrator.kernels.function import ChainKernel
from orchestrator.kernels.interface import KernelContext, Layout
from orchestrator.kernels.segments import Layers, layers_fit, new_output, new_rows
from orchestrator.members.call import Call
from orchestrator.members.chain import Chain
from orchestrator.members.stand_in import Rates
from orchestrator.storage.parameters import FlatParameters
from orchestrator.watch import recording

# Beyond these BLAS is as fast, and can put several threads on one member.
_MOST_WEIGHTS = 1 << 15
_MOST_RAGGED_WEIGHTS = 1 << 17  # BLAS would have to pad these
_MOST_WORK = 1 << 22  # multiply-adds in one member's forward
_WORK_PER_THREAD = 1 << 17


def _with_dense_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride()[-1] == 1 else tensor.contiguous()


class CSegment:
    def __init__(self, layers: Layers, weights: FlatParameters) -> None:
        def place(k: int | None) -> tuple[int | None, int, int]:
            if k is None:
                return None, 0, -1
            column = weights.columns[k]
            return column.data_ptr(), column.stride(0), weights.offsets[k] if k < len(weights.shapes) else -1

        def described(member: int, shapes: Sequence[torch.Size]) -> list[native.Layer]:
            found = []
            for step, activation, rate in layers:
                places = [field for pair in zip(place(step.weight), place(step.bias)) for field in pair]
                (outputs, inputs), room = shapes[step.weight], widest[step.weight][0]
                own_rate = rate.values[member] if isinstance(rate, Rates) else rate
                found.append(native.Layer(*places, inputs, outputs, bool(activation), room, own_rate))
            return found

        widest = [column.shape[1:] for column in weights.columns]
        table = largest = described(0, widest)
        differ = weights.ragged or any(isinstance(layer.dropout, Rates) for layer in layers)
        if differ:
            all_shapes = weights.cell_shapes if weights.ragged else [widest] * weights.size
            table = [layer for member, shapes in enumerate(all_shapes) for layer in described(member, shapes)]
        self._drops = any(layer.dropout for layer in table)
        self._inputs, self._outputs = largest[0].in_, largest[-1].out
        self._hidden_width = sum(layer.out for layer in largest[:-1])
        sizes = [layer.in_ * layer.out for layer in largest]
        self._net = native.Net(
            (native.Layer * len(table))(*table),
            *(len(layers), len(layers) * differ, weights.size, weights.width, self._inputs),
            *(self._hidden_width, max(layer.out for layer in largest), max(sizes), native.thread_pool()),
        )
        self._address, self._weight_count = ctypes.addressof(self._net), sum(sizes)
        self._run = native.kernel(weights.flat.dtype).run
        self._memory, self._ragged = [weights.flat, *weights.constants], weights.ragged

    def forward(self, x: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
        x = _with_dense_rows(x)
        hidden, y = new_rows(x, self._hidden_width, False), new_output(x, self._outputs, layout.spare or self._ragged)
        seed = torch.empty(1, dtype=torch.int64, device="cpu").random_() if self._drops else None
        operands = layout.starts, x, y, [hidden, seed, None, None, None], self._memory
        recording.device_call(self._call, 0, *operands, writes=(hidden, y))
        return y, hidden

    def backward(
        self, grad: Tensor, x: Tensor, hidden: Tensor, layout: Layout, into: Tensor | None, for_input: bool
    ) -> Tensor | None:
        x, grad = _with_dense_rows(x), _with_dense_rows(grad)
        zeroed = layout.spare or self._ragged or layout.active is not None
        x_grad = new_rows(x, self._inputs, zeroed) if for_input else None
        written = [tensor for tensor in (into, x_grad) if tensor is not None]
        operands = layout.starts, x, grad, [hidden.contiguous(), None, into, x_grad, layout.active], self._memory
        recording.device_call(self._call, 1, *operands, writes=written)
        return x_grad

    def _call(self, backward: int, starts: Any, x: Tensor, y: Tensor, others: list[Tensor | None], _: Any) -> None:
        """`others` are the last arguments of `run` in layers.c."""
        x_strides, y_strides, work = x.stride(), y.stride(), x.numel() // self._inputs * self._weight_count
        # The pool always runs whole, as in torch: OpenMP ends and restarts threads when the count changes.
        failed = self._run(
            self._address,
            backward,
            torch.get_num_threads() if work >= 2 * _WORK_PER_THREAD else 1,
            None if starts is None else starts.data_ptr(),
            x.shape[-2],
            x.data_ptr(),
            x_strides[0],
            x_strides[-2],
            y.data_ptr(),
            y_strides[0],
            y_strides[-2],
            *[None if tensor is None else tensor.data_ptr() for tensor in others],
        )
        if failed:
            raise MemoryError("No memory is left for the compiled kernel. Lower the batch size.")


class CKernel(ChainKernel):
    description = "a compiled kernel"
    segment = CSegment
    activations = ("relu",)
    draws_dropout = True

    @classmethod
    def build(cls, members: KernelContext, chain: Chain | None) -> Self | None:
        weights = members.stack.weights
        if chain is None or not layers_fit(chain, weights) or not all(map(is_plain_memory, weights.columns)):
            return None
        size = sum(weights.columns[k][0].numel() for k in chain.positions if weights.columns[k].dim() == 3)
        small = size <= (_MOST_RAGGED_WEIGHTS if weights.ragged else _MOST_WEIGHTS)
        return cls(members, chain) if small and native.kernel(weights.flat.dtype) is not None else None

    def suits(self, call: Call, layout: Layout) -> bool:
        x = call.args[0]
        typical = x.shape[1] if layout.starts is None else len(x) // layout.size
        # BLAS would have to pad routed rows, which costs more than a few idle threads do.
        spread = layout.starts is not None and layout.most * torch.get_num_threads() <= 2 * len(x)
        # Any other mode, such as a FLOP counter, has to see the operators.
        unwatched = not mode_count() or all(isinstance(mode, recording.Listener) for mode in active_modes())
        wins = typical * self.weight_count <= _MOST_WORK or self.weights.ragged or spread
        return wins and unwatched and is_plain_memory(x) and super().suits(call, layout)

    def can_read(self, tensors: Sequence[Tensor]) -> bool:
        return all(map(is_plain_memory, tensors))
