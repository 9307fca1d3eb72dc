"""Ctrl-C, SIGTERM and SIGHUP: at once before training has begun, and after the current step once it has."""

import shlex
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Any

from orchestrator.errors import Interrupted

_NUMBERS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


def resume_command(folder: Path, command: str = "train") -> str:
    program = f"python {sys.argv[0]}" if sys.argv[0].endswith(f"{command}.py") else f"orchestrator {command}"
    return f"{program} {shlex.quote(f'resume={folder}')}"


class Signals:
    """Within the block a signal raises KeyboardInterrupt. While `deferring`, it only makes a call of this return True.

    No signal is lost: a KeyboardInterrupt that leaves the block becomes Interrupted, with the signal's exit status, and
    so does a deferred signal that nothing has answered.
    """

    def __init__(self) -> None:
        self.number = 0
        self.deferring = False
        self._before: dict[int, Any] = {}

    def __enter__(self) -> "Signals":
        if threading.current_thread() is threading.main_thread():
            # Under nohup, SIGHUP is ignored on purpose.
            wanted = [n for n in _NUMBERS if n.name != "SIGHUP" or signal.getsignal(n) is not signal.SIG_IGN]
            self._before = {number: signal.signal(number, self._handle) for number in wanted}
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        for number, handler in self._before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if self.number and kind is None:
            raise Interrupted("Interrupted, after the run had finished.", self.number)
        if self.number and kind is KeyboardInterrupt:
            raise Interrupted("Interrupted.", self.number) from None

    def _handle(self, number: int, _: Any) -> None:
        first, again, self.number = not self.number, self.number == number == signal.SIGINT, number
        # A scheduler may send SIGTERM again, which must not break off the clean-up after the first.
        if again or (first and not self.deferring):
            raise KeyboardInterrupt

    def __call__(self) -> bool:
        return bool(self.number)

    def wait(self, seconds: float) -> None:
        """Sleep until a signal comes. Ctrl-C ends only this wait."""
        earlier, self.deferring, until = self.number, True, time.monotonic() + seconds
        while time.monotonic() < until and not self.number:
            time.sleep(0.1)
        if self.number == signal.SIGINT and not earlier:
            self.number = 0
