"""Attributes of classes and modules that are replaced while a call is watched. One thread watches at a time."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

from orchestrator.watch.guards import HIDDEN, MISSING
from orchestrator.watch.values import class_table

_WATCHING = threading.RLock()


@contextmanager
def turn_to_watch(seconds: float = 0.0) -> Iterator[bool]:
    """Watching replaces methods of classes that all threads share. False if another has kept its turn for so long."""
    free = _WATCHING.acquire(timeout=seconds)
    try:
        yield free
    finally:
        if free:
            _WATCHING.release()


class Patches(ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self._made: dict[int, Any] = {}  # kept, so that their ids stay theirs

    def replace(self, owner: type | ModuleType, name: str, replacement: Callable[..., Any]) -> None:
        # A metaclass may refuse new attributes, and a module's class may be one of ours that reports them.
        base: Any = type if isinstance(owner, type) else object
        before = (class_table(owner) if isinstance(owner, type) else vars(owner)).get(name, MISSING)
        self._made[id(replacement)], HIDDEN[id(replacement)] = replacement, before
        self.callback(HIDDEN.pop, id(replacement))
        base.__setattr__(owner, name, replacement)
        if before is MISSING:
            self.callback(base.__delattr__, owner, name)
        else:
            self.callback(base.__setattr__, owner, name, before)

    def has_made(self, value: Any) -> bool:
        return id(value) in self._made
