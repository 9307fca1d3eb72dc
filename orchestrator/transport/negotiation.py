"""Choosing a link's tensor transport: the fastest that suits its two ends and passes a check."""

import pickle
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from orchestrator.base import devices
from orchestrator.errors import PlacementError
from orchestrator.fallbacks import first_line
from orchestrator.transport import shared
from orchestrator.transport.base import End, LinkBuffer, Transport
from orchestrator.transport.control import ControlChannel
from orchestrator.transport.cuda_ipc import CudaIpc
from orchestrator.transport.distributed import Gloo, Nccl

TRANSPORTS: dict[str, Callable[[End], Transport]] = {
    "cuda_ipc": CudaIpc,
    "nccl": Nccl,
    "shared_memory": shared.SharedMemory,
    "gloo": Gloo,
}
CHECK_SECONDS = 60.0  # for each part of a check; NCCL's set-up can hang where it cannot work
_CHECK_BYTES = 4096


class Location(NamedTuple):
    """Where a process computes. `gpu` is anything that tells the GPUs of a node apart, or None for the CPU."""

    node: str
    gpu: Hashable | None


def candidates(one: Location, other: Location) -> list[str]:
    """The transports that suit two processes, fastest first."""
    names = []
    if one.gpu is not None and other.gpu is not None:
        names.append("cuda_ipc" if one == other else "nccl")  # NCCL refuses two ranks on one GPU
    if one.node == other.node and shared.AVAILABLE:
        names.append("shared_memory")
    return [*names, "gloo"]


class _CheckFailed(Exception):
    pass


def negotiate(control: ControlChannel, names: Sequence[str], end: End) -> tuple[Transport, list[str]]:
    """The first of `names` that works, and why each one before it did not. Both ends call this with the same names."""
    failures: list[str] = []
    for name in names:
        check = _Check(control, end)
        try:
            return check.run(TRANSPORTS[name]), failures
        except _CheckFailed as failure:
            failures.append(f"{name} failed its check ({failure})")
            if check.transport is not None:
                check.transport.close()
    raise PlacementError(f"No tensor transport works: {'; '.join(failures)}. Check the network between the nodes.")


class _Check:
    """Sets a transport up and sends known bytes each way. After each part, the ends tell each other how it went."""

    def __init__(self, control: ControlChannel, end: End) -> None:
        self._control, self._end = control, end
        self.transport: Any = None
        self._outgoing: LinkBuffer

    def run(self, kind: Callable[[End], Transport]) -> Transport:
        address = self._together(self._make, kind)
        handle = self._together(self._connect, address)
        for leader_sends in (True, False):
            sends = leader_sends == self._end.leads
            self._together(self._send if sends else lambda: None)
            self._together((lambda _: None) if sends else self._receive, handle)
        return self.transport

    def _make(self, kind: Callable[[End], Transport]) -> Any:
        self.transport = kind(self._end)
        return self.transport.address

    def _connect(self, address: Any) -> Any:
        self.transport.connect(address)
        self._outgoing, handle = self.transport.create(_CHECK_BYTES)
        return handle

    def _send(self) -> None:
        self._outgoing.acquire()
        self._outgoing.data.copy_(_pattern(self._end.leads))
        self._outgoing.publish(_CHECK_BYTES)

    def _receive(self, handle: Any) -> None:
        incoming = self.transport.open(handle)
        incoming.collect(_CHECK_BYTES)
        if not torch.equal(incoming.data.cpu(), _pattern(not self._end.leads)):
            raise ValueError("other bytes arrived than were sent")
        incoming.release()

    def _together(self, part: Callable[..., Any], *args: Any) -> Any:
        """Do a part here, with a deadline, and return the result of the other end's."""
        outcome: list[tuple[str | None, Any]] = []

        def attempt() -> None:
            try:
                with devices.made_current(self._end.device):
                    outcome.append((None, part(*args)))
            except Exception as error:
                outcome.append((f"{type(error).__name__}: {first_line(error)}", None))

        thread = threading.Thread(target=attempt, daemon=True)
        thread.start()
        thread.join(CHECK_SECONDS)
        own = outcome[0] if outcome else (f"no result within {CHECK_SECONDS:g} s", None)
        self._control.send(pickle.dumps(own))
        failure, result = pickle.loads(self._control.receive(2 * CHECK_SECONDS))
        if own[0] or failure:
            raise _CheckFailed(own[0] or failure)
        return result


def _pattern(from_leader: bool) -> torch.Tensor:
    return ((torch.arange(_CHECK_BYTES, device="cpu") + from_leader) % 251).to(torch.uint8)
