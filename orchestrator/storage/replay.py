"""Keeping a stack's gradients in step with a recording of the operators that fill them."""

from orchestrator import recording
from orchestrator.storage.fast_path import FastPath
from orchestrator.storage.gradients import GradientBuffer, Presence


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
        if not self._same_trainable():
            return "requires_grad of a member's parameter has changed"
        return None if self._cleared or _alike(grads.held, self._found) else "other members have gradients"


def _alike(one: Presence | None, other: Presence | None) -> bool:
    if one is None or other is None:
        return one is other
    return one.same_cells(other) and one.rows is other.rows
