"""What a watched call has not shown: the code that did not run.

Guards cover what the Python read from outside. But a shape, a number among the arguments or a tensor's value may also
choose a branch, a layer or a function, and so lead to an effect. If nothing that could run leaves any doubt, as in most
members, one watched call speaks for all shapes and numbers. Otherwise it speaks only for its own.
"""

import types
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from orchestrator.watch import bytecode, trust, values
from orchestrator.watch.guards import MISSING
from orchestrator.watch.observer import Observer
from orchestrator.watch.trust import Author

# Under vmap these answer otherwise than in the loop.
ABOUT_AUTOGRAD = {
    "grad",
    "grad_fn",
    "requires_grad",
    "is_leaf",
    "register_hook",
    "retain_grad",
    "enable_grad",
}
_OF_TORCH = {*dir(Tensor), *dir(torch), *dir(torch.nn.functional), "functional"} - ABOUT_AUTOGRAD
_PURE = {name for name in _OF_TORCH if not name.endswith(("_", "seed", "save")) and not name.startswith("set_")}


def doubts(observer: Observer, harmless: Collection[str], idle_layers: bool) -> Iterator[str]:
    """The places of the lines that may have an effect in another call.

    `harmless` are attributes that any line may use. `idle_layers` says that a layer with its own code did not run.
    """
    idle = idle_layers or not observer.codes.keys() >= observer.state.code_in_reach
    for code, (scope, ran) in list(observer.codes.items()):
        for number, line in bytecode.lines_of(code).items() if not trust.is_standard(code.co_filename) else ():
            chooses = bytecode.ANY_NAME in line.attributes or (idle and line.looks_inside)
            shown = number in ran and not line.branches
            if line.sets or chooses or not (shown or _is_harmless(observer, line, scope, harmless)):
                yield f" at {code.co_filename}:{number}"


def _is_harmless(observer: Observer, line: bytecode.Line, scope: dict[str, Any], harmless: Collection[str]) -> bool:
    if line.imports or line.grows or line.calls_a_local or line.variables - {"self"}:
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
    return not line.attributes.difference(_PURE, harmless)
