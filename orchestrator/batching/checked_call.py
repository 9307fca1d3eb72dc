"""A batched call that is watched, and can be taken back.

Batching runs the function's Python once where the loop runs it M times. That is the same only if the Python changes
nothing outside the call, and if the members meet nowhere. This shows both, with the observer of `orc.capture`.
It also compares each new kind of operator call with one member's own. All that it writes is saved first, so that the
loop can start afresh if anything is wrong.

A call that passes leaves a Watch on the Python state that it read. While that holds, a call with the same signature
takes the same path through the function, and needs no watching.
"""

import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from orchestrator import recording, trees
from orchestrator.analysis import values
from orchestrator.analysis.signature import Unfusable
from orchestrator.analysis.watch import Entry, Watch, attributes_of, whole
from orchestrator.batching import operator_check
from orchestrator.batching.batch import BatchedCall, Plan
from orchestrator.batching.gradients import Leaf
from orchestrator.batching.member import BatchedMember
from orchestrator.batching.refusal import Refusal
from orchestrator.batching.rules import SHARED_GRADIENT, StepRules
from orchestrator.batching.streams import Streams
from orchestrator.capture import host_reads, trust
from orchestrator.capture.arguments import entries_of
from orchestrator.capture.faults import Faults
from orchestrator.capture.observer import Observer
from orchestrator.capture.recorder import Phase, Recorder, edited_arguments
from orchestrator.capture.state import PythonState
from orchestrator.compat.autograd import graph_nodes, is_batched, unwrapped
from orchestrator.compat.dispatch import Schema, without_compiler
from orchestrator.compat.tensors import without_modes
from orchestrator.containers import policy
from orchestrator.containers.group import as_refusal
from orchestrator.fallbacks import first_line
from orchestrator.optim.groups import PerMember
from orchestrator.randomness import RandomState

_AS_AN_ARGUMENT = "pass the container and its orc.optimizer as arguments"
_EDITS_SHARED = "edits a tensor that all members share; give it an axis of members, and pass it as an argument"
_UNSEEDED = "whose draws cannot be taken from each member's own stream"
_REACHES_MEMBERS = f"uses the members' weights other than through its own member; {_AS_AN_ARGUMENT}"


class Passed(NamedTuple):
    result: Any
    watch: Watch | None  # None if its path may depend on the values of tensors, so that every call needs a check
    own_memory: bool


class _NeedsOwnMemory(Refusal):
    """An operator failed. It may have written a member's values into a tensor that was made once for all."""


class _Ledger(Recorder):
    """Sees each operator, and saves what it is about to overwrite. It keeps no trace."""

    def __init__(self, arguments: Sequence[Tensor]) -> None:
        super().__init__(Faults(), {})
        self.repeatable = True
        self.stopped: Refusal | None = None
        self.random, self._may_have_drawn = RandomState(), False
        self._made = weakref.WeakSet[torch.UntypedStorage]()
        self._saved: dict[Hashable, tuple[Tensor, Tensor]] = {}
        # Addresses of storages from outside.
        self._arguments = [_address(tensor) for tensor in arguments]
        self._shared: set[int] = set()
        self._written: set[int] = set()

    def stop(self, reason: str) -> NoReturn:
        self.stopped = self.stopped or Refusal(reason)
        raise self.stopped

    def refuse(self, reason: str) -> None:
        """What a replay could not do, a batch can. But it may decide the function's path."""
        self.repeatable = False

    def refuse_python(self, reason: str) -> None:
        self.stop(reason.replace("the step", "the function"))

    def before_host_step(self, owner: Any) -> None:
        self.stop(f"steps a {type(owner).__name__} that all members share; {_AS_AN_ARGUMENT}")

    def join(self, key: Hashable, make: Any) -> NoReturn:
        self.stop(f"uses a whole container or its optimiser; {_AS_AN_ARGUMENT}")

    def validate(self, values: Tensor, is_bad: Any, report: Any) -> None:
        self.repeatable &= not host_reads.would_be_caught()

    def call(self, function: Callable[..., Any], args: Sequence[Any], writes: Sequence[Tensor] | None) -> Any:
        with self.during(Phase.UNSEEN), recording.paused():
            for tensor in writes or ():
                self._save(tensor)
            return function(*args)

    def has_drawn(self) -> bool:
        """From a default generator."""
        drew, self._may_have_drawn = self._may_have_drawn, False
        return drew and self.random.torch_moved()

    def note_shared(self, tensor: Tensor) -> None:
        """The function uses a tensor that is not batched."""
        if tensor.untyped_storage() not in self._made and tensor.numel():
            self._shared.add(_address(tensor))
            if _address(tensor) in self._written:
                self.stop(_EDITS_SHARED)

    def _node(self, func: Any, schema: Schema, args: Any, kwargs: dict[str, Any]) -> None:
        self._may_have_drawn |= torch.Tag.nondeterministic_seeded in func.tags
        if host_reads.why_not_replayable(func, schema, args, kwargs):
            self.repeatable = False
        for tensor in trees.tensors(edited_arguments(schema, dict(zip(schema.arguments, args)) | kwargs)):
            self._save(tensor)

    def _dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = super()._dispatch(func, args, kwargs)
        if not self.paused:
            with without_modes():
                given = [] if func is torch.ops.aten.lift_fresh.default else trees.tensors((args, kwargs))
                known = set(map(_address, given))
                dense = [tensor for tensor in trees.tensors(result) if tensor.layout == torch.strided]
                own = [t.untyped_storage() for t in dense if _address(t) not in known]
                self._made.update(storage for storage in own if storage.resizable())  # else it is NumPy's memory
        return result

    def _save(self, tensor: Tensor) -> None:
        if tensor.untyped_storage() in self._made or not tensor.numel():
            return
        address = _address(tensor)
        if address in self._shared or self._arguments.count(address) > 1:
            self.stop(_EDITS_SHARED)
        self.repeatable &= address not in self._arguments  # the next call's may share memory with something
        self._written.add(address)
        if (key := (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)) not in self._saved:
            self._saved[key] = tensor, tensor.detach().clone()

    def undo(self) -> None:
        for tensor, before in reversed(self._saved.values()):
            with torch.inference_mode(tensor.is_inference()):
                tensor.data.copy_(before)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0


class _WatchedRules(StepRules):
    def __init__(
        self,
        ledger: _Ledger,
        plan: Plan,
        own_memory: bool,
        level: int,
        indices: Sequence[int],
        members: Sequence[BatchedMember],
    ) -> None:
        super().__init__(level, indices, own_memory)
        self._ledger, self._plan, self._batch = ledger, plan, members

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.tracing:
            return super().__torch_function__(func, types, args, kwargs)
        try:
            with self._ledger.during(Phase.UNSEEN):
                trees.map_tensors(self._note, (args, kwargs))
                if isinstance((kwargs or {}).get("generator"), torch.Generator):
                    raise Refusal("draws from a generator that all members share; give for_each seeds instead")
                return super().__torch_function__(func, types, args, kwargs)
        except (TypeError, AttributeError, torch.OutOfMemoryError):  # Python's operators go on after the first two
            raise
        except Exception as error:
            raise _NeedsOwnMemory(str(as_refusal(error))) from None

    def received(self, tensor: Tensor) -> Tensor:
        return super().received(self._note(tensor))

    def _note(self, tensor: Tensor) -> Tensor:
        with without_modes():
            if is_batched(tensor) and tensor.requires_grad:  # set by a constructor, out of any mode's sight
                raise Refusal("makes a Parameter or a Variable; write `x.clone().requires_grad_()`")
            if not is_batched(tensor) and tensor.layout == torch.strided:
                require_apart(self._plan, tensor)
                self._ledger.note_shared(tensor)
        return tensor

    def operate(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        with recording.paused():
            operator_check.require_same(self, super().operate, func, args, kwargs)
        result = super().operate(func, args, kwargs)
        if self.draws is not None and self._ledger.has_drawn():
            raise Refusal(f"calls {getattr(func, '__name__', func)}, {_UNSEEDED}")
        if func in _LAYERS and result.is_cpu and not self._plan.forced:
            size = result.numel() * result.element_size()
            if reason := policy.against_size(self._batch[0].group.template, self.size, size):
                raise Refusal(reason)
        return result

    def before_backward(self, tensors: Sequence[Tensor], leaves: Sequence[Leaf]) -> None:
        own = {id(leaf.value) for leaf in leaves}
        stacks = {column.grad_fn for member in self._batch for column in member.columns}
        columns = {id(column) for member in self._batch for column in member.columns}
        for node in graph_nodes([unwrapped(tensor) for tensor in tensors if is_batched(tensor)], stacks):
            if hasattr(node, "variable") and id(node.variable) not in own | columns:
                raise Refusal(SHARED_GRADIENT)


_LAYERS = (torch.nn.functional.linear, torch.conv1d, torch.conv2d, torch.conv3d)


def require_apart(plan: Plan, tensor: Tensor) -> None:
    """In the loop, a member would see another's weights before or after that one's step, by their order."""
    address = tensor.data_ptr()
    for group in plan.groups:
        weights = group.stack.weights
        for buffer in (weights.flat, *weights.constants):
            if 0 <= address - buffer.data_ptr() < buffer.nbytes:
                raise Refusal(_REACHES_MEMBERS)


def _require_no_test_of_identity(plan: Plan, state: PythonState) -> None:
    """`is` and `type` would tell a stand-in from what it stands for."""
    if any(state.has(signature.member) for group in plan.groups for signature in group.signatures):
        raise Refusal(f"reaches the members other than through its argument; {_AS_AN_ARGUMENT}")
    if "type" in state.globals and any(isinstance(part.value, PerMember) for part in plan.arguments.parts):
        raise Refusal("calls `type`, perhaps on a per_member value; use isinstance")


def _containers_in(node: Any) -> list[Entry]:
    """For the lists, dicts and dataclasses among the arguments. Later calls have their contents in the signature."""
    if isinstance(node, Tensor) or (entries := entries_of(node)) is None:
        return []
    what = f"a {type(node).__name__} among its arguments"
    found = list((values.contents(what, node) or values.NOTHING).entries)
    found += [*values.slot_entries(what, node), *([whole(what, own)] if (own := attributes_of(node)) else [])]
    return found + [entry for item in entries.values() for entry in _containers_in(item)]


def attempt(
    function: Callable[..., Any], plan: Plan, leaves: Sequence[Any], streams: Streams | None, keep: bool
) -> Passed:
    """Make the call, whose arguments have these `leaves`. Unless it passes and `keep` is set, it leaves no trace."""
    try:
        return _attempt(function, plan, leaves, streams, keep, own_memory=False)
    except _NeedsOwnMemory:
        pass
    return _attempt(function, plan, leaves, streams, keep, own_memory=True)


def _attempt(
    function: Callable[..., Any],
    plan: Plan,
    leaves: Sequence[Any],
    streams: Streams | None,
    keep: bool,
    own_memory: bool,
) -> Passed:
    call = BatchedCall(plan, streams, tentative=True)
    ledger = _Ledger([part.value for part in plan.arguments.parts if isinstance(part.value, Tensor)])
    random, rewind = ledger.random, streams and streams.rewinder()
    given = Watch(_containers_in(plan.arguments.whole()))
    divided = {id(part.value) for part in plan.arguments.parts}
    roots = {
        "function": function,
        "argument": tuple(leaf for leaf in leaves if not isinstance(leaf, Tensor) and id(leaf) not in divided),
        "member": tuple(member.module for member in call.members.values()),
    }

    def observed(*args: Any, **kwargs: Any) -> Any:
        with ledger.during(Phase.RECORDED):
            return trust.call_under_recorder(partial(function, *args, **kwargs))

    kept = False
    with Observer(ledger, lambda _: None) as observer:
        try:
            try:
                with (
                    ledger,
                    without_compiler(),
                    host_reads.intercepted(observer.patches),
                    observer.watching(roots),
                    ledger.during(Phase.UNSEEN),
                ):
                    result = call.run(observed, partial(_WatchedRules, ledger, plan, own_memory))
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # if the mistake is the caller's, the loop will raise it
                known = isinstance(error, Unfusable)
                raise Refusal(str(error) if known else f"raises {type(error).__name__}: {first_line(error)}") from None
            finally:
                for watched in observer.state.objects.values():  # it must leave each attribute as it found it
                    watched.reads = watched.stores | watched.reads
            if ledger.stopped is not None:
                raise ledger.stopped
            watch = Watch(observer.state.entries())
            if (change := watch.change() or given.change()) is not None:
                raise Refusal(f"changes {change.what}, which the loop does once for each member; do that outside")
            if streams is not None and random.torch_moved():
                raise Refusal(f"calls a function {_UNSEEDED}")
            _require_no_test_of_identity(plan, observer.state)
            kept = keep
        finally:
            if not kept:
                observer.state.restore()
                given.restore()
                ledger.undo()
                random.restore()
                if rewind:
                    rewind()
    if kept:
        call.commit()
    return Passed(result, watch if ledger.repeatable else None, own_memory)
