"""Waiting longer and longer before a shortcut that has failed is tried again."""


class Backoff:
    """Counts calls. After each failure in a row the wait is about four times as long, up to `longest`."""

    def __init__(self, first: int, longest: int = 1 << 30) -> None:
        self._first, self._longest = first, longest
        self.reset()

    def reset(self) -> None:
        self.length = self._left = 0
        self._next = self._first

    def fail(self) -> None:
        self.length = self._left = self._next
        self._next = min(4 * self._next + 3, self._longest)

    def waits(self) -> bool:
        """Must this call do without the shortcut?"""
        self._left -= 1
        return self._left >= 0
