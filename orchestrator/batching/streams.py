"""`seeds=`: a random generator for each member.

A batched draw would depend on the other members. So each member's numbers are drawn by a call of their own, with the
shape, layout and function that the member would use alone, and are then stacked.
"""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from orchestrator.base import devices, trees
from orchestrator.base.randomness import default_generators
from orchestrator.compat.autograd import is_batched
from orchestrator.compat.tensors import standard_gamma
from orchestrator.errors import InputError
from orchestrator.members.signature import Unfusable
from orchestrator.members.stand_in import Rates
from orchestrator.watch import recording
from orchestrator.watch.call import Refusal
from orchestrator.watch.sampling import DRAWS, FILLS, LIKES

_CPU = torch.device("cpu")
States = dict[str, list[Tensor | None]]  # by the type of device, for each of some members


class Streams:
    def __init__(self, seeds: Iterable[Any]) -> None:
        try:
            self._seeds = [seed if isinstance(seed, torch.Generator) else operator.index(seed) for seed in seeds]
        except TypeError:
            raise InputError("seeds must have an integer or a torch.Generator for each member.") from None
        self._generators: dict[torch.device, list[torch.Generator]] = {}
        self._kept: dict[tuple[str, int], Tensor] = {}  # by device type and member: states that have no generator here
        self.has_users_generators = any(isinstance(seed, torch.Generator) for seed in self._seeds)
        self.away: Callable[[], None] | None = None  # while workers have the streams: what brings them back

    def recall(self) -> None:
        if self.away is not None:
            self.away()

    def __getstate__(self) -> dict[str, Any]:
        self.recall()
        return vars(self)

    def saved(self, members: Sequence[int]) -> tuple[list[int], States]:
        """These members' seeds, and where their streams are."""
        self.on(_CPU)
        states: States = {
            kind: [self._kept.get((kind, i)) for i in members] for kind in {kind for kind, _ in self._kept}
        }
        states |= {device.type: [own[i].get_state() for i in members] for device, own in self._generators.items()}
        seeds = [self._seeds[i] for i in members]
        return [seed.initial_seed() if isinstance(seed, torch.Generator) else seed for seed in seeds], states

    def restore(self, members: Sequence[int], states: States) -> None:
        for kind, own in states.items():
            self._kept |= {(kind, i): state for i, state in zip(members, own) if state is not None}
        for device in self._generators:
            self._take_kept(device)

    def _take_kept(self, device: torch.device) -> None:
        for key in [key for key in self._kept if key[0] == device.type]:
            self._generators[device][key[1]].set_state(self._kept.pop(key))

    def __len__(self) -> int:
        return len(self._seeds)

    def on(self, device: torch.device) -> list[torch.Generator]:
        """As with `torch.manual_seed`, a seed starts one stream on each device."""
        self.recall()
        device = devices.gpu(device.index) if device.type == "cuda" else device
        if device not in self._generators:
            self._generators[device] = [_generator(seed, device) for seed in self._seeds]
            self._take_kept(device)
        return self._generators[device]

    def _in_use(self) -> list[tuple[torch.Generator, list[torch.Generator]]]:
        """Each device's default generator, and the members' there."""
        return [(default, self.on(default.device)) for default in default_generators()]

    def generators(self) -> list[torch.Generator]:
        return [generator for _, own in self._in_use() for generator in own]

    @contextmanager
    def only_for(self, active: Tensor) -> Iterator[None]:
        """Afterwards, the other members' streams are where they were."""
        idle: list[tuple[torch.Generator, Tensor]] = []

        def save(active: Tensor) -> None:
            members = (~active).nonzero()[:, 0].tolist()
            idle[:] = [(own[i], own[i].get_state()) for _, own in self._in_use() for i in members]

        def put_back() -> None:
            for generator, state in idle:
                generator.set_state(state)

        recording.host_call(save, active)
        yield
        recording.host_call(put_back)
        if (listener := recording.active()) is not None:
            listener.rewinds()

    @contextmanager
    def as_default(self, member: int) -> Iterator[None]:
        """In the block, whatever torch draws comes from this member's stream."""
        swaps = [(default, own[member], default.get_state()) for default, own in self._in_use()]
        for default, own, _ in swaps:
            default.set_state(own.get_state())
        try:
            yield
        finally:
            for default, own, before in swaps:
                own.set_state(default.get_state())
                default.set_state(before)


def _generator(seed: int | torch.Generator, device: torch.device) -> torch.Generator:
    if not isinstance(seed, torch.Generator):
        return torch.Generator(device).manual_seed(seed)
    same = seed.device.type == device.type and seed.device.index in (None, device.index)
    return seed if same else _generator(seed.initial_seed(), device)


class Draws:
    """The random functions of one batch, each member drawing from its own stream."""

    def __init__(self, member_by_member: Callable[..., Any], streams: Streams, members: Sequence[int]) -> None:
        self._member_by_member, self._streams, self._members = member_by_member, streams, members

    def _each(self, draw: Callable[..., Tensor], args: Any, kwargs: dict[str, Any]) -> Tensor:
        """`draw(n, *args, generator=..., **kwargs)` for the n-th member."""
        tensors = trees.tensors((args, kwargs))
        device = kwargs.get("device") or (tensors[0].device if tensors else torch.get_default_device())
        streams = self._streams.on(torch.device(device))
        generators = [streams[member] for member in self._members]
        return self._member_by_member(
            lambda n, *own, **named: draw(n, *own, **named | {"generator": generators[n]}), args, kwargs
        )

    def new(self, func: Any, *args: Any, **kwargs: Any) -> Tensor:
        return self._each(lambda _, *own, **named: func(*own, **named), args, kwargs)

    def like(self, func: Any, *args: Any, **kwargs: Any) -> Tensor:
        def draw(_: int, input: Tensor, *bounds: Any, generator: torch.Generator, **options: Any) -> Tensor:
            return LIKES[func](_empty_like(input, **options), *bounds, generator=generator)  # type: ignore[operator]

        return self._each(draw, args, kwargs)

    def fill(self, func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not is_batched(tensor):
            raise Unfusable(f"calls {func.__name__} on a tensor that all members share; start from torch.empty")
        drawn = self._each(lambda _, x, *own, **named: func(_empty_like(x), *own, **named), (tensor, *args), kwargs)
        with torch.no_grad() if func in _INITIALISERS else nullcontext():
            return tensor.copy_(drawn)

    def dropout(self, func: Any, input: Tensor, p: Any, training: bool, inplace: bool) -> Tensor:
        """With the draws that torch makes on a CPU."""
        if not training:
            return input
        if func is not F.dropout and input.dim() != _CHANNEL_DROPOUTS[func]:
            raise Refusal(f"calls {func.__name__} on an input with no batch axis")

        def noise(n: int, x: Tensor, rate: float | Rates, generator: torch.Generator) -> Tensor:
            kept = 1 - (rate.values[n] if isinstance(rate, Rates) else rate)
            mask = _empty_like(x) if func is F.dropout else x.new_empty(*x.shape[:2], *[1] * (x.dim() - 2))
            return mask.fill_(kept) if kept in (0, 1) else mask.bernoulli_(kept, generator=generator).div_(kept)

        mask = self._each(noise, (input.detach(), p), {})
        return input.mul_(mask) if inplace else input * mask


def _empty_like(tensor: Tensor, **options: Any) -> Tensor:
    """Batching has made images channels last, where the member's own would have been contiguous."""
    layout = torch.contiguous_format if tensor.dim() == 4 and tensor.stride(1) == 1 else torch.preserve_format
    options.setdefault("memory_format", layout)
    return torch.empty_like(tensor, **options)


_CHANNEL_DROPOUTS = {F.dropout1d: 3, F.dropout2d: 4, F.dropout3d: 5}  # the axes of a batched input
# A mode sees each of these as one call, and not the draw inside it.
_INITIALISERS = (nn.init.kaiming_uniform_, nn.init.normal_, nn.init.uniform_)
SEEDED: dict[Any, Callable[..., Tensor]] = {
    **dict.fromkeys((*DRAWS, standard_gamma), Draws.new),
    **dict.fromkeys(LIKES, Draws.like),
    **dict.fromkeys((*FILLS, *_INITIALISERS), Draws.fill),
    **dict.fromkeys((F.dropout, *_CHANNEL_DROPOUTS), Draws.dropout),
}
