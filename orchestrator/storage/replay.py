"""Keeping a stack's gradients in step with a recording of the operators that fill them."""

from orchestrator.recording import Listener
from orchestrator.storage.fast_path import FastPath
from orchestrator.storage.gradients import GradientBuffer, Presence


class GradientState:
    """The state in which a recorded call found the gradients, which a replay needs, and the state that it left.

    Off the fast path the gradients are ordinary `.grad`s, which the recorder follows as it does any parameter's.
    """

    def __init__(self, grads: GradientBuffer, fast_path: FastPath, listener: Listener, clearing: bool) -> None:
        self._grads, self._fast_path, self._listener = grads, fast_path, listener
        self._fast, self._flat, self._trainable = fast_path.active, grads.flat, fast_path.trainable()
        self._cleared, self._found = clearing, grads.held
        self._users = (0, 0) if self._fast or grads.flat is None else grads.users()
        listener.guards.append(self._restore)
        listener.at_end.append(self._finish)

    def _finish(self) -> None:
        self._left = self._grads.held
        if self._fast != self._fast_path.active or self._flat is not self._grads.flat:
            self._listener.settled = False
        elif self._fast and not self._same_trainable():
            self._listener.refuse("changes requires_grad of its members, and a replay runs no Python; change it back")
        elif self._fast:
            self._listener.after.append(self._leave_as_recorded)
        elif self._flat is not None:
            self._users = max(self._users, self._grads.users())
        del self._listener

    def _same_trainable(self) -> bool:
        return Presence(self._fast_path.trainable()).same_cells(Presence(self._trainable))

    def _leave_as_recorded(self) -> None:
        self._grads.held = self._left

    def _restore(self) -> str | None:
        grads, fast_path = self._grads, self._fast_path
        if grads.flat is not self._flat:
            return "the members' gradients have moved"
        if not self._fast:
            if fast_path.active and not fast_path.left_inside_capture:
                return "a faster recording has become possible"
            fast_path.release()
            kept = self._flat is not None and any(now > then for now, then in zip(grads.users(), self._users))
            return "a gradient from an earlier step is still in use" if kept else None
        if not (fast_path.active or fast_path.enter()) or grads.kept():
            return "a member's parameter has a new hook, has moved, or has a gradient that is still in use"
        if not self._same_trainable():
            return "requires_grad of a member's parameter has changed"
        return None if self._cleared or _alike(grads.held, self._found) else "other members have gradients"


def _alike(one: Presence | None, other: Presence | None) -> bool:
    if one is None or other is None:
        return one is other
    return one.same_cells(other) and one.rows is other.rows
