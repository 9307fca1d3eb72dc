"""Stepping an M x P buffer of weights, with the optimiser's state in buffers of the same shape.

One call steps all members, whatever their options: `Update` runs Adam in a single pass where there is a kernel for it,
and otherwise a formula of formulas.py. Options and step counts are tensors on the device, so a step can be replayed.

What must stay true:
- Each parameter has its own step count (M x K), because a member that missed a step has another.
- A row that takes no step keeps its bits, in the weights and in the state.
- Each parameter's entry in `optimizer.state` is a view of these buffers, so it is live, as a stock optimiser's is.
- Columns are stepped together, as a `Span`, only if their parameters have the same groups and history.
"""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby, pairwise
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from orchestrator.base import devices
from orchestrator.compat.tensors import fused_adam_, fused_adamw_, is_plain_memory
from orchestrator.kernels import native, triton_kernel
from orchestrator.optim import formulas
from orchestrator.optim.formulas import Formula
from orchestrator.storage import memory
from orchestrator.storage.gradients import Presence
from orchestrator.watch import recording

States = dict[Tensor, dict[str, Any]]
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
        on_triton = weights.dtype in (torch.float32, torch.bfloat16) and len(weights) <= _MOST_TRITON_ROWS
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
        options = SimpleNamespace(**dict(zip(self._formula.numbers, self._table.split(1, 1))), **self._switches)
        # An idle row must keep its bits, whatever its gradient and options would make of it.
        real = [self._weights, *self._state.values()]
        weights, *state = real if active is None else [tensor.clone() for tensor in real]
        count = self._count_step(active)[:, :1].to(self._table)
        grad = formulas.decayed(weights, grad, options)
        self._formula.update(weights, grad, dict(zip(self._state, state)), options, count)
        if active is not None:
            active = active.unsqueeze(1)
            for tensor, moved in zip(real, (weights, *state)):
                torch.where(active, moved, tensor, out=tensor)

    def _count_step(self, active: Tensor | None) -> Tensor:
        return self._steps.add_(1 if active is None else active.unsqueeze(1))

    def _compiled(self, grad: Tensor, active: Tensor | None, *_: Any) -> None:
        threads = torch.get_num_threads() if self._parallel else 1
        self._adam(self._address, threads, grad.data_ptr(), None if active is None else active.data_ptr())

    def _triton(self, grad: Tensor, active: Tensor | None, *_: Any) -> None:
        self._count_step(active)
        moments = self._state["exp_avg"], self._state["exp_avg_sq"]
        triton_kernel.adam(self._weights, grad, *moments, self._table, self._steps, active, self._flags)

    def _fused(self, grad: Tensor, active: Tensor | None, *_: Any) -> None:
        """Without a compiler: torch's own kernel, once for each run of rows that step alike."""
        self._count_step(active)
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


class FlatWeights(NamedTuple):
    """What a FlatState steps."""

    weights: Tensor  # M x P
    offsets: Sequence[int]  # of the K columns, and P
    parameters: Sequence[Tensor]  # M x K
    cells: Callable[[Tensor], list[Tensor]]  # M x P as one view for each parameter


class Span(NamedTuple):
    """Columns that are stepped together."""

    first: int
    start: int
    end: int
    update: Update
    table: Tensor


class FlatState:
    def __init__(
        self,
        formula: Formula,
        switches: Mapping[str, Any],
        buffer: FlatWeights,
        groups: np.ndarray,
        states: States,
        first: Mapping[str, float],
    ) -> None:
        """`groups` (M x K) has each parameter's group, or -1 for one that the optimiser lacks.

        `first` has the state that does not start at zero.
        """
        self._formula, self._switches, self._buffer, self._groups = formula, switches, buffer, groups
        self._first = first
        self.complete, listed = bool((groups >= 0).all()), groups >= 0
        # Those that the optimiser has, if they are the same in every row.
        self.columns: list[int] | None = np.flatnonzero(listed[0]).tolist() if (listed == listed[0]).all() else None
        like, names = buffer.weights, formula.state(SimpleNamespace(**switches))
        self._state = {name: torch.full_like(like, first.get(name, 0)) for name in names}
        # SGD keeps no count, but it has to know its first step.
        self.steps = torch.zeros(groups.shape, dtype=torch.float32, device=like.device)
        self._scalars = {"step": self.steps} if formula.counts_steps else {}
        dtype = torch.promote_types(torch.get_default_dtype(), torch.float32)
        self._scalars |= {name: torch.ones(groups.shape, dtype=dtype, device=like.device) for name in formula.products}
        self._published = np.zeros(groups.shape, dtype=bool)
        self._entries: list[tuple[Tensor, dict[str, Any], dict[str, Tensor], list[int]]] = []
        self._numbers: np.ndarray | None = None
        self.spans: list[Span] = []
        history = self._take_over(states)
        self._boundaries = _changes(groups) | _changes(history)
        self._cut()

    def _take_over(self, states: States) -> np.ndarray:
        """Copy in the state that the parameters have, and return their step counts."""
        names, parameters = [*self._state, *self._scalars], self._buffer.parameters
        known = [
            n
            for n in np.flatnonzero(self._groups >= 0).tolist()
            if names and states.get(parameters[n], {}).get(names[0]) is not None
        ]
        counts = np.zeros(self._groups.shape)
        if known:
            counts.flat[known] = [float(states[parameters[n]].get("step", 1)) for n in known]
            self.steps.copy_(torch.from_numpy(counts))
            for n, views in zip(known, self._views(known)):
                for name, view in views.items():
                    if name != "step" and (value := states[parameters[n]].get(name)) is not None:
                        view.copy_(torch.as_tensor(value))
            self._publish(states, known)
        return counts

    def _views(self, positions: Sequence[int]) -> list[dict[str, Tensor]]:
        columns = {name: flat.view(-1).unbind() for name, flat in self._scalars.items()}
        cells = columns | {name: self._buffer.cells(flat) for name, flat in self._state.items()}
        return [{name: views[n] for name, views in cells.items()} for n in positions]

    def _publish(self, states: States, positions: Sequence[int]) -> None:
        for n, views in zip(positions, self._views(positions)):
            parameter = self._buffer.parameters[n]
            entry = states.setdefault(parameter, {})
            entry.update(views)
            self._entries.append((parameter, entry, views, _places(views)))
        self._published.flat[positions] = True

    def publish(self, states: States) -> None:
        """Give an entry to each parameter that has been stepped. This reads the counts on the host."""
        if not self._published.all() and (self._state or self._scalars):
            with recording.paused():
                stepped = np.array(self.steps.tolist()) > 0
                if new := np.flatnonzero(stepped & ~self._published).tolist():
                    self._publish(states, new)

    def still_published(self, states: States) -> bool:
        """False if the user has replaced, moved or removed any of the entries, or put in one of their own."""
        for parameter, entry, views, places in self._entries:
            if states.get(parameter) is not entry or any(entry.get(name) is not views[name] for name in views):
                return False
            if _places(views) != places:
                return False
        unpublished = np.flatnonzero(~self._published & (self._groups >= 0)).tolist()
        entries = (states.get(self._buffer.parameters[n], {}) for n in unpublished)
        return not any(entry.get(name) is not None for entry in entries for name in self._state)

    def reset(self, rows: Sequence[int], states: States, keep_entries: bool) -> None:
        """Make these rows' state new. A stock optimiser has no entries yet, unless it makes them when it is built."""
        index = memory.index(tuple(rows), self.steps.device)
        self.steps.index_fill_(0, index, 0)
        for name, flat in (self._state | self._scalars).items():
            flat.index_fill_(0, index, 1 if name in self._formula.products else self._first.get(name, 0))
        if not keep_entries:
            self._withdraw(rows, states)

    def copy_rows(self, targets: Tensor, sources: Tensor, states: States, keep_entries: bool) -> None:
        for flat in (self._state | self._scalars | {"step": self.steps}).values():
            flat.index_copy_(0, targets, flat.index_select(0, sources))
        if not keep_entries:  # a source may not have stepped yet
            self._withdraw(range(len(self.steps)), states)

    def _withdraw(self, rows: Sequence[int], states: States) -> None:
        """Remove these rows' entries. `publish` makes them again for those that have stepped."""

        def withdraw() -> None:
            if self._published[list(rows)].any():
                count, parameters = self._groups.shape[1], self._buffer.parameters
                gone = {id(parameter) for row in rows for parameter in parameters[row * count : (row + 1) * count]}
                for parameter, *_ in self._entries:
                    if id(parameter) in gone:
                        states.pop(parameter, None)
                self._entries = [entry for entry in self._entries if id(entry[0]) not in gone]
                self._published[list(rows)] = False

        withdraw()
        recording.repeat(withdraw)

    def has_even_history(self) -> bool:
        """False if the user has edited step counts so that those within a span differ."""
        with recording.paused():
            steps = self.steps.numpy(force=True)
        return steps.min() == steps.max() or _changes(steps) <= self._boundaries

    def _cut(self) -> None:
        offsets, weights, self.spans = self._buffer.offsets, self._buffer.weights, []
        for first, last in pairwise([0, *sorted(self._boundaries), self._groups.shape[1]]):
            start, end = offsets[first], offsets[last]
            state = {name: flat[:, start:end] for name, flat in self._state.items()}
            state |= {name: flat[:, first:last] for name, flat in self._scalars.items() if name != "step"}
            table = weights.new_zeros(
                len(weights), len(self._formula.numbers), dtype=devices.widest_float(weights.device)
            )
            parts = weights[:, start:end], state, self.steps[:, first:last], table
            self.spans.append(Span(first, start, end, Update(self._formula, self._switches, *parts), table))
        if self._numbers is not None:
            self.set_numbers(self._numbers)

    def set_numbers(self, numbers: np.ndarray) -> None:
        """`numbers` has a row of options for each group."""
        self._numbers = numbers
        for span in self.spans:
            own = torch.from_numpy(numbers[self._groups[:, span.first]]).to(span.table.dtype)
            span.table.copy_(own, non_blocking=True)

    def step(self, grad: Tensor, presence: Presence) -> None:
        cells, rows = presence.cells, presence.rows
        if (healthy := recording.healthy()) is not None:
            rows = healthy.expand(len(grad)).contiguous() if rows is None else rows & healthy
        if not self.complete:
            cells = self._groups >= 0 if cells is None else cells & (self._groups >= 0)
        if cells is not None and not (changes := _changes(cells)) <= self._boundaries:
            self._boundaries |= changes
            with recording.paused():
                self._cut()
        for span in self.spans:
            active = rows
            if cells is not None and not (own := cells[:, span.first]).all():
                if not own.any():
                    continue
                active = memory.constant(tuple(own.tolist()), torch.bool, grad.device)
                active = active if rows is None else active & rows
            span.update(grad if len(self.spans) == 1 else grad[:, span.start : span.end], active)


def _places(views: dict[str, Tensor]) -> list[int]:
    return list(map(Tensor.data_ptr, views.values()))


def _changes(values: np.ndarray) -> set[int]:
    """The columns that differ from the one before them."""
    return set((np.flatnonzero((values[:, 1:] != values[:, :-1]).any(0)) + 1).tolist())
