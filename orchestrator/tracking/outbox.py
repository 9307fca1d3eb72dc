"""Sending things to a store from a thread of its own, and keeping them through an outage."""

import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

_IDLE_SECONDS, _RETRY_SECONDS, _URGENT_SECONDS = 5.0, 1.0, 5.0


@dataclass
class Parcel:
    """`tries` counts only failures while the store works otherwise. An outage uses none up."""

    what: str
    send: Callable[[], Any]
    tries: float = 3


class Store(Protocol):
    def open(self) -> None:
        """Called until it succeeds."""

    def check(self) -> None:
        """Raises if nothing can be written at the moment."""

    def pack(self, items: list[Any]) -> list[Parcel]:
        """What has been put in the outbox, in as few requests as may be."""

    def refused(self, error: Exception) -> bool:
        """Would the same request always get this error?"""


class Outbox:
    """`lost(what, error)` is called for a parcel that is given up, and `down(error)` when nothing gets through."""

    def __init__(self, store: Store, lost: Callable[[str, Exception], None], down: Callable[[Exception], None]) -> None:
        self._store, self._lost, self._down = store, lost, down
        self._items: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._parcels: list[Parcel] = []
        self._last: Parcel | None = None
        self._wake, self._abandoned, self._last_sent = threading.Event(), threading.Event(), threading.Event()
        self.tried = threading.Event()  # set after the first attempt to open
        self.opened = self.failing = self.delivered = self._urgent = False
        self.progress_at = time.monotonic()
        self._thread = threading.Thread(target=self._work, name="outbox", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def put(self, item: Any) -> None:
        if self._thread.is_alive():
            self._items.put(item)

    def close(self, last: Parcel, patience: Callable[[], float], urgent: bool = False) -> None:
        """Send what is left, then `last`. Give up once nothing has got through for `patience()` seconds.

        If it is `urgent`, or the wait is interrupted, the process may not live to send the rest, and `last` goes first.
        """
        self._last, self.progress_at = last, time.monotonic()
        self._urgent = urgent
        self._wake.set()
        try:
            while self._thread.is_alive() and time.monotonic() - self.progress_at < patience():
                time.sleep(0.02)  # an interrupted `join` takes the thread for dead
        except KeyboardInterrupt:
            self._urgent = True
            self._last_sent.wait(0 if self.failing else _URGENT_SECONDS)
            raise
        finally:
            self._abandoned.set()

    def _work(self) -> None:
        while not self._abandoned.is_set():
            self._wake.clear()
            try:
                if self._round():
                    self.delivered = True
                    return
                self.failing = False
            except Exception as error:
                self.failing = True
                self._down(error)
                if self._store.refused(error):
                    return
            finally:
                self.tried.set()
            self._wake.wait(_RETRY_SECONDS if self._last is not None else _IDLE_SECONDS)

    def _round(self) -> bool:
        """Try everything once. True if the outbox is closed and empty."""
        if not self.opened:
            self._store.open()
            self.opened, self.progress_at = True, time.monotonic()
        last = self._last  # read first, so that all that was put before it is sent before it
        self._parcels += self._store.pack([self._items.get() for _ in range(self._items.qsize())])
        for parcel in list(self._parcels):
            if self._abandoned.is_set():
                return False
            if self._urgent:
                self._send_last()
            self._send(parcel)
        if last is None:
            return False
        self._send_last()
        return not self._parcels

    def _send_last(self) -> None:
        if self._last is not None and not self._last_sent.is_set():
            self._last.send()
            self._last_sent.set()

    def _send(self, parcel: Parcel) -> None:
        try:
            parcel.send()
        except Exception as error:
            self._store.check()
            parcel.tries -= 1
            if parcel.tries > 0 and not self._store.refused(error):
                return
            self._lost(parcel.what, error)
        self._parcels.remove(parcel)
        self.progress_at = time.monotonic()
