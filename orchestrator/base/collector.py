"""Keeping the garbage collector out of start-up, where it walks the libraries' million objects again and again."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def paused() -> Iterator[None]:
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextmanager
def leaving_alone() -> Iterator[None]:
    """In the block, no collection walks what is there when it begins, or at a later `gc.freeze()`."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
