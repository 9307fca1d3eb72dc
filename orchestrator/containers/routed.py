"""`Routed`: each row goes to the members that its labels name."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from orchestrator import recording, trees
from orchestrator.containers import device_routing, reference
from orchestrator.containers.base import MemberList, Members
from orchestrator.containers.labels import checked, rows_per_label
from orchestrator.containers.local import LocalExecution
from orchestrator.errors import InputError, one_of


class Routed(MemberList):
    """One member for each label: `y[r] = members[i](x[r], *(a[r] for a in more))`, `r` being the rows with label `i`.

    A member with no row is not called and gets no gradient.

    Args:
        members: M modules, as a list or a dict. Labels number them in order.
        overlap: how several labels on one row combine: "sum", "mean" or "last".
        execution: "auto", "fused" or "loop". "streams" is the same as "auto".

    Shapes:
        `x` and each of `more` are B x ..., and so is the output. `labels` are B integers in [0, M), or B x M weights,
        of which zero means not called.

    Examples:
        >>> experts = orc.Routed([nn.Linear(8, 2) for _ in range(3)])
        >>> experts(torch.randn(5, 8), torch.tensor([0, 2, 2, 0, 0])).shape
        torch.Size([5, 2])
    """

    _options = ("overlap",)
    tally: np.ndarray | None = None  # if set, each call in training adds its rows per label; for the planner

    def __init__(self, members: Members = (), *, overlap: str = "sum", execution: str = "auto") -> None:
        one_of("overlap", overlap, reference.OVERLAPS)
        super().__init__(members, execution, False)
        self.overlap = overlap

    def forward(self, x: Tensor, labels: Tensor, *more: Tensor) -> Any:
        size = self._require_members()
        if torch.compiler.is_exporting() or torch.jit.is_tracing():
            return self._without_branches((x, *more), labels)
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.forward)(x, labels, *more)
        labels = checked(labels, (x, *more), size)
        if self.tally is not None and self.training:
            self.tally += rows_per_label(labels, size)
        return self._dispatch(self._loop, self._run, (x, *more), labels)

    def _loop(self, inputs: Sequence[Tensor], labels: Tensor) -> Any:
        return reference.routed(self.member_list(), inputs, labels, self.overlap)

    def _run(self, inputs: Sequence[Tensor], labels: Tensor) -> Any:
        engine = self.engine()
        if not isinstance(engine, LocalExecution):
            recording.refuse("calls a placed Routed container, whose workers get varying numbers of rows")
        elif recording.capturing() or not labels.is_cpu:  # on a CPU the counts cost nothing to read, and save padding
            output = device_routing.route(engine, self.member_list(), inputs, labels, self.overlap)
            if output is not NotImplemented:
                return output
        return self._run_counted(inputs, labels)

    def _run_counted(self, inputs: Sequence[Tensor], labels: Tensor) -> Any:
        if labels.dim() == 1:
            owners, rows = labels.sort(stable=True)
        else:
            owners, rows = labels.t().nonzero(as_tuple=True)
        if not len(rows):
            return reference.zeros_for(self[0], inputs)
        counts = np.bincount(owners.cpu().numpy(), minlength=len(self))
        output = self.engine().routed(self.member_list(), [x.index_select(0, rows) for x in inputs], counts)
        if labels.dim() == 1:
            back = torch.empty_like(rows).scatter_(0, rows, torch.arange(len(rows), device=rows.device))
            return trees.map_tensors(lambda leaf: leaf.index_select(0, back), output)
        weights = labels[rows, owners]
        if self.overlap == "last":
            highest = owners.new_zeros(len(labels)).scatter_reduce_(0, rows, owners, "amax")
            kept = (owners == highest[rows]).nonzero().squeeze(1)
            output, rows, weights = trees.map_tensors(lambda leaf: leaf[kept], output), rows[kept], weights[kept]

        def write_back(leaf: Tensor) -> Tensor:
            terms = reference.weighted(leaf, weights)
            y = terms.new_zeros(len(labels), *leaf.shape[1:]).index_add_(0, rows, terms)
            return y / reference.per_row((labels != 0).sum(1).clamp(min=1), y) if self.overlap == "mean" else y

        return trees.map_tensors(write_back, output)

    def _without_branches(self, inputs: Sequence[Tensor], labels: Tensor) -> Any:
        """For export, where no shape may depend on a value: every member sees every row, and the labels select."""
        if self.training:
            raise InputError("Export a Routed container in eval mode: call model.eval() first.")
        size = len(self)
        weights = labels if labels.dim() == 2 else labels.unsqueeze(1) == torch.arange(size, device=labels.device)

        def select(leaves: list[Tensor]) -> Tensor:
            y = torch.zeros_like(leaves[0])
            for i, leaf in enumerate(leaves):
                weight = reference.per_row(weights[:, i], leaf)
                y = torch.where(weight != 0, leaf * weight if self.overlap == "last" else y + leaf * weight, y)
            return y / reference.per_row((weights != 0).sum(1).clamp(min=1), y) if self.overlap == "mean" else y

        return trees.combine(select, [member(*inputs) for member in self])
