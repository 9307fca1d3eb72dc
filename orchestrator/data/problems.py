"""Gathering what is wrong with a table, so that one run reports all of it."""

from collections.abc import Iterator
from contextlib import contextmanager

from orchestrator.errors import InputError

_SHOWN = 50


class Problems:
    def __init__(self) -> None:
        self._found: dict[str, None] = {}  # in order, each once

    def add(self, message: str) -> None:
        self._found[message] = None

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """An InputError ends the block, and is kept for `check`."""
        try:
            yield
        except InputError as error:
            self.add(str(error))

    def check(self) -> None:
        found = list(self._found)
        if len(found) == 1:
            raise InputError(found[0])
        if found:
            lines = [f"{len(found)} problems:", *(f"- {message}" for message in found[:_SHOWN])]
            raise InputError("\n".join(lines) + (f"\nand {len(found) - _SHOWN} more." if found[_SHOWN:] else ""))
