"""What can change in a Python value, and how to watch that. Both readers of Python state walk it with `contents`.

It denies by default. A value of a type that is not known here may keep state where no entry can see it, as a file, an
iterator or a random generator does. Members that hold one run in the loop, and a step that uses one runs eagerly.
"""

import contextvars
import functools
import gc
import logging
import operator
import re
import threading
import types
import typing
import weakref
from collections import OrderedDict, deque, namedtuple
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import timedelta
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch

from orchestrator.watch import recording
from orchestrator.watch.guards import MISSING, Entry, Items, Reading, Table, attributes_of, originals, reading, whole

# Beyond these, comparing a list, a dict or an array before each call would cost more than most steps do.
MOST_ITEMS, LARGEST_ARRAY = 1 << 14, 1 << 20

_NUMBERS = (int, float, complex, Decimal, np.number, np.bool_)
_OF_TORCH = (torch.dtype, torch.device, torch.layout, torch.memory_format, torch.qscheme, torch.finfo, torch.iinfo)
_OTHERS = (str, bytes, range, Enum, PurePath, re.Pattern, timedelta, np.datetime64, np.dtype, types.CodeType)
_SINGLETONS = (types.NoneType, types.EllipsisType, types.NotImplementedType)
_FIELD = type(vars(namedtuple("Row", "field"))["field"])
_DESCRIPTORS = (_FIELD, types.MemberDescriptorType, types.GetSetDescriptorType, types.GenericAlias, types.UnionType)
# These have state, but it does not reach a result. A logger's level is watched where it is asked for.
_WITHOUT_EFFECT = (logging.Logger, type(threading.Lock()), type(threading.RLock()))
# From Python 3.12 on these are compiled classes. nn.Module has one as a class attribute.
_ANNOTATIONS = (typing.TypeVar, typing.ParamSpec, typing.TypeVarTuple, getattr(typing, "TypeAliasType", typing.TypeVar))
_CONSTANTS = (*_NUMBERS, *_OF_TORCH, *_OTHERS, *_SINGLETONS, *_DESCRIPTORS, *_WITHOUT_EFFECT, *_ANNOTATIONS)

# These only point at other values, and always at the same ones.
_METHODS = (types.MethodType, types.MethodWrapperType, functools.partial, property, staticmethod, classmethod)
_GETTERS = (operator.itemgetter, operator.attrgetter, operator.methodcaller)
_VIEWS: tuple[type, ...] = (types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items()), slice)
_WRAPPERS = (*_METHODS, *_GETTERS, *_VIEWS)
_CACHED_FUNCTION = type(functools.cache(len))
_LINK = "_lru_list_elem"
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8  # among a class's flags


class Contents(NamedTuple):
    """A value apart from its attributes."""

    entries: Sequence[Entry]  # these notice when it holds other values
    held: Sequence[Any]


NOTHING = Contents((), ())


def is_constant(value: Any) -> bool:
    kind = type(value)
    # A bounded cache's links hold only what the cache itself points at.
    compiled_enum = "__members__" in vars(kind) and not issubclass(kind, type)
    return kind is object or issubclass(kind, _CONSTANTS) or compiled_enum or kind.__name__ == _LINK


def contents(what: str, value: Any) -> Contents | None:
    """None if the value cannot be watched. Tensors, classes and Python's modules are left to the caller."""
    kind = type(value)
    if issubclass(kind, tuple | frozenset):
        return Contents((), tuple(value))
    if issubclass(kind, dict):
        table = whole(what, value)
        # An OrderedDict keeps its order beside the dict, where a change raises no alarm.
        order = [Items(what, value, tuple(value))] if issubclass(kind, OrderedDict) and len(table.then) > 1 else []
        return Contents([table, *order], [*table.then, *table.then.values()])
    if issubclass(kind, list | set | deque):
        return Contents([items := Items(what, value, tuple(value))], items.then)
    if issubclass(kind, np.ndarray):
        return None if value.dtype.hasobject else Contents([_array(what, value)], ())
    if kind is types.FunctionType:
        found = [*variables(value).values(), *definition(value)]
        return Contents(found, [entry.then for entry in found if entry.then is not MISSING])
    if issubclass(kind, _WRAPPERS) or kind is _CACHED_FUNCTION:
        return Contents((), _pointed_at(value))
    if issubclass(kind, weakref.ref):
        return Contents((), [weakref.ref.__call__(value)])
    if kind in weakref.ProxyTypes:
        with suppress(ReferenceError):
            return Contents((), [value.__sizeof__.__self__])
        return NOTHING
    if kind is contextvars.ContextVar:
        entry = reading(what, functools.partial(_in_context, value), value.set)
        return Contents([entry], [] if entry.then is MISSING else [entry.then])
    if issubclass(kind, threading.local):  # each thread has its own dict
        entry = reading(what, functools.partial(vars, value))
        return Contents([entry], [entry.then])
    plain = is_changeable(kind) or kind is types.SimpleNamespace
    return NOTHING if plain and not any(map(_has_hidden_fields, kind.__mro__)) else None


def _has_hidden_fields(kind: type) -> bool:
    """Does it add more to its instances' memory than slots, a dict and weak references take? Only C can do that."""
    if (base := kind.__base__) is None:
        return False
    slots = sum(type(one) is types.MemberDescriptorType for one in vars(kind).values()) * ("__slots__" in vars(kind))
    pointers = slots + (kind.__dictoffset__ != base.__dictoffset__) + (kind.__weakrefoffset__ != base.__weakrefoffset__)
    return kind.__basicsize__ > base.__basicsize__ + 8 * pointers


def is_changeable(kind: type) -> bool:
    """Can attributes be set on the class?"""
    return bool(kind.__flags__ & _HEAP_TYPE) and not kind.__flags__ & _IMMUTABLE_TYPE


def is_compiled(kind: type) -> bool:
    """Is the class itself written in C, whatever its bases are?"""
    return not is_changeable(kind) or _has_hidden_fields(kind)


def class_table(kind: type) -> dict[str, Any]:
    """The dict itself, of which `vars` gives only a view."""
    return gc.get_referents(vars(kind))[0]


def _pointed_at(value: Any) -> list[Any]:
    """The collector knows."""
    attributes = attributes_of(value)
    return [item for item in gc.get_referents(value) if item is not attributes and item is not type(value)]


def _in_context(variable: contextvars.ContextVar) -> Any:
    try:
        return variable.get()
    except LookupError:
        return MISSING


def _array(what: str, array: np.ndarray) -> Reading:
    def write(then: tuple[Any, ...]) -> None:
        array[...] = np.frombuffer(then[1], array.dtype).reshape(array.shape)

    return reading(f"the contents of {what}", lambda: (array.shape, array.tobytes()), write)


def dense_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The tensor itself, or the indices and values of a sparse one, such as a graph's adjacency matrix."""
    if tensor.layout == torch.strided:
        return [tensor]
    pairs = tensor.detach().to_sparse().coalesce()
    return [pairs.indices(), pairs.values()]


def size_of(tensor: torch.Tensor) -> int:
    return sum(part.numel() * part.element_size() for part in dense_parts(tensor))


def bytes_of(tensor: torch.Tensor) -> bytes:
    if tensor.layout != torch.strided:
        return b"".join(map(bytes_of, dense_parts(tensor)))
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
    return copy.view(-1).view(torch.uint8).numpy().tobytes()


COMPARED = weakref.WeakValueDictionary[int, torch.Tensor]()  # those whose edits may make a guard fail


def tensor_values(what: str, tensor: torch.Tensor) -> Reading:
    """An edit through `.data` or NumPy leaves no mark on a tensor, so the values themselves are compared."""
    COMPARED[id(tensor)] = tensor

    def read() -> tuple[Any, ...]:
        with recording.paused():
            return tuple(tensor.shape), str(tensor.dtype), bytes_of(tensor)

    def write(then: tuple[Any, ...]) -> None:
        with torch.inference_mode(tensor.is_inference()):
            tensor.data.copy_(torch.frombuffer(bytearray(then[2]), dtype=tensor.dtype).view(then[0]))

    return reading(f"the contents of {what}", read, write)


def logger_level(logger: logging.Logger) -> Reading:
    def read() -> tuple[Any, ...]:
        return logger.getEffectiveLevel(), logger.level, logger.disabled, logger.manager.disable

    return reading(f"the level of the logger `{logger.name}`", read)


def torchs_functions(classes: Iterable[type] = ()) -> list[Entry]:
    """Torch's code is not read, but a user may put a function of their own in the place of one of torch's."""
    owners = (torch, torch.nn.functional, torch.Tensor, *classes)
    tables = [class_table(owner) if isinstance(owner, type) else vars(owner) for owner in owners]
    return [Table("", table, originals(table), _functions(owner)) for owner, table in zip(owners, tables)]


@functools.cache
def _functions(owner: Any) -> dict[str, str]:
    names = dir(owner) if isinstance(owner, type) else vars(owner)
    return {name: f"`{owner.__name__}.{name}`" for name in names if callable(getattr(owner, name, None))}


def _settable(what: str, owner: Any, name: str) -> Reading:
    return reading(what, functools.partial(getattr, owner, name), functools.partial(setattr, owner, name))


def variable(what: str, cell: types.CellType) -> Reading:
    def read() -> Any:
        try:
            return cell.cell_contents
        except ValueError:  # it has no value yet
            return MISSING

    def write(then: Any) -> None:
        if then is MISSING:
            del cell.cell_contents
        else:
            cell.cell_contents = then

    return reading(what, read, write)


def cells_of(function: types.FunctionType) -> dict[str, types.CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or ()))


def variables(function: types.FunctionType) -> dict[str, Reading]:
    return {name: variable(f"`{name}`", cell) for name, cell in cells_of(function).items()}


def definition(function: types.FunctionType) -> list[Reading]:
    """Its code, which a notebook's autoreload replaces, and its default arguments."""
    names = ["__code__", *(name for name in ("__defaults__", "__kwdefaults__") if getattr(function, name))]
    return [_settable(f"the definition of `{function.__name__}`", function, name) for name in names]


def slots_of(kind: type) -> Iterator[tuple[str, types.MemberDescriptorType]]:
    for base in kind.__mro__:
        if "__slots__" in vars(base):
            yield from ((name, slot) for name, slot in vars(base).items() if type(slot) is types.MemberDescriptorType)


def slot_entry(what: str, owner: Any, slot: types.MemberDescriptorType) -> Reading:
    def read() -> Any:
        try:
            return slot.__get__(owner)
        except AttributeError:
            return MISSING

    return reading(what, read, lambda then: slot.__delete__(owner) if then is MISSING else slot.__set__(owner, then))


def slot_entries(what: str, owner: Any) -> list[Reading]:
    return [slot_entry(what, owner, slot) for _, slot in slots_of(type(owner))]


def is_too_large(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, np.ndarray):
        return value.nbytes > LARGEST_ARRAY
    return issubclass(kind, dict | list | set | deque) and len(value) > MOST_ITEMS
