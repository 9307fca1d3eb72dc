"""Running something, and then taking it back: the one ledger of what it overwrites outside Python's objects."""

import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from orchestrator.base import trees
from orchestrator.base.randomness import RandomState
from orchestrator.compat.dispatch import DispatchMode, Schema, schema_of
from orchestrator.compat.tensors import without_modes
from orchestrator.watch import host_reads, recording, trust
from orchestrator.watch.recording import Phase


class Ledger:
    """The global random generators, and the tensors and other generators that it is given, as they were then."""

    def __init__(self, tensors: Iterable[Tensor] = (), on_host: bool = False, random: bool = True) -> None:
        """With `on_host` the copies take no memory on a GPU."""
        self.random: Any = RandomState() if random else None
        self._device = "cpu" if on_host else None
        self.saved: dict[Hashable, tuple[Tensor, Tensor]] = {}  # each tensor, and its old values
        self._generators: list[tuple[torch.Generator, Tensor]] = []
        for tensor in tensors:
            self.save(tensor)

    def save(self, tensor: Tensor) -> None:
        place = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype) if address(tensor) else id(tensor)
        if place not in self.saved:
            self.saved[place] = tensor, tensor.detach().to(self._device, copy=True)

    def save_generator(self, generator: torch.Generator) -> None:
        self._generators.append((generator, generator.get_state()))

    def as_it_is_now(self) -> "Ledger":
        now = Ledger([tensor for tensor, _ in self.saved.values()], self._device is not None)
        for generator, _ in self._generators:
            now.save_generator(generator)
        return now

    def undo(self) -> None:
        """Backwards, because two tensors may share memory, and one generator may be listed twice."""
        for tensor, before in reversed(self.saved.values()):
            with torch.inference_mode(tensor.is_inference()):
                tensor.data.copy_(before)
        for generator, state in reversed(self._generators):
            generator.set_state(state)
        if self.random is not None:
            self.random.restore()


class Edits(DispatchMode, recording.Listener):
    """Sees each operator, and has a ledger save the memory from outside that it is about to overwrite."""

    def __init__(self) -> None:
        super().__init__()
        self.ledger = Ledger()
        self.places: dict[int, str] = {}  # by a storage's address: the line that first edited it
        self.reads_values: str | None = None  # how the Python's path may depend on the values of tensors
        self.catches: str | None = None  # how one member's error would send its whole group to a handler
        self.made = weakref.WeakSet[torch.UntypedStorage]()

    def refuse(self, reason: str) -> None:
        """What keeps a replay from repeating the call is no effect, but it may decide the path."""
        if host_reads.would_be_caught():
            self.catches = trust.with_place("catches an error that depends on values")
        if self.reads_values is None and not host_reads.is_torchs_own_check():
            self.reads_values = trust.with_place(reason)

    def call(self, function: Callable[..., Any], args: Sequence[Any], writes: Sequence[Tensor] | None) -> Any:
        with recording.paused():
            for tensor in writes or ():
                self.before_edit(tensor)
            return function(*args)

    def before_edit(self, tensor: Tensor) -> None:
        if tensor.numel() and not (address(tensor) and tensor.untyped_storage() in self.made):
            self.places.setdefault(address(tensor), trust.place())
            self.ledger.save(tensor)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        schema, kwargs = schema_of(func), kwargs or {}
        with self.during(Phase.UNSEEN), without_modes():
            named = dict(zip(schema.arguments, args)) | kwargs
            if reason := host_reads.why_not_replayable(func, schema, args, kwargs):
                self.refuse(reason)
            for tensor in trees.tensors(edited_arguments(schema, named)):
                self.before_edit(tensor)
            if torch.Tag.inplace_view in func.tags:  # only then aliases, as those keep a weight from being moved
                self.ledger.saved = {key: (one.data, old) for key, (one, old) in self.ledger.saved.items()}
            if named.get("generator") is not None:
                self.places.setdefault(GENERATOR, trust.place())
                self.ledger.save_generator(named["generator"])
        # Torch writes some of its own operators in Triton, whose launcher is no part of the call.
        with self.during(Phase.UNSEEN if schema.namespace == "aten" else self.phase):
            result = func(*args, **kwargs)
        with self.during(Phase.UNSEEN), without_modes():
            given = () if schema.name == "lift_fresh" else trees.tensors(named)
            known = {0, *map(address, given)}
            storages = [tensor.untyped_storage() for tensor in trees.tensors(result) if address(tensor) not in known]
            self.made.update(storage for storage in storages if storage.resizable())  # else it is NumPy's memory
        return result


GENERATOR = -1  # in `Edits.places`, for a draw from a generator other than the default one


def address(tensor: Tensor) -> int:
    """Of its storage, or 0 if it has none."""
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0


def edited_arguments(schema: Schema, named: dict[str, Any]) -> list[Any]:
    """BatchNorm's statistics and the state of cuDNN's dropout are edited too, although no signature says so."""
    names = schema.written | {"dropout_state"}
    if named.get("training", named.get("use_input_stats")) is True:
        names |= {"running_mean", "running_var"}
    return [named[name] for name in names & named.keys()]
