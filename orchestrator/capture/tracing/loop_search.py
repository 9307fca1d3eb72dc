"""Finding the loops over plain lists of modules in one recorded call, and whether each may run fused in later ones.

A loop is a line of the step that calls the modules of a list, one after another. To fuse it is to run all its members
when the first is called. So nothing that happens between their calls may matter to them, and the backward must treat
them as one. The call runs as it was written; this only looks on. fused_loops.py acts on what is found.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.base import trees
from orchestrator.capture.passes import alike
from orchestrator.capture.passes.schedule import regions
from orchestrator.capture.trace import NodeKind, Origin, Trace, views_in
from orchestrator.capture.tracing import fused_loops
from orchestrator.capture.tracing.fused_loops import Loop, Route, Starts, site_of
from orchestrator.capture.tracing.recorder import Recorder
from orchestrator.compat import settings
from orchestrator.compat.autograd import accumulating, backward_id, keeps_graph
from orchestrator.compat.modules import children
from orchestrator.compat.tensors import base_of, version, without_interception
from orchestrator.containers.base import Container
from orchestrator.storage.fast_path import FastPath
from orchestrator.watch import host_reads
from orchestrator.watch.intercept import owner_of
from orchestrator.watch.recording import Phase
from orchestrator.watch.state import PythonState

_ON_GRADIENTS = ("register_hook", "register_prehook", "retain_grad")
_SEPARATE_BACKWARDS = "is in a loop whose members are not all reached by the same backward"
IN_SEQUENCE = "takes what an earlier member has returned"
_ROUTED = (
    "for a loop over labels, write `self.members = orc.Routed(self.members)` once, "
    "and `y = self.members(x, labels)` in place of the loop"
)


@dataclass
class _Backward:
    """One that has reached a loop's outputs."""

    frees_graph: bool
    plain: bool  # it is not `autograd.grad`, or `backward(inputs=...)`
    node: int  # where the trace stood
    leaves: dict[int, set[int]] = field(default_factory=lambda: defaultdict(set))  # of each member's output


@dataclass
class _Seen:
    """The calls that one line has made, until it came to a module for the second time."""

    start: Hashable
    modes: Any
    first: Any  # the first call's arguments, until the loop is over
    frame: FrameType | None = None  # likewise, as long as all the calls have come from it
    members: list[nn.Module] = field(default_factory=list)
    spans: list[range] = field(default_factory=list)  # of the trace's nodes
    # For each positional argument and each member: is it the first member's, and how far from that does it lie?
    places: list[list[tuple[bool, int | None]]] = field(default_factory=list)
    inputs: set[int | None] = field(default_factory=set)  # buffers
    rows: set[Any] = field(default_factory=set)
    needs_gradient: set[int] = field(default_factory=set)  # positions of arguments
    backwards: dict[int, _Backward] = field(default_factory=dict)
    differentiable: int = 0  # members whose outputs need a gradient
    has_several: bool = False  # such outputs, in one member
    reason: str | None = None  # worded to follow "it", which is a member

    def refuse(self, reason: str) -> None:
        self.reason = self.reason or reason

    def end(self) -> None:
        self.first = self.frame = None

    def goes_on(self, module: nn.Module, frame: FrameType) -> bool:
        """A helper that loops over one list, and is then called for another, has run two loops."""
        if self.frame is not frame and len(self.members) == 1:
            self.frame = None
        return self.frame in (None, frame) and id(module) not in map(id, self.members)


class LoopSearch:
    def __init__(self, recorder: Recorder, state: PythonState) -> None:
        self._recorder, self._state, self._starts = recorder, state, Starts()
        self._open: list[dict[Hashable, _Seen]] = [{}]  # by site, for each call of a module that is under way
        self._seen: list[tuple[_Seen, list[nn.Module]]] = []  # each with the modules that it runs inside
        self._callers: list[nn.Module] = []

    def call(self, module: nn.Module, frame: FrameType, args: Any, kwargs: Any, run: Callable[[], Any]) -> Any:
        nodes, read_back = self._recorder.trace.nodes, self._state.objects_read_back
        with self._recorder.during(Phase.UNSEEN), without_interception():
            seen = self._before(module, frame, args, kwargs)
        start, buffers = len(nodes), len(self._recorder.trace.buffers)
        self._open.append({})
        self._callers.append(module)
        try:
            output = run()
        except BaseException:
            seen.refuse("raises an error")
            raise
        finally:
            self._callers.pop()
            for inner in self._open.pop().values():
                inner.end()
            seen.spans.append(range(start, len(nodes)))
        with self._recorder.during(Phase.UNSEEN), without_interception():
            if read_back != self._state.objects_read_back:
                seen.refuse("reads an object that the step has assigned to an attribute")
            seen.inputs.update(map(self._recorder.buffer_of, trees.tensors((args, kwargs))))
            self._after(seen, trees.tensors(output), buffers)
        return output

    def _before(self, module: nn.Module, frame: FrameType, args: Any, kwargs: Any) -> _Seen:
        site, modes = site_of(frame), (settings.modes(), settings.mark())
        start, seen = self._starts.next(site, module), self._open[-1].get(site)
        if seen is None or not seen.goes_on(module, frame):
            if seen is not None:
                seen.end()
            seen = self._open[-1][site] = _Seen(start, modes, fused_loops.frozen((args, kwargs)), frame)
            seen.places = [[] for _ in args]
            self._seen.append((seen, list(self._callers)))
        seen.members.append(module)
        if modes != seen.modes:
            seen.refuse("is called in another grad mode, or under other settings, than the member before")
        if len(args) != len(seen.places) or not fused_loops.is_same(kwargs, seen.first[1]):
            seen.refuse("is given keyword arguments that are not the same tensors and constants for all members")
        if trees.repeats(args) != trees.repeats(seen.first[0]):
            seen.refuse("is given one tensor twice, where another member is given two")
        for position, (places, first, argument) in enumerate(zip(seen.places, seen.first[0], args)):
            places.append((fused_loops.is_same(first, argument), fused_loops.distance(first, argument)))
            if isinstance(argument, Tensor):
                seen.rows.add((position, argument.shape[:1] if not argument.is_nested else None))
                seen.needs_gradient.update([position] * fused_loops.needs_gradient(argument))
            elif not places[-1][0]:
                seen.refuse("is given an argument that is neither a tensor nor one constant for all members")
        return seen

    def _after(self, seen: _Seen, outputs: Sequence[Tensor], first_buffer: int) -> None:
        made, trace = list(map(self._recorder.buffer_of, outputs)), self._recorder.trace
        new = {n for n in made if n is not None and n >= first_buffer and trace.buffers[n].origin is Origin.OPERATOR}
        if len(new) < len(made):
            seen.refuse("returns a tensor that shares memory with an input, a weight or another output")
        if seen.reason is None and (nodes := [_node_of(output) for output in outputs if output.requires_grad]):
            seen.differentiable += 1
            seen.has_several |= len(nodes) > 1
            parameters = list(seen.members[-1].parameters())
            note = _BackwardNote(seen, trace, len(seen.members) - 1, parameters)
            for leaf, node in enumerate(nodes):
                node.register_prehook(lambda _, leaf=leaf: note(leaf))

    @property
    def has_loops(self) -> bool:
        return any(len(seen.members) >= alike.FEWEST for seen, _ in self._seen)

    def finish(self) -> list[Loop]:
        """The loops of the call, which has ended."""
        several = [(seen, callers) for seen, callers in self._seen if len(seen.members) > 1]
        lists = [(whole, _modules_in(whole)) for whole in self._state.collections()] if several else []
        loops, fused = [], set[int]()
        for seen, callers in several:  # outer ones come first
            called = set(map(id, seen.members))
            homes = [(whole, own) for whole, own in lists if called <= own.keys()]
            if not homes or any(isinstance(whole, Container) for whole, _ in homes) or fused & {*map(id, callers)}:
                continue
            names = min((own for _, own in homes), key=len)
            routes = self._routes(seen)
            if (reason := self._against(seen, len(names))) is None:
                fused |= called
            loops.append(Loop(seen.start, seen.members, [names[id(one)] for one in seen.members], routes, reason))
        for seen, _ in self._seen:
            seen.end()
        return loops

    def _is_plain(self, seen: _Seen) -> bool:
        """Does the step ask for no gradient but those of its leaves?"""
        plain = all(backward.plain for backward in seen.backwards.values())
        return plain and self._state.names.keys().isdisjoint(_ON_GRADIENTS)

    def _routes(self, seen: _Seen) -> list[Route]:
        """The gradient of one view for all members passes their own views by, so nothing may be waiting at those."""
        plain, routes = self._is_plain(seen), []
        for position, places in enumerate(seen.places):
            distances: list[Any] = [distance for _, distance in places]
            even = None not in distances and len({b - a for a, b in pairwise(distances)}) == 1 and distances[1] >= 0
            if all(same for same, _ in places):
                routes.append(Route())
            elif even and (plain or position not in seen.needs_gradient):
                routes.append(Route(spacing=distances[1]))
            else:
                routes.append(Route(listed=True))
        return routes

    def _against(self, seen: _Seen, size: int) -> str | None:
        recorder = self._recorder
        if recorder.refusal is not None:
            if len(seen.rows) > len(seen.places) and host_reads.is_about_values(recorder.refusal):
                recorder.refusal = f"{recorder.refusal.partition('; ')[0]}; {_ROUTED}"
            return f"is called by a step that is not recorded, as that {recorder.refusal}"
        if len(seen.members) < size:
            return f"is in a loop that calls only {len(seen.members)} of {size} members"
        with without_interception():
            if any(not isinstance(owner_of(p), FastPath | None) for one in seen.members for p in one.parameters()):
                return "is placed on a worker"
        if seen.has_several and not self._is_plain(seen):
            return "has several outputs, and the step may ask for the gradient that one gives another"
        if recorder.drew_in_backward and seen.backwards:
            return "is in a step whose backward draws random numbers, which fusing would change"
        return _against_reordering(seen, recorder.trace) or seen.reason or _against_one_backward(seen)


class _BackwardNote:
    """Tells a loop which backwards reach one member's output."""

    def __init__(self, seen: _Seen, trace: Trace, member: int, parameters: Sequence[Tensor]) -> None:
        self._seen, self._trace, self._member = weakref.ref(seen), weakref.ref(trace), member
        self._parameters, self._versions = parameters, list(map(version, parameters))

    def __call__(self, leaf: int) -> None:
        if (seen := self._seen()) is None or (trace := self._trace()) is None:
            return
        new = _Backward(not keeps_graph(), accumulating(), len(trace.nodes))
        seen.backwards.setdefault(backward_id(), new).leaves[self._member].add(leaf)
        with without_interception():
            if list(map(version, self._parameters)) != self._versions:
                seen.refuse("has weights that are edited between its forward and its backward")


def _node_of(output: Tensor) -> Any:
    """An edit of a view in place drops the view's own node."""
    base = base_of(output)
    return torch.autograd.graph.get_gradient_edge(output if base is None or not base.requires_grad else base).node


def _modules_in(collection: Any) -> dict[int, Any]:
    """By id, the name or the index of each."""
    collection = children(collection) if isinstance(collection, nn.Module) else collection
    entries = dict.items(collection) if isinstance(collection, dict) else enumerate(collection)
    return {id(value): name for name, value in entries if issubclass(type(value), nn.Module)}


def _against_reordering(seen: _Seen, trace: Trace) -> str | None:
    """Would it matter if all the members ran at the first one's call? Between themselves, the engine sees to that."""
    region, nodes = regions(trace.buffers), trace.nodes
    made, reads, edits = set[int](), set[int](), set[int]()
    gaps = [range(one.stop, other.start) for one, other in pairwise(seen.spans)]
    for span, gap in zip(seen.spans, [*gaps, range(0)]):
        own = {view.buffer for n in span for view in views_in(nodes[n].result)}
        own_reads = {buffer for n in span for buffer in nodes[n].reads} - own
        if own_reads & made:
            return IN_SEQUENCE
        if any(nodes[n].drew for n in span):
            return "draws random numbers, which fusing would change"
        made |= own
        for node in (nodes[n] for n in gap if not made.isdisjoint(nodes[n].reads)):  # as an activation does
            made |= node.writes
        reads |= own_reads
        edits |= {buffer for n in span for buffer in nodes[n].writes} - own
    if edits & seen.inputs:
        return "edits its input in place"
    if any(backward.node < seen.spans[-1].stop for backward in seen.backwards.values()):
        return _SEPARATE_BACKWARDS
    between = [nodes[n] for gap in gaps for n in gap]
    if any(node.kind is NodeKind.HOST for node in nodes[seen.spans[0].start : seen.spans[-1].stop]):
        return "is in a loop that also steps an optimiser, or otherwise needs the host"
    reads, edits = {region[n] for n in reads}, {region[n] for n in edits}
    if any(region[n] in reads for node in between for n in node.writes):
        return "reads a tensor that is made or edited inside the loop"
    if any(region[n] in edits for node in between for n in node.reads):
        return "updates a buffer that the loop reads"
    end = max((backward.node for backward in seen.backwards.values()), default=0)
    later = (n for node in nodes[seen.spans[-1].stop : end] if node.kind is not NodeKind.HOST for n in node.writes)
    if any(region[n] in reads - edits for n in later):
        return "reads a tensor that is edited between its forward and its backward"
    return None


def _against_one_backward(seen: _Seen) -> str | None:
    """Fused members have one graph, which a backward runs, and frees, for all of them."""
    backwards = list(seen.backwards.values())
    for backward in backwards:
        if len(backward.leaves) < seen.differentiable or len(set(map(frozenset, backward.leaves.values()))) > 1:
            return _SEPARATE_BACKWARDS
    if any(backward.frees_graph for backward in backwards[:-1]):
        return "has outputs that get a backward each"
    return None
