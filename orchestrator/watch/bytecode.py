"""What each line of a function mentions. With the lines that ran, that is all which it can have reached by name."""

import dis
import itertools
from collections import defaultdict
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

_GLOBALS = ("_GLOBAL", "_NAME", "_GLOBALS")
_ATTRIBUTES = ("_ATTR", "LOAD_METHOD")
# With one of these, code can read an attribute whose name it does not spell. Its line then mentions ANY_NAME.
_REFLECTION = ("getattr", "hasattr", "vars", "dir", "attrgetter", "methodcaller", "__dict__", "format", "getmembers")
ANY_NAME = "*"
_LOOKING_INSIDE = ("BINARY_SUBSCR", "BINARY_SLICE", "CONTAINS_OP", "GET_ITER", "UNPACK_SEQUENCE")
_CONDITIONS = ("JUMP_IF", "JUMP_FORWARD_IF", "JUMP_BACKWARD_IF")
_STORES = ("STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "DELETE_ATTR", "DELETE_GLOBAL", "DELETE_SUBSCR")
# Methods of collections, and functions, that change something. The first kind may happen to leave it as it was.
_SETTERS = {"add", "clear", "discard", "pop", "setdefault", "sort", "update", "setattr", "delattr", "setitem", "set"}
_SETTERS |= {"__setitem__", "__setattr__", "fill", "move_to_end", "register_buffer", "register_parameter", "put"}
_SETTERS |= {"extend", "requires_grad_"}
_GROWERS = {"append", "appendleft", "extendleft", "insert", "popitem", "popleft", "remove", "rotate"}
# These read all the attributes of a namespace or a class, and name none.
_ON_WHOLE_OBJECTS = ("COMPARE_OP", "CONTAINS_OP", "FORMAT_", "CONVERT_VALUE")
_WHOLE_READERS = {"str", "repr", "copy", "deepcopy", "eq", "ne", "index", "count"}
_OPERATORS_RAISE = {"BaseException", "Exception", "IndexError", "LinAlgError", "RuntimeError", "ValueError"}


@dataclass
class Line:
    globals: set[str] = field(default_factory=set)
    variables: set[str] = field(default_factory=set)  # of the closure
    attributes: set[str] = field(default_factory=set)
    stored: set[str] = field(default_factory=set)  # the attributes that it assigns to
    rebound: set[str] = field(default_factory=set)  # the globals and variables that it assigns to
    imports: list[tuple[str, int]] = field(default_factory=list)  # a module, and the dots before it
    looks_inside: bool = False  # does it index, search or unpack something?
    used_whole: set[str] = field(default_factory=set)  # the names whose values it may compare, copy or print
    sets: bool = False  # does it assign to something other than a local variable, or call a method that does?
    grows: bool = False  # does it call a method such as `append`, or use `+=`?
    calls_a_local: bool = False  # such as a callback among the arguments
    branches: bool = False  # may a part of it be skipped?

    @property
    def names(self) -> set[str]:
        return self.globals | self.variables | self.attributes

    @property
    def may_write(self) -> bool:
        return self.sets or self.grows

    @property
    def may_read_state(self) -> bool:
        """False for a line such as `return loss.detach()`."""
        return bool(self.looks_inside or self.globals or self.variables or self.attributes - {"detach", "step"})


@lru_cache(4096)
def lines_of(code: CodeType) -> dict[int | None, Line]:
    lines = defaultdict[int | None, Line](Line)
    instructions = [one for one in dis.get_instructions(code) if one.opname != "EXTENDED_ARG"]
    reading_whole = set()
    for n, (one, following) in enumerate(itertools.pairwise([*instructions, instructions[0]])):
        line, operation = lines[one.positions.lineno if one.positions else None], one.opname
        line.looks_inside |= operation in _LOOKING_INSIDE or one.argrepr == "[]"
        line.branches |= any(word in operation for word in _CONDITIONS)
        if operation == "STORE_GLOBAL" or (operation == "STORE_DEREF" and one.argval in code.co_freevars):
            line.rebound.add(one.argval)
        line.sets |= operation in _STORES or bool(line.rebound)
        line.grows |= operation == "BINARY_OP" and one.argrepr.endswith("=")
        # Which of the two comes first depends on Python's version.
        line.calls_a_local |= {operation[:9], following.opname[:9]} == {"LOAD_FAST", "PUSH_NULL"}
        if operation.startswith("LOAD") and "CONST" not in operation and not following.opname.endswith(_ATTRIBUTES):
            line.used_whole.update(one.argval if isinstance(one.argval, tuple) else [one.argval])
        if operation.startswith(_ON_WHOLE_OBJECTS) or one.argrepr == "%":
            reading_whole.add(id(line))
        if operation == "IMPORT_NAME":
            line.imports.append((one.argval, instructions[n - 2].argval))
        elif operation.endswith(_GLOBALS):
            line.globals.add(one.argval)
            line.stored |= {ANY_NAME} if one.argval == "setattr" else set()
            if one.argval in _REFLECTION:
                line.attributes.add(_literal_name(instructions[n : n + 12]) or ANY_NAME)
        elif operation.endswith(_ATTRIBUTES):
            line.attributes |= {one.argval, ANY_NAME} if one.argval in _REFLECTION else {one.argval}
            line.stored |= {one.argval} if operation == "STORE_ATTR" else set()
        elif operation == "MATCH_CLASS":  # its attribute names are data
            line.attributes.add(ANY_NAME)
        elif "DEREF" in operation or "CLOSURE" in operation or "FAST" in operation:
            names = one.argval if isinstance(one.argval, tuple) else (one.argval,)
            line.variables |= set(names).intersection(code.co_freevars)
    for line in lines.values():
        used = line.names
        line.sets |= not _SETTERS.isdisjoint(used)
        line.grows |= not _GROWERS.isdisjoint(used)
        if id(line) not in reading_whole and _WHOLE_READERS.isdisjoint(used):
            line.used_whole.clear()
    return dict(lines)


def _literal_name(instructions: list[dis.Instruction]) -> str | None:
    """The name in `getattr(a.b, "name")`, also with a constant default, if that is how these instructions begin."""
    function, owner, *rest = [*instructions, instructions[-1]]
    rest = list(itertools.dropwhile(lambda one: one.opname == "LOAD_ATTR", rest))
    constants = list(itertools.takewhile(lambda one: one.opname in ("LOAD_CONST", "LOAD_SMALL_INT"), rest))
    called = any("CALL" in one.opname for one in rest[len(constants) :][:1])
    simple = function.argval in ("getattr", "hasattr") and owner.opname.startswith("LOAD_")
    return str(constants[0].argval) if simple and called and constants else None


def line_at(frame: FrameType) -> Line:
    return lines_of(frame.f_code).get(frame.f_lineno) or Line()


def catches(frame: FrameType) -> bool:
    """Might it be inside a `try` whose `except` would take an operator's error?"""
    return any(frame.f_lasti in span for span in _guarded_spans(frame.f_code))


@lru_cache(4096)
def _guarded_spans(code: CodeType) -> list[range]:
    bytecode: Any = dis.Bytecode(code)
    instructions = list(bytecode)
    for n, one in enumerate(instructions):
        named = one.opname == "CHECK_EXC_MATCH" and {other.argval for other in instructions[max(0, n - 5) : n]}
        bare = one.opname == "POP_TOP" and instructions[n - 1].opname == "PUSH_EXC_INFO"
        if bare or (named and named & _OPERATORS_RAISE):
            return [range(entry.start, entry.end) for entry in bytecode.exception_entries]
    return []


def stored_by(code: CodeType) -> set[str]:
    """The attributes that any of its lines assigns to."""
    return {name for line in lines_of(code).values() for name in line.stored}
