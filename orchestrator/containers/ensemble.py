"""`Ensemble` and `Split`: every member is called, and the outputs are merged."""

from typing import Any

import torch
from torch import Tensor

from orchestrator.base import trees
from orchestrator.containers import nested, reference
from orchestrator.containers.base import MemberList, Members
from orchestrator.containers.execution import Piece
from orchestrator.containers.local import LocalExecution
from orchestrator.containers.routed import Routed
from orchestrator.errors import InputError, one_of
from orchestrator.members.call import Call
from orchestrator.storage import memory
from orchestrator.storage.stack import Stack
from orchestrator.watch import recording

_NOTHING: Any = object()


class Merging(MemberList):
    _options = ("merge", "merge_dim")
    transient = (*MemberList.transient, "together")
    together: nested.Together | None = None  # if the members are Routed containers that run as one

    def __init__(
        self,
        members: Members = (),
        *,
        merge: str = "stack",
        merge_dim: int = 0,
        execution: str = "auto",
    ) -> None:
        one_of("merge", merge, reference.MERGES)
        if not isinstance(merge_dim, int):
            raise InputError(f"merge_dim must be an axis, as an integer, not {merge_dim!r}.")
        super().__init__(members, execution)
        self.merge, self.merge_dim = merge, merge_dim

    def _loop(self, call: Call) -> Any:
        outputs = [reference.call_member(member, i, call, i) for i, member in enumerate(self)]
        return reference.merged(outputs, self.merge, self.merge_dim)

    def _run(self, call: Call) -> Any:
        engine, members = self.engine(), self.member_list()
        if type(members[0]) is Routed and (stacked := self._run_together(members, call)) is not NotImplemented:
            return trees.map_tensors(lambda leaf: self._merge_axis([leaf]), stacked)
        pieces = engine.each(members, call, self.merge == "list")
        if len(pieces) == 1 and pieces[0].stacked:
            return trees.map_tensors(lambda leaf: self._merge_axis([leaf]), pieces[0].output)
        if _one_shape(pieces):
            stacked = [piece.output for piece in pieces]
            order = [i for piece in pieces for i in piece.members]
            if order == sorted(order):
                return trees.combine(self._merge_axis, stacked)
            return trees.combine(lambda parts: self._merge_axis([_in_order(torch.cat(parts), order)]), stacked)
        outputs: dict[int, Any] = {}
        for piece in pieces:
            outputs.update(zip(piece.members, _unbound(piece) if piece.stacked else [piece.output]))
        return reference.merged([outputs[i] for i in range(len(self))], self.merge, self.merge_dim)

    def _run_together(self, members: list[Any], call: Call) -> Any:
        """With merge="list" the loss may use only some outputs, and the others' members must get no gradient."""
        engine, known = self.engine(), self.together
        described = nested.description(members) if self.merge != "list" else None
        if described is None or not isinstance(engine, LocalExecution):
            if known is not None:
                self.together = None
            return NotImplemented
        if known is None or (known.described, known.containers, known.outer_execution) != (
            described,
            members,
            self.execution,
        ):
            with recording.paused():
                known = self.together = nested.Together(self, described)
            recording.setting_up()
        known.strict &= engine.strict or self.execution != "fused"
        output = known.run(call) if known.alike else NotImplemented
        if output is not NotImplemented:
            engine.note_together(len(members), known)
        return output

    def stacks(self) -> list[Stack]:
        return super().stacks() + ([] if self.together is None else self.together.groupings.stacks)

    def _merge_axis(self, parts: list[Tensor]) -> Tensor:
        """`parts` have the members, in order, on axis 0."""
        stacked = parts[0]
        if self.merge in ("mean", "sum"):
            return getattr(torch.cat(parts) if len(parts) > 1 else stacked, self.merge)(0)
        axes = stacked.dim() - (self.merge == "cat")
        if not -axes <= self.merge_dim < axes:
            raise InputError(
                f"merge_dim={self.merge_dim} is out of range for merge={self.merge!r} of outputs with shape "
                f"{tuple(stacked.shape[1:])}."
            )
        dim = self.merge_dim % axes
        parts = [part.movedim(0, dim) for part in parts] if dim else parts
        moved = (torch.cat(parts, dim) if len(parts) > 1 else parts[0]).contiguous()
        return moved.flatten(dim, dim + 1) if self.merge == "cat" else moved


def _in_order(outputs: Tensor, order: list[int]) -> Tensor:
    positions = sorted(range(len(order)), key=order.__getitem__)
    return memory.taken(outputs, positions)


def _one_shape(pieces: list[Piece]) -> bool:
    shapes = [[leaf.shape[1:] for leaf in trees.tensors(piece.output)] for piece in pieces if piece.stacked]
    return len(shapes) == len(pieces) and all(shape == shapes[0] for shape in shapes)


def _unbound(piece: Piece) -> list[Any]:
    leaves, spec = trees.flatten(piece.output)
    columns = [[None] * len(piece.members) if leaf is None else leaf.unbind() for leaf in leaves]
    return [trees.unflatten([column[n] for column in columns], spec) for n in range(len(piece.members))]


class Ensemble(Merging):
    """Every member on the same input: `merge([m(*args, **kwargs) for m in members])`.

    Args:
        members: M modules, as a list or a dict.
        merge: "stack" or "cat" along `merge_dim`, "mean", "sum" or "list". Tuples and dicts merge leaf by leaf.
        execution: "auto", "fused" or "loop".

    Shapes:
        If a member returns B x D, the default merge gives M x B x D.

    Examples:
        >>> ensemble = orc.Ensemble([nn.Linear(8, 2) for _ in range(3)])
        >>> ensemble(torch.randn(5, 8)).shape
        torch.Size([3, 5, 2])
    """

    # The first argument has a place of its own, so that torch.export's `dynamic_shapes` can name it.
    def forward(self, first: Any = _NOTHING, /, *args: Any, **kwargs: Any) -> Any:
        self._require_members()
        return self._dispatch(self._loop, self._run, Call(args if first is _NOTHING else (first, *args), kwargs, False))


class Split(Merging):
    """Each member on its own input: `merge([m(*(a[i] for a in args), **kwargs) for i, m in enumerate(members)])`.

    Args:
        members: M modules, as a list or a dict. The other options are those of `Ensemble`.

    Shapes:
        Each argument is a tensor M x ... or a list of length M. Keyword arguments go to every member whole.

    Examples:
        >>> branches = orc.Split([nn.Linear(8, 2) for _ in range(3)], merge="cat", merge_dim=1)
        >>> branches(torch.randn(3, 5, 8)).shape
        torch.Size([5, 6])
    """

    def forward(self, first: Any = _NOTHING, /, *args: Any, **kwargs: Any) -> Any:
        size, args = self._require_members(), args if first is _NOTHING else (first, *args)
        for n, argument in enumerate(args):
            if isinstance(argument, Tensor) and argument.shape[:1] != (size,):
                given = f"has shape {tuple(argument.shape)}"
            elif not isinstance(argument, Tensor | list | tuple):
                given = f"is a {type(argument).__name__}"
            elif not isinstance(argument, Tensor) and len(argument) != size:
                given = f"has {len(argument)} entries"
            else:
                continue
            raise InputError(
                f"This Split has {size} members, so each argument needs {size} entries on its first axis, but argument "
                f"{n} {given}. Put the members' axis first, or pass by keyword what every member gets whole."
            )
        if len(args) > 1 and trees.repeats(args):  # in the loop, `x[i]` is another tensor each time
            args = tuple(argument[:] for argument in args)
        return self._dispatch(self._loop, self._run, Call(args, kwargs, True))
