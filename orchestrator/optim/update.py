"""One step on some columns of a buffer: Adam in a single pass where there is a kernel for it, else the formula."""

import ctypes
from collections.abc import Mapping
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from orchestrator import recording
from orchestrator.compat.tensors import fused_adam_, fused_adamw_, is_plain_memory
from orchestrator.kernels import native, triton_kernel
from orchestrator.optim import formulas
from orchestrator.optim.formulas import Formula

# Low, because rows that a thread's backward has just written are slow for any other thread to read.
_ELEMENTS_PER_THREAD = 1 << 13
_MOST_TRITON_ROWS = 65_535


class Update:
    """`weights` and the state are N x P, `steps` N x K with equal counts in a row, and `table` N x numbers."""

    def __init__(
        self,
        formula: Formula,
        switches: Mapping[str, Any],
        weights: Tensor,
        state: dict[str, Tensor],
        steps: Tensor,
        table: Tensor,
    ) -> None:
        self._formula, self._switches = formula, switches
        self._weights, self._state, self._steps, self._table = weights, state, steps, table
        self._written = [weights, steps, *state.values()]
        self._kernel: Any = None
        if formula is not formulas.ADAM or switches["amsgrad"]:
            return
        self._flags = switches["decoupled_weight_decay"], switches["maximize"]
        on_triton = weights.dtype == torch.float32 and len(weights) <= _MOST_TRITON_ROWS
        if on_triton and triton_kernel.adam_works(weights.device):
            self._kernel = self._triton
        elif is_plain_memory(weights) and (library := native.kernel(weights.dtype)) is not None:
            addresses = [t.data_ptr() for t in (weights, state["exp_avg"], state["exp_avg_sq"], table, steps)]
            sizes = *weights.shape, weights.stride(0), steps.shape[1], steps.stride(0)
            self._call = native.AdamCall(*addresses, *sizes, *self._flags, native.thread_pool())
            self._address, self._adam, self._kernel = ctypes.addressof(self._call), library.adam, self._compiled
            self._parallel = weights.numel() >= 2 * _ELEMENTS_PER_THREAD
        elif is_plain_memory(weights):
            self._kernel = self._fused

    def __call__(self, grad: Tensor, active: Tensor | None) -> None:
        """`grad` has the strides of the weights. `active` (N bools) says which rows step; None for all."""
        if self._kernel is not None:
            recording.device_call(self._kernel, grad, active, self._table, self._written, writes=self._written)
            return
        options = formulas.as_options(self._formula, self._table, self._switches)
        if active is None:
            self._formula.update(self._weights, grad, self._state, options, self._steps.add_(1)[:, :1].to(self._table))
            return
        # An idle row must keep its bits, whatever its gradient and options would make of it.
        active, real = active.unsqueeze(1), [self._weights, *self._state.values()]
        weights, *state = (tensor.clone() for tensor in real)
        count = self._steps.add_(active)[:, :1].to(self._table)
        self._formula.update(weights, grad, dict(zip(self._state, state)), options, count)
        for tensor, moved in zip(real, (weights, *state)):
            torch.where(active, moved, tensor, out=tensor)

    def _compiled(self, grad: Tensor, active: Tensor | None, *_: Any) -> None:
        threads = torch.get_num_threads() if self._parallel else 1
        self._adam(self._address, threads, grad.data_ptr(), None if active is None else active.data_ptr())

    def _triton(self, grad: Tensor, active: Tensor | None, *_: Any) -> None:
        self._steps.add_(1 if active is None else active.unsqueeze(1))
        moments = self._state["exp_avg"], self._state["exp_avg_sq"]
        triton_kernel.adam(self._weights, grad, *moments, self._table, self._steps, active, self._flags)

    def _fused(self, grad: Tensor, active: Tensor | None, *_: Any) -> None:
        """Without a compiler: torch's own kernel, once for each run of rows that step alike."""
        self._steps.add_(1 if active is None else active.unsqueeze(1))
        stepping = [True] * len(grad) if active is None else active.tolist()
        tensors = self._weights, grad, self._state["exp_avg"], self._state["exp_avg_sq"]
        start = 0
        for (steps, numbers, _), run in groupby(zip(stepping, self._table.tolist(), self._steps[:, 0].tolist())):
            end = start + len(list(run))
            if steps:
                whole = self._weights.is_contiguous()
                parts = [[tensor[start:end]] if whole else list(tensor[start:end]) for tensor in tensors]
                options = dict(zip(self._formula.numbers, numbers), amsgrad=False, maximize=self._flags[1])
                counts = [self._steps[start, 0]] * len(parts[0])
                (fused_adamw_ if self._flags[0] else fused_adam_)(*parts, [], counts, **options)
            start = end
