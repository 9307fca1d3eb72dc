"""`Routed`: each row goes to the members that its labels name."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from orchestrator import trees
from orchestrator.containers import reference
from orchestrator.containers.base import MemberList
from orchestrator.errors import InputError, one_of


class Routed(MemberList):
    """`y[r] = members[i](x[r], *(a[r] for a in more))`, where `r` are the rows with label `i`.

    `labels` are B integers in [0, M), or B x M weights, of which zero means not called. Several labels on one row
    follow `overlap`: "sum", "mean" or "last". A member with no row is not called and gets no gradient.
    """

    _options = ("overlap",)
    tally: np.ndarray | None = None  # if set, each call in training adds its rows per label

    def __init__(self, members: Iterable[nn.Module] = (), *, overlap: str = "sum", execution: str = "auto") -> None:
        one_of("overlap", overlap, reference.OVERLAPS)
        super().__init__(members, execution, False)
        self.overlap = overlap

    def forward(self, x: Tensor, labels: Tensor, *more: Tensor) -> Any:
        size = self._require_members()
        if torch.compiler.is_exporting() or torch.jit.is_tracing():
            return self._without_branches((x, *more), labels)
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.forward)(x, labels, *more)
        labels = checked_labels(labels, (x, *more), size)
        if self.tally is not None and self.training:
            self.tally += rows_per_label(labels, size)
        return self._dispatch(self._loop, self._run, (x, *more), labels)

    def _loop(self, inputs: Sequence[Tensor], labels: Tensor) -> Any:
        return reference.routed(self.member_list(), inputs, labels, self.overlap)

    def _run(self, inputs: Sequence[Tensor], labels: Tensor) -> Any:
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
            y = leaf.new_zeros(len(labels), *leaf.shape[1:]).index_add_(
                0, rows, leaf * reference.per_row(weights, leaf)
            )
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


def rows_per_label(labels: Tensor, size: int) -> np.ndarray:
    return (labels.bincount(minlength=size) if labels.dim() == 1 else (labels != 0).sum(0)).cpu().numpy()


def checked_labels(labels: Any, inputs: Sequence[Any], size: int) -> Tensor:
    for n, x in enumerate(inputs):
        if not isinstance(x, Tensor) or x.dim() == 0 or len(x) != len(inputs[0]):
            given = f"has shape {tuple(x.shape)}" if isinstance(x, Tensor) else f"is a {type(x).__name__}"
            raise InputError(f"Every input of Routed must be a tensor with the same rows, but input {n} {given}.")
    rows = len(inputs[0])
    try:
        labels = torch.as_tensor(labels, device=inputs[0].device)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"Labels must be numbers, but got {labels!r:.80}. Map each name to an index first.") from error
    if labels.shape not in ((rows,), (rows, size)):
        raise InputError(
            f"The labels have shape {tuple(labels.shape)}, but there are {rows} rows and {size} members. "
            f"Give {rows} integers, or {rows} x {size} weights."
        )
    if labels.dim() == 2:
        if labels.is_floating_point() and not labels.isfinite().all():
            row, column = (~labels.isfinite()).nonzero()[0].tolist()
            raise InputError(f"Label weight {labels[row, column].item()} in row {row}, column {column}, is not finite.")
        return labels
    values = labels.detach().cpu()
    numbers = (values.double() if values.is_floating_point() else values).numpy()
    bad = (numbers < 0) | (numbers >= size) | (numbers != np.floor(numbers) if values.is_floating_point() else False)
    if bad.any():
        row = int(bad.argmax())
        raise InputError(
            f"Label {values[row].item():g} in row {row} is not an integer from 0 to {size - 1}, one for each member. "
            f"To weight members or leave a row out, give {rows} x {size} labels."
        )
    return labels.long()
