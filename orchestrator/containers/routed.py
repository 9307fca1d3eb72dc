"""`Routed`: each row goes to the members that its labels name."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.base import trees
from orchestrator.containers import device_routing, host_routing, reference
from orchestrator.containers.base import MemberList, Members
from orchestrator.containers.execution import Execution
from orchestrator.containers.labels import Routes, as_routes, checked, row_axes, rows_per_member
from orchestrator.containers.local import LocalExecution
from orchestrator.errors import InputError, one_of
from orchestrator.watch import recording


class Routed(MemberList):
    """One member for each label: `y[r] = members[i](x[r], *(a[r] for a in more))`, `r` being the rows with label `i`.

    A member with no row is not called and gets no gradient.

    Args:
        members: M modules, as a list or a dict. Labels number them in order.
        overlap: how several labels on one row combine: "sum", "mean" or "last".
        ignore_label: a label that sends its row to no member, such as -1 for padding. Such a row gives zeros.
        execution: "auto", "fused" or "loop".

    Shapes:
        `x` and each of `more` are B x ..., and so is the output. `labels` are B integers in [0, M), or B x M weights,
        of which zero means not called. With `weights=`, both it and `labels` are B x K, as `topk` gives them, and row
        b gets the sum over k of `weights[b, k] * members[labels[b, k]](x[b])`. In these two forms B may be several
        axes, such as batch x time.

    Examples:
        >>> experts = orc.Routed([nn.Linear(8, 2) for _ in range(3)])
        >>> experts(torch.randn(5, 8), torch.tensor([0, 2, 2, 0, 0])).shape
        torch.Size([5, 2])
        >>> weights, chosen = torch.rand(4, 7, 3).topk(2)
        >>> experts(torch.randn(4, 7, 8), chosen, weights=weights).shape
        torch.Size([4, 7, 2])
    """

    _options = ("overlap", "ignore_label")
    ignore_label: int | None = None

    def __init__(
        self, members: Members = (), *, overlap: str = "sum", ignore_label: int | None = None, execution: str = "auto"
    ) -> None:
        one_of("overlap", overlap, reference.OVERLAPS)
        if ignore_label is not None and not hasattr(ignore_label, "__index__"):
            raise InputError(f"ignore_label must be an integer, such as -1, not {ignore_label!r}.")
        super().__init__(members, execution)
        self.overlap, self.ignore_label = overlap, None if ignore_label is None else operator.index(ignore_label)

    def forward(self, x: Tensor, labels: Tensor, *more: Tensor, weights: Tensor | None = None) -> Any:
        size, inputs = self._require_members(), [x, *more]
        exporting = torch.compiler.is_exporting() or torch.jit.is_tracing()
        if not exporting:
            if torch.compiler.is_compiling():
                return torch.compiler.disable(self.forward)(x, labels, *more, weights=weights)
            labels, weights = checked(labels, weights, inputs, size, self.ignore_label)
        routes = as_routes(labels, weights, size, self.ignore_label)
        if (axes := row_axes(labels)) > 1:
            inputs = [own.flatten(0, axes - 1) for own in inputs]
        output = (
            self._without_branches(inputs, routes)
            if exporting
            else self._dispatch(self._loop, self._run, inputs, routes)
        )
        if axes > 1:
            return trees.map_tensors(lambda leaf: leaf.reshape(*x.shape[:axes], *leaf.shape[1:]), output)
        return output

    def _loop(self, inputs: Sequence[Tensor], routes: Routes) -> Any:
        return reference.routed(self.member_list(), inputs, routes, self.overlap)

    def _run(self, inputs: Sequence[Tensor], routes: Routes) -> Any:
        return route(self.engine(), self.member_list(), inputs, routes, self.overlap)

    def _without_branches(self, inputs: Sequence[Tensor], routes: Routes) -> Any:
        """For export, where no shape may depend on a value: every member sees every row, and the labels select."""
        if self.training:
            raise InputError("Export a Routed container in eval mode: call model.eval() first.")
        labels, weights = routes.labels, routes.first
        if labels is not None:  # a lookup, so that a label out of range raises in any runtime
            known = torch.arange(len(self) + routes.spare, device=labels.device)
            labels = known.index_select(0, labels.masked_fill(labels < 0, len(known)).flatten()).view_as(labels)
        if labels is None:
            called = weights != 0
        elif routes.weights is None:
            called = weights = labels.unsqueeze(1) == torch.arange(len(self), device=labels.device)
        else:
            named = labels.unsqueeze(2) == torch.arange(len(self), device=labels.device)
            called, weights = named.any(1), torch.where(named, routes.weights.unsqueeze(2), 0).sum(1)

        def select(leaves: list[Tensor]) -> Tensor:
            y = torch.zeros_like(leaves[0])
            for i, leaf in enumerate(leaves):
                term = leaf * reference.per_row(weights[:, i], leaf)
                wanted = trees.by_row(called[:, i], leaf)
                y = torch.where(wanted, term if self.overlap == "last" else y + term, y)
            if self.overlap == "mean" and routes.weights is not None:
                return y / reference.per_row(reference.labels_per_row(routes, len(self)).clamp(min=1), y)
            return y

        return trees.combine(select, [member(*inputs) for member in self])


def route(
    engine: Execution, members: Sequence[nn.Module], inputs: Sequence[Tensor], routes: Routes, overlap: str
) -> Any:
    # On a CPU the counts cost nothing to read, and save padding. For workers they also save sending.
    if recording.capturing() or (isinstance(engine, LocalExecution) and not routes.first.is_cpu):
        output = device_routing.route(engine, members, inputs, routes, overlap)
        if output is not NotImplemented:
            return output
    return host_routing.route(engine, members, inputs, routes, overlap)


def count_rows(tally: Tensor, routed: Routed, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
    """A forward hook, with keyword arguments. In training it adds each member's rows to `tally`."""
    if routed.training:
        labels = torch.as_tensor(args[1] if len(args) > 1 else kwargs["labels"], device=tally.device).detach()
        weights = None if kwargs.get("weights") is None else labels  # only their shape counts
        tally.add_(rows_per_member(as_routes(labels, weights, len(routed), routed.ignore_label), len(routed)))
