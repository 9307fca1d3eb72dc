"""The control channel: runs of bytes, in order, over a unix socket within a node and over TCP between nodes."""

import hmac
import os
import secrets
import select
import shutil
import socket
import struct
import tempfile
import time
from contextlib import suppress
from typing import NamedTuple

_LENGTH = struct.Struct("<Q")
_SMALL = 1 << 16  # a message up to this size takes one system call each way
_TOKEN_BYTES = 32
_GREETING_SECONDS = 5.0
_AWAKE_SECONDS = 0.001


class Closed(Exception):
    """The other end is gone."""


class ControlChannel:
    """A two-way connection. `patience` is how many seconds a send waits for a peer that has stopped reading."""

    def __init__(self, connection: socket.socket, patience: float, peer_pid: int | None = None) -> None:
        self._socket, self.patience = connection, patience
        connection.setblocking(False)
        self._readable, self._writable = select.poll(), select.poll()
        self._readable.register(connection, select.POLLIN)
        self._writable.register(connection, select.POLLOUT)
        # A peer that forked leaves its socket open in the child, so its death is watched directly too.
        self._pidfd: int | None = None
        if peer_pid:
            with suppress(OSError, AttributeError):
                self._pidfd = os.pidfd_open(peer_pid)
                self._readable.register(self._pidfd, select.POLLIN)
                self._writable.register(self._pidfd, select.POLLIN)
        self._unread = bytearray()  # kept between calls, so that Ctrl-C during a wait loses nothing
        self._half_sent = False
        self.stay_awake = False  # before sleeping in a wait for a message, for a process with a core of its own

    def send(self, *parts: bytes | memoryview) -> None:
        """Send the parts as one message. Raises Closed or TimeoutError."""
        if self._half_sent:
            raise Closed
        size = sum(map(len, parts))
        if size > _SMALL:
            self._send_all(_LENGTH.pack(size), *parts)
            return
        whole = b"".join((_LENGTH.pack(size), *parts))
        try:
            sent = self._socket.send(whole)
        except OSError:  # the socket is full or closed, and the general way tells which
            sent = 0
        if sent < len(whole):
            self._send_all(whole[sent:])

    def _send_all(self, *pieces: bytes | memoryview) -> None:
        self._half_sent = True
        for piece in pieces:
            left = memoryview(piece)
            while left:
                try:
                    left = left[self._socket.send(left) :]
                except BlockingIOError:
                    self._wait(self._writable, self.patience)
                except OSError as error:
                    raise Closed from error
        self._half_sent = False

    def receive(self, timeout: float | None) -> bytes | bytearray:
        """The next message. Raises Closed, or TimeoutError once nothing has come for `timeout` seconds."""
        unread = self._unread
        while True:
            end = _LENGTH.size + (_LENGTH.unpack_from(unread)[0] if len(unread) >= _LENGTH.size else 0)
            if len(unread) >= end:
                self._unread = unread[end:]
                del unread[end:], unread[: _LENGTH.size]
                return unread
            if self.stay_awake:
                self._poll_briefly()
            self._wait(self._readable, timeout)
            try:
                chunk = self._socket.recv(_SMALL if end < _SMALL else 16 * _SMALL)
            except BlockingIOError:
                continue
            except OSError as error:
                raise Closed from error
            if not chunk:
                raise Closed
            if not unread and len(chunk) >= _LENGTH.size and _LENGTH.unpack_from(chunk)[0] == len(chunk) - _LENGTH.size:
                return chunk[_LENGTH.size :]  # exactly one message, as is usual
            unread += chunk

    def _poll_briefly(self) -> None:
        """Waking a sleeping core takes as long as a small step's work. The core goes to any process that wants it."""
        deadline = time.perf_counter() + _AWAKE_SECONDS
        while not self._readable.poll(0) and time.perf_counter() < deadline:
            os.sched_yield()

    def _wait(self, poll: "select.poll", timeout: float | None) -> None:
        if self._socket.fileno() < 0:
            raise Closed
        ready = poll.poll(None if timeout is None else min(timeout * 1000, 2**31 - 1))
        if not ready:
            raise TimeoutError
        if len(ready) == 1 and ready[0][0] == self._pidfd:
            raise Closed

    def close(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
        if self._pidfd is not None:
            os.close(self._pidfd)
        self._pidfd = None


class TcpAddress(NamedTuple):
    ip: str
    port: int
    token: bytes


Address = str | TcpAddress  # a unix socket's is its path


def _peer(connection: socket.socket) -> tuple[int | None, int]:
    """Its process and user. Where the system does not tell, the folder's permissions have kept other users out."""
    if not hasattr(socket, "SO_PEERCRED"):
        return None, os.getuid()
    pid, uid, _ = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return pid, uid


class UnixListener:
    """A socket in a folder that only this user can enter."""

    def __init__(self) -> None:
        short = len(tempfile.gettempdir()) < 60  # a socket's path is limited to about 100 bytes
        self._folder = tempfile.mkdtemp(prefix="orc-link-", dir=None if short else "/tmp")
        self.address = os.path.join(self._folder, "socket")
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.bind(self.address)
        self._socket.listen(1)

    def accept(self, timeout: float) -> ControlChannel:
        self._socket.settimeout(timeout)
        try:
            connection, _ = self._socket.accept()
        finally:
            self._socket.close()
            shutil.rmtree(self._folder, ignore_errors=True)
        pid, uid = _peer(connection)
        if uid != os.getuid():
            connection.close()
            raise PermissionError("A process of another user connected to this run's socket.")
        return ControlChannel(connection, timeout, pid)


class TcpListener:
    """A port on `ip` alone. Messages hold pickles, so it accepts only a peer that has the token in its address."""

    def __init__(self, ip: str) -> None:
        self._socket = socket.create_server((ip, 0), family=socket.AF_INET6 if ":" in ip else socket.AF_INET)
        self.address = TcpAddress(ip, self._socket.getsockname()[1], secrets.token_bytes(_TOKEN_BYTES))

    def accept(self, timeout: float) -> ControlChannel:
        deadline = time.monotonic() + timeout
        with self._socket:
            while (left := deadline - time.monotonic()) > 0:
                self._socket.settimeout(left)
                connection, _ = self._socket.accept()
                connection.settimeout(_GREETING_SECONDS)
                with suppress(OSError):
                    if hmac.compare_digest(connection.recv(_TOKEN_BYTES, socket.MSG_WAITALL), self.address.token):
                        return _over_tcp(connection, timeout)
                connection.close()
        raise TimeoutError


def _over_tcp(connection: socket.socket, patience: float) -> ControlChannel:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # A node that loses power closes no socket. Its kernel answers these probes however busy the process is.
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("TCP_KEEPIDLE", 5), ("TCP_KEEPINTVL", 2), ("TCP_KEEPCNT", 5)):
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return ControlChannel(connection, patience)


def connect(address: Address, timeout: float) -> ControlChannel:
    if isinstance(address, str):
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(address)
        return ControlChannel(connection, timeout, _peer(connection)[0])
    connection = socket.create_connection(address[:2], timeout)
    connection.sendall(address.token)
    return _over_tcp(connection, timeout)
