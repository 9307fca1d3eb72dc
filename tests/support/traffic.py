"""Counting what goes between this process and its workers."""

from contextlib import contextmanager

from orchestrator.transport.control import ControlChannel
from orchestrator.transport.link import Mailbox


@contextmanager
def counted_bytes(monkeypatch):
    """A list that gets the size of every message, and of its tensors, in either direction."""
    sizes, send, receive, views = [], ControlChannel.send, ControlChannel.receive, Mailbox.views

    def noted(value, size):
        sizes.append(size)
        return value

    with monkeypatch.context() as patch:
        patch.setattr(ControlChannel, "send", lambda own, *parts: noted(send(own, *parts), sum(map(len, parts))))
        patch.setattr(ControlChannel, "receive", lambda *args: noted(raw := receive(*args), len(raw)))
        patch.setattr(Mailbox, "views", lambda *args: noted(found := views(*args), found[1]))
        yield sizes
