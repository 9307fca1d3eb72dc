"""The one function through which `runpy` runs a file or a module, whichever of its public names was imported."""

import runpy
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any

_RUNPY: Any = runpy


@contextmanager
def files_run() -> Iterator[set[str]]:
    """Those that `runpy` runs in the block. They leave no module behind."""
    original, files = _RUNPY._run_code, set[str]()

    def run_code(code: CodeType, *args: Any, **kwargs: Any) -> Any:
        files.add(code.co_filename)
        return original(code, *args, **kwargs)

    _RUNPY._run_code = run_code
    try:
        yield files
    finally:
        _RUNPY._run_code = original
