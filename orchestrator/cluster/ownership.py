"""Which side has the truth about placed members: two small state machines.

The coordinator keeps a copy of each placed tensor, and a worker computes with another. Nothing is sent until one side
needs what the other has. Each table gives the next state, and what has to be transferred to get there.
"""

from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import Generic, TypeVar


class Access(Enum):
    COMPUTE = auto()  # the workers are about to run the members, or step them
    BACKWARD = auto()  # gradients are about to appear on the workers
    USE_VALUE = auto()  # the user's code is about to use the coordinator's copy of a tensor
    USE_GRAD = auto()  # or its `.grad`
    NEED_GRADS = auto()  # the workers are about to use the gradients


class Transfer(Enum):
    NONE = auto()
    FETCH = auto()
    SEND = auto()


class WeightOwner(Enum):
    """Whose values are the true ones."""

    BOTH = auto()
    WORKERS = auto()
    COORDINATOR = auto()  # any use may have been an edit


class GradientOwner(Enum):
    """Who may have some. A parameter's gradient is the sum of both sides'."""

    NEITHER = auto()
    WORKERS = auto()
    COORDINATOR = auto()
    BOTH = auto()


# A pair that is not listed changes nothing.
WEIGHTS = {
    (WeightOwner.BOTH, Access.COMPUTE): (WeightOwner.WORKERS, Transfer.NONE),
    (WeightOwner.BOTH, Access.USE_VALUE): (WeightOwner.COORDINATOR, Transfer.NONE),
    (WeightOwner.WORKERS, Access.USE_VALUE): (WeightOwner.COORDINATOR, Transfer.FETCH),
    (WeightOwner.COORDINATOR, Access.COMPUTE): (WeightOwner.WORKERS, Transfer.SEND),
}
# A value that was used may be in a graph, whose backward can leave a gradient with the coordinator at any later time
# and without notice. So the coordinator, once it may have gradients, always may.
GRADIENTS = {
    (GradientOwner.NEITHER, Access.BACKWARD): (GradientOwner.WORKERS, Transfer.NONE),
    (GradientOwner.NEITHER, Access.USE_VALUE): (GradientOwner.COORDINATOR, Transfer.NONE),
    (GradientOwner.NEITHER, Access.USE_GRAD): (GradientOwner.COORDINATOR, Transfer.NONE),
    (GradientOwner.WORKERS, Access.USE_VALUE): (GradientOwner.BOTH, Transfer.NONE),
    (GradientOwner.WORKERS, Access.USE_GRAD): (GradientOwner.COORDINATOR, Transfer.FETCH),
    (GradientOwner.COORDINATOR, Access.BACKWARD): (GradientOwner.BOTH, Transfer.NONE),
    (GradientOwner.COORDINATOR, Access.NEED_GRADS): (GradientOwner.BOTH, Transfer.SEND),
    (GradientOwner.BOTH, Access.USE_GRAD): (GradientOwner.COORDINATOR, Transfer.FETCH),
    (GradientOwner.BOTH, Access.NEED_GRADS): (GradientOwner.BOTH, Transfer.SEND),
}

OwnerState = TypeVar("OwnerState", WeightOwner, GradientOwner)


class Ownership(Generic[OwnerState]):
    """One of the two machines, with the functions that make its transfers."""

    def __init__(
        self,
        table: Mapping[tuple[OwnerState, Access], tuple[OwnerState, Transfer]],
        state: OwnerState,
        fetch: Callable[[], None],
        send: Callable[[], None],
    ) -> None:
        self._table: Mapping[tuple[OwnerState, Access], tuple[OwnerState, Transfer]] = table
        self.state: OwnerState = state
        self._transfers = {Transfer.NONE: lambda: None, Transfer.FETCH: fetch, Transfer.SEND: send}

    def on(self, event: Access) -> None:
        """If the transfer raises, the state stays."""
        if (found := self._table.get((self.state, event))) is not None:
            self._transfers[found[1]]()
            self.state = found[0]
