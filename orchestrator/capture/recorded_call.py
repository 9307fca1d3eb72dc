"""Making one real call under the recorder and the observer, and what is kept of it.

A `Recording` never changes once it is made. `admit` says whether a replay would be the call, and gives the only thing
with which a `Replayer` can run: the call's `Inputs`.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from operator import call
from typing import Any, NamedTuple

import torch
from torch import Tensor

from orchestrator import fallbacks
from orchestrator.base import interrupts, trees
from orchestrator.capture.codegen import Values
from orchestrator.capture.passes import parts
from orchestrator.capture.passes.batch import Batched
from orchestrator.capture.passes.compiler import Compiler
from orchestrator.capture.replay import batch_check, graphs, operators
from orchestrator.capture.replay.redo import Redo
from orchestrator.capture.scan import Scan
from orchestrator.capture.trace import Origin, Trace, View
from orchestrator.capture.tracing import fused_loops
from orchestrator.capture.tracing.faults import Faults, Site
from orchestrator.capture.tracing.fused_loops import FusedLoops, Loop
from orchestrator.capture.tracing.gradients import GradientChanges, LeafGradients
from orchestrator.capture.tracing.loop_search import LoopSearch
from orchestrator.capture.tracing.observer import HostStep, StepObserver, is_users_own
from orchestrator.capture.tracing.recorder import Recorder
from orchestrator.capture.tracing.sparsity import most_nonzeros
from orchestrator.capture.tracing.stock import StockCalls
from orchestrator.compat import settings
from orchestrator.compat.tensors import without_interception
from orchestrator.containers.base import Container
from orchestrator.storage import memory as storage_memory
from orchestrator.watch import trust, values
from orchestrator.watch.guards import MISSING, TensorFacts, Watch
from orchestrator.watch.recording import Participant
from orchestrator.watch.state import PythonState

_DATA_PTR = torch.UntypedStorage.data_ptr
_IN_A_TENSOR = "do that outside the step, or keep the value in a tensor and edit that in place"


@dataclass
class Memory:
    """What a captured function carries from one recorded call to the next."""

    compiler: Compiler | None = None
    batches: bool = True  # False if a replay must round as an eager call does
    faults: Faults = field(default_factory=Faults)
    bounds: dict[View, int] = field(default_factory=dict)
    may_stack: bool = True  # False if the latest search has found no loop to fuse
    has_loops: bool = False  # has one line called many modules?
    # Are the steps of optimisers that are not torch's recorded as plain Python, so that they can be batched? None
    # until one is. False once that has failed, as it does if they count their steps: then a replay calls them.
    inlines: bool | None = None

    def inline(self, optimizer: Any) -> bool:
        if self.has_loops and self.batches and self.inlines is not False and is_users_own(optimizer):
            self.inlines = True
            return True
        return False


class FailedGuard(NamedTuple):
    reason: str  # a clause
    read: Callable[[], Any] | None = None  # the value that has changed, if it is one


class Inputs(NamedTuple):
    values: Values
    storages: list[Any]  # keeps the memory from outside alive through the replay


class Store(NamedTuple):
    """An attribute that the step assigns without having read it, such as an auxiliary loss kept on `self`."""

    attributes: dict[str, Any]
    name: str
    constant: Any  # MISSING if the value is among the trace's results


@dataclass(frozen=True)
class OutsideMemory:
    """The storages that a trace uses and does not make, such as weights."""

    buffers: list[int]
    storages: list["weakref.ref[torch.UntypedStorage]"]
    addresses: list[int]
    edited: frozenset[int]  # addresses

    @classmethod
    def of(cls, trace: Trace) -> "OutsideMemory":
        found = {n: (b.storage, b.address) for n, b in enumerate(trace.buffers) if b.storage is not None}
        edited = frozenset(found[n][1] for n in trace.written() & found.keys())
        return cls(list(found), [one[0] for one in found.values()], [one[1] for one in found.values()], edited)


@dataclass(frozen=True)
class Recording:
    trace: Trace
    refusal: str | None  # why it cannot be replayed, worded to follow 'it'
    settled: bool  # False if the call did set-up, so that the next will differ from it
    depends_on_host: bool  # does it use, after a foreign optimiser's or scheduler's step, what that could change?
    watch: Watch
    participants: tuple[Participant, ...]
    repeated: tuple[Callable[[], Any], ...]
    gradients: GradientChanges
    stores: tuple[Store, ...]
    outside: OutsideMemory
    arguments: Mapping[int, int]  # for each buffer that is an argument, its position
    edited_arguments: tuple[int, ...]
    edited_tensors: tuple[Tensor, ...]  # of the user's, whose versions a replay must raise
    bounds: Mapping[int, int]  # by an argument's position: the most nonzeros in a row that it may have
    sites: tuple[Site, ...]
    loops: tuple[Loop, ...]
    containers: tuple["weakref.ref[Container]", ...]  # for orc.explain

    @property
    def expired(self) -> bool:
        return None in map(call, self.outside.storages)

    def admit(self, tensors: Sequence[Tensor]) -> Inputs | FailedGuard:
        """What a replay needs for these tensor arguments, or why it would not be the call."""
        if (change := self.watch.change()) is not None:
            return FailedGuard(f"{change.what} has changed", change.read)
        for participant in self.participants:
            participant.refresh()
        for participant in self.participants:
            if (reason := participant.check()) is not None:
                return FailedGuard(reason)
        outside = self.outside
        storages: list[Any] = list(map(call, outside.storages))
        if None in storages or list(map(_DATA_PTR, storages)) != outside.addresses:
            return FailedGuard(self._replaced(storages))
        places = [tensor.untyped_storage().data_ptr() for tensor in tensors]
        if not outside.edited.isdisjoint(places) or (
            self.edited_arguments
            and any((places + outside.addresses).count(places[n]) > 1 for n in self.edited_arguments)
        ):
            return FailedGuard("an argument shares memory with a tensor that it edits")
        if self.bounds and any(most_nonzeros(tensors[position]) > bound for position, bound in self.bounds.items()):
            return FailedGuard("a row has more labels than any before")
        if (given := self.gradients.inputs()) is None:
            return FailedGuard("other parameters have gradients than when it was recorded")
        for buffer, position in self.arguments.items():
            given[buffer] = tensors[position]
        return Inputs(given, storages)

    def _replaced(self, storages: Sequence[Any]) -> str:
        pairs = zip(self.outside.buffers, storages, self.outside.addresses)
        buffer = next(n for n, storage, address in pairs if storage is None or storage.data_ptr() != address)
        shape = tuple(self.trace.buffers[buffer].base.size)
        user = next(
            (f"{node.name} uses{node.where}" for node in self.trace.nodes if buffer in node.reads), "it returns"
        )
        return f"the tensor of shape {shape} that {user} has been replaced"


class Finding(NamedTuple):
    """The loops that a call has found, and the Python state under which another call would run the same ones."""

    loops: tuple[Loop, ...]
    watch: Watch | None  # None if the call was refused, so that its state is not all known

    @classmethod
    def of(cls, recording: Recording) -> "Finding":
        """The weights are about to move into stacks, so their places do not count."""
        entries = (e._replace(layout=None) if isinstance(e, TensorFacts) else e for e in recording.watch.entries)
        return cls(recording.loops, None if recording.refusal else Watch(entries))

    def holds(self) -> bool:
        return self.watch is not None and self.watch.change() is None


def record(
    run: Callable[[Sequence[Tensor]], Any],
    tensors: Sequence[Tensor],
    roots: dict[str, Any],
    memory: Memory,
    loops: Sequence[Loop] | None,
) -> tuple[Any, Recording]:
    """Make the real call, `run(tensors)`. `roots` are the function and its other arguments, each with a name.

    `loops` are those that a call under the same conditions has found. With None, this call looks for them.
    """
    to_fuse = [loop for loop in loops or () if loop.reason is None]
    if loops is None:
        fused_loops.leave_fast_paths()
    for loop in to_fuse:  # moving the weights into stacks is no part of the step
        loop.execution.grouping(loop.members)
    redo = None if memory.compiler is None else Redo(memory.compiler)
    recorder = Recorder(memory.faults, memory.bounds, redo, memory.has_loops and memory.batches)
    # Each argument gets a storage of its own, so that it cannot be taken for the tensor that it is a slice of.
    own = trees.map_once(lambda tensor: storage_memory.alias(tensor.detach()), tensors)
    for position, tensor in enumerate(own):
        if tensor.numel():
            recorder.add_argument(tensor, position)
    leaves, may_adopt = LeafGradients(recorder), loops is not None or not memory.may_stack
    stock = StockCalls(recorder, may_adopt, gains=memory.compiler is not None or memory.has_loops)
    with StepObserver(recorder, leaves.add, stock.stand_in, memory.inline) as observer:
        search, fused = LoopSearch(recorder, observer.state), FusedLoops(recorder, observer.state, to_fuse)
        with observer.watching(roots):
            stock.install(observer.patches)
            if loops is None or to_fuse:
                fused_loops.intercept_calls(observer.patches, recorder, fused.call if to_fuse else search.call)
            try:
                result = trust.call_under_observer(partial(run, own))
            finally:
                fused.end()
        with recorder:
            for participant in recorder.participants.values():
                participant.finish()
                if isinstance(participant, HostStep) and any(map(observer.state.has, participant.scheduled_groups())):
                    recorder.refuse("reads an optimiser's options, which its scheduler changes; read them outside")
        stores, stored = _stores(observer.state)
        # After a bad label such edits must not go on, so the replay waits for the device.
        if recorder.sites and recorder.edits_freely and not recorder.refusal:
            recorder.add_call(partial(memory.faults.raise_deferred, keep_open=True), (), None, None)
            recorder.trace.nodes.insert(recorder.trace.checked_at, recorder.trace.nodes.pop())
        recorder.finish(result, stored)
        gradients, python = leaves.changes(), Watch([*observer.state.entries(), *values.torchs_functions()])
        if any(_shares_memory(array, recorder.trace) for array in observer.state.arrays):
            recorder.refuse("uses both a NumPy array and a tensor on its memory; use the tensor alone")
        known = list(observer.state.tensors.values())
        reached = [
            weakref.ref(one.owner) for one in observer.state.objects.values() if isinstance(one.owner, Container)
        ]
        if recorder.settled and not recorder.refusal and (change := python.change()) is not None:
            recorder.refusal = f"changes {change.what}, and a replay runs no Python; {change.remedy or _IN_A_TENSOR}"
        if loops is None:
            loops = search.finish()
            memory.may_stack, memory.has_loops = not all(loop.reason for loop in loops), search.has_loops
            if memory.may_stack or memory.has_loops:  # the next call will be another, so this is not worth compiling
                recorder.settled, redo = False, None
    # The step could be recorded as it was written. What a call refuses while it sets things up may not come again.
    for loop in to_fuse if recorder.refusal and recorder.settled else ():
        loop.reason = f"is in a step that could not be recorded with it fused, as that {recorder.refusal}"

    if redo is not None and not recorder.refusal:
        with _outside_autocast(settings.modes().autocast), torch.no_grad():
            redo(recorder.trace, recorder.memory(), memory.batches)

    trace, outside = recorder.trace, OutsideMemory.of(recorder.trace)
    arguments = {n: buffer.position for n, buffer in enumerate(trace.buffers) if buffer.origin is Origin.ARGUMENT}
    edited = tuple(arguments[n] for n in trace.written() & arguments.keys())
    torch.autograd.graph.increment_version([tensors[n] for n in edited if not tensors[n].is_inference()])
    return result, Recording(
        trace=trace,
        refusal=recorder.refusal,
        settled=recorder.settled,
        depends_on_host=recorder.depends_on_host,
        watch=python,
        participants=tuple(recorder.participants.values()),
        repeated=tuple(recorder.repeated),
        gradients=gradients,
        stores=stores,
        outside=outside,
        arguments=arguments,
        edited_arguments=edited,
        edited_tensors=() if recorder.refusal else _edited_among(known, outside),
        bounds=recorder.sparsity.argument_bounds,
        sites=tuple(recorder.sites),
        loops=tuple(loops),
        containers=tuple(reached),
    )


def _outside_autocast(autocast: Sequence[tuple[str, torch.dtype]]) -> ExitStack:
    """The casts are among the recorded operators."""
    stack = ExitStack()
    for device, _ in autocast:
        stack.enter_context(torch.autocast(device, enabled=False))
    return stack


def _shares_memory(array: Any, trace: Trace) -> bool:
    """With a tensor from outside. Then an edit of the array would change what operators read, and is no operator."""
    return any(buffer.storage and 0 <= array.ctypes.data - buffer.address < buffer.size for buffer in trace.buffers)


def _lying_at(addresses: frozenset[int], tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    with without_interception():
        dense = [t for t in tensors if not (t.is_inference() or torch.nn.parameter.is_lazy(t)) and _is_dense(t)]
        return tuple(tensor for tensor in dense if tensor.untyped_storage().data_ptr() in addresses)


def _edited_among(tensors: Sequence[Tensor], outside: OutsideMemory) -> tuple[Tensor, ...]:
    """By storage, and not by address: a stack's first weight lies where the stack does, and has its own version."""
    storages = set(map(call, outside.storages))
    with without_interception():
        return tuple(tensor for tensor in _lying_at(outside.edited, tensors) if tensor.untyped_storage() in storages)


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def _stores(state: PythonState) -> tuple[tuple[Store, ...], list[tuple[str, Any]]]:
    """What a replay must assign, and the values that it must compute for that, each with words to name it by."""
    stores, computed = [], []
    for watched in state.objects.values():
        for name, what in watched.stores.items():
            value = watched.attributes.get(name, MISSING)
            if name in watched.shown and name not in watched.assigned:
                continue  # it is assigned before a host call, which may then change it
            if name in watched.reads or value is MISSING or not watched.must_store(name):
                watched.reads.setdefault(name, what)  # it must be found, and left, as it was found now
            elif state.has(value):
                stores.append(Store(watched.attributes, name, value))
            else:
                stores.append(Store(watched.attributes, name, MISSING))
                computed.append((what, value))
    return tuple(stores), computed


class Replayer:
    """A recording that a second call has confirmed, with the code that replays it."""

    def __init__(self, recording: Recording, memory: Memory) -> None:
        self.recording, self._faults, self._compiler = recording, memory.faults, memory.compiler
        self.fallback: str | None = None
        self.surprise: str | None = None  # what a host call changed in the middle of the latest replay
        self.replays = 0
        self._host_steps = [one for one in recording.participants if isinstance(one, HostStep)]
        self._before = [
            one.before_replay for one in recording.participants if type(one).before_replay != Participant.before_replay
        ]
        self.follows_itself = False  # has a scan seen its guards hold right after a replay?
        # Without its host calls, a trace that has results of such calls could not be checked.
        batches = memory.batches and batch_check.can_repeat(recording.trace)
        self.batched = Batched(recording.trace) if batches else None
        self._prepare(recording.trace if self.batched is None else self.batched.trace)
        self._unchecked = self.batched is not None and self.batched.trace is not recording.trace
        self._batch_fallback: str | None = None

    def _prepare(self, trace: Trace) -> None:
        sites, self.trace = self.recording.sites, trace
        for loop in self.recording.loops if self.batched else ():
            loop.batches = self.batched.reasons  # type: ignore[union-attr]
        raise_deferred = partial(self._faults.raise_deferred, keep_open=True) if sites else None
        self.nodes = operators.live_nodes(trace, raise_deferred, len(sites))
        operators.reserve_memory(self.nodes)
        if self._compiler is not None:
            self.trace, self.nodes = self._compiler.applied(trace, self.nodes)
            self._compiler.say_if_idle(self.nodes)
        with torch.inference_mode(False):
            device = parts.main_gpu(self.nodes)
            self._backend: operators.ReplayBackend = (
                operators.OperatorReplay(self.trace, self.nodes)
                if device is None
                else graphs.GraphReplay(self.trace, self.nodes, device)
            )

    def _check_batches(self, given: Values) -> None:
        assert self.batched is not None
        recorded = self.recording.trace
        with torch.no_grad():
            agrees = batch_check.agrees(recorded, self.batched.trace, given)
        self._unchecked = False
        if not agrees:
            self._batch_fallback = "its like operators are not batched, as the batches gave another result"
            self.batched.give_up(recorded, "gave another result in batches")
            self._prepare(recorded)

    @interrupts.deferred
    def __call__(self, inputs: Inputs, autocast: Sequence[tuple[str, torch.dtype]]) -> Any:
        recording = self.recording
        if recording.sites:
            self._faults.replaying(recording.sites)
        for callback in self._before:
            callback()
        if autocast or self._unchecked:
            with _outside_autocast(autocast):
                if self._unchecked:
                    self._check_batches(inputs.values)
                leaves, computed = self._backend(inputs.values)
        else:
            leaves, computed = self._backend(inputs.values)
        recording.gradients.leave(computed)
        if self._host_steps:
            self._after_host_steps()
        if recording.edited_tensors:
            torch.autograd.graph.increment_version(recording.edited_tensors)
        for callback in recording.repeated:
            callback()
        self.replays += 1
        fallback = (
            self._batch_fallback
            or self._backend.fallback
            or (None if self._compiler is None else self._compiler.fallback)
        )
        if fallback is not self.fallback:
            self.fallback = fallback
            fallbacks.report(f"A step under orc.capture is slower than it could be: {self.fallback}.")
        return self._hand_over(leaves)

    def go_on(self, scan: Scan, count: int) -> None:
        """Take the next `count` steps of a scan with no look at the guards, if nothing in a replay can trip them.

        The step before must have been a replay, and nothing may have run since.
        """
        recording, backend, autocast = self.recording, self._backend, settings.modes().autocast
        reads_values = recording.bounds or _lying_at(recording.outside.edited, list(values.COMPARED.values()))
        if not self.follows_itself or self._host_steps or recording.gradients.used or reads_values:
            return
        storages, replays, end = list(map(call, recording.outside.storages)), self.replays, scan.done + count
        given = {buffer: scan.tensors[position] for buffer, position in recording.arguments.items()}

        def replay() -> None:
            scan.add(self(Inputs({buffer: tensor[scan.done] for buffer, tensor in given.items()}, storages), autocast))

        @interrupts.deferred
        def launch(graph: graphs.GraphReplay) -> None:
            """The last step is an ordinary replay, which leaves Python's state as all of them would."""
            scan.done += graph.launch_many(given, scan.columns, range(scan.done, end - 1))
            replay()

        if isinstance(backend, graphs.GraphReplay) and not self._before and count > 1:
            with interrupts.deferrable():
                launch(backend)
        while scan.done < end:
            replay()
        self.replays = replays  # towards the periodic check, which looks for what the user has changed between calls

    def _after_host_steps(self) -> None:
        left = [pair for step in self._host_steps for pair in step.left]
        for step in self._host_steps:
            step.left = []
        if self.recording.depends_on_host and (change := self.recording.watch.change()) is not None:
            self.surprise = change.what
        elif self.recording.depends_on_host and left:
            self.surprise = "a parameter's `.grad`"
        elif any(step.tensor_use.seen for step in self._host_steps):
            self.surprise = "its use of tensors"
        else:
            for leaf, grad in left:
                leaf.grad = grad

    def _hand_over(self, leaves: list[Any]) -> Any:
        """Assign what the step assigns, and return what it returns."""
        trace = self.recording.trace
        result = trees.unflatten(leaves, trace.result_spec)
        result, *assigned = result if trace.stored else [result]
        for attributes, name, constant in self.recording.stores:
            attributes[name] = assigned.pop(0) if constant is MISSING else constant
        return result
