"""The interface of a tensor transport: buffers that are set up once, and that one end fills for the other."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor


class End(NamedTuple):
    """One of a link's two processes."""

    leads: bool  # true of exactly one of them
    device: torch.device
    ip: str
    timeout: float


class LinkBuffer:
    """Bytes that go one way. Both ends have an object for it, and `data` never moves.

    The sender calls `acquire`, writes to `data`, calls `publish`, and says so on the control channel. The receiver then
    calls `collect`, reads `data`, and calls `release`. The sender begins again only when it has heard of that.
    On a GPU these calls order the current stream's work and do not wait for it.

    This class is the whole of it for memory that both ends have mapped.
    """

    def __init__(self, data: Tensor) -> None:
        self.data = data

    def acquire(self) -> None:
        """Let the last use of the bytes finish before they are overwritten."""

    def publish(self, size: int) -> None:
        """The first `size` bytes are written."""

    def collect(self, size: int) -> None:
        """Let the first `size` bytes arrive before they are read."""

    def release(self) -> None:
        """The bytes have been read."""


class Transport(ABC):
    """Making one must not wait for the other end. Then both ends call `connect` at the same time."""

    name: str
    half_duplex = False  # must both ends go through their sends and receives in the same order?
    address: Any = None

    def __init__(self, end: End) -> None:
        self._end = end

    def connect(self, address: Any) -> None:  # noqa: B027
        """`address` is the other end's."""

    @abstractmethod
    def create(self, size: int) -> tuple[LinkBuffer, Any]:
        """A buffer to send from, and a picklable handle to it."""

    @abstractmethod
    def open(self, handle: Any) -> LinkBuffer:
        """The receiving side of a buffer that the other end has created."""

    def close(self) -> None:  # noqa: B027
        """Free what `connect` has set up."""
