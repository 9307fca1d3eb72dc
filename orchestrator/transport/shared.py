"""A channel between two processes on one node: frames in shared memory, announced over a unix socket.

The memory is a memfd, passed as a descriptor. It has no name to outlive a kill, and /dev/shm's size does not limit it.
"""

import mmap
import os
import select
import shutil
import socket
import struct
import tempfile
from contextlib import suppress
from typing import Any

from orchestrator.transport import frames
from orchestrator.transport.frames import Closed

_NOTICE = struct.Struct("<3Q")  # a frame's offset and size, and how many frames its sender has read
_SMALLEST = 1 << 20
_SEND_SECONDS = 60


def available() -> bool:
    return hasattr(os, "memfd_create") and hasattr(socket, "SO_PEERCRED")


def _peer(connection: socket.socket) -> tuple[int, int]:
    pid, uid, _ = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return pid, uid


class SharedChannel:
    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        connection.settimeout(None)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", _SEND_SECONDS, 0))
        self._poll = select.poll()
        self._poll.register(connection, select.POLLIN)
        # A peer that forked leaves its socket open in the child, so its death is watched directly too.
        self._pidfd: int | None = None
        with suppress(OSError, AttributeError):
            self._pidfd = os.pidfd_open(_peer(connection)[0])
            self._poll.register(self._pidfd, select.POLLIN)
        self._outgoing = self._incoming = memoryview(b"")
        self._offset = self._sent = self._read = 0

    def send(self, message: Any) -> None:
        frame, descriptor = frames.Frame(message), None
        try:
            if self._offset + frame.size > len(self._outgoing):
                size = max(_SMALLEST, 2 * frame.size)
                descriptor = os.memfd_create("orchestrator")
                os.ftruncate(descriptor, size)
                self._outgoing, self._offset = memoryview(mmap.mmap(descriptor, size)), 0
            frame.write(self._outgoing[self._offset :])
            notice = _NOTICE.pack(self._offset, frame.size, self._read)
            self._offset += frame.size
            self._sent += 1
            if descriptor is None:
                self._socket.send(notice)
            else:
                socket.send_fds(self._socket, [notice], [descriptor])
        except BlockingIOError as error:
            raise TimeoutError from error
        except ConnectionError as error:
            raise Closed from error
        finally:
            if descriptor is not None:
                os.close(descriptor)

    def receive(self, timeout: float | None) -> Any:
        ready = self._poll.poll(None if timeout is None else min(timeout * 1000, 2**31 - 1))
        if not ready:
            raise TimeoutError
        if len(ready) == 1 and ready[0][0] == self._pidfd:
            raise Closed
        try:
            notice, descriptors, _, _ = socket.recv_fds(self._socket, _NOTICE.size, 1)
        except ConnectionError as error:
            raise Closed from error
        if not notice:
            raise Closed
        for descriptor in descriptors:
            self._incoming = memoryview(mmap.mmap(descriptor, 0))
            os.close(descriptor)
        offset, size, read_by_peer = _NOTICE.unpack(notice)
        if read_by_peer == self._sent:
            self._offset = 0
        self._read += 1
        return frames.read(self._incoming[offset : offset + size])

    def close(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
        if self._pidfd is not None:
            os.close(self._pidfd)
        self._pidfd, self._outgoing, self._incoming = None, memoryview(b""), memoryview(b"")


class Listener:
    """A socket in a folder that only this user can enter. It lasts for one connection."""

    def __init__(self) -> None:
        short = len(tempfile.gettempdir()) < 60  # a socket's path is limited to about 100 bytes
        self._folder = tempfile.mkdtemp(prefix="orc-link-", dir=None if short else "/tmp")
        self.address = os.path.join(self._folder, "socket")
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._socket.bind(self.address)
        self._socket.listen(1)

    def accept(self, timeout: float) -> SharedChannel:
        self._socket.settimeout(timeout)
        try:
            connection, _ = self._socket.accept()
        finally:
            self._socket.close()
            shutil.rmtree(self._folder, ignore_errors=True)
        if _peer(connection)[1] != os.getuid():
            connection.close()
            raise PermissionError("A process of another user connected to this run's socket.")
        return SharedChannel(connection)


def connect(address: str) -> SharedChannel:
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    connection.connect(address)
    return SharedChannel(connection)
