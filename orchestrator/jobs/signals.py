"""Ctrl-C and SIGTERM: at once before training has begun, and after the current step once it has."""

import signal
import threading
from typing import Any

from orchestrator.errors import OrchestratorError


class Interrupted(OrchestratorError):
    def __init__(self, message: str, number: int) -> None:
        super().__init__(message)
        self.exit_code = 128 + number


class Signals:
    def __init__(self) -> None:
        self.number = 0
        self.deferring = False
        self._before: dict[int, Any] = {}

    def __enter__(self) -> "Signals":
        if threading.current_thread() is threading.main_thread():
            self._before = {number: signal.signal(number, self._handle) for number in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *_: Any) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def _handle(self, number: int, _: Any) -> None:
        again, self.number = self.number == number == signal.SIGINT, number
        if again or not self.deferring:
            raise KeyboardInterrupt

    def __call__(self) -> bool:
        return bool(self.number)
