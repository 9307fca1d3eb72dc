"""Which side has the truth about placed members: two small state machines.

The coordinator keeps a copy of each placed tensor, and a worker computes with another. Nothing is sent until one side
needs what the other has. Each table gives the next state, and what has to be transferred to get there.
"""

from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import Generic, TypeVar


class Event(Enum):
    COMPUTE = auto()  # the workers are about to run the members, or step them
    BACKWARD = auto()  # gradients are about to appear on the workers
    USE_VALUE = auto()  # the user's code is about to use the coordinator's copy of a tensor
    USE_GRAD = auto()  # or its `.grad`
    NEED_GRADS = auto()  # the workers are about to use the gradients


class Transfer(Enum):
    NONE = auto()
    FETCH = auto()
    SEND = auto()


class Weights(Enum):
    """Whose values are the true ones."""

    BOTH = auto()
    WORKERS = auto()
    COORDINATOR = auto()  # any use may have been an edit


class Gradients(Enum):
    """Who may have some. A parameter's gradient is the sum of both sides'."""

    NEITHER = auto()
    WORKERS = auto()
    COORDINATOR = auto()
    BOTH = auto()


# A pair that is not listed changes nothing.
WEIGHTS = {
    (Weights.BOTH, Event.COMPUTE): (Weights.WORKERS, Transfer.NONE),
    (Weights.BOTH, Event.USE_VALUE): (Weights.COORDINATOR, Transfer.NONE),
    (Weights.WORKERS, Event.USE_VALUE): (Weights.COORDINATOR, Transfer.FETCH),
    (Weights.COORDINATOR, Event.COMPUTE): (Weights.WORKERS, Transfer.SEND),
}
# A value that was used may be in a graph, whose backward can leave a gradient with the coordinator at any later time
# and without notice. So the coordinator, once it may have gradients, always may.
GRADIENTS = {
    (Gradients.NEITHER, Event.BACKWARD): (Gradients.WORKERS, Transfer.NONE),
    (Gradients.NEITHER, Event.USE_VALUE): (Gradients.COORDINATOR, Transfer.NONE),
    (Gradients.NEITHER, Event.USE_GRAD): (Gradients.COORDINATOR, Transfer.NONE),
    (Gradients.WORKERS, Event.USE_VALUE): (Gradients.BOTH, Transfer.NONE),
    (Gradients.WORKERS, Event.USE_GRAD): (Gradients.COORDINATOR, Transfer.FETCH),
    (Gradients.COORDINATOR, Event.BACKWARD): (Gradients.BOTH, Transfer.NONE),
    (Gradients.COORDINATOR, Event.NEED_GRADS): (Gradients.BOTH, Transfer.SEND),
    (Gradients.BOTH, Event.USE_GRAD): (Gradients.COORDINATOR, Transfer.FETCH),
    (Gradients.BOTH, Event.NEED_GRADS): (Gradients.BOTH, Transfer.SEND),
}

State = TypeVar("State", Weights, Gradients)


class Ownership(Generic[State]):
    """One of the two machines, with the functions that make its transfers."""

    def __init__(
        self,
        table: Mapping[tuple[State, Event], tuple[State, Transfer]],
        state: State,
        fetch: Callable[[], None],
        send: Callable[[], None],
    ) -> None:
        self._table: Mapping[tuple[State, Event], tuple[State, Transfer]] = table
        self.state: State = state
        self._transfers = {Transfer.NONE: lambda: None, Transfer.FETCH: fetch, Transfer.SEND: send}

    def on(self, event: Event) -> None:
        """If the transfer raises, the state stays."""
        if (found := self._table.get((self.state, event))) is not None:
            self._transfers[found[1]]()
            self.state = found[0]
