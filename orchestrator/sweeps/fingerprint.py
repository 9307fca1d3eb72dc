"""A digest of a function or a config that is the same in every process, and changes with whatever it depends on.

A pickle will not do. It only names an imported function, whose code may have changed. And it has line numbers, the
addresses of tensors and the order of sets, which change when nothing else has.
"""

import dis
import hashlib
import importlib.util
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
from torch import Tensor

from orchestrator.base.process import PACKAGE, is_installed
from orchestrator.watch.values import bytes_of

_PLAIN = (type(None), bool, int, float, complex, str)


def fingerprint(value: Any) -> str:
    digest, waiting = hashlib.sha256(), [value]
    seen: dict[int, tuple[int, Any]] = {}  # the objects are kept, so that their ids stay theirs
    while waiting:
        value = waiting.pop()
        if type(value) in _PLAIN:
            digest.update(f"{value!r},".encode(errors="backslashreplace"))
        elif type(value) is bytes:
            digest.update(value)
        elif id(value) in seen:
            waiting.append(seen[id(value)][0])
        else:
            if type(value) not in (tuple, frozenset, CodeType):  # whether equal ones are one object is up to Python
                seen[id(value)] = len(seen), value
            parts = _parts(value)
            waiting += [*parts, len(parts), type(value).__qualname__]
    return digest.hexdigest()[:32]


def of_files(files: Iterable[str]) -> dict[str, str]:
    """Of those that are the user's, and exist."""
    paths = [Path(file).absolute() for file in files if _is_users(os.path.abspath(file)) and os.path.isfile(file)]
    return {str(path): fingerprint(path.read_bytes()) for path in paths}


def _parts(value: Any) -> list[Any]:
    if type(value) in (list, tuple):
        return list(value)
    if type(value) is dict:
        return list(value.items())
    if type(value) in (set, frozenset):
        return sorted(map(fingerprint, value))
    if isinstance(value, Tensor):
        return [str(value.dtype), tuple(value.shape), bytes_of(value)]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names, *_imported_sources(value, set())]
    if isinstance(value, FunctionType):
        if not _is_users(value.__globals__.get("__file__")):
            return [value.__module__, value.__qualname__, vars(value).get("__wrapped__")]
        used = {name for code in _nested(value.__code__) for name in code.co_names} & value.__globals__.keys()
        variables = [(name, value.__globals__[name]) for name in sorted(used)]
        return [value.__code__, value.__defaults__, value.__kwdefaults__, value.__closure__, variables]
    if isinstance(value, type | ModuleType):
        module = value if isinstance(value, ModuleType) else sys.modules.get(value.__module__)
        name = getattr(module, "__name__", "")
        if name != "__main__" and not _is_users(getattr(module, "__dict__", {}).get("__file__") or sys.executable):
            return [name, value.__name__]
        # Python and its tools keep their own notes in dunder names, such as a file's path.
        own = [entry for entry in vars(value).items() if not entry[0].startswith("__") or callable(entry[1])]
        return [*own, *getattr(value, "__bases__", ())]
    with suppress(Exception):  # what cannot be pickled, such as a lock, counts by its type alone
        reduce = cloudpickle.Pickler.dispatch_table.get(type(value))
        parts = reduce(value) if reduce else value.__reduce_ex__(4)
        if isinstance(parts, str):
            return [parts, getattr(value, "__wrapped__", None)]
        return [list(part) if isinstance(part, Iterator) else part for part in parts]
    return []


def _is_users(file: str | None) -> bool:
    """Code with no file was typed into a notebook or a shell."""
    return file is None or not (file == sys.executable or is_installed(file) or Path(file).is_relative_to(PACKAGE))


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _imported_sources(code: CodeType, seen: set[str]) -> Iterator[bytes]:
    """Of the user's modules and packages that it imports when it runs, and of those that they import."""
    steps = (step for one in _nested(code) for step in dis.get_instructions(one) if step.opname == "IMPORT_NAME")
    for name in sorted({step.argval.partition(".")[0] for step in steps} - seen):
        seen.add(name)
        with suppress(ImportError, ValueError, SyntaxError, OSError):
            for file in _users_files(importlib.util.find_spec(name)):
                yield (source := file.read_bytes())
                yield from _imported_sources(compile(source, file, "exec"), seen)


def _users_files(spec: Any) -> list[Path]:
    if spec is not None and spec.submodule_search_locations:
        folders = filter(_is_users, spec.submodule_search_locations)
        return sorted(file for folder in folders for file in Path(folder).rglob("*.py"))
    return [Path(spec.origin)] if spec is not None and spec.has_location and _is_users(spec.origin) else []
