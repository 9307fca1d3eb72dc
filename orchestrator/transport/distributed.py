"""Tensors through a private `torch.distributed` group of two: NCCL between GPUs, and gloo between any two hosts."""

import socket
import time
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from orchestrator.base.process import environment
from orchestrator.compat import torch_transport
from orchestrator.transport.base import End, LinkBuffer, Transport
from orchestrator.transport.control import Closed


class _Pair(Transport):
    """What the two back ends share. Each end has its own memory for a buffer, and the group copies between them."""

    def __init__(self, end: End) -> None:
        super().__init__(end)
        self._rank = 0 if end.leads else 1
        self._group: Any = None
        self._store: Any = None
        if end.leads:  # given no socket, the store would listen on every interface
            server = socket.create_server((end.ip, 0), family=socket.AF_INET6 if ":" in end.ip else socket.AF_INET)
            self.address = end.ip, server.getsockname()[1]
            self._store = dist.TCPStore(
                end.ip, self.address[1], is_master=True, wait_for_workers=False, master_listen_fd=server.detach()
            )

    @abstractmethod
    def _join(self, store: Any) -> Any: ...

    @abstractmethod
    def _finish(self, work: Any) -> None: ...

    def connect(self, address: Any) -> None:
        if self._store is None:
            ip, port = address
            self._store = dist.TCPStore(ip, port, is_master=False, timeout=timedelta(seconds=self._end.timeout))
        self._group = self._join(self._store)
        # NCCL's first transfer in each direction blocks until the other end takes part. Later ones do not.
        greeting = torch.zeros(1, dtype=torch.uint8, device=self._end.device)
        for sender in (0, 1):
            if sender == self._rank:
                self.wait(self.send(greeting))
            else:
                self.receive(greeting)

    def send(self, data: Tensor) -> Any:
        with self._faults():
            return self._group.send([data], 1 - self._rank, 0)

    def receive(self, data: Tensor) -> None:
        with self._faults():
            self._finish(self._group.recv([data], 1 - self._rank, 0))

    def wait(self, work: Any) -> None:
        with self._faults():
            self._finish(work)

    @contextmanager
    def _faults(self) -> Iterator[None]:
        began = time.monotonic()
        try:
            yield
        except RuntimeError as error:
            late = time.monotonic() - began >= 0.99 * self._end.timeout
            raise (TimeoutError if late else Closed)(str(error)) from error

    def create(self, size: int) -> tuple[LinkBuffer, Any]:
        return self.open(size), size

    def open(self, handle: Any) -> LinkBuffer:
        return _CopiedBuffer(torch.empty(handle, dtype=torch.uint8, device=self._end.device), self)


class _CopiedBuffer(LinkBuffer):
    def __init__(self, data: Tensor, pair: _Pair) -> None:
        self.data, self._pair = data, pair
        self._sending: Any = None

    def acquire(self) -> None:
        work, self._sending = self._sending, None
        if work is not None:
            self._pair.wait(work)

    def publish(self, size: int) -> None:
        if size:
            self._sending = self._pair.send(self.data[:size])

    def collect(self, size: int) -> None:
        if size:
            self._pair.receive(self.data[:size])


class Gloo(_Pair):
    name = "gloo"

    def __init__(self, end: End) -> None:
        super().__init__(end._replace(device=torch.device("cpu")))

    def connect(self, address: Any) -> None:
        super().connect(address)
        self._store = None

    def _join(self, store: Any) -> Any:
        return torch_transport.gloo_pair(store, self._rank, self._end.ip, self._end.timeout)

    def _finish(self, work: Any) -> None:
        work.wait(timedelta(seconds=self._end.timeout))

    def close(self) -> None:
        self._group = self._store = None


class Nccl(_Pair):
    name, half_duplex = "nccl", True

    def _join(self, store: Any) -> Any:
        # By default torch ends the process when a peer is lost. This setting ends only the group.
        with environment({"TORCH_NCCL_ASYNC_ERROR_HANDLING": "2"}):
            return torch_transport.nccl_pair(store, self._rank, self._end.timeout)

    def _finish(self, work: Any) -> None:
        work.wait()  # the current stream waits, and the host does not

    def close(self) -> None:
        if self._group is not None:
            self._group.abort()  # an orderly shutdown would wait for a peer that may be gone
        self._group = self._store = None
