"""A link between two processes: messages on a control channel, with their tensors on a transport.

Tensors can go three ways:
- `send` puts them in a buffer that is reused once the other end has read it. The receiver gets its own copies.
- `send(bulk=True)` puts them on the control channel and leaves them on the host. That is for weights and optimiser
  state, which must not pass through a GPU or keep a buffer of their size alive.
- `post` puts them in a mailbox, whose tensors have fixed addresses that a recording can read.
"""

import itertools
import pickle
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from orchestrator.transport import frames
from orchestrator.transport.base import LinkBuffer, Transport
from orchestrator.transport.control import ControlChannel
from orchestrator.transport.frames import TensorLayout

_SMALLEST = 1 << 18
_MOST_LAYOUTS = 64  # whose views a buffer remembers
_HEAD_SIZE = struct.Struct("<Q")
_BULK = -1  # in place of a buffer's number


class Mailbox:
    """One of a link's buffers, as tensors."""

    def __init__(self, number: int, buffer: LinkBuffer, handle: Any = None) -> None:
        self.number, self.buffer = number, buffer
        self.handle = handle  # until the other end has been sent it
        self.last_message = 0
        self.tensors: list[Tensor] = []  # at the receiving end of `post`: what was posted, on the link's device
        self.fixed: tuple[list[Tensor], int] | None = None  # the views for `post`, whose layout is sent only once
        self._views: dict[TensorLayout, tuple[list[Tensor], int]] = {}

    def views(self, layout: TensorLayout | None) -> tuple[list[Tensor], int]:
        """The tensors, and their size in bytes."""
        if layout is None:
            return self.fixed  # type: ignore[return-value]
        if (found := self._views.get(layout)) is None:
            if len(self._views) == _MOST_LAYOUTS:
                self._views.clear()
            with torch.inference_mode(False):
                found = self._views[layout] = frames.views(self.buffer.data, layout), frames.size_of(layout)
        return found


class Posted(NamedTuple):
    """What `receive` returns for a `post`. Call `mailbox.buffer.release()` when its tensors have been read."""

    note: Any
    mailbox: Mailbox


class Link:
    def __init__(self, control: ControlChannel, transport: Transport, device: torch.device) -> None:
        self.control, self.transport, self.device = control, transport, device
        self._numbers = itertools.count()
        self._pool: list[Mailbox] = []
        self._incoming: dict[int, Mailbox] = {}
        self._discarded: list[int] = []  # to tell the other end of
        self._retired: list[Mailbox] = []  # discarded, but perhaps not yet read
        self._sent = self._read = self._read_by_peer = 0  # numbers of messages

    def send(self, message: Any, bulk: bool = False) -> None:
        """Does not wait for the other end, unless the control channel is full. Raises Closed or TimeoutError."""
        body, tensors = frames.encode(message)
        layout = frames.layout_of(tensors)
        if not layout:
            self._announce(None, None, layout, body)
        elif bulk:
            data = torch.empty(frames.size_of(layout), dtype=torch.uint8, device="cpu")
            _copy(frames.views(data, layout), tensors)
            self._announce(_BULK, None, layout, body, data.numpy().data)
        else:
            self._fill(self._free_mailbox(layout), layout, tensors, body)

    def reserve(self, size: int) -> Mailbox:
        """A buffer of `size` bytes for `post`."""
        with torch.inference_mode(False):
            return Mailbox(next(self._numbers), *self.transport.create(max(size, 1)))

    def post(self, mailbox: Mailbox, tensors: Sequence[Tensor], note: tuple[Any, ...], varying: bool = False) -> None:
        """Send tensors of the same layout as ever, with a note of built-in values. The last must have been read.

        If `varying`, they may be any tensors that fit, and have no fixed addresses at the other end.
        """
        layout = frames.layout_of(tensors) if varying or mailbox.fixed is None else None
        if mailbox.fixed is None and not varying:
            mailbox.fixed = mailbox.views(layout)
        self._fill(mailbox, layout, tensors, note)

    def discard(self, mailbox: Mailbox) -> None:
        self._discarded.append(mailbox.number)
        self._retired.append(mailbox)

    def _free_mailbox(self, layout: TensorLayout) -> Mailbox:
        size = frames.size_of(layout)
        free = [mailbox for mailbox in self._pool if mailbox.last_message <= self._read_by_peer]
        for mailbox in free:
            if mailbox.buffer.data.nbytes >= size:
                return mailbox
        for mailbox in free:
            self._pool.remove(mailbox)
            self.discard(mailbox)
        self._pool.append(self.reserve(max(_SMALLEST, size + size // 2)))  # with room for routed rows to vary
        return self._pool[-1]

    def _fill(self, mailbox: Mailbox, layout: TensorLayout | None, tensors: Sequence[Tensor], content: Any) -> None:
        views, size = mailbox.views(layout)
        mailbox.buffer.acquire()
        _copy(views, tensors)
        mailbox.buffer.publish(size)
        mailbox.last_message = self._sent + 1
        self._announce(mailbox.number, mailbox.handle, layout, content)
        mailbox.handle = None

    def _announce(
        self, number: int | None, handle: Any, layout: TensorLayout | None, content: Any, *bulk: memoryview
    ) -> None:
        self._sent += 1
        head = pickle.dumps((self._sent, self._read, self._discarded, number, handle, layout, content), protocol=5)
        self.control.send(_HEAD_SIZE.pack(len(head)), head, *bulk)
        self._discarded = []

    def receive(self, timeout: float | None) -> Any:
        """The next message, or a `Posted`. Raises Closed or TimeoutError."""
        raw = self.control.receive(timeout)
        end = _HEAD_SIZE.size + _HEAD_SIZE.unpack_from(raw)[0]
        head = pickle.loads(memoryview(raw)[_HEAD_SIZE.size : end])
        self._read, self._read_by_peer, discarded, number, handle, layout, content = head
        for old in discarded:
            self._incoming.pop(old, None)
        if self._retired:
            self._drop_retired()
        if number is None:
            return frames.decode(content, [])
        if number == _BULK:
            data = torch.empty(len(raw) - end, dtype=torch.uint8, device="cpu")
            data.numpy().data[:] = memoryview(raw)[end:]
            del raw
            return frames.decode(content, [view.clone() for view in frames.views(data, layout)])
        if handle is not None:
            with torch.inference_mode(False):
                self._incoming[number] = Mailbox(number, self.transport.open(handle))
        mailbox = self._incoming[number]
        views, size = mailbox.views(layout)
        mailbox.buffer.collect(size)
        if isinstance(content, bytes):
            # Copies, because a later message may overwrite the buffer before these tensors' backward.
            tensors = [view.to(self.device, copy=True) for view in views]
            mailbox.buffer.release()
            return frames.decode(content, tensors)
        if layout is not None:
            mailbox.fixed, mailbox.tensors = (views, size), [view.to(self.device) for view in views]
        elif views and mailbox.tensors[0] is not views[0]:  # the buffer is on another device
            _copy(mailbox.tensors, views)
        return Posted(content, mailbox)

    def _drop_retired(self) -> None:
        for mailbox in [own for own in self._retired if own.last_message <= self._read_by_peer]:
            mailbox.buffer.acquire()
            self._retired.remove(mailbox)

    def close(self) -> None:
        self.control.close()
        self._pool, self._incoming, self._retired = [], {}, []
        self.transport.close()


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources):
        target.copy_(source.detach() if source.requires_grad else source)
