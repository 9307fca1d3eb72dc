"""An Ensemble or a Split of like Routed containers, such as an ensemble of potentials with a net for each element.

Called one by one, each Routed could fuse only its own few members, which may all differ. So E containers of S members
run as one of S x E members, in which member `s * E + e` is member s of container e, on E copies of the rows.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.base import trees
from orchestrator.compat.modules import GLOBAL_HOOKS, HOOKS
from orchestrator.containers import device_routing
from orchestrator.containers.execution import Unit
from orchestrator.containers.labels import Routes, as_routes, checked, row_axes
from orchestrator.containers.local import LocalExecution
from orchestrator.containers.routed import Routed, route
from orchestrator.members.call import Call
from orchestrator.members.signature import Aspect, ModuleSignature
from orchestrator.watch import recording


def description(members: Sequence[Any]) -> tuple[Any, ...] | None:
    """All that their calls depend on besides their own members, and those; None unless they are like Routed ones."""
    if any(type(one) is not Routed or "forward" in vars(one) for one in members) or any(GLOBAL_HOOKS):
        return None
    if any(one.remote is not None or any(getattr(one, hooks) for hooks in HOOKS) for one in members):
        return None
    options = {(len(one), one.overlap, one.ignore_label, one.execution) for one in members}
    if len(members) < 2 or len(options) > 1 or not len(members[0]) or members[0].execution == "loop":
        return None
    return options, [leaf for alike in zip(*(one.member_list() for one in members)) for leaf in alike]


class Together(LocalExecution, recording.Participant):
    """The engine for the members of all the Routed containers in `outer`."""

    def __init__(self, outer: Any, described: tuple[Any, ...]) -> None:
        self.containers: list[Routed] = outer.member_list()
        super().__init__("fused" if outer.execution == "fused" else self.containers[0].execution)
        self.described, self.outer_execution = described, outer.execution
        self._leaves: list[nn.Module] = described[1]
        self._copies = len(self.containers)
        keys = [ModuleSignature(leaf).key_without(Aspect.DROPOUT_RATE) for leaf in self._leaves]
        # If not, their outputs may differ in shape.
        self.alike = all(key == keys[i - i % self._copies] for i, key in enumerate(keys))

    def _number(self, i: int) -> int:
        return i // self._copies

    def _in_loops_order(self, indices: list[int]) -> list[int]:
        return sorted(indices, key=lambda i: i % self._copies)

    def inner_units(self) -> list[Unit]:
        """As each of the Routed containers would give them."""
        return [replace(unit, members=tuple(sorted(set(unit.members)))) for unit in self.units(self._leaves)]

    def check(self) -> str | None:
        return None if description(self.containers) == self.described else "a Routed container in another has changed"

    def run(self, call: Call) -> Any:
        """The containers' outputs, stacked; or NotImplemented for a call that they must take one by one."""
        copies, first = self._copies, self.containers[0]
        args, weights = call.args, call.kwargs.get("weights")
        if len(args) < 2 or not set(call.kwargs) <= {"weights"}:
            return NotImplemented
        if call.split:
            if not all(isinstance(a, Tensor) and a.dim() > 1 for a in args) or weights is not None:
                return NotImplemented
            args = tuple(a.flatten(0, 1) for a in args)
        recording.join(self, lambda: self)
        inputs = [args[0], *args[2:]]
        labels, weights = checked(args[1], weights, inputs, len(first), first.ignore_label)
        axes, shape = row_axes(labels), call.args[0].shape[call.split :]
        routes = self._for_all(as_routes(labels, weights, len(first), first.ignore_label), call.split)
        # Called one by one, each container would have been recorded with its own groups.
        self.most_device_groups = LocalExecution.most_device_groups * (copies if recording.capturing() else 1)
        output = route(self, self._leaves, [x.flatten(0, axes - 1) for x in inputs], routes, first.overlap)
        return trees.map_tensors(lambda leaf: leaf.unflatten(0, (copies, *shape[:axes])), output)

    def _for_all(self, routes: Routes, split: bool) -> Routes:
        if routes.labels is None:
            routes = device_routing.as_slots(routes.first)
        copies = self._copies

        def of_each(own: Tensor) -> Tensor:
            return own.unflatten(0, (copies, len(own) // copies)) if split else own.expand(copies, *own.shape)

        labels = of_each(routes.first)
        labels = labels * copies + torch.arange(copies, device=labels.device).view(-1, *[1] * routes.first.dim())
        labels = labels.clamp(max=len(self._leaves)) if routes.spare else labels
        weights = None if routes.weights is None else of_each(routes.weights).flatten(0, 1)
        return routes._replace(labels=labels.flatten(0, 1), weights=weights)
