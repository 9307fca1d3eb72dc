"""How a container has its members run, in this process or elsewhere."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from threading import RLock
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor, nn

from orchestrator.members.call import Call


class Piece(NamedTuple):
    """Outputs of some members: with the members on axis 0 if `stacked`, else one member's own output."""

    members: Sequence[int]
    output: Any
    stacked: bool


@dataclass(frozen=True)
class Unit:
    """Members that run together, how, and why."""

    members: tuple[int, ...]
    execution: str  # "fused" or "loop"
    reason: str
    worker: int | None = None
    latest: bool = True  # False if they ran so only in earlier calls


class StaysHere(Exception):
    """This call of placed members has to be made in the driver. Nothing of it has happened yet."""


class Execution(Protocol):
    def each(self, members: Sequence[nn.Module], call: Call, separately: bool) -> list[Piece]:
        """Call every member. If `separately`, the caller may leave some outputs unused, so no piece is stacked."""

    def routed(self, members: Sequence[nn.Module], rows: Sequence[Tensor], counts: np.ndarray) -> Any:
        """Give member i its `counts[i]` of `rows`, which are sorted by member. The output is in the same order."""

    def units(self, members: Sequence[nn.Module]) -> list[Unit]:
        """How the latest call ran, or how the next would if there was none, and how else earlier ones ran."""


class Site(Protocol):
    """Workers that hold members, as the optimiser sees them. `key` names one optimiser."""

    turn: RLock  # held by the thread that is talking to the workers

    def holds(self, parameter: Tensor) -> bool: ...

    def start_optimizer(self, key: int, optimizer: Any, recipe: Any, groups: list[dict], states: dict) -> None:
        """Move `states` out. Before the site closes it calls `optimizer.gather_state()`."""

    def stop_optimizer(self, key: int) -> dict[Tensor, dict]:
        """Move the state back."""

    def copy_state(self, key: int) -> dict[Tensor, dict]:
        """A copy of the state, which stays on the workers."""

    def step(self, key: int) -> None:
        """Step with the options that the optimiser's groups have now."""

    def zero_grad(self, key: int, set_to_none: bool) -> None: ...

    def squared_norms(self, container: nn.Module) -> Tensor:
        """Of each member's gradient."""

    def scale_grads(self, container: nn.Module, factors: Tensor) -> None: ...

    def shares(self, owners: Sequence[Any], uniform: bool = False) -> list[tuple[int, ...]] | None:
        """The members on each worker, if these containers and optimisers are all here and are divided alike.

        `uniform` also asks that a container's members have tensors of the same shapes, and share none.
        """

    def on_shares(
        self, owners: Sequence[Any], function: Callable[..., Any], arguments: Callable[[tuple[int, ...]], tuple]
    ) -> list[Any]:
        """`function(*its shares of the owners, *arguments(its members))` on each worker."""

    def for_each(self, function: Any, arguments: Any) -> tuple[Any, str | None]:
        """A call under orc.for_each: its result, and why it was not batched. May raise Refusal or StaysHere."""
