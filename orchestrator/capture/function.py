"""`orc.capture`: deciding, call by call, between running the function, recording it and replaying it.

Calls are sorted by their signature: the shapes and values of the arguments, and torch's settings. Within one, a call
is recorded until two in a row agree, and is replayed from then on while its guards hold. If that takes too many tries
the signature rests, and its calls run eagerly for a while.
"""

import functools
import math
import time
import types
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, overload

import torch
from torch import Tensor

from orchestrator.base import interrupts, trees
from orchestrator.capture.passes.compiler import Compiler, advise
from orchestrator.capture.recorded_call import (
    FailedGuard,
    Finding,
    Inputs,
    Memory,
    Recording,
    Replayer,
    record,
)
from orchestrator.capture.scan import Scan
from orchestrator.capture.trace import difference
from orchestrator.compat import settings
from orchestrator.compat.autograd import under_transform
from orchestrator.compat.dispatch import mode_count
from orchestrator.compat.modules import caching_parametrizations
from orchestrator.errors import CaptureError, InputError
from orchestrator.watch import arguments, recording
from orchestrator.watch.arguments import VALUES
from orchestrator.watch.backoff import Backoff
from orchestrator.watch.guards import MISSING, same_value
from orchestrator.watch.patches import turn_to_watch

_MOST_SIGNATURES = 16
_MOST_RECORDINGS = 4  # for one signature: training and evaluation, or the calls of an accumulation cycle
_MOST_REFUSALS = 3  # in a row; the first calls may read values while they set things up
_MOST_ATTEMPTS = 10  # recorded calls that replays have not repaid
_REPLAYS_PER_ATTEMPT = 8
_FIRST_REST = 256  # eager calls before recording is tried again
_BETWEEN_CHECKS = 2000  # replays, after which the function itself is run again
_UNGUARDED_STEPS = 255  # of a scan, between two looks at the guards
_LONG_RUN = 300.0  # seconds of replays, after which compiling is suggested
_SURPRISE = "the step of an optimiser or a scheduler has changed {} in the middle of a replay"
_SETS_UP = (
    "it sets up new state, such as an optimiser's or a gradient's memory, at every call; "
    "if it returns or keeps a `.grad`, clone that"
)
WARMING_UP = "it is warming up"
_RESEEDS = "it draws the same numbers from a generator of your own again; seed that outside the step"

Run = Callable[[Sequence[Tensor]], Any]


class _Candidate(NamedTuple):
    """A recording that is waiting for another call to agree with it."""

    recording: Recording
    agreements: int  # earlier calls in a row that ran the same operators


@dataclass
class _Tries:
    """How recording has gone since the last rest."""

    attempts: float = 0.0
    refusals: int = 0
    disagreements: int = 0
    candidates: list[_Candidate] = field(default_factory=list)
    latest: tuple[recording.Participant, ...] = ()  # those of the latest recorded call

    @property
    def exhausted(self) -> bool:
        return self.refusals >= _MOST_REFUSALS or self.disagreements > 1 or self.attempts > _MOST_ATTEMPTS


class _Rest:
    """Recording has been given up for so many calls. If one value kept changing, it ends when that has stopped."""

    def __init__(self, reason: str, backoff: Backoff, culprit: Callable[[], Any] | None) -> None:
        backoff.fail()
        self.reason, self._backoff, self._culprit = reason, backoff, culprit
        self._value, self._unchanged, self._patience = MISSING, 0, backoff.length // 64

    def is_over(self) -> bool:
        """Counts one call."""
        if self._culprit is not None:
            value = self._culprit()
            self._value, self._unchanged = value, self._unchanged + 1 if same_value(value, self._value) else 0
        return not self._backoff.waits() or self._unchanged >= self._patience


@dataclass
class _Signature:
    """What is known about calls with one kind of arguments."""

    others: list[Any]  # the arguments that are not tensors, kept so that their ids stay theirs
    replayers: list[Replayer] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    calls: int = 0  # that were not replays
    state: _Tries | _Rest = field(default_factory=_Tries)
    backoff: Backoff = field(default_factory=lambda: Backoff(_FIRST_REST))


@dataclass
class _Bound:
    """An instance's own captured method, kept among its attributes. A copy of the instance makes its own."""

    instance: Any
    method: "Captured"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


class Captured:
    """A function under `orc.capture`."""

    def __init__(
        self, function: Callable[..., Any], require: bool, compile: bool = False, batches: bool = True
    ) -> None:
        """Without `batches`, a replay rounds as an eager call does, so that a resumed run is the same bit for bit."""
        functools.update_wrapper(self, function, updated=())
        self._function, self._options = function, (require, compile, batches)
        self._require = require
        self.recorded = False
        self.reason: str | None = "it has not been called yet"
        self._signatures: dict[Hashable, _Signature] = {}
        self._memory = Memory(Compiler() if compile else None, batches)
        self._advice_due = math.inf if compile else time.monotonic() + _LONG_RUN
        self._latest: Replayer | None = None  # that the latest call of a scan has used
        self._distrusted: str | None = None
        self._misses_in_a_row = 0  # calls in a row with a signature that was not known

    def __set_name__(self, owner: type, name: str) -> None:
        # Not under `name` itself, where it would hide a subclass's method of that name.
        self._attribute = f"{owner.__module__}.{owner.__qualname__}.{name}"

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        """As a method, each instance has its own recordings."""
        if instance is None or not hasattr(self, "_attribute") or isinstance(self._function, staticmethod):
            return self
        if not hasattr(instance, "__dict__"):
            return types.MethodType(self, instance)
        bound = vars(instance).get(self._attribute)
        if bound is None or bound.instance is not instance:
            method = Captured(types.MethodType(self._function, instance), *self._options)
            bound = vars(instance)[self._attribute] = _Bound(instance, method)
        return bound.method

    def __reduce__(self) -> tuple[Any, ...]:
        return Captured, (self._function, *self._options)  # a copy has other addresses, so it records for itself

    @property
    def fused(self) -> bool:
        """Of a function under `orc.for_each`."""
        return self._function.fused  # type: ignore[attr-defined]

    def replayers(self) -> list[Replayer]:
        """Those of the latest call's signature, for orc.explain."""
        return next(reversed(self._signatures.values())).replayers if self._signatures else []

    @interrupts.deferred
    def eager(self, *args: Any, **kwargs: Any) -> Any:
        """One call that is neither recorded nor replayed, and gives the same numbers."""
        self.flush()
        with recording.as_captured():
            return self._function(*args, **kwargs)

    def flush(self) -> None:
        """Raise now any error that a replay on a GPU has put off, such as that of a label out of range."""
        self._memory.faults.raise_deferred()

    @interrupts.deferred
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if recording.capturing() or torch.compiler.is_compiling():  # part of a larger step
            return self._function(*args, **kwargs)
        simple = not kwargs and all(type(argument) is Tensor for argument in args)
        leaves, spec = (args, None) if simple else arguments.flatten((args, kwargs))
        tensors = args if simple else [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if reason := self._distrusted or _against_recording(tensors):
            self._note(reason, final=True)
            return self.eager(*args, **kwargs)
        modes = settings.modes()
        signature = self._signature(
            (tuple(map(arguments.kind_of, leaves)), spec, trees.repeats(tensors), modes, settings.mark()), leaves
        )

        def run(own: Sequence[Tensor]) -> Any:
            with recording.as_captured():
                return arguments.call_with(self._function, args, kwargs, own)

        failed_guard = None
        for replayer in signature.replayers:
            admitted = replayer.recording.admit(tensors)
            if isinstance(admitted, Inputs):
                self.recorded, self.reason = True, replayer.fallback
                if isinstance(tries := signature.state, _Tries) and tries.attempts > 0:
                    tries.attempts -= 1 / _REPLAYS_PER_ATTEMPT
                if replayer.replays >= _BETWEEN_CHECKS:
                    with turn_to_watch() as free:
                        if free:
                            del admitted  # it holds gradients, which autograd would then copy
                            return self._check_again(replayer, signature, run, tensors)
                result, self._latest = replayer(admitted, modes.autocast), replayer
                if replayer.surprise is not None:
                    reason = self._distrust(_SURPRISE.format(replayer.surprise))
                    raise CaptureError(
                        f"{reason}, and the rest of this call used the old value. Read it before that step."
                    )
                return result
            failed_guard = failed_guard or admitted
        return self._without_replay(signature, run, tensors, failed_guard)

    def scan(self, *args: Any, length: int | None = None, **kwargs: Any) -> Any:
        """Many steps in one call: `torch.stack([step(x, y) for x, y in zip(xs, ys)])`, with less work on the host.

        Args:
            *args: the step's. Tensors are split along axis 0, and all else is the same for every step.
            length: the number of steps, for a step that takes no tensor.
            **kwargs: likewise.

        Returns:
            The step's results, stacked leaf by leaf. Numbers give a tensor, and None stays None.

        Examples:
            >>> total = torch.zeros(())
            >>> step = orc.capture(lambda x: total.add_(x))
            >>> step.scan(torch.ones(3))
            tensor([1., 2., 3.])
        """
        scan, before = Scan((args, kwargs), length), None
        while scan.done < scan.length:
            self._latest, (args, kwargs) = None, scan.next_arguments()
            scan.add(self(*args, **kwargs))
            if (replayer := self._latest) is not None:
                replayer.follows_itself |= replayer is before
                replayer.go_on(scan, min(scan.length - scan.done, _UNGUARDED_STEPS))
            before = replayer
        self.flush()
        return scan.results(self.recorded)

    def _note(self, reason: str, final: bool) -> None:
        self.recorded, self.reason = False, reason
        if final and self._require:
            raise CaptureError(f"The step cannot be recorded: {reason}. Change that, or leave out require=True.")

    def _signature(self, key: Hashable, leaves: Sequence[Any]) -> _Signature:
        signatures = self._signatures
        if signatures:  # comparing the key with the latest is quicker than hashing it
            latest, found = next(reversed(signatures.items()))
            if key == latest:
                self._misses_in_a_row = 0
                return found
        self._misses_in_a_row = 0 if key in signatures else self._misses_in_a_row + 1
        if key in signatures:
            found = signatures.pop(key)
        else:
            found = _Signature([leaf for leaf in leaves if not isinstance(leaf, (Tensor, *VALUES))])
            if len(signatures) >= _MOST_SIGNATURES:  # the oldest goes, of those without a recording if there are any
                del signatures[min(signatures, key=lambda old: bool(signatures[old].replayers))]
        signatures[key] = found
        return found

    def _without_replay(
        self, signature: _Signature, run: Run, tensors: Sequence[Tensor], failed_guard: FailedGuard | None
    ) -> Any:
        self.flush()
        signature.calls += 1
        if isinstance(signature.state, _Rest) and signature.state.is_over():
            signature.state = _Tries()
        if isinstance(signature.state, _Rest):
            self._note(signature.state.reason, final=True)
        elif self._misses_in_a_row > 2 * _MOST_SIGNATURES:
            self._note_changing_argument(signature)
        # Arguments that are seen only once, such as ever-changing shapes, are not worth a recorded call.
        elif signature.calls == 1 and len(self._signatures) > 1 and self._memory.compiler is None:
            self._note(WARMING_UP, final=False)
        else:
            with turn_to_watch() as free:
                if free:
                    return self._attempt(signature, signature.state, run, tensors, failed_guard)
            self._note("another thread is recording", final=False)
        return run(trees.map_once(Tensor.detach, tensors))

    def _note_changing_argument(self, signature: _Signature) -> None:
        keys: list[Any] = list(self._signatures)[-2:]
        old, new = next(((old, new) for old, new in zip(keys[0][0], keys[1][0]) if old != new), (None, None))
        if type(new) is int:  # an object, which is known by its id
            kind = next(type(value).__name__ for value in signature.others if id(value) == new)
            remedy = "pass its tensors by themselves, or in a dict or a dataclass"
            self._note(f"it is given a new {kind} at every call; {remedy}", final=True)
        elif new is not None and old is not None and isinstance(new[0], type) and type(old) is tuple:
            remedy = "pass it as a tensor or, if it only decides a branch, pass that decision as a bool"
            self._note(f"an argument differs at every call ({old[1]!r:.30}, then {new[1]!r:.30}); {remedy}", False)
        else:
            self._note("its arguments have other shapes at every call; pad them to a few sizes", final=False)

    def _record(
        self, signature: _Signature, run: Run, tensors: Sequence[Tensor], like: Recording | None
    ) -> tuple[Any, Recording]:
        """`like` is a recording whose guards hold."""
        roots = {"self": self._function, "argument": tuple(signature.others)}
        known = like or next(filter(Finding.holds, signature.findings), None)
        result, new = record(run, tensors, roots, self._memory, None if known is None else known.loops)
        if known is None:
            signature.findings = [Finding.of(new), *signature.findings][:_MOST_RECORDINGS]
        return result, new

    def _attempt(
        self,
        signature: _Signature,
        tries: _Tries,
        run: Run,
        tensors: Sequence[Tensor],
        failed_guard: FailedGuard | None,
    ) -> Any:
        """Record this call. It will be replayed if an earlier one, under the same conditions, agrees."""
        earlier, failed_guard = _matching_candidate(tries, tensors, failed_guard)
        self.recorded = False
        result, new = self._record(signature, run, tensors, None if earlier is None else earlier.recording)
        reason = WARMING_UP if failed_guard is None else f"it is being recorded anew, because {failed_guard.reason}"
        tries.attempts, tries.latest = tries.attempts + 1, new.participants
        tries.refusals = tries.refusals + 1 if new.refusal and new.settled else 0
        tries.candidates = [one for one in tries.candidates if one is not earlier and not one.recording.expired]
        failure = None
        if new.refusal is not None:
            failure = f"it {new.refusal}"
        elif not new.settled and tries.attempts > _MOST_REFUSALS:
            failure = _SETS_UP
        elif new.settled and signature.calls > 1:
            failure = self._compare(signature, tries, earlier, new)
        self.reason = failure or reason
        if self._memory.inlines and (new.refusal or tries.exhausted):
            self._memory.inlines, self.reason = False, WARMING_UP
            signature.state, signature.findings = _Tries(), []
        elif tries.exhausted:
            culprit = None
            if failure is None and failed_guard is not None:
                self.reason, culprit = (
                    f"it would need a new recording too often: {failed_guard.reason}",
                    failed_guard.read,
                )
            signature.state = _Rest(self.reason, signature.backoff, culprit)
        return result

    def _compare(self, signature: _Signature, tries: _Tries, earlier: _Candidate | None, new: Recording) -> str | None:
        """Keep `new` as a candidate, or make it ready to replay. Returns what went wrong, if anything did."""
        agreements, failure = 0, None
        if earlier is not None and (how := difference(earlier.recording.trace, new.trace)):
            tries.disagreements, failure = tries.disagreements + 1, f"it {how}"
        elif earlier is not None and not earlier.recording.trace.draws.isdisjoint(new.trace.draws):
            tries.disagreements, failure = 2, _RESEEDS
        elif earlier is not None:
            agreements = earlier.agreements + 1
            tries.attempts -= bool(tries.disagreements)  # the further agreements that it takes are no failures
        # One disagreement may have been a cache that was being filled, but then more calls must agree.
        if agreements < (4 if tries.disagreements else 1):
            tries.candidates = [_Candidate(new, agreements), *tries.candidates][:_MOST_RECORDINGS]
            return failure
        try:
            replayer = Replayer(new, self._memory)
        except Exception as error:  # the step itself has worked, so it can go on eagerly
            tries.refusals = _MOST_REFUSALS
            return f"its recording failed ({error!r:.200})"
        tries.disagreements = 0
        others = [other for other in signature.replayers if not other.recording.expired]
        signature.replayers = [replayer, *others][:_MOST_RECORDINGS]
        return None

    def _check_again(self, replayer: Replayer, signature: _Signature, run: Run, tensors: Sequence[Tensor]) -> Any:
        """Run the function in place of a replay, to see whether something that no guard sees has changed it."""
        self.flush()
        result, new = self._record(signature, run, tensors, replayer.recording)
        replayer.replays = 0
        if time.monotonic() > self._advice_due:
            self._advice_due = math.inf
            advise(replayer.trace, replayer.nodes, _LONG_RUN)
        if how := new.refusal or difference(replayer.recording.trace, new.trace):
            reason = self._distrust(f"it no longer does what was recorded: it {how}")
            damage = f"It depends on state that no guard sees, so up to {_BETWEEN_CHECKS} replays may have been wrong."
            warnings.warn(f"{reason}. {damage}", RuntimeWarning, stacklevel=3)
        return result

    def _distrust(self, reason: str) -> str:
        self._distrusted = reason
        self._signatures.clear()
        self._note(reason, final=True)
        return f"A step under orc.capture runs eagerly from now on, as {reason}"


def _matching_candidate(
    tries: _Tries, tensors: Sequence[Tensor], failed_guard: FailedGuard | None
) -> tuple[_Candidate | None, FailedGuard | None]:
    """The one that was recorded under the same conditions as this call, and the first guard that has failed."""
    for candidate in tries.candidates:
        if isinstance(admitted := candidate.recording.admit(tensors), Inputs):
            return candidate, failed_guard
        failed_guard = failed_guard or admitted
    for participant in tries.latest:  # so that the call begins as a replay of it would
        participant.refresh()
    return None, failed_guard


def _against_recording(tensors: Sequence[Tensor]) -> str | None:
    for tensor in tensors:
        if tensor.requires_grad:
            return "an argument needs a gradient; pass it detached, or let the function close over it"
        if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.is_nested or tensor.is_conj():
            return "an argument is not an ordinary dense tensor"
        if not (tensor.is_cpu or tensor.is_cuda) or tensor.is_neg():
            return "an argument is not an ordinary tensor on a CPU or a CUDA device"
        if tensor.__dict__:
            return f"a tensor among its arguments has the attribute `{next(iter(tensor.__dict__))}`; pass it detached"
    if mode_count() or under_transform() or torch.jit.is_tracing() or settings.runs_python_around_operators():
        return "it is called under a tracer, a mode, a function transform or hooks for saved tensors"
    if torch.is_anomaly_enabled() or caching_parametrizations():
        return "it is called under anomaly detection or parametrize.cached()"
    return None


@overload
def capture(function: Callable[..., Any], /, *, require: bool = False, compile: bool = False) -> Captured: ...


@overload
def capture(*, require: bool = False, compile: bool = False) -> Callable[[Callable[..., Any]], Captured]: ...


def capture(function: Callable[..., Any] | None = None, /, *, require: bool = False, compile: bool = False) -> Any:
    """Record a step's operators in its first calls, and from then on replay them without its Python.

    Calling the result gives what calling the function gives. Its `recorded` says whether the latest call was a replay,
    and its `reason` why not. A replay runs none of the function's Python. All that the Python read is guarded, and a
    function that does something which a replay could not repeat, such as printing or counting, runs eagerly.

    Args:
        function: any PyTorch, usually a whole training step. Tensor arguments may have new values at each call.
        require: raise if the function cannot be recorded, instead of running it eagerly.
        compile: hand the recording to Inductor. That takes seconds the first time, and changes rounding.

    Examples:
        >>> model = orc.Ensemble([nn.Linear(8, 1) for _ in range(3)])
        >>> optimizer = orc.optimizer(model, torch.optim.Adam)
        >>> @orc.capture
        ... def step(x, y):
        ...     optimizer.zero_grad()
        ...     loss = (model(x) - y).square().mean()
        ...     loss.backward()
        ...     optimizer.step()
        ...     return loss.detach()
        >>> losses = [step(torch.randn(5, 8), torch.randn(5, 1)) for _ in range(6)]
        >>> step.recorded
        True
    """
    if function is None:
        return functools.partial(capture, require=require, compile=compile)
    if not callable(function):
        raise InputError(f"capture takes the step's function, not a {type(function).__name__}. Do not call it first.")
    return Captured(function, require, compile)
