"""Keeping the workers' copies of what one container's members read outside themselves. See module_variables.py."""

from collections.abc import Sequence
from types import FunctionType
from typing import Any, NamedTuple

from orchestrator import fallbacks
from orchestrator.analysis.signature import ModuleSignature
from orchestrator.analysis.values import is_constant
from orchestrator.analysis.watch import Watch
from orchestrator.cluster.module_variables import Reach, methods_pickled_whole, value_of
from orchestrator.compat.tensors import without_interception
from orchestrator.transport.packing import pack

_MANY_IN_A_ROW = 8


class Outside(NamedTuple):
    """What a worker is sent beside the members."""

    variables: dict[str, bytes]
    trainable: bool  # does a tensor that the members read need a gradient?


class OutsideVariables:
    def __init__(self) -> None:
        self._called: set[str] = set()  # the members' methods, other than forward, that run on the workers
        self._changes_in_a_row = 0
        self._staying = Watch(())

    def look(self, signatures: Sequence[ModuleSignature], kinds: Sequence[type]) -> None:
        """Take the variables as they are now to be what the workers have."""
        with without_interception():
            lost = self._staying.change()
        held = [value for signature in signatures for _, value in signature.held.values()]
        functions = [value for value in held if type(value) is FunctionType]
        self._methods = methods_pickled_whole(kinds)
        self._reach = Reach([*kinds, *map(type, held), *functions], self._called)
        self._watch, self._staying = self._reach.watch(), self._reach.watch_what_stays()
        if lost is not None:
            fallbacks.report(
                f"An imported function that placed members use, or something that it holds, has changed ({lost.what}). "
                "The workers keep what importing it gave. Put such a setting in a variable of the module."
            )

    def follow(self, attributes: set[str]) -> bool:
        """Is a method among them whose variables went to the workers with it, and have not been watched since?"""
        new = (attributes & self._methods) - self._called
        self._called |= new
        return bool(new)

    def have_changed(self) -> bool:
        with without_interception():
            change = self._watch.change()
        self._changes_in_a_row = 0 if change is None else self._changes_in_a_row + 1
        if change is not None and self._changes_in_a_row == _MANY_IN_A_ROW:
            fallbacks.report(
                f"Placed members are sent again at every call, because {change.what} keeps changing. Pass it as an "
                "argument, or keep it in a buffer."
            )
        return change is not None

    def pack(self, value: Any) -> bytes:
        """With an imported module's sentinels by name, as copies would not be them."""
        sentinels = [own for own in self._reach.variables if type(own.value) is object]
        return pack(value, {id(own.value): (value_of, (own.owner, own.name)) for own in sentinels})

    def packed(self) -> Outside:
        variables = {}
        for variable in self._reach.variables:
            try:
                variables[str(variable)] = self.pack(variable)
            except Exception as error:
                if not is_constant(variable.value):
                    report_unsent(str(variable), fallbacks.first_line(error))
        return Outside(variables, any(tensor.requires_grad for tensor in self._reach.tensors))


def report_unsent(variable: str, cause: str) -> None:
    fallbacks.report(
        f"`{variable}` cannot be sent to the workers ({cause}), so their members use the value that importing its "
        "module gives."
    )
