"""The members that one worker holds of one container."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from orchestrator.base import trees
from orchestrator.compat.tensors import without_interception
from orchestrator.containers.ensemble import Ensemble
from orchestrator.containers.labels import Routes
from orchestrator.containers.local import LocalExecution
from orchestrator.containers.routed import route
from orchestrator.members.call import Call
from orchestrator.members.signature import ModuleSignature
from orchestrator.optim.clip import Gradients
from orchestrator.watch import recording

Key = tuple[str, int, str]  # container, member, name within the member
_TRAINING = itemgetter("training")


def named_tensors(member: nn.Module) -> dict[str, Tensor]:
    return dict(member.named_parameters()) | dict(member.named_buffers())


class HostedMembers(Ensemble):
    """An Ensemble whose members keep the numbers that they have in the whole container.

    Whatever that container is, the `run_` methods give the outputs that it merges on the coordinator.
    """

    transient = (*Ensemble.transient, "_engine", "_attributes", "_trained")

    def __init__(self, members: dict[int, nn.Module], execution: str, shared: Sequence[Tensor] = ()) -> None:
        """`shared` are the frozen tensors that they share with any member, on this worker or on another."""
        super().__init__(members.values(), execution=execution)
        self.numbers = list(members)
        self._attributes = {i: [vars(module) for module in member.modules()] for i, member in members.items()}
        self._trained = [list(member.parameters()) for member in members.values()]  # a later walk ends the fast path
        self._engine = LocalExecution(execution, numbers=self.numbers, shared=frozenset(map(id, shared)))
        self.shared = set(map(id, shared))

    def signature(self, i: int) -> ModuleSignature:
        """Of the member with this number in the whole container."""
        with without_interception():
            return ModuleSignature(self.member_list()[self.numbers.index(i)], shared=self.shared)

    def engine(self) -> LocalExecution:
        return self._engine

    def stacks(self) -> list[Any]:
        return self._engine.groupings.stacks

    def set_training(self, flags: dict[int, list[bool]]) -> None:
        """By member, the flag of each of its modules."""
        for i, own in flags.items():
            for attributes, flag in zip(self._attributes[i], own):
                attributes["training"] = flag
        self.look_again()

    def flags(self) -> dict[int, list[bool]]:
        """As `set_training` takes them."""
        return {i: list(map(_TRAINING, own)) for i, own in self._attributes.items()}

    def look_again(self) -> None:
        """A worker's engine does not watch for changes to the members, since only requests make them."""
        self._engine.groupings.suspect = True

    def gradients(self) -> Gradients:
        """Member by member."""
        # A replay is always on the fast path, where a norm is summed in another order. An eager step must round alike.
        self._enter_fast_paths()
        return Gradients(self._trained, self.stacks())

    def _enter_fast_paths(self) -> None:
        for stack in self.stacks() if recording.capturing() else ():
            if not stack.fast_path.left_inside_capture:
                stack.fast_path.enter()

    def run_each(self, args: tuple, kwargs: dict[str, Any], split: bool, separately: bool) -> list[tuple]:
        """The fields of each Piece. Built-in types pickle fastest, and a range is one leaf where a list is many."""
        pieces = []
        for members, output, stacked in self._engine.each(self.member_list(), Call(args, kwargs, split), separately):
            contiguous = members[-1] - members[0] + 1 == len(members)
            pieces.append((range(members[0], members[-1] + 1) if contiguous else members, output, stacked))
        return pieces

    def run_routed(self, rows: list[Tensor], counts: list[int]) -> Any:
        return self._engine.routed(self.member_list(), rows, np.array(counts))

    def run_slots(self, rows: list[Tensor], labels: Tensor, share: float) -> Any:
        """Routing with fixed shapes. `labels` count from 1, and a row with 0 is another worker's and gives zeros."""
        self._enter_fast_paths()  # which a step does only for members that have had rows
        size = len(self)
        routes = Routes((labels - 1).remainder(size + 1), None, spare=True, used=share)
        output = route(self._engine, self.member_list(), rows, routes, "sum")
        if torch.is_grad_enabled() and not any(leaf.requires_grad for leaf in trees.tensors(output)):
            # No member may have had a row. A recording of this call must go backward as one of any other would.
            wanted = [x.sum() for x in rows if x.requires_grad] or [
                torch.zeros((), device=labels.device, requires_grad=True)
            ]
            never = labels.new_zeros((), dtype=torch.bool)
            return trees.map_tensors(lambda leaf: torch.where(never, sum(wanted).to(leaf), leaf), output)  # type: ignore[union-attr]
        return output

    def run_sharded(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        return self[0](*args, **kwargs)
