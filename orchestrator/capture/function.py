"""`orc.capture`: deciding, call by call, between running the function, recording it and replaying it."""

import functools
import types
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, overload

import torch
from torch import Tensor

from orchestrator import recording
from orchestrator.capture import arguments
from orchestrator.capture.arguments import VALUES
from orchestrator.capture.recorded_call import Memory, RecordedCall
from orchestrator.capture.trace import difference
from orchestrator.compat.autograd import under_transform
from orchestrator.compat.dispatch import backend_flags, mode_count
from orchestrator.errors import CaptureError, InputError

_MOST_SIGNATURES = 16
_MOST_RECORDINGS = 4  # for one signature: training and evaluation, or the calls of an accumulation cycle
_MOST_REFUSALS = 3  # in a row; the first calls may read values while they set things up
_MOST_ATTEMPTS = 10  # recorded calls that replays have not repaid
_REPLAYS_PER_ATTEMPT = 8
_FIRST_REST = 256  # eager calls before recording is tried again; four times as many each time
_FIRST_RECHECK = 100  # replays; ten times as many each time
_WARMING_UP = "it is warming up"
_NEW_OBJECT = "it is given a new {} at every call; pass its tensors by themselves, or in a dict or a dataclass"
_RESEEDS = "it draws the same numbers from a generator of your own again; seed that outside the step"


@dataclass
class _Signature:
    """What is known about calls with one kind of arguments."""

    others: list[Any]  # the arguments that are not tensors, kept so that their ids stay theirs
    recordings: list[RecordedCall] = field(default_factory=list)
    candidates: list[RecordedCall] = field(default_factory=list)  # waiting for a second call to agree with them
    calls: int = 0
    attempts: float = 0.0
    refusals: int = 0
    disagreements: int = 0
    rest: int = 0  # eager calls to go
    next_rest: int = _FIRST_REST
    reason: str = _WARMING_UP


@dataclass
class _Bound:
    """An instance's own captured method, kept among its attributes. A copy of the instance makes its own."""

    instance: Any
    method: "Captured"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


class Captured:
    """A function under `orc.capture`."""

    def __init__(self, function: Callable[..., Any], require: bool) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._require = function, require
        self.recorded = False
        self.reason: str | None = "it has not been called yet"
        self._signatures: dict[Hashable, _Signature] = {}
        self._memory = Memory()
        self._distrusted: str | None = None
        self._strangers = 0  # calls in a row with a signature that was not known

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
            method = Captured(types.MethodType(self._function, instance), self._require)
            bound = vars(instance)[self._attribute] = _Bound(instance, method)
        return bound.method

    def __reduce__(self) -> tuple[Any, ...]:
        return Captured, (self._function, self._require)  # a copy has other addresses, so it records for itself

    def eager(self, *args: Any, **kwargs: Any) -> Any:
        """One call that is neither recorded nor replayed, and gives the same numbers."""
        self.flush()
        with recording.as_captured():
            return self._function(*args, **kwargs)

    def flush(self) -> None:
        """Raise now any error that a replay on a GPU has put off, such as that of a label out of range."""
        self._memory.faults.look()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if recording.capturing() or torch.compiler.is_compiling():  # part of a larger step
            return self._function(*args, **kwargs)
        simple = not kwargs and all(type(argument) is Tensor for argument in args)
        leaves, spec = (args, None) if simple else arguments.flatten((args, kwargs))
        tensors = args if simple else [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        autocast = torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")
        if reason := self._distrusted or _against_recording(tensors):
            self._note(reason, final=True)
            return self.eager(*args, **kwargs)
        signature = self._signature((tuple(map(_kind, leaves)), spec, _modes(autocast)), leaves)

        def run(own: Sequence[Tensor]) -> Any:
            with recording.as_captured():
                return arguments.call_with(self._function, args, kwargs, own)

        objection = None
        for known in signature.recordings:
            if (reason := known.objection(tensors)) is None:
                self.recorded, self.reason = True, known.fallback
                signature.attempts = max(0.0, signature.attempts - 1 / _REPLAYS_PER_ATTEMPT)
                if known.replays == known.next_check:
                    return self._check_again(known, signature, run, tensors)
                return known.replay(tensors, any(autocast))
            objection = objection or reason
        self.flush()
        signature.calls += 1
        # Arguments that are seen only once, such as ever-changing shapes, are not worth a recorded call.
        if signature.rest or (signature.calls == 1 and len(self._signatures) > 1):
            if self._strangers > 2 * _MOST_SIGNATURES and (new := self._new_object(signature)):
                self._note(_NEW_OBJECT.format(new), final=True)
            elif self._strangers > 2 * _MOST_SIGNATURES:
                self._note("its arguments have other shapes or numbers at every call; pass numbers as tensors", False)
            else:
                self._note(signature.reason, final=signature.rest > 0)
            signature.rest = max(0, signature.rest - 1)
            return run([tensor.detach() for tensor in tensors])
        return self._attempt(signature, run, tensors, objection)

    def _note(self, reason: str, final: bool) -> None:
        self.recorded, self.reason = False, reason
        if final and self._require:
            raise CaptureError(f"The step cannot be recorded: {reason}. Change that, or leave out require=True.")

    def _new_object(self, signature: _Signature) -> str | None:
        """The type of an argument that no earlier call had."""
        known = {id(value) for other in self._signatures.values() if other is not signature for value in other.others}
        return next((type(value).__name__ for value in signature.others if id(value) not in known), None)

    def _signature(self, key: Hashable, leaves: Sequence[Any]) -> _Signature:
        signatures = self._signatures
        found = signatures.pop(key, None)
        self._strangers = self._strangers + 1 if found is None else 0
        if found is None:
            found = _Signature([leaf for leaf in leaves if not isinstance(leaf, (Tensor, *VALUES))])
            if len(signatures) >= _MOST_SIGNATURES:  # the oldest goes, of those without a recording if there are any
                del signatures[min(signatures, key=lambda old: bool(signatures[old].recordings))]
        signatures[key] = found
        return found

    def _attempt(
        self, signature: _Signature, run: Callable[..., Any], tensors: Sequence[Tensor], objection: str | None
    ) -> Any:
        """Record this call. It will be replayed if an earlier one under the same conditions ran the same operators."""
        earlier = None
        for candidate in signature.candidates:
            if (reason := candidate.objection(tensors)) is None:
                earlier = candidate
                candidate.forget_inputs()
                break
            objection = objection or reason
        self._note(_WARMING_UP if objection is None else f"it is being recorded anew, because {objection}", final=False)
        call = RecordedCall(self._function, signature.others, self._memory)
        result = call.record(run, tensors)
        signature.attempts += 1
        signature.refusals = signature.refusals + 1 if call.refusal and call.settled else 0
        signature.candidates = [other for other in signature.candidates if other is not earlier and not other.expired]
        if call.refusal is not None:
            self.reason = f"it {call.refusal}"
        elif not call.settled and signature.attempts > _MOST_REFUSALS:
            self.reason = "it sets up new state, such as an optimiser's or a gradient's memory, at every call"
        elif call.settled and signature.calls > 1:
            self._compare(signature, earlier, call)
        if signature.refusals >= _MOST_REFUSALS or signature.disagreements > 1 or signature.attempts > _MOST_ATTEMPTS:
            if call.refusal is None and call.settled and not signature.disagreements:
                self.reason = f"it would need a new recording too often: {objection or 'its tensors are replaced'}"
            assert self.reason is not None
            signature.reason, signature.candidates = self.reason, []
            signature.rest, signature.next_rest = signature.next_rest, 4 * signature.next_rest
            signature.attempts = signature.refusals = signature.disagreements = 0
        return result

    def _compare(self, signature: _Signature, earlier: RecordedCall | None, call: RecordedCall) -> None:
        if earlier is not None and (how := difference(earlier.trace, call.trace)):
            signature.disagreements += 1
            self.reason = f"it {how}"
        elif earlier is not None and not earlier.trace.draws.isdisjoint(call.trace.draws):
            signature.disagreements, self.reason = 2, _RESEEDS
        elif earlier is not None:
            call.agreements = earlier.agreements + 1
            signature.attempts -= bool(signature.disagreements)  # the further agreements that it takes are no failures
        # One disagreement may have been a cache that was being filled, but then more calls must agree.
        if call.agreements < (4 if signature.disagreements else 1):
            signature.candidates = [call, *signature.candidates][:_MOST_RECORDINGS]
            return
        try:
            call.prepare()
        except Exception as error:  # the step itself has worked, so it can go on eagerly
            self.reason, signature.refusals = f"its recording failed ({error!r:.200})", _MOST_REFUSALS
            call.refusal = self.reason
            return
        call.next_check, signature.disagreements = _FIRST_RECHECK, 0
        signature.recordings = [call, *(r for r in signature.recordings if not r.expired)][:_MOST_RECORDINGS]

    def _check_again(
        self, known: RecordedCall, signature: _Signature, run: Callable[..., Any], tensors: Sequence[Tensor]
    ) -> Any:
        """Run the function in place of a replay, to see whether Python state that no guard sees has changed it."""
        known.forget_inputs()
        self.flush()
        known.next_check *= 10
        call = known.twin()
        result = call.record(run, tensors)
        if how := call.refusal or difference(known.trace, call.trace):
            self._distrusted = f"it no longer does what was recorded: it {how}"
            self._signatures.clear()
            self._note(self._distrusted, final=True)
            warnings.warn(
                f"orc.capture: {self._distrusted}. It depends on Python state that cannot be followed, so up to "
                f"{known.replays} earlier replays may have been wrong. From now on it runs eagerly.",
                RuntimeWarning,
                stacklevel=3,
            )
        return result


def _against_recording(tensors: Sequence[Tensor]) -> str | None:
    for tensor in tensors:
        if tensor.requires_grad:
            return "an argument needs a gradient; pass it detached, or let the function close over it"
        if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.is_nested or tensor.is_conj():
            return "an argument is not an ordinary dense tensor"
        if not (tensor.is_cpu or tensor.is_cuda) or tensor.is_neg():
            return "an argument is not an ordinary tensor on a CPU or a CUDA device"
    if mode_count() or under_transform() or torch.jit.is_tracing():
        return "it is called under a tracer, a dispatch mode or a function transform"
    return None


def _kind(leaf: Any) -> Hashable:
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.stride(), leaf.dtype, leaf.device
    kind: Any = type(leaf)
    return (kind, leaf) if isinstance(leaf, VALUES) else id(leaf)


def _modes(autocast: tuple[bool, bool]) -> Hashable:
    casts = any(autocast) and (autocast, torch.get_autocast_dtype("cpu"), torch.get_autocast_dtype("cuda"))
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), casts, torch.get_default_dtype(), backend_flags()


@overload
def capture(function: Callable[..., Any], /, *, require: bool = False) -> Captured: ...


@overload
def capture(*, require: bool = False) -> Callable[[Callable[..., Any]], Captured]: ...


def capture(function: Callable[..., Any] | None = None, /, *, require: bool = False) -> Any:
    """Record a step's operators in its first calls, and from then on replay them without its Python.

    Calling the result gives what calling the function gives. Its `recorded` says whether the latest call was a replay,
    and its `reason` why not. A replay runs none of the function's Python, so keep printing and logging outside it.

    Args:
        function: any PyTorch, usually a whole training step. Tensor arguments may have new values at each call.
        require: raise if the function cannot be recorded, instead of running it eagerly.

    Example:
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
        return functools.partial(capture, require=require)
    if not callable(function):
        raise InputError(f"capture takes the step's function, not a {type(function).__name__}. Do not call it first.")
    return Captured(function, require)
