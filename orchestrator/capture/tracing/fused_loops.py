"""Running the members of a plain loop together, in a recorded call.

The user's loop still runs. When it calls the first member, all run as a hidden container, and each later call is handed
its output. That is a prediction, from an earlier call under the same conditions (loop_search.py). So each call is
checked first. If one is not as expected, the members from there on run as they were written, and nothing is lost.

When they run, only the first member's inputs are known. A `Route` says how the others' follow from those.
"""

import gc
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from orchestrator.base import trees
from orchestrator.capture.tracing.recorder import Recorder
from orchestrator.compat import settings
from orchestrator.compat.autograd import is_plain_view
from orchestrator.compat.dispatch import caller
from orchestrator.compat.modules import parameters_in
from orchestrator.compat.tensors import base_of, version
from orchestrator.containers.base import Container
from orchestrator.containers.execution import Unit
from orchestrator.containers.local import LocalExecution
from orchestrator.members.call import Call
from orchestrator.storage import memory
from orchestrator.watch import recording, trust, values
from orchestrator.watch.guards import Watch, first_change, same_value, subject, tensor_facts
from orchestrator.watch.ledger import Ledger
from orchestrator.watch.patches import Patches
from orchestrator.watch.recording import Phase
from orchestrator.watch.state import PythonState


class Route(NamedTuple):
    """How one argument varies from member to member. With neither field set, all get the same."""

    spacing: int | None = None  # they get views of one tensor, so many elements apart
    listed: bool = False  # they get the entries of a list or a dict


def needs_gradient(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def is_same(one: Any, other: Any) -> bool:
    """The same tensors and constants, in the same structure. Any other object might change between two members."""
    (leaves, spec), (others, other_spec) = trees.flatten(one), trees.flatten(other)
    plain = all(
        type(leaf) is Tensor or isinstance(leaf, torch.nn.Parameter) or values.is_constant(leaf) for leaf in leaves
    )
    return plain and spec == other_spec and all(map(same_value, leaves, others))


def frozen(tree: Any) -> Any:
    """With lists and dicts of its own, as the loop may edit those that it passes."""
    return trees.unflatten(*trees.flatten(tree))


def distance(first: Any, other: Any) -> int | None:
    """In elements, if they are like views of one tensor, to which their gradients go unchanged."""
    if not all(type(one) is Tensor and one.layout == torch.strided and not one.is_nested for one in (first, other)):
        return None
    facts = [(t.shape, t.stride(), t.dtype, t.is_conj(), t.is_neg(), needs_gradient(t)) for t in (first, other)]
    if facts[0] != facts[1] or first.untyped_storage() is not other.untyped_storage():
        return None
    if needs_gradient(first) and not (base_of(first) is base_of(other) and all(map(is_plain_view, (first, other)))):
        return None
    return int(other.storage_offset() - first.storage_offset())


def _spaced(first: Tensor, spacing: int, count: int) -> Tensor | None:
    """All the views as one, with the members on axis 0."""
    source = base_of(first) if needs_gradient(first) else first.detach()
    end = first.storage_offset() + (count - 1) * spacing + memory.extent(first)
    if end * first.element_size() > first.untyped_storage().nbytes():
        return None
    return source.as_strided((count, *first.shape), (spacing, *first.stride()), first.storage_offset())


def _list_beginning_with(first: Tensor, names: Sequence[Any]) -> list[Tensor] | None:
    """It may have no name, as in `zip(members, make_inputs(x))`, so the collector is asked. A bad guess is noticed."""
    for holder in gc.get_referrers(first):
        if type(holder) in (list, tuple):
            entries = list(holder)
        elif type(holder) is dict:
            entries = [holder[name] for name in names] if all(name in holder for name in names) else [*holder.values()]
        else:
            continue
        if len(entries) == len(names) and entries[0] is first and all(type(entry) is Tensor for entry in entries):
            return entries
    return None


class Inputs:
    """Those that the members are expected to get."""

    def __init__(
        self, routes: Sequence[Route], names: Sequence[Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        self._routes, (self._args, self._kwargs) = routes, frozen((tuple(args), kwargs))
        split = any(route.spacing or route.listed for route in routes)
        given = {
            (route, id(one)): self._for_all(route, one, names) if split else one for route, one in zip(routes, args)
        }
        self._given = [given[route, id(one)] for route, one in zip(routes, args)]
        complete = len(args) == len(routes) and not (split and any(one is None for one in self._given))
        self.call = Call(tuple(self._given), kwargs, split) if complete else None
        self._tensors = [t for t in trees.tensors((self._given, kwargs)) if not t.is_inference()]
        self._facts = self._facts_now()

    @staticmethod
    def _for_all(route: Route, first: Any, names: Sequence[Any]) -> Any:
        if not isinstance(first, Tensor):
            return None
        if route.listed:
            return _list_beginning_with(first, names)
        if not route.spacing:
            return first.expand(len(names), *first.shape)
        return None if distance(first, first) is None else _spaced(first, route.spacing, len(names))

    def _facts_now(self) -> list[Any]:
        return [(version(tensor), tensor.requires_grad, tensor.shape, tensor.stride()) for tensor in self._tensors]

    def match(self, i: int, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        if len(args) != len(self._args) or not is_same(kwargs, self._kwargs) or self._facts_now() != self._facts:
            return False
        if trees.repeats(args) != trees.repeats(self._args):
            return False
        for route, first, given, argument in zip(self._routes, self._args, self._given, args):
            if route.spacing is not None:
                expected = distance(first, argument) == i * route.spacing
            else:
                expected = is_same(argument, given[i] if route.listed else first)
            if not expected:
                return False
        return True


_NO_LIST = "is given an input of its own that is in no list of the inputs"
# By the ids of their members, which they keep alive. All loops over the same members share one stack.
_EXECUTIONS = weakref.WeakValueDictionary[tuple[int, ...], LocalExecution]()
_LATEST = weakref.WeakValueDictionary[Hashable, "Loop"]()

OnCall = Callable[[nn.Module, FrameType, Any, Any, Callable[[], Any]], Any]


def site_of(frame: FrameType) -> Hashable:
    return frame.f_code, frame.f_lasti, frame.f_lineno


class Starts:
    """Names each call of a module in a way that is the same from one call of the step to the next."""

    def __init__(self) -> None:
        self._counts = Counter[Hashable]()

    def next(self, site: Hashable, module: nn.Module) -> tuple[Hashable, int, int]:
        self._counts[site, id(module)] += 1
        return site, id(module), self._counts[site, id(module)]


class Loop:
    """A loop that a step runs, and the reason if it stays one. That is worded to follow 'it', which is a member."""

    def __init__(
        self, start: Any, members: list[nn.Module], names: list[Any], routes: list[Route], reason: str | None
    ) -> None:
        self.start, self.members, self.names, self.routes, self.reason = start, members, names, routes, reason
        (code, _, line), key = start[0], tuple(map(id, members))
        self.place = f" at {code.co_filename}:{line}"
        self.execution = _EXECUTIONS.setdefault(key, LocalExecution("auto"))
        self.batches: dict[int, str | None] = {}  # `Batched.reasons` of the step's replay
        _LATEST[start[0], key] = self

    def units(self) -> list[Unit]:
        if self.reason is None and self.execution.was_called:
            return self.execution.units(self.members)
        return [Unit(tuple(range(len(self.members))), "loop", f"it {self.reason or 'is in a step that is warming up'}")]


def known_loops() -> list[Loop]:
    return list(_LATEST.values())


def leave_fast_paths() -> None:
    """Before a call in which loops run as written. A stack whose fast path ends inside a recording stays off it."""
    for execution in list(_EXECUTIONS.values()):
        for stack in execution.groupings.stacks:
            stack.fast_path.before_use()


def intercept_calls(patches: Patches, recorder: Recorder, on_call: OnCall) -> None:
    """Give `on_call` each call of a module by foreign code, with a function that makes the call."""
    original, depth = nn.Module.__call__, 0  # of containers, whose members are the engine's affair

    def __call__(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal depth
        if depth or not recorder.at_step_level():
            return original(module, *args, **kwargs)
        if issubclass(type(module), Container):
            depth += 1
            try:
                return original(module, *args, **kwargs)
            finally:
                depth -= 1
        if trust.author_of(caller(1)) is not trust.Author.FOREIGN:
            return original(module, *args, **kwargs)
        return on_call(module, caller(1), args, kwargs, lambda: original(module, *args, **kwargs))

    patches.replace(nn.Module, "__call__", __call__)


class _RunAhead:
    """The outputs that a loop has yet to ask for, and what they were computed from."""

    def __init__(self, loop: Loop, inputs: Inputs, recorder: Recorder, state: PythonState) -> None:
        assert inputs.call is not None
        self.loop, self.position, self._inputs = loop, 0, inputs
        with recording.paused():
            self._before = [Ledger(member.buffers(), random=False) for member in loop.members]
        self.outputs = loop.execution.fused_only(loop.members, inputs.call)
        with recorder.during(Phase.UNSEEN):
            self._settings, self._grouping = (settings.modes(), settings.mark()), loop.execution.groupings.recent
            # A member's tensors are looked at only when it is called, or the cost would grow with the members' square.
            self._own = [[tensor_facts("", tensor) for tensor in parameters_in(member)] for member in loop.members]
            theirs = {id(facts.tensor) for own in self._own for facts in own}
            self._python = Watch(entry for entry in state.as_it_is_now() if id(subject(entry)) not in theirs)

    def surprise(self, module: nn.Module, args: Any, kwargs: Any) -> str | None:
        """Why the output that is waiting may not be that of this call."""
        if module is not self.loop.members[self.position]:
            return "is not always called in the same order"
        if not self._inputs.match(self.position, args, kwargs) or (settings.modes(), settings.mark()) != self._settings:
            return "is not always given the input that the members before it would suggest"
        if (change := self._python.change()) is not None:
            return f"is in a loop that changes {change.what}"
        if self._grouping is None or self._grouping.watch.change() or first_change(self._own[self.position]):
            return "is changed inside the loop"
        return None

    def take_back(self) -> None:
        """The members whose outputs are left have not run after all."""
        with recording.paused():
            for i in self.outputs:
                self._before[i].undo()


class FusedLoops:
    def __init__(self, recorder: Recorder, state: PythonState, loops: Sequence[Loop]) -> None:
        self._recorder, self._state, self._starts = recorder, state, Starts()
        self._loops = {loop.start: loop for loop in loops if loop.reason is None}
        self._running: dict[Hashable, _RunAhead] = {}  # by site
        self._busy = False  # is the engine running members, whose own loops are not the step's?

    def call(self, module: nn.Module, frame: FrameType, args: Any, kwargs: Any, run: Callable[[], Any]) -> Any:
        if self._busy:
            return run()
        site = site_of(frame)
        if (loop := self._loops.get(self._starts.next(site, module))) is not None and site not in self._running:
            self._begin(site, loop, args, kwargs)
        elif (ahead := self._running.get(site)) is not None:
            with self._recorder.during(Phase.UNSEEN):
                if (reason := ahead.surprise(module, args, kwargs)) is not None:
                    self._give_up(site, reason)
        if (ahead := self._running.get(site)) is None:
            return run()
        position, ahead.position = ahead.position, ahead.position + 1
        fused, output = position in ahead.outputs, ahead.outputs.pop(position, None)
        if not ahead.outputs:
            del self._running[site]
        if fused:
            return output
        self._busy = True
        try:
            return run()
        finally:
            self._busy = False

    def _begin(self, site: Hashable, loop: Loop, args: Any, kwargs: Any) -> None:
        with self._recorder.during(Phase.UNSEEN):
            inputs = Inputs(loop.routes, loop.names, args, kwargs)
        if inputs.call is None:
            loop.reason = _NO_LIST
            self._recorder.setting_up()
            return
        self._busy = True
        try:
            self._running[site] = _RunAhead(loop, inputs, self._recorder, self._state)
        finally:
            self._busy = False

    def _give_up(self, site: Hashable, reason: str) -> None:
        ahead = self._running.pop(site)
        ahead.take_back()
        ahead.loop.reason = reason
        self._recorder.setting_up()

    def end(self) -> None:
        """The step has returned or raised."""
        for site in list(self._running):
            self._give_up(site, "is in a loop that does not always run to its end")
        for loop in self._loops.values():  # the members' own calls may come next, with weights of another shape
            for stack in loop.execution.groupings.stacks:
                stack.forget_edges()
