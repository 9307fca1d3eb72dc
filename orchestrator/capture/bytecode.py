"""What each line of a function mentions. With the lines that ran, that is all which it can have reached by name."""

import dis
from collections import defaultdict
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType

_GLOBALS = ("_GLOBAL", "_NAME", "_GLOBALS")
_ATTRIBUTES = ("_ATTR", "LOAD_METHOD")


@dataclass
class Line:
    globals: set[str] = field(default_factory=set)
    variables: set[str] = field(default_factory=set)  # of the closure
    attributes: set[str] = field(default_factory=set)
    stored: set[str] = field(default_factory=set)  # the attributes that it assigns to
    imports: list[tuple[str, int]] = field(default_factory=list)  # a module, and the dots before it


@lru_cache(4096)
def lines_of(code: CodeType) -> dict[int | None, Line]:
    lines = defaultdict[int | None, Line](Line)
    instructions = [one for one in dis.get_instructions(code) if one.opname != "EXTENDED_ARG"]
    for n, one in enumerate(instructions):
        line, operation = lines[one.positions.lineno if one.positions else None], one.opname
        if operation == "IMPORT_NAME":
            line.imports.append((one.argval, instructions[n - 2].argval))
        elif operation.endswith(_GLOBALS):
            line.globals.add(one.argval)
        elif operation.endswith(_ATTRIBUTES):
            line.attributes.add(one.argval)
            line.stored |= {one.argval} if operation == "STORE_ATTR" else set()
        elif operation == "MATCH_CLASS":  # its attribute names are data
            line.attributes.add("__match_args__")
        elif "DEREF" in operation or "CLOSURE" in operation or "FAST" in operation:
            names = one.argval if isinstance(one.argval, tuple) else (one.argval,)
            line.variables |= set(names).intersection(code.co_freevars)
    return dict(lines)


def stored_by(code: CodeType) -> set[str]:
    """The attributes that any of its lines assigns to."""
    return {name for line in lines_of(code).values() for name in line.stored}
