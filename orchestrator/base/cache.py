"""The one kind of cache in this package: a dict that forgets its oldest entry when it is full."""

from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class BoundedCache(dict[K, V]):
    """Reading is a plain dict's, so a hit costs a step nothing. Whatever is put here must be safe to make again."""

    def __init__(self, size: int = 64) -> None:
        super().__init__()
        self._size = size

    def __setitem__(self, key: K, value: V) -> None:
        if len(self) >= self._size and key not in self:
            del self[next(iter(self))]
        super().__setitem__(key, value)
