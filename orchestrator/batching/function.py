"""`orc.for_each`: deciding, call by call, between the loop, a checked call, and a batched one that needs no check."""

import functools
import types
import weakref
from collections.abc import Callable, Hashable, Iterable
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple, overload

import torch
from torch import Tensor

from orchestrator.base import trees
from orchestrator.base.cache import BoundedCache
from orchestrator.batching import checked_call, loop
from orchestrator.batching.arguments import Arguments, InDims, Parameters, Part
from orchestrator.batching.batch import BatchedCall, Plan
from orchestrator.batching.rules import StepRules
from orchestrator.batching.streams import Streams
from orchestrator.compat import settings
from orchestrator.compat.autograd import under_transform
from orchestrator.compat.modules import caching_parametrizations
from orchestrator.compat.tensors import version, without_interception
from orchestrator.containers.base import MemberList
from orchestrator.containers.execution import StaysHere
from orchestrator.containers.group import WORTH_A_TRIAL
from orchestrator.containers.local import LocalExecution
from orchestrator.errors import FusionError, InputError
from orchestrator.optim.groups import PerMember, per_member
from orchestrator.storage import memory
from orchestrator.watch import recording
from orchestrator.watch.backoff import Backoff
from orchestrator.watch.call import Refusal
from orchestrator.watch.guards import Watch

_MOST_SIGNATURES = _MOST_CHECKS = 16
_LONGEST_REST = 255  # calls in the loop between two checks that fail


class _Verdict(NamedTuple):
    """A checked call has passed. While this holds, a call with its signature would too."""

    watch: Watch
    own_memory: bool
    needs: list["weakref.ref[Any]"]
    leaves: list[Any]  # kept so that their ids stay theirs

    @property
    def expired(self) -> bool:
        return any(reference() is None for reference in self.needs)


class ForEach:
    """A function under `orc.for_each`."""

    def __init__(self, function: Callable[..., Any], in_dims: InDims, seeds: Iterable[Any] | None) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function, self._parameters = function, Parameters(function, in_dims)
        self.in_dims = in_dims
        _load_batching_rules()
        self.streams = None if seeds is None else Streams(seeds)
        self.fused, self._checks_in_a_row = False, 0
        self.reason: str | None = "it has not been called yet"
        self.looped: str | None = None  # why the latest call was the loop, if it was
        self.containers: list[weakref.ref[Any]] = []  # of the latest call, for orc.explain
        self._verdicts = BoundedCache[Hashable, _Verdict](_MOST_SIGNATURES)
        self._rests = BoundedCache[Hashable, tuple[Backoff, str]](_MOST_SIGNATURES)  # after a failed check, and why

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __getstate__(self) -> dict[str, Any]:
        return (
            vars(self) | {name: BoundedCache(_MOST_SIGNATURES) for name in ("_verdicts", "_rests")} | {"containers": []}
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.__call__)(*args, **kwargs)
        arguments = self.bind(args, kwargs)
        if (sliced := arguments.containers[0].slice_of) is not None and self._needs_whole(arguments):
            return self._on_slice(arguments, sliced[1], len(sliced[0]))
        if self.streams is not None and len(self.streams) != arguments.size:
            raise InputError(f"seeds has {len(self.streams)} entries, but there are {arguments.size} members.")
        with ExitStack() as turns:
            for container in sorted(arguments.containers, key=id):
                turns.enter_context(container.turn())
            try:
                result, reason = self._anywhere(arguments)
            except Refusal as refusal:
                self._note(arguments, f"it {refusal.reason}")
            else:
                self._note(arguments, reason)
                return result
            recording.refuse(f"runs its members one by one, because {self.reason}")
            return loop.run(self.function, arguments, self.streams)

    def bind(self, args: Any, kwargs: dict[str, Any]) -> Arguments:
        kwargs = dict(kwargs)
        active = None if self._parameters.has_own_active else kwargs.pop("active", None)
        if active is not None and self._parameters.takes_any_keyword:
            raise InputError(
                "The function takes **kwargs, so `active` could be for it or for orc.for_each. To choose members with "
                "it, name the function's other keywords. To pass it on, give the function a parameter of that name."
            )
        return Arguments(self._parameters.bind(args, kwargs), active)

    def _needs_whole(self, arguments: Arguments) -> bool:
        """Are the containers like slices, whose optimisers are for all the members?"""
        slices = [container.slice_of for container in arguments.containers]
        alike = len({one and (len(one[0]), one[1]) for one in slices}) == 1
        own = any(container.has_optimizer for container in arguments.containers)
        return alike and bool(arguments.optimizers) and not (own or self._parameters.has_own_active)

    def _on_slice(self, arguments: Arguments, rows: range, size: int) -> Any:
        """The whole containers' call, with only these members active. The others get the first one's arguments."""
        sources = tuple(rows.index(i) if i in rows else 0 for i in range(size))
        copies: list[tuple[Part, Tensor]] = []

        def for_all(part: Part) -> Any:
            if isinstance(part.value, Tensor):
                copies.append((part, memory.taken(part.value, sources, part.dim)))
                return copies[-1][1]
            if isinstance(part.value, PerMember):
                return per_member(part.value.values[n] for n in sources)
            return part.value.slice_of[0] if isinstance(part.value, MemberList) else part.value  # type: ignore[index]

        args, kwargs = arguments.replaced(for_all)
        active = memory.constant(tuple(i in rows for i in range(size)), torch.bool, torch.device("cpu"))
        if arguments.active is not None:
            active = active & arguments.active.cpu()[list(sources)]
        result = self(*args, **kwargs, active=active)
        for part, whole in copies:
            if version(whole):
                part.value.copy_(memory.taken(whole, rows, part.dim))
        return trees.map_tensors(lambda leaf: memory.taken(leaf, rows), result)

    def _anywhere(self, arguments: Arguments) -> tuple[Any, str | None]:
        """The result, and why workers have run it as the loop if they have."""
        site = next((container.site for container in arguments.containers if container.site), None)
        if site is not None:
            with suppress(StaysHere):
                return site.for_each(self, arguments)
        return self._batched(arguments), None

    def _note(self, arguments: Arguments, reason: str | None) -> None:
        self.looped = self.reason = reason
        self.containers = list(map(weakref.ref, arguments.containers))
        for container in arguments.containers:
            if isinstance(engine := container.engine(), LocalExecution):
                alone = engine.note_whole_step(arguments.size, reason is None)
                self.reason = self.reason or alone
        self.fused = self.reason is None

    def _batched(self, arguments: Arguments) -> Any:
        """Raises Refusal only if it has changed nothing."""
        if under_transform() or torch.jit.is_tracing() or caching_parametrizations():
            raise Refusal("is called under a function transform, a tracer or parametrize.cached()")
        given, leaves = arguments.signature()
        switches = tuple(leaf for leaf in leaves if leaf is None or isinstance(leaf, bool | str))
        rest, reason = self._rests.get(switches) or (Backoff(0, _LONGEST_REST), "")
        if rest.waits():
            raise Refusal(reason, with_place=False)
        plan = Plan(arguments)
        with without_interception():
            for leaf in leaves:
                if isinstance(leaf, Tensor) and leaf.layout == torch.strided:
                    checked_call.require_apart(plan, leaf)
        seen, needs = plan.signature()
        key, recorder = (given, seen, settings.modes()), recording.active()
        verdict = self._verdicts.get(key)
        if verdict is not None and not verdict.expired and verdict.watch.change() is None:
            self._rests.pop(switches, None)
            self._checks_in_a_row = 0
            return self._unwatched(plan, verdict.own_memory)

        arguments.check_optimizers()
        try:
            passed = checked_call.attempt(self.function, plan, self.streams, keep=recorder is None)
        except Refusal as refusal:
            if refusal.callee is not None:
                refusal.reason = f"calls {refusal.callee}, and there it {refusal.reason}"
            rest.fail()
            self._rests[switches] = rest, refusal.reason
            raise
        self._rests.pop(switches, None)
        for old in [old for old, known in self._verdicts.items() if known.expired]:
            del self._verdicts[old]
        self._checks_in_a_row += 1
        if (
            passed.doubt
            and self._checks_in_a_row >= _MOST_CHECKS
            and arguments.size < WORTH_A_TRIAL
            and not plan.forced
        ):
            rest.fail()
            self._rests[switches] = (
                rest,
                f"needs a check at every call, which is slower than the loop, as it {passed.doubt}",
            )
        elif not passed.doubt:
            others = [leaf for leaf in leaves if not isinstance(leaf, Tensor)]
            self._verdicts[key] = _Verdict(passed.watch, passed.own_memory, needs, others)
        return passed.result if recorder is None else self._unwatched(plan, passed.own_memory)

    def _unwatched(self, plan: Plan, own_memory: bool) -> Any:
        call = BatchedCall(plan, self.streams, tentative=False)
        try:
            return call.run(self.function, lambda level, indices, _: StepRules(level, indices, own_memory))
        except Refusal as refusal:
            self._verdicts.clear()
            raise FusionError(
                f"The function under orc.for_each no longer does what it was checked for: it {refusal.reason}. "
                "This call has stopped halfway for all members. The next one will be checked again."
            ) from None
        finally:
            call.commit()


@functools.cache
def _load_batching_rules() -> None:
    """Torch registers those of nll_loss and some others at the first `torch.vmap`, which we do not go through."""
    with recording.paused():
        torch.vmap(torch.neg)(torch.zeros(1, device="cpu"))


@overload
def for_each(
    function: Callable[..., Any], /, *, in_dims: InDims = 0, seeds: Iterable[Any] | None = None
) -> ForEach: ...


@overload
def for_each(*, in_dims: InDims = 0, seeds: Iterable[Any] | None = None) -> Callable[[Callable[..., Any]], ForEach]: ...


def for_each(
    function: Callable[..., Any] | None = None, /, *, in_dims: InDims = 0, seeds: Iterable[Any] | None = None
) -> Any:
    """Run a function that is written for one model on all the members of a container, as one batched computation.

    Calling the result means `stack([function(members[i], optimizer_i, x[i]) for i in range(M)])`. A container among
    the arguments stands for its member i, an `orc.optimizer` for one over the i-th members alone, and `orc.per_member`
    for its i-th value. Tensors are split, and other arguments are the same for all. What cannot be batched runs as
    that loop: `fused` says whether the latest call was batched, and `reason` why not.

    A call may be given `active=`, a bool for each member. It is then made for those members only: the others' weights,
    gradients, optimiser state and streams stay as they are, and their results are zeros.

    Args:
        function: any PyTorch, such as a whole update with its backward, clipping and step.
        in_dims: the axis of the members in tensors: one for all arguments, or one for each, with None for "not split".
        seeds: an integer or a `torch.Generator` for each member, from which alone that member draws.

    Shapes:
        A tensor argument is M x ..., and each tensor or number in the result gains an axis of M.

    Examples:
        >>> models = orc.Split([nn.Linear(8, 1) for _ in range(3)])
        >>> optimizer = orc.optimizer(models, torch.optim.Adam, lr=orc.per_member([0.1, 0.01, 0.001]))
        >>> @orc.for_each
        ... def update(model, optimizer, x, y):
        ...     loss = (model(x) - y).square().mean()
        ...     optimizer.zero_grad()
        ...     loss.backward()
        ...     optimizer.step()
        ...     return loss.detach()
        >>> update(models, optimizer, torch.randn(3, 5, 8), torch.randn(3, 5, 1)).shape, update.fused
        (torch.Size([3]), True)
    """
    if function is None:
        return functools.partial(for_each, in_dims=in_dims, seeds=seeds)
    if not callable(function):
        raise InputError(f"for_each takes the function, not a {type(function).__name__}. Do not call it first.")
    return ForEach(function, in_dims, seeds)
