"""A link between two processes: messages on a control channel, with their tensors on a transport.

Tensors go through a mailbox, which is used again once the other end has read it. Every message says which of the other
end's have been read, so that needs no message of its own. There are three ways to send:
- `send` takes any message, and the receiver gets its own copies of the tensors.
- `post` takes only a list of tensors and a note, and the receiver reads them where they arrive. That is for replays.
- `send(bulk=True)` puts the tensors on the control channel and leaves them on the host. That is for weights and
  optimiser state, which must not pass through a GPU or keep a mailbox of their size alive.
"""

import pickle
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from orchestrator.base.cache import BoundedCache
from orchestrator.transport import frames
from orchestrator.transport.base import LinkBuffer, Transport
from orchestrator.transport.control import ControlChannel
from orchestrator.transport.frames import TensorLayout

_SMALLEST = 1 << 18
_HEAD_SIZE = struct.Struct("<Q")


class Mailbox:
    """One of a link's buffers, as tensors."""

    def __init__(self, buffer: LinkBuffer, handle: Any = None) -> None:
        self.buffer = buffer
        self.handle = handle  # until the other end has been sent it
        self.last_message = 0
        self._views = BoundedCache[TensorLayout, tuple[list[Tensor], int]]()

    def views(self, layout: TensorLayout) -> tuple[list[Tensor], int]:
        """The tensors, and their size in bytes."""
        if (found := self._views.get(layout)) is None:
            with torch.inference_mode(False):
                found = self._views[layout] = frames.views(self.buffer.data, layout), frames.size_of(layout)
        return found


class Posted(NamedTuple):
    """What `receive` returns for a `post`. Read the tensors and call `buffer.release()`, before sending anything."""

    note: Any
    tensors: list[Tensor]  # on the transport's device, which may not be the link's
    buffer: LinkBuffer


_EMPTY = Mailbox(LinkBuffer(torch.empty(0, device="cpu")))  # of a message without tensors


class Link:
    def __init__(self, control: ControlChannel, transport: Transport, device: torch.device) -> None:
        self.control, self.transport, self.device = control, transport, device
        self._outgoing: dict[int, Mailbox] = {}  # by a number that both ends know
        self._incoming: dict[int, Mailbox] = {}
        self._sent = self._read = self._read_by_peer = 0  # numbers of messages

    def send(self, message: Any, bulk: bool = False) -> None:
        """Does not wait for the other end, unless the control channel is full. Raises Closed or TimeoutError."""
        body, tensors = frames.encode(message)
        if not (bulk and tensors):
            self.post(body, tensors)
            return
        layout = frames.layout_of(tensors)
        data = torch.empty(frames.size_of(layout), dtype=torch.uint8, device="cpu")
        _copy(frames.views(data, layout), tensors)
        self._announce(body, layout, None, None, data.numpy().data)

    def post(self, note: tuple[Any, ...] | bytes, tensors: Sequence[Tensor]) -> None:
        """The note has only built-in values. Bytes are the body of a message, which the tensors belong in."""
        layout = frames.layout_of(tensors)
        if not layout:
            self._announce(note, layout, None, None)
            return
        number = self._free_mailbox(frames.size_of(layout))
        mailbox = self._outgoing[number]
        views, size = mailbox.views(layout)
        mailbox.buffer.acquire()
        _copy(views, tensors)
        mailbox.buffer.publish(size)
        mailbox.last_message = self._sent + 1
        self._announce(note, layout, number, mailbox.handle)
        mailbox.handle = None

    def _free_mailbox(self, size: int) -> int:
        """One that is too small gives its number to a larger one, and so is freed at both ends."""
        free = len(self._outgoing)
        for number, mailbox in self._outgoing.items():
            if mailbox.last_message <= self._read_by_peer:
                if mailbox.buffer.data.nbytes >= size:
                    return number
                free = number
        if free in self._outgoing:
            self._outgoing[free].buffer.acquire()  # the other end's device may still be reading it
        with torch.inference_mode(False):  # with room for routed rows to vary
            self._outgoing[free] = Mailbox(*self.transport.create(max(_SMALLEST, size + size // 2)))
        return free

    def _announce(self, note: Any, layout: TensorLayout, number: int | None, handle: Any, *bulk: memoryview) -> None:
        self._sent += 1
        head = pickle.dumps((self._sent, self._read, note, layout, number, handle), protocol=5)
        self.control.send(_HEAD_SIZE.pack(len(head)), head, *bulk)

    def receive(self, timeout: float | None) -> Any:
        """The next message, or a `Posted`. Raises Closed or TimeoutError."""
        raw = self.control.receive(timeout)
        end = _HEAD_SIZE.size + _HEAD_SIZE.unpack_from(raw)[0]
        head = pickle.loads(memoryview(raw)[_HEAD_SIZE.size : end])
        self._read, self._read_by_peer, note, layout, number, handle = head
        if layout and number is None:  # in bulk
            data = torch.empty(len(raw) - end, dtype=torch.uint8, device="cpu")
            data.numpy().data[:] = memoryview(raw)[end:]
            del raw
            return frames.decode(note, [view.clone() for view in frames.views(data, layout)])
        if handle is not None:
            with torch.inference_mode(False):
                self._incoming[number] = Mailbox(self.transport.open(handle))
        mailbox = self._incoming[number] if layout else _EMPTY
        views, size = mailbox.views(layout)
        mailbox.buffer.collect(size)
        posted = Posted(note, views, mailbox.buffer)
        return frames.decode(note, self.copies(posted)) if isinstance(note, bytes) else posted

    def copies(self, posted: Posted) -> list[Tensor]:
        """Its tensors on this end's device, where no later message overwrites them."""
        tensors = [view.to(self.device, copy=True) for view in posted.tensors]
        posted.buffer.release()
        return tensors

    def close(self) -> None:
        self.control.close()
        self._outgoing, self._incoming = {}, {}
        self.transport.close()


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources):
        target.copy_(source.detach() if source.requires_grad else source)
