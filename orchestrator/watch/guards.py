"""Noticing, before each call, that Python state which a shortcut took as fixed has changed.

A grouping, a placement and a recording each keep a `Watch` of entries. An entry is one piece of state as it was when
the entry was made, and never changes. values.py says which entries a value needs.

Looking must cost almost nothing, however many members there are. So dicts and objects are compared only when
CPython says that they have been written to (compat/heap.py), and lists are compared all at once.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import chain, compress, repeat
from operator import attrgetter, call, is_, is_not
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from orchestrator.compat import heap
from orchestrator.compat.functions import STAND_IN, TORCHS_APPLY
from orchestrator.compat.tensors import have_hooks, hooks_of, without_interception

MISSING: Any = object()
_COMPARED_BY_VALUE = (int, str, bytes)
# By the id of each function that we have put in another's place for the length of a call: what it hides.
HIDDEN: dict[int, Any] = {id(STAND_IN): TORCHS_APPLY}


def original(value: Any) -> Any:
    """What will be in the place of `value` afterwards."""
    while id(value) in HIDDEN:
        value = HIDDEN.get(id(value), value)
    return value


def originals(table: dict[Any, Any]) -> dict[Any, Any]:
    """A copy of the dict as it will be afterwards."""
    found = dict(dict.items(table))
    if HIDDEN.keys().isdisjoint(map(id, found.values())):
        return found
    return {name: own for name, value in found.items() if (own := original(value)) is not MISSING}


def same_value(one: Any, other: Any) -> bool:
    """Equal numbers and strings may stand in for each other. Anything else must be the same object."""
    if one is other:
        return True
    if type(one) is not type(other):
        return False
    if type(one) is tuple:
        return _same_items(one, other)
    if isinstance(one, float | np.floating):
        return repr(one) == repr(other)  # -0.0 equals 0.0, and NaN equals nothing
    return isinstance(one, _COMPARED_BY_VALUE) and one == other


def _same_items(one: Sequence[Any], other: Sequence[Any]) -> bool:
    return len(one) == len(other) and (all(map(is_, one, other)) or all(map(same_value, one, other)))


class Change(NamedTuple):
    what: str  # as a noun phrase
    read: Callable[[], Any]  # its value now, to see whether it has come to rest
    remedy: str = ""  # for a step that makes this change itself, if the usual one does not apply


class Table(NamedTuple):
    """A dict: all of it, or only the `keys`, each with the words to name it by."""

    what: str
    table: dict
    then: dict
    keys: Mapping[Any, str] | None = None
    owner: type | None = None  # if it is the dict of a class

    def change(self) -> Change | None:
        table, then, absent = self.table, self.then, repeat(MISSING)
        if self.keys is None and dict.__len__(table) == len(then):
            untouched = all(map(is_, dict.values(table), then.values())) and all(map(is_, dict.keys(table), then))
            if untouched:
                return None
        if self.keys is None and _same_items(_flat(originals(table)), _flat(then)):
            return None
        keys = [*dict.keys(table), *then] if self.keys is None else self.keys
        differs = map(is_not, map(dict.get, repeat(table), keys, absent), map(then.get, keys, absent))
        for key in compress(keys, differs):
            if not same_value(original(dict.get(table, key, MISSING)), then.get(key, MISSING)):
                what = _item(self.what, key) if self.keys is None else self.keys[key]
                return Change(what, partial(dict.get, table, key))
        return Change(f"the order of {self.what}", lambda: tuple(table)) if self.keys is None else None

    def restore(self) -> None:
        if self.owner is not None:  # Python caches what a class's dict holds
            for name in originals(self.table).keys() - self.then.keys():
                type.__delattr__(self.owner, name)
            for name, value in self.then.items():
                if original(self.table.get(name, MISSING)) is not value:
                    type.__setattr__(self.owner, name, value)
            return
        if self.keys is None:
            self.table.clear()
        for key in self.then if self.keys is None else self.keys:
            if self.then.get(key, MISSING) is MISSING:
                self.table.pop(key, None)
            else:
                self.table[key] = self.then[key]


def whole(what: str, table: dict) -> Table:
    return Table(what, table, dict(dict.items(table)))


def _flat(table: dict) -> list[Any]:
    return [*dict.keys(table), *dict.values(table)]


def _item(what: str, key: Any) -> str:
    return f"`{key}` in {what}" if isinstance(key, str | int) else f"an item of {what}"


class Identity(NamedTuple):
    """An object's class, and which dict holds its attributes."""

    what: str
    owner: Any
    kind: type
    attributes: dict | None

    def change(self) -> Change | None:
        if type(self.owner) is not self.kind:
            return Change(f"the class of {self.what}", partial(type, self.owner))
        if attributes_of(self.owner) is not self.attributes:
            return Change(f"the `__dict__` of {self.what}", partial(attributes_of, self.owner))
        return None

    def restore(self) -> None:
        object.__setattr__(self.owner, "__class__", self.kind)
        object.__setattr__(self.owner, "__dict__", self.attributes)


def identity(what: str, owner: Any) -> Identity:
    return Identity(what, owner, type(owner), attributes_of(owner))


def attributes_of(value: Any) -> dict | None:
    """Its `__dict__`, without running any of its own code."""
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return None


class Items(NamedTuple):
    """What iterating over a list, a set, a deque or an OrderedDict gives."""

    what: str
    items: Any
    then: tuple[Any, ...]

    def change(self) -> Change | None:
        if _same_items(tuple(self.items), self.then):
            return None
        return Change(f"the contents of {self.what}", partial(tuple, self.items))

    def restore(self) -> None:
        if isinstance(self.items, list | deque | set):
            self.items.clear()
            (self.items.update if isinstance(self.items, set) else self.items.extend)(self.then)


class Reading(NamedTuple):
    """Anything else that can be read with no side effect, such as a variable of a closure."""

    what: str
    read: Callable[[], Any]
    then: Any
    write: Callable[[Any], Any] | None = None

    def change(self) -> Change | None:
        return None if same_value(self.read(), self.then) else Change(self.what, self.read)

    def restore(self) -> None:
        if self.write is not None:
            self.write(self.then)


def reading(what: str, read: Callable[[], Any], write: Callable[[Any], Any] | None = None) -> Reading:
    return Reading(what, read, read(), write)


_IN_PLACE = "write `p.data.copy_(new)` in place of `p.data = new`"
_LAYOUT = Tensor.data_ptr, Tensor.stride, attrgetter("shape", "dtype")
_REQUIRES_GRAD = attrgetter("requires_grad")


class TensorFacts(NamedTuple):
    """What operators take for granted about a tensor. Its values may change."""

    what: str
    tensor: Tensor
    layout: list[Any] | None  # None if it may move
    requires_grad: bool
    hooks: list[Any]

    def change(self) -> Change | None:
        tensor = self.tensor
        with without_interception():
            if self.layout is not None and [read(tensor) for read in _LAYOUT] != self.layout:
                return Change(f"the memory or shape of {self.what}", tensor.data_ptr, _IN_PLACE)
            if tensor.requires_grad != self.requires_grad:
                return Change(f"requires_grad of {self.what}", partial(_REQUIRES_GRAD, tensor))
            if not _same_items(hooks_of(tensor), self.hooks):
                return Change(f"a hook on {self.what}", lambda: tuple(hooks_of(tensor)))
        return None

    def restore(self) -> None:
        """The watched call does that, as it needs the tensor's old memory."""


def tensor_facts(what: str, tensor: Tensor, may_move: bool = False) -> TensorFacts:
    with without_interception():
        try:
            layout = None if may_move else [read(tensor) for read in _LAYOUT]
        except RuntimeError:  # it is sparse or lazy, and an operator that uses it is refused
            layout = None
        return TensorFacts(what, tensor, layout, tensor.requires_grad, hooks_of(tensor))


Entry = Table | Identity | Items | Reading | TensorFacts


def subject(entry: Entry) -> Any:
    """The dict, object or list that it is about."""
    return entry[1]


def held_by(entry: Entry) -> list[Any]:
    """The values that it was made with."""
    then: Any = getattr(entry, "then", ())
    if isinstance(entry, Table):
        return _flat(then) if entry.keys is None else [then.get(key, MISSING) for key in entry.keys]
    return list(then) if isinstance(then, tuple) else [then]


def _same_but_for_numbers(entry: Entry, now: Entry) -> bool:
    old, new = held_by(entry), held_by(now)
    pairs = [(one, other) for one, other in zip(old, new) if not same_value(one, other)]
    numbers = all(type(one) is type(other) and type(one) in (int, float, np.float64) for one, other in pairs)
    return numbers and len(old) == len(new) and bool(pairs)


def renewed(entry: Entry) -> Entry:
    """The same piece of state, as it is now."""
    if isinstance(entry, Table):
        return entry._replace(then=originals(entry.table))
    if isinstance(entry, Items):
        return entry._replace(then=tuple(entry.items))
    if isinstance(entry, Reading):
        return entry._replace(then=entry.read())
    return identity(entry.what, entry.owner) if isinstance(entry, Identity) else tensor_facts(entry.what, entry.tensor)


class Watch:
    def __init__(self, entries: Iterable[Entry]) -> None:
        self._build(list(entries))

    def _build(self, entries: list[Entry]) -> None:
        self.entries = entries
        by_kind = defaultdict[type, list[Any]](list)
        for entry in self.entries:
            by_kind[type(entry)].append(entry)
        groups: list[Any] = [
            _Written(by_kind[Table], by_kind[Identity]),
            _Lists(by_kind[Items]),
            _Readings(by_kind[Reading]),
            _Tensors(by_kind[TensorFacts]),
        ]
        self._searches = [group.change for group in groups if group.entries]

    def change(self) -> Change | None:
        """The first thing that is not as it was."""
        for search in self._searches:
            if (change := search()) is not None:
                return change
        return None

    def follow_numbers(self) -> bool:
        """If only numbers have changed, take them as they are now. False if anything else has."""
        changed = {n: renewed(entry) for n, entry in enumerate(self.entries) if entry.change() is not None}
        if not all(_same_but_for_numbers(self.entries[n], now) for n, now in changed.items()):
            return False
        self._build([changed.get(n, entry) for n, entry in enumerate(self.entries)])
        return True

    def restore(self) -> None:
        """Make all of it as it was."""
        for entry in self.entries:
            if entry.change() is not None:
                entry.restore()


def first_change(entries: Iterable[Entry]) -> Change | None:
    return next(filter(None, (entry.change() for entry in entries)), None)


class _Written:
    def __init__(self, tables: list[Table], objects: list[Identity]) -> None:
        self.entries: list[Entry] = [
            *tables,
            *chain.from_iterable(zip(objects, objects)),
        ]  # in the order of the alarm's numbers
        self._alarm = heap.alarm([entry.table for entry in tables], [entry.owner for entry in objects])
        self._quiet = b""  # the numbers when nothing was last found to have changed

    def change(self) -> Change | None:
        numbers = self._alarm()
        if (raw := numbers.tobytes()) == self._quiet:
            return None
        suspects = self.entries
        if self._quiet:
            moved = np.flatnonzero(numbers != np.frombuffer(self._quiet, numbers.dtype))
            suspects = [self.entries[n] for n in moved.tolist()]
        if (change := first_change(suspects)) is None:  # a write put the old value back, or was to another key
            self._quiet = raw
        return change


class _Lists:
    def __init__(self, entries: list[Items]) -> None:
        self.entries, self._lists = entries, [entry.items for entry in entries]
        self._then = heap.addresses([entry.then for entry in entries])

    def change(self) -> Change | None:
        return None if heap.addresses(self._lists) == self._then else first_change(self.entries)


class _Readings:
    def __init__(self, entries: list[Reading]) -> None:
        self.entries = entries
        self._readers, self._then = [entry.read for entry in entries], [entry.then for entry in entries]

    def change(self) -> Change | None:
        return None if _same_items(list(map(call, self._readers)), self._then) else first_change(self.entries)


class _Tensors:
    def __init__(self, entries: list[TensorFacts]) -> None:
        self.entries, self._tensors = entries, [entry.tensor for entry in entries]
        self._flags = [entry.requires_grad for entry in entries]
        self._fixed = [entry.tensor for entry in entries if entry.layout is not None]
        self._layouts = [[e.layout[n] for e in entries if e.layout is not None] for n in range(len(_LAYOUT))]
        self._hooked = [entry for entry in entries if entry.hooks]
        self._unhooked = [entry.tensor for entry in entries if entry.requires_grad and not entry.hooks]

    def change(self) -> Change | None:
        with without_interception():
            same = (
                list(map(_REQUIRES_GRAD, self._tensors)) == self._flags
                and [list(map(read, self._fixed)) for read in _LAYOUT] == self._layouts
                and not have_hooks(self._unhooked)
            )
        return first_change(self._hooked if same else self.entries)
