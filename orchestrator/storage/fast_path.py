"""The fast path: leaving the single Parameters out of a step, for as long as nobody looks at them.

Each Parameter costs a few microseconds at each step: its autograd edge, its `.grad`, and a look at whether anyone has
changed it. For many small members that is most of the step. So after a few plain steps of `orc.optimizer` all three are
dropped. The Parameters report any use instead (intercept.py), and the first use puts everything back.

`FastPath` alone changes the state, and does so by itself when a Parameter is used. These always hold between calls, and
tests/support/invariants.py checks them after every action of the random comparison with the loop:

| state    | the Parameters' class | their `.grad`                          | they are                       |
|----------|-----------------------|----------------------------------------|--------------------------------|
| ORDINARY | is not ours           | is attached                            | anywhere                       |
| FAST     | reports to this path  | is None; the buffer holds the gradient | in the buffer, without hooks   |
| DRAINING | reports to this path  | is attached                            | anywhere                       |
"""

import weakref
from collections.abc import Callable
from enum import Enum, auto
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from orchestrator.compat.autograd import backward_can_be_intercepted
from orchestrator.compat.tensors import have_hooks, set_grads, set_requires_grad, version, without_interception
from orchestrator.storage import memory
from orchestrator.storage.gradients import GradientBuffer, Presence
from orchestrator.storage.parameters import FlatParameters
from orchestrator.watch import recording
from orchestrator.watch.backoff import Backoff
from orchestrator.watch.intercept import Owner, Use, owner_of, reporting_class

_PLAIN_STEPS = 3  # before entering; more whenever the fast path is left at once
_MOST_PLAIN_STEPS = 1024
_REQUIRES_GRAD = attrgetter("requires_grad")


class PathState(Enum):
    ORDINARY = auto()  # plain Parameters, with their gradients attached
    FAST = auto()  # the Parameters report their use, and the buffer holds their gradients
    DRAINING = auto()  # gradients are attached, but a forward without edges may still be asked for some


class FastPath(Owner):
    def __init__(self, weights: FlatParameters, grads: GradientBuffer, differentiate: Callable[..., Any]) -> None:
        self._weights, self._grads, self._differentiate = weights, grads, differentiate
        self.parameters = weights.parameters
        self.state, self.active = PathState.ORDINARY, False  # the second says whether the first is FAST
        self.open_forwards: weakref.WeakSet[Any] = weakref.WeakSet()  # since the last step, and without edges
        self._plain_steps, self._patience = 0, Backoff(_PLAIN_STEPS, _MOST_PLAIN_STEPS)
        self._patience.fail()
        self.left_inside_capture = False
        # What cannot change unreported while FAST. The versions can, if another tensor shares a Parameter's memory.
        self._trainable: np.ndarray | None = None
        self._versions: list[int] | None = None
        self._alarms: list[Any] = []

    def trainable(self) -> np.ndarray | None:
        """Which parameters (M x K) need a gradient; None for all."""
        if self.active:
            return self._trainable
        with without_interception():
            flags = list(map(_REQUIRES_GRAD, self._weights.parameters))
        return None if all(flags) else np.array(flags).reshape(self._grads.shape)

    @property
    def can_switch(self) -> bool:
        """Can all the parameters be frozen or unfrozen without leaving? One that came frozen has no alarm."""
        return self.active and len(self._alarms) == len(self._weights.parameters)

    @property
    def sees_all_uses(self) -> bool:
        return self._versions is not None

    def switch(self, trainable: bool) -> None:
        with without_interception():
            set_requires_grad(self._weights.parameters, trainable)
        self._trainable = None if trainable else np.zeros(self._grads.shape, bool)

    def versions(self) -> list[int]:
        if self._versions is not None:
            return self._versions
        with without_interception():
            return list(map(version, self._weights.parameters))

    def stepped(self) -> None:
        """`orc.optimizer` has stepped the whole buffer."""
        self._plain_steps += 1
        if self.open_forwards:
            self.open_forwards.clear()
        if self.active:
            return
        self.release()
        # A recording needs the same state before and after its step, so there is no waiting and no second try.
        ready = not self.left_inside_capture if recording.capturing() else self._plain_steps >= self._patience.length
        if ready and not self.enter():
            self._plain_steps = 0

    def enter(self) -> bool:
        """Take the fast path now, if nothing needs the single Parameters."""
        with self._grads.lock:  # another thread may be using a Parameter
            if self.state is PathState.DRAINING and not self.open_forwards:
                self.release()
            if self.state is PathState.ORDINARY and self._may_enter():
                with recording.paused(), torch.no_grad():
                    if self._grads.start_holding():
                        self._on_entering()
                        self.state, self.active = PathState.FAST, True
            return self.active

    def _may_enter(self) -> bool:
        parameters = self._weights.parameters
        return (
            not distributed()
            and backward_can_be_intercepted()
            and all(type(parameter) is nn.Parameter for parameter in parameters)
            and not have_hooks(parameters)
            and not self._weights.parameters_moved()
        )

    def differentiate(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        return self._differentiate(function, args, kwargs)

    def before_use(self, use: Use = Use.VALUE) -> None:
        with self._grads.lock:
            if self.active:
                self._on_leaving()
                self.state, self.active = PathState.DRAINING, False
            if not self.open_forwards:
                self.release()

    def release(self) -> None:
        with self._grads.lock:
            if self.active:
                self._on_leaving()
            if self.state is not PathState.ORDINARY:
                for parameter in self._weights.parameters:
                    parameter.__class__ = nn.Parameter
            self.state, self.active = PathState.ORDINARY, False

    def _on_entering(self) -> None:
        parameters = self._weights.parameters
        self._plain_steps, self._trainable = 0, self.trainable()
        self._versions = None if any(map(memory.is_aliased, parameters)) else self.versions()
        # TorchScript, or a view taken earlier, can give a Parameter a gradient without using it from Python.
        alarm = _alarm(weakref.ref(self))
        with torch.inference_mode(False):
            nodes = [torch.autograd.graph.get_gradient_edge(p).node for p in parameters if p.requires_grad]
        self._alarms = [(node, node.register_prehook(alarm)) for node in nodes]
        intercepting = reporting_class(nn.Parameter, self)
        for parameter in parameters:
            parameter.__class__ = intercepting

    def _on_leaving(self) -> None:
        for _, hook in self._alarms:
            hook.remove()
        for forward in self.open_forwards:
            forward.before_use()
        if self._plain_steps >= self._patience.length:
            self._patience.reset()
        self._patience.fail()
        self._plain_steps, self._versions, self._alarms = 0, None, []
        if recording.active() is not None:
            recording.setting_up()
            self.left_inside_capture = True
        with without_interception():
            self._grads.stop_holding()


def make_ordinary(tensor: Tensor) -> None:
    """For a Parameter that is about to get another owner: a new stack, or a placement."""
    if isinstance(owner := owner_of(tensor), FastPath):
        owner.release()
        tensor.__class__ = nn.Parameter  # it may be a Parameter that was made from one of the stack's


def distributed() -> bool:
    """DDP needs an edge to each Parameter."""
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _alarm(reference: "weakref.ref[FastPath]") -> Callable[[tuple[Tensor | None]], None]:
    def leave_for_gradient(grads: tuple[Tensor | None]) -> None:
        if grads[0] is not None and (fast_path := reference()) is not None:
            fast_path.before_use()

    return leave_for_gradient


class GradientState(recording.Participant):
    """The state in which a recorded call found the gradients, which a replay needs, and the state that it left.

    Off the fast path the gradients are ordinary `.grad`s, which the recorder follows as it does any parameter's.
    """

    def __init__(self, grads: GradientBuffer, fast_path: FastPath, clearing: bool) -> None:
        self._grads, self._fast_path = grads, fast_path
        self._fast, self._flat, self._trainable = fast_path.active, grads.flat, fast_path.trainable()
        self._cleared, self._found = clearing, grads.held
        self._users = (0, 0) if self._fast or grads.flat is None else grads.users()
        self._ended_fast = False

    def finish(self) -> None:
        self._left, self._ended_fast = self._grads.held, self._fast_path.active
        if self._fast != self._ended_fast or self._flat is not self._grads.flat:
            recording.setting_up()
        elif self._fast and not self._same_trainable():
            recording.refuse("changes requires_grad of its members, and a replay runs no Python; change it back")
        elif self._fast:
            recording.repeat(self._leave_as_recorded)
        elif self._flat is not None:
            self._users = max(self._users, self._grads.users())

    def _same_trainable(self) -> bool:
        return Presence(self._fast_path.trainable()).same_cells(Presence(self._trainable))

    def _leave_as_recorded(self) -> None:
        self._grads.held = self._left
        if not self._fast_path.active:  # a host call has used a Parameter
            set_grads(self._fast_path.parameters)
            self._grads.stop_holding()

    def refresh(self) -> None:
        """Reading a weight between steps ends the fast path. The call left the stack on it, so go back."""
        fast_path = self._fast_path
        if self._ended_fast:
            if not fast_path.active:
                fast_path.enter()
        elif not fast_path.active or fast_path.left_inside_capture:
            fast_path.release()

    def check(self) -> str | None:
        grads, fast_path = self._grads, self._fast_path
        if grads.flat is not self._flat:
            return "the members' gradients have moved"
        if not self._fast:
            if fast_path.active:
                return "a faster recording has become possible"
            if self._flat is not None and any(now > then for now, then in zip(grads.users(), self._users)):
                return "a gradient from an earlier step is still in use"
        elif not fast_path.active or grads.kept():
            return "a member's parameter has a new hook, has moved, or has a gradient that is still in use"
        elif not self._same_trainable():
            return "requires_grad of a member's parameter has changed"
        return None if self._cleared or _alike(grads.held, self._found) else "other members have gradients"


def _alike(one: Presence | None, other: Presence | None) -> bool:
    if one is None or other is None:
        return one is other
    return one.same_cells(other) and one.rows is other.rows
