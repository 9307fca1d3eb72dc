"""What the coordinator and a worker say to each other.

A message is `(ticket, bulk, calls)`, and a worker answers those that have a ticket with a `Reply`. Both are built-in
tuples on the wire, which pickle several times faster than classes do.
"""

import itertools
import traceback
from collections.abc import Callable
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, TypeVar

import torch

from orchestrator import errors
from orchestrator.cluster.server import WorkerServer
from orchestrator.errors import OrchestratorError, PlacementError, RemoteError

P = ParamSpec("P")
R = TypeVar("R", covariant=True)
WireCall = tuple[str | Callable[..., Any], tuple[Any, ...]]  # a method goes by its name
# After a failure a worker skips its requests until it has reported it, except these: the coordinator sends each once.
ALWAYS = {"set_training", "set_torch_settings", "set_options", "set_capturing", "set_variables", "add_program"}
ALWAYS |= {"drop", "unload"}
KEYS = itertools.count()  # for what a worker keeps until it is told to drop it: a graph, a program or a function


class WorkerRequest(NamedTuple, Generic[R]):
    """A call that a worker makes, with a result of type R. Make one with `request` or `step_request`."""

    call: WireCall
    bulk: bool


def _on_the_wire(function: Callable[..., Any], args: tuple[Any, ...]) -> WireCall:
    is_method = getattr(WorkerServer, function.__name__, None) is function
    return function.__name__ if is_method else function, args


def request(function: Callable[Concatenate[WorkerServer, P], R], *args: P.args, **_: P.kwargs) -> WorkerRequest[R]:
    """`function(server, *args)` on a worker: a method of WorkerServer, or any function. Tensors go by the host.

    Example: `client.ask_all(request(WorkerServer.units, "members"))`.
    """
    return WorkerRequest(_on_the_wire(function, args), True)


def step_request(function: Callable[Concatenate[WorkerServer, P], R], *args: P.args, **_: P.kwargs) -> WorkerRequest[R]:
    """A request that is part of a step. Its tensors, and its result's, take the link's transport between devices."""
    return WorkerRequest(_on_the_wire(function, args), False)


def name_of(call: WireCall) -> str:
    return call[0] if isinstance(call[0], str) else call[0].__name__


def carry_out(server: WorkerServer, call: WireCall) -> Any:
    function, args = call
    return getattr(server, function)(*args) if isinstance(function, str) else function(server, *args)


class Failure(NamedTuple):
    """An exception on a worker. It goes as text, because not every exception can be unpickled."""

    during: str
    kind: str  # "memory", "exception", or the name of one of our errors
    text: str

    @classmethod
    def of(cls, error: Exception, during: str) -> "Failure":
        if isinstance(error, torch.OutOfMemoryError | MemoryError):
            return cls(during, "memory", str(error).partition("\n")[0])
        if isinstance(error, OrchestratorError):
            return cls(during, type(error).__name__, str(error))
        return cls(during, "exception", "".join(traceback.format_exception(error)))

    def as_error(self, worker: str) -> OrchestratorError:
        if self.kind == "memory":
            return PlacementError(
                f"{worker} ran out of memory in {self.during}: {self.text}\n"
                "Raise placement.fraction, add workers on other GPUs, or lower the batch size."
            )
        if self.kind == "exception":
            return RemoteError(f"{worker} raised in {self.during}:\n\n{self.text}")
        return getattr(errors, self.kind, OrchestratorError)(f"{worker}: {self.text}")


class Reply(NamedTuple):
    ticket: int
    failure: Failure | None  # of this message, or of an earlier one that wanted no answer
    result: Any  # of the message's last call
    spent: float  # seconds on that call
    busy: float  # seconds on all calls so far
