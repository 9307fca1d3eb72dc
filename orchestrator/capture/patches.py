"""Attributes of classes and modules that are replaced while a call is recorded. One thread records at a time."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

from orchestrator.analysis.values import class_table
from orchestrator.analysis.watch import MISSING
from orchestrator.compat.functions import STAND_IN, TORCHS_APPLY

_RECORDING = threading.RLock()


@contextmanager
def turn_to_record() -> Iterator[bool]:
    """Recording replaces methods of classes that all threads share. A thread that must wait runs eagerly instead."""
    free = _RECORDING.acquire(blocking=False)
    try:
        yield free
    finally:
        if free:
            _RECORDING.release()


class Patches(ExitStack):
    def __init__(self) -> None:
        super().__init__()
        # By the replacement's id: it, and what it hides. The engine makes the first by itself, while members run.
        self._originals: dict[int, tuple[Any, Any]] = {id(STAND_IN): (STAND_IN, TORCHS_APPLY)}

    def replace(self, owner: type | ModuleType, name: str, replacement: Callable[..., Any]) -> None:
        # A metaclass may refuse new attributes, and a module's class may be one of ours that reports them.
        base: Any = type if isinstance(owner, type) else object
        before = (class_table(owner) if isinstance(owner, type) else vars(owner)).get(name, MISSING)
        base.__setattr__(owner, name, replacement)
        self._originals[id(replacement)] = replacement, before
        if before is MISSING:
            self.callback(base.__delattr__, owner, name)
        else:
            self.callback(base.__setattr__, owner, name, before)

    def forget(self) -> None:
        self._originals.clear()

    def is_replacement(self, value: Any) -> bool:
        return id(value) in self._originals

    def without_replacements(self, table: dict[Any, Any]) -> dict[Any, Any]:
        """A copy of the dict as it will be afterwards."""
        return {name: own for name, value in dict.items(table) if (own := self.original(value)) is not MISSING}

    def original(self, value: Any) -> Any:
        """What will be in the place of `value` afterwards."""
        return self._originals[id(value)][1] if id(value) in self._originals else value
