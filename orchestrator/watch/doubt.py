"""What a watched call has not shown: the lines that did not run.

Guards cover what the Python read from outside. But a branch may also turn on a shape, on a number among the arguments
or on a tensor's value, and lead to an effect. If no line that could run leaves any doubt, as in most members, one
watched call speaks for all shapes and numbers. Otherwise it speaks only for its own.
"""

import types
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from orchestrator.watch import bytecode, trust, values
from orchestrator.watch.guards import MISSING
from orchestrator.watch.observer import Observer
from orchestrator.watch.trust import Author

_OF_TORCH = {*dir(Tensor), *dir(torch), *dir(torch.nn.functional), "functional"}


def first_doubt(observer: Observer, harmless: Collection[str]) -> str | None:
    """The place of a line that may have an effect in another call. `harmless` are attributes that any line may use."""
    for code, (scope, ran) in list(observer.codes.items()):
        if trust.is_standard(code.co_filename):
            continue
        for number, line in bytecode.lines_of(code).items():
            shown = number in ran and not line.branches
            if line.sets or not (shown or _is_harmless(observer, line, scope, harmless)):
                return f" at {code.co_filename}:{number}"
    return None


def _is_harmless(observer: Observer, line: bytecode.Line, scope: dict[str, Any], harmless: Collection[str]) -> bool:
    if line.imports or line.variables - {"self"} or line.attributes.difference(_OF_TORCH, harmless):
        return False
    for name in line.globals:
        value = scope.get(name, MISSING)
        if value is MISSING:
            if not trust.is_pure("builtins", name) or name in ("open", "id", "hash", "next"):
                return False
        elif values.is_constant(value):
            observer.state.uses_global(scope, {}, name, "")
        elif not isinstance(value, types.ModuleType) or trust.author_of_module(value.__name__) is not Author.TRUSTED:
            return False
    return True
