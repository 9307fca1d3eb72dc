"""Whether a custom `autograd.Function` may be run once for a whole group.

Its backward runs long after the call was checked, and cannot fall back to the loop. So its Python is read: it may use
its arguments, its context, torch, and values that cannot be edited. One that logs gradients or counts calls may not.
"""

import builtins
import dis
import inspect
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch.autograd import Function

_PLAIN = (type(None), bool, int, float, str, slice, torch.dtype, torch.device)
_LIBRARIES = ("torch", "math")
_WITH_EFFECTS = ("print", "open", "setattr", "delattr", "vars", "globals", "exec", "eval", "input", "breakpoint")
# Under vmap these answer otherwise than in the loop, or start a backward of their own.
_ATTRIBUTES = frozenset(("requires_grad", "requires_grad_", "grad", "backward", "enable_grad", "__class__"))
_EDITS_PYTHON = ("STORE_GLOBAL", "DELETE_GLOBAL", "IMPORT_NAME")


class _Code(NamedTuple):
    globals: frozenset[str]
    fault: str | None


def is_plain(value: Any) -> bool:
    return all(map(is_plain, value)) if isinstance(value, tuple) else isinstance(value, _PLAIN)


def why_not_batched(function: Any) -> str | None:
    """Worded to follow 'which'."""
    return _fault(function, function.__name__, set())


def _fault(value: Any, name: str, seen: set[int]) -> str | None:
    if id(value) in seen or is_plain(value):
        return None
    seen.add(id(value))
    if isinstance(value, staticmethod | classmethod) or inspect.ismethod(value):
        return _fault(value.__func__, name, seen)
    if isinstance(value, type) and issubclass(value, Function):
        own = [base for base in value.__mro__ if not base.__module__.startswith(("torch.", "builtins"))]
        parts = [pair for base in own for pair in vars(base).items() if not pair[0].startswith(("__", "_backward_cls"))]
    elif isinstance(value, FunctionType) and value.__globals__.get("__name__", "").startswith("torch."):
        parts = [(name, getattr(value, "__wrapped__", None))]
    elif isinstance(value, FunctionType):
        code = _read(value.__code__)
        if code.fault is not None:
            return code.fault
        parts = [(own, value.__globals__.get(own, vars(builtins).get(own))) for own in code.globals]
        parts += [(own, cell.cell_contents) for own, cell in zip(value.__code__.co_freevars, value.__closure__ or ())]
        parts += [
            ("a default", default) for default in (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
        ]
    else:
        home = getattr(value, "__module__", "") if callable(value) else ""
        home = value.__name__ if isinstance(value, ModuleType) else home
        harmless = home == "builtins" and name not in _WITH_EFFECTS and vars(builtins).get(name) is value
        from_library = str(home).partition(".")[0] in _LIBRARIES and not isinstance(value, torch.nn.Module)
        return None if harmless or from_library else f"uses `{name}`, a {type(value).__name__} from outside"
    return next(filter(None, (_fault(part, own, seen) for own, part in parts)), None)


@lru_cache(256)
def _read(code: CodeType) -> _Code:
    names, fault = set[str](), None
    context = code.co_varnames[: min(code.co_argcount, 1)]
    for before, instruction in pairwise(dis.get_instructions(code)):
        kind, name = instruction.opname, instruction.argval
        owner = before.argval[-1] if isinstance(before.argval, tuple) and before.argval else before.argval
        on_context = before.opname.startswith(("LOAD_FAST", "LOAD_DEREF", "STORE_FAST_LOAD")) and (owner,) == context
        outside = kind in _EDITS_PYTHON or (kind == "STORE_DEREF" and name in code.co_freevars)
        if outside or (kind == "STORE_ATTR" and not on_context):
            fault = f"sets `{name}`"
        elif kind in ("LOAD_ATTR", "LOAD_METHOD") and name in _ATTRIBUTES:
            fault = f"uses `.{name}`"
        elif kind == "LOAD_GLOBAL":
            names.add(name)
    for inner in (_read(constant) for constant in code.co_consts if isinstance(constant, CodeType)):
        names, fault = names | inner.globals, fault or inner.fault
    return _Code(frozenset(names), fault)
