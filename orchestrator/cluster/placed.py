"""The coordinator's record of one placed container: who holds its members, and what the user has changed in them."""

from collections.abc import Iterable
from enum import Enum, auto
from operator import attrgetter
from types import FunctionType

from torch import Tensor

from orchestrator import fallbacks
from orchestrator.analysis.partition import shared_constants
from orchestrator.analysis.signature import Aspect, ModuleSignature, watch_members
from orchestrator.analysis.values import is_constant
from orchestrator.analysis.watch import Watch
from orchestrator.cluster.hosted import Outside
from orchestrator.cluster.module_variables import Reach, methods_of
from orchestrator.compat.tensors import without_interception
from orchestrator.containers.base import Container
from orchestrator.containers.sharded import Sharded
from orchestrator.transport.packing import pack

_TRAINING = attrgetter("training")


class Change(Enum):
    NONE = auto()
    TRAINING = auto()  # only train and eval flags, which are cheap to send
    VARIABLES = auto()  # also those that the members' classes read, which are sent without the members
    OTHER = auto()  # the members have to be sent again


class PlacedContainer:
    def __init__(self, name: str, container: Container, hosts: tuple[tuple[int, ...], ...]) -> None:
        self.name, self.container, self.replica = name, container, isinstance(container, Sharded)
        self.hosts = {worker: held for worker, held in enumerate(hosts) if held}
        self.picks = {worker: _selector(held) for worker, held in self.hosts.items()}  # of axis 0, for its members
        listed = [i for held in self.hosts.values() for i in held]
        self.positions = sorted(range(len(listed)), key=listed.__getitem__)  # of each member among the workers'
        self.in_order = listed == sorted(listed)
        self.members = container.member_list()
        self.version = 0  # counts the changes of what the members' code reads
        self.look()

    def look(self) -> None:
        """Take the members as they are now to be what the workers have."""
        shared = shared_constants(self.members)
        self.signatures = [ModuleSignature(member, shared=shared) for member in self.members]
        first = self.signatures[0].key_without(Aspect.DROPOUT_RATE, Aspect.ATTRIBUTE, Aspect.MODE)
        self.uniform = not shared and all(
            s.key_without(Aspect.DROPOUT_RATE, Aspect.ATTRIBUTE, Aspect.MODE) == first for s in self.signatures
        )
        self._modules = [module for signature in self.signatures for module in signature.modules]
        self.kinds = list(dict.fromkeys(map(type, self._modules)))
        self.flags = list(map(_TRAINING, self._modules))
        self.watch_again()
        held = [value for signature in self.signatures for _, value in signature.held.values()]
        self._classes = list(dict.fromkeys([*self.kinds, *map(type, held)]))
        # A function in an attribute may have been pickled with its variables, and only new members replace it.
        self._by_functions = Reach(value for value in held if type(value) is FunctionType)
        self._function_watch = self._by_functions.watch()
        self._follow_classes()

    def _follow_classes(self) -> None:
        self._by_classes = Reach([*self._classes, *(own for kind in self._classes for own in methods_of(kind))])
        self._class_watch, self.version = self._by_classes.watch(), self.version + 1

    def outside(self, with_classes: bool) -> Outside:
        """What the members' code reads beside the members."""
        packed = [pack(self._classes)] if with_classes else []
        reaches, variables = (self._by_classes, self._by_functions), []
        for variable in {str(one): one for reach in reaches for one in reach.variables}.values():
            try:
                variables.append(pack(variable))
            except Exception as error:
                if not is_constant(variable.value):
                    fallbacks.report(
                        f"`{variable}` cannot be sent to the workers ({fallbacks.first_line(error)}), so their members "
                        "use the value that importing its module gives."
                    )
        return Outside(packed, variables, any(t.requires_grad for reach in reaches for t in reach.tensors))

    def watch_again(self) -> None:
        self.watch = watch_members(self.signatures)
        self._other_mode: tuple[list[bool], Watch] | None = None

    def change(self) -> Change:
        """Since the last call. After OTHER, call `look`; a lesser change is taken to be sent."""
        with without_interception():
            if self._function_watch.change():
                return Change.OTHER
            if (change := self._change_of_members()) is Change.OTHER or not self._class_watch.change():
                return change
            self._follow_classes()
        return Change.VARIABLES

    def _change_of_members(self) -> Change:
        if not self.watch.change():
            return Change.NONE
        if self._other_mode is not None and not self._other_mode[1].change():  # back from eval, or back to it
            (self.flags, self.watch), self._other_mode = self._other_mode, (self.flags, self.watch)
            return Change.TRAINING
        flags = list(map(_TRAINING, self._modules))
        self._set_flags(self.flags)
        more_than_flags = self.watch.change()
        self._set_flags(flags)
        if more_than_flags:
            return Change.OTHER
        self._other_mode = self.flags, self.watch
        self.flags, self.watch = flags, watch_members(self.signatures)
        return Change.TRAINING

    def shared_by(self, held: Iterable[int]) -> list[Tensor]:
        """The frozen tensors that these members share with any other."""
        return list({id(tensor): tensor for i in held for tensor in self.signatures[i].shared}.values())

    def replica_parameters(self) -> list[Tensor]:
        return list(self.members[0].parameters()) if self.replica else []

    def flags_of(self, worker: int) -> dict[int, list[bool]]:
        return {i: list(map(_TRAINING, self.signatures[i].modules)) for i in self.hosts[worker]}

    def take_flags(self, flags: dict[int, list[bool]]) -> None:
        """Those that members have been given on their workers."""
        for i, own in flags.items():
            for module, flag in zip(self.signatures[i].modules, own):
                vars(module)["training"] = flag
        self.flags = list(map(_TRAINING, self._modules))
        self.watch_again()

    def _set_flags(self, flags: list[bool]) -> None:
        for module, flag in zip(self._modules, flags):
            vars(module)["training"] = flag


def _selector(held: tuple[int, ...]) -> slice | list[int]:
    return slice(held[0], held[-1] + 1) if held[-1] - held[0] + 1 == len(held) else list(held)
