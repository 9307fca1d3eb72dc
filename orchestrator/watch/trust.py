"""Whose code is running, and which code may be taken on trust.

Python is read line by line unless it is torch's, NumPy's or the engine's own. That is decided by the name of its
module, never by where its file lies. Compiled functions cannot be read, so only those on a short list may be called.
"""

import os
import site
import sysconfig
import traceback
from enum import Enum, auto
from functools import cache
from itertools import pairwise
from types import FrameType
from typing import Any

from orchestrator.compat.dispatch import caller


class Author(Enum):
    ENGINE = auto()  # ours. It says what matters itself, through recording.py.
    TRUSTED = auto()  # it computes from its arguments and from torch's settings, and from nothing else
    HELPER = auto()  # the standard library and the like: trusted if trusted code has called it
    FOREIGN = auto()


_ENGINE = (
    "base batching capture cluster compat containers errors fallbacks kernels members optim storage transport watch"
)
# A replay repeats no warning and no log message. The others only look at code and types.
_TRUSTED = "torch numpy warnings _py_warnings logging abc enum importlib._bootstrap importlib._bootstrap_external"
_TRUSTED += " _frozen_importlib _frozen_importlib_external inspect re typing typing_extensions"
_TRUSTED += " antlr4 omegaconf.grammar.gen omegaconf.grammar_parser"  # they parse interpolations, with a cache
_HELPERS = "cloudpickle filelock ray sympy triton"
# Parts of those packages that read or change the world outside.
_IMPURE = "numpy.lib._npyio_impl numpy.lib.npyio numpy.random torch.cuda.memory torch.cuda.random torch.hub"
_IMPURE += " torch.random torch.serialization torch.utils.tensorboard"
_PURE_MODULES = "builtins math cmath operator _operator itertools functools _functools collections _collections types"
_PURE_MODULES += " _abc _bisect _heapq _json _sre _string _struct _typing _warnings _weakref weakref _contextvars"
_PURE_MODULES += " contextvars decimal"
_PURE = "sys._getframe sys.exc_info sys.exception sys.getsizeof sys.intern posix.fspath posix.getpid"
_PURE += " _thread.RLock _thread.allocate_lock _thread.get_ident _thread.lock"
_IMPURE_FUNCTIONS = "__import__ breakpoint compile eval exec globals input print"
_IMPURE_NAMES = {f"builtins.{name}" for name in _IMPURE_FUNCTIONS.split()} | {"numpy.fromfile", "torch.from_file"}

_STANDARD = (sysconfig.get_path("stdlib") + os.sep, "<frozen")
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages(), *_STANDARD)


def _within(module: str, packages: str, prefix: str = "") -> bool:
    return f"{module}.".startswith(tuple(f"{prefix}{package}." for package in packages.split()))


@cache
def author_of_module(module: str) -> Author:
    if module == "orchestrator" or _within(module, _ENGINE, "orchestrator."):
        return Author.ENGINE
    if _within(module, _TRUSTED):
        return Author.TRUSTED
    return Author.HELPER if _within(module, _HELPERS) or module.startswith("namedtuple_") else Author.FOREIGN


@cache
def _author(module: str, filename: str) -> Author:
    author = author_of_module(module)
    return Author.HELPER if author is Author.FOREIGN and is_standard(filename) else author


def is_standard(filename: str) -> bool:
    return filename.startswith(_STANDARD) and "-packages" not in filename


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def author_of(frame: FrameType | None) -> Author:
    """Never HELPER: a helper's frame counts as that of its caller."""
    while frame is not None:
        author = _author(module_of(frame), frame.f_code.co_filename)
        if author is not Author.HELPER:
            return author
        frame = frame.f_back
        if frame is not None and frame.f_code.co_name in ("call_with", "call_under_observer"):
            break  # the captured function is itself a helper, such as a context manager used as a decorator
    return Author.FOREIGN


@cache
def is_impure(module: str) -> bool:
    return _within(module, _IMPURE)


def is_pure(module: str, name: str) -> bool:
    """Of a compiled function or class: does it depend on its arguments alone, and change nothing but them?"""
    if is_impure(module) or f"{module}.{name}" in _IMPURE_NAMES:
        return False
    trusted = author_of_module(module) is Author.TRUSTED
    return trusted or module in _PURE_MODULES.split() or f"{module}.{name}" in _PURE.split()


def call_under_observer(function: Any) -> Any:
    """The search for the user's line stops at this frame."""
    return function()


def frames_of_step(frame: FrameType | None) -> list[FrameType]:
    """From this one out to the captured function."""
    found = []
    while frame is not None and frame.f_code is not call_under_observer.__code__:
        found.append(frame)
        frame = frame.f_back
    return found if frame is not None else []


def place(frame: FrameType | None = None) -> str:
    """Where the step is now: " at FILE:LINE" in the user's code, and the line of any library that this has called."""
    frames = frames_of_step(frame or caller(1))  # with this frame in it, the list would be in a cycle
    return _place_among([(one, one.f_lineno) for one in frames])


def place_of(error: BaseException) -> str:
    """Where it was raised, in the same words."""
    return _place_among([*traceback.walk_tb(error.__traceback__)][::-1])


def _place_among(frames: list[tuple[FrameType, int]]) -> str:
    """They are innermost first, each with its line."""
    foreign = [
        f"{frame.f_code.co_filename}:{line}"
        for frame, line in frames
        if _author(module_of(frame), frame.f_code.co_filename) is Author.FOREIGN
    ]
    if not foreign:
        return ""
    users = next((line for line in foreign if not line.startswith(_INSTALLED)), foreign[-1])
    return f" at {users}" + ("" if users == foreign[0] else f", in {foreign[0]}")


def callee(error: BaseException | None = None) -> str | None:
    """The function of torch's or of the standard library that the user's line has called, now or when it raised."""
    frames = (
        frames_of_step(caller(1)) if error is None else [f for f, _ in traceback.walk_tb(error.__traceback__)][::-1]
    )
    for inner, outer in pairwise(frames):
        if _author(module_of(outer), outer.f_code.co_filename) is Author.FOREIGN:
            known = _within(module_of(inner), "orchestrator torch._tensor torch.nn.modules")
            name = inner.f_code.co_qualname.partition(".<locals>")[0]
            return None if known else f"{module_of(inner).replace('_functorch.apis', 'func')}.{name}"
    return None


def is_engines_operator() -> bool:
    """Has a kernel, an optimiser or a container of ours called the operator that is running?"""
    modules = (module_of(frame) for frame in frames_of_step(caller(1)))
    callers = (module for module in modules if not _within(module, "torch orchestrator.capture orchestrator.watch"))
    return _within(next(callers, ""), "orchestrator")


def is_library(place: str) -> bool:
    """Is the innermost line of the place in an installed package?"""
    return place.removeprefix(" at ").rpartition(", in ")[2].startswith(_INSTALLED)


def with_place(reason: str) -> str:
    """`reason`, with where the step is now before its remedy."""
    problem, semicolon, remedy = reason.partition("; ")
    return problem + place() + semicolon + remedy
