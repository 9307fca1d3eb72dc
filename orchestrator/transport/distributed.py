"""A channel between nodes, or where there is no memfd: a private torch.distributed (gloo) group of two."""

import socket
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from orchestrator.transport import frames
from orchestrator.transport.frames import Closed

_IDLE = timedelta(days=20)  # a worker waits for as long as its coordinator lives; gloo notices when that ends


class GlooChannel:
    def __init__(self, store: Any, rank: int, ip: str, timeout: float) -> None:
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._devices, options._timeout = [gloo.create_device(hostname=ip)], timedelta(seconds=timeout)
        self._group, self._peer = gloo(store, rank, 2, options), 1 - rank
        self._sending: list[Any] = []
        # Each end waits for the other, so that the store can go.
        self.send(None)
        self.receive(timeout)

    def send(self, message: Any) -> None:
        frame = frames.Frame(message)
        body = torch.empty(frame.size, dtype=torch.uint8, device="cpu")
        frame.write(body.numpy().data)
        try:
            for tensor in (torch.tensor([frame.size], device="cpu"), body):
                self._sending.append(self._group.send([tensor], self._peer, 0))
        except RuntimeError as error:
            raise Closed from error

    def receive(self, timeout: float | None) -> Any:
        limit, began = _IDLE if timeout is None else min(_IDLE, timedelta(seconds=timeout)), time.monotonic()
        size = torch.zeros(1, dtype=torch.int64, device="cpu")
        try:
            self._group.recv([size], self._peer, 0).wait(limit)
            body = torch.empty(int(size), dtype=torch.uint8, device="cpu")
            self._group.recv([body], self._peer, 0).wait(limit)
            while self._sending:
                self._sending.pop(0).wait(limit)
        except RuntimeError as error:
            raise TimeoutError if time.monotonic() - began >= 0.99 * limit.total_seconds() else Closed from error
        return frames.read(body.numpy().data)

    def close(self) -> None:
        self._sending, self._group = [], None


class Listener:
    """The group's meeting point, bound to `ip` alone. It lasts for one connection."""

    def __init__(self, ip: str) -> None:
        server = socket.create_server((ip, 0))
        self.address = ip, server.getsockname()[1]
        self._store: Any = dist.TCPStore(
            *self.address, is_master=True, wait_for_workers=False, master_listen_fd=server.detach()
        )

    def accept(self, timeout: float) -> GlooChannel:
        store, self._store = self._store, None
        store.set_timeout(timedelta(seconds=timeout))
        return GlooChannel(store, 0, self.address[0], timeout)


def connect(address: tuple[str, int], own_ip: str, timeout: float) -> GlooChannel:
    return GlooChannel(dist.TCPStore(*address, is_master=False, timeout=timedelta(seconds=timeout)), 1, own_ip, timeout)
