"""A batched call that is watched, and can be taken back.

Batching runs the function's Python once where the loop runs it M times. That is the same only if the Python has no
effect, and if the members meet nowhere. Here the batched call is itself the watched one. If anything is
wrong it is undone, and the loop can start afresh.

Each new kind of batched operator call is also compared with the members' own.
Comparing whole steps would not work: Adam turns a rounding error in a gradient into a whole step. One operator gets
the very same inputs both ways, so its results and its gradients have to agree closely.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from orchestrator.base import trees
from orchestrator.base.cache import BoundedCache
from orchestrator.base.randomness import RandomState
from orchestrator.batching.batch import BatchedCall, Plan
from orchestrator.batching.member import BatchedMember, Leaf
from orchestrator.batching.rules import SHARED_GRADIENT, StepRules
from orchestrator.batching.streams import Streams
from orchestrator.compat import settings
from orchestrator.compat.autograd import graph_nodes, is_batched, outside_vmap, unwrapped
from orchestrator.compat.tensors import without_modes
from orchestrator.containers import policy
from orchestrator.containers.group import as_refusal
from orchestrator.fallbacks import first_line
from orchestrator.kernels.rules import OperatorRules
from orchestrator.members.signature import Unfusable
from orchestrator.members.trial import kind_of, real_ids
from orchestrator.optim.groups import PerMember
from orchestrator.watch import compare, host_reads, recording, trust
from orchestrator.watch.arguments import collection_ids
from orchestrator.watch.call import Refusal, watched
from orchestrator.watch.guards import Watch, subject, tensor_facts
from orchestrator.watch.ledger import Edits, address
from orchestrator.watch.recording import Phase
from orchestrator.watch.sampling import DeterministicMode
from orchestrator.watch.values import torchs_functions

_CHECKED = BoundedCache[Hashable, bool](4096)


def _kind(leaf: Any) -> Any:
    batched = isinstance(leaf, Tensor) and is_batched(leaf)
    return kind_of(unwrapped(leaf) if batched else leaf), batched


def require_same(rules: OperatorRules, operate: Callable[..., Any], func: Any, args: Any, kwargs: Any) -> None:
    """Raise Refusal unless `operate(func, args, kwargs)` gives the first few members what `func` gives it."""
    name, (leaves, spec) = getattr(func, "__name__", ""), trees.flatten((tuple(args), kwargs))
    if "empty" in name or not any(isinstance(leaf, Tensor) and is_batched(leaf) for leaf in leaves):
        return
    kind = func, tuple(map(_kind, leaves)), tuple(kwargs), settings.modes()
    if kind in _CHECKED:
        return
    random = RandomState()
    with DeterministicMode():
        same = _agrees(rules, operate, func, leaves, spec)
    if not same and not random.torch_moved():  # a draw that the mode does not know cannot be compared
        raise Refusal(f"calls {name}, whose batched result differs from a member's own")
    random.restore()
    _CHECKED[kind] = True


def _agrees(rules: OperatorRules, operate: Callable[..., Any], func: Any, leaves: Sequence[Any], spec: Any) -> bool:
    places = [n for n, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and is_batched(leaf)]
    with outside_vmap(), torch.enable_grad():
        originals = [rules.open(leaves[n]) for n in places]

    def results(run: Callable[[Any, Any], Any], own: Sequence[Tensor]) -> list[Tensor]:
        """The outputs, and then the inputs, which it may have edited."""
        given = [
            leaf.detach().clone() if isinstance(leaf, Tensor) and not is_batched(leaf) else leaf for leaf in leaves
        ]
        for n, tensor in zip(places, own):
            given[n] = tensor
        return [*trees.tensors(run(*trees.unflatten(given, spec))), *own]

    with outside_vmap():
        (copies, inputs), (twins, twin_inputs) = compare.copies(originals), compare.copies(originals)
    batched = results(lambda args, kwargs: operate(func, args, kwargs), list(map(rules.close, copies)))
    with outside_vmap():
        few = range(min(4, rules.size))
        ours = [rules.open(tensor)[: len(few)] for tensor in batched]
        rows = [[twin[n].clone(memory_format=torch.contiguous_format) for twin in twins] for n in few]
        each = [results(lambda args, kwargs: func(*args, **kwargs), own) for own in rows]
        theirs = [torch.stack(column) for column in zip(*each)]
        found, expected = (
            compare.outcome(side[: -len(places)] or side, {str(n): leaf for n, leaf in enumerate(own)})
            | {f"input {n}": tensor for n, tensor in enumerate(side[-len(places) :])}
            for side, own in ((ours, inputs), (theirs, twin_inputs))
        )
        # Relative to all that went in, as a mean of centred values is nothing but rounding.
        floats = [tensor for tensor in expected.values() if tensor is not None and tensor.is_floating_point()]
        return compare.difference(found, expected, max(1.0, compare.largest(floats))) is None


_AS_AN_ARGUMENT = "pass the container and its orc.optimizer as arguments"
_EDITS_SHARED = "edits a tensor that all members share; give it an axis of members, and pass it as an argument"
_UNSEEDED = "whose draws cannot be taken from each member's own stream"
_REACHES_MEMBERS = f"uses the members' weights other than through its own member; {_AS_AN_ARGUMENT}"


class Passed(NamedTuple):
    result: Any
    watch: Watch
    doubt: str | None  # how its path may depend on the values of tensors, so that every call needs a check
    own_memory: bool


class _NeedsOwnMemory(Refusal):
    """An operator failed. It may have written a member's values into a tensor that was made once for all."""


class _Edits(Edits):
    """Also sees to it that no member writes what another reads."""

    def __init__(self, arguments: Sequence[Tensor]) -> None:
        super().__init__()
        self._arguments = list(map(address, arguments))
        self._shared: set[int] = set()  # the addresses of tensors that are not batched

    def join(self, key: Hashable, make: Any) -> NoReturn:
        raise Refusal(f"uses a whole container or its optimiser; {_AS_AN_ARGUMENT}")

    def refuse(self, reason: str) -> None:
        """A library is taken to have no effect that only some values bring about."""
        before = self.reads_values
        super().refuse(reason)
        if trust.is_library(trust.place()):
            self.reads_values = before

    def validate(self, values: Tensor, is_bad: Any, report: Any) -> None:
        if host_reads.would_be_caught():
            self.refuse("catches an error of a distribution")

    def note_shared(self, tensor: Tensor) -> None:
        if tensor.untyped_storage() not in self.made and tensor.numel():
            self._shared.add(address(tensor))
            if address(tensor) in self.places:
                raise Refusal(_EDITS_SHARED)

    def before_edit(self, tensor: Tensor) -> None:
        if tensor.untyped_storage() not in self.made and tensor.numel():
            if address(tensor) in self._shared or self._arguments.count(address(tensor)) > 1:
                raise Refusal(_EDITS_SHARED)
            if address(tensor) in self._arguments:
                self.reads_values = "edits an argument, which in the next call may share memory with something"
        super().before_edit(tensor)


class _WatchedRules(StepRules):
    def __init__(
        self,
        edits: _Edits,
        plan: Plan,
        own_memory: bool,
        level: int,
        indices: Sequence[int],
        members: Sequence[BatchedMember],
    ) -> None:
        super().__init__(level, indices, own_memory)
        self._edits, self._plan, self._batch = edits, plan, members

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.tracing:
            return super().__torch_function__(func, types, args, kwargs)
        try:
            with self._edits.during(Phase.UNSEEN):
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
                self._edits.note_shared(tensor)
        return tensor

    def operate(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        with recording.paused():
            require_same(self, super().operate, func, args, kwargs)
        result = super().operate(func, args, kwargs)
        with recording.paused():
            drew = self.draws is not None and self._edits.ledger.random.torch_moved()
        if drew:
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


def attempt(function: Callable[..., Any], plan: Plan, streams: Streams | None, keep: bool) -> Passed:
    """Make the call. Unless it passes and `keep` is set, it leaves no trace."""
    try:
        return _attempt(function, plan, streams, keep, own_memory=False)
    except _NeedsOwnMemory:
        pass
    return _attempt(function, plan, streams, keep, own_memory=True)


def _attempt(function: Callable[..., Any], plan: Plan, streams: Streams | None, keep: bool, own_memory: bool) -> Passed:
    call = BatchedCall(plan, streams, tentative=True)
    edits = _Edits([part.value for part in plan.arguments.parts if isinstance(part.value, Tensor)])
    for generator in streams.generators() if streams else ():
        edits.ledger.save_generator(generator)
    # Later calls have the contents of the lists, dicts and dataclasses among the arguments in their signature.
    given = (
        *plan.arguments.whole(),
        *(part.value.values for part in plan.arguments.parts if isinstance(part.value, PerMember)),
    )
    copies = collection_ids(given)
    roots = {
        "function": function,
        "an argument": given,
        "stand-ins": tuple(module for one in call.members.values() for module in one.shadow.modules),
    }
    others = real_ids(signature for group in plan.groups for signature in group.signatures)

    def observed(*args: Any, **kwargs: Any) -> Any:
        with edits.during(Phase.RECORDED):
            return function(*args, **kwargs)

    batched = partial(call.run, observed, partial(_WatchedRules, edits, plan, own_memory))
    with watched(batched, roots, others, edits) as run:
        if isinstance(error := run.error, torch.OutOfMemoryError):
            raise error
        if run.refusal is not None:
            raise run.refusal
        if error is not None:  # if the mistake is the caller's, the loop will raise it
            known = isinstance(error, Unfusable)
            refusal = Refusal(str(error) if known else f"raises {type(error).__name__}: {first_line(error)}")
            refusal.callee = trust.callee(error)
            raise refusal
        if run.chance or run.effect:
            raise Refusal(run.chance or f"{run.effect}, which the loop does once for each member; do that outside")
        if streams is not None and edits.ledger.random.torch_moved():
            raise Refusal(f"calls a function {_UNSEEDED}")
        per_member = any(isinstance(part.value, PerMember) for part in plan.arguments.parts)
        if "type" in run.state.globals and (per_member or "Parameter" in run.state.spelled):
            raise Refusal("calls `type`, perhaps on a weight or a per_member value; use isinstance")
        run.kept = keep
        entries = [entry for entry in run.guards.entries if id(subject(entry)) not in copies]
        # What the members share may be unfrozen later, and then has a gradient that only the loop can give it.
        passing = set(map(id, trees.tensors(given)))
        shared = [one for key, one in run.state.tensors.items() if key not in passing and not is_batched(one)]
        entries += [tensor_facts("", tensor, may_move=True) for tensor in shared]
        passed = Passed(run.result, Watch(entries + torchs_functions()), edits.reads_values, own_memory)
    if keep:
        call.commit()
    return passed
