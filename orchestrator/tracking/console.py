"""The terminal: messages, and a progress bar. rich is imported only when it has something to draw."""

import atexit
import io
import os
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any, TextIO, cast

from orchestrator.tracking.events import Event, Message, Progress

_PLAIN_SECONDS = 5.0  # between lines, where there is no terminal to redraw


def _write(stream: TextIO | None, text: str) -> None:
    """A reader that has gone, as after `| head` or a closed terminal, must not end a run."""
    if stream is None or stream.closed:
        return
    try:
        stream.write(text)
        stream.flush()
    except OSError:
        # All that is still written to it, by the user's code too, then goes nowhere.
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


@atexit.register
def _flush() -> None:
    """Python's own last flush would turn a closed stream into exit status 120."""
    for stream in (sys.stdout, sys.stderr):
        _write(stream, "")


class _Output(io.TextIOBase):
    """Standard output, for rich to write to."""

    def __init__(self) -> None:
        self._stream = sys.stdout

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return getattr(self._stream, "encoding", "utf-8")

    def isatty(self) -> bool:
        return self._stream is not None and not self._stream.closed and self._stream.isatty()

    def write(self, text: str) -> int:
        _write(self._stream, text)
        return len(text)


def _console(width: int | None = None) -> Any:
    from rich.console import Console

    return Console(file=cast(TextIO, _Output()), width=width)


def say(text: str) -> None:
    """Never as markup: names come from users' data."""
    _write(sys.stdout, f"{text}\n")


def as_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Any:
    from rich.table import Table
    from rich.text import Text

    made = Table(*header, box=None)
    for row in rows:
        made.add_row(*map(Text, row))
    return made


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    _console(200).print(as_table(header, rows))


def counted(items: Iterable[Any], total: int, what: str = "predict") -> Iterator[Any]:
    from rich import progress

    yield from progress.track(items, what, total, console=_console())


class Bar:
    def __init__(self, unit: str = "step") -> None:
        from rich import progress

        self._bar = progress.Progress(
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.description}"),
            auto_refresh=False,
            console=_console(),
        )
        self._task = self._bar.add_task("")
        self._unit, self._printed, self._shown = unit, -_PLAIN_SECONDS, -1
        self._first: tuple[float, int] | None = None

    def __call__(self, event: Event) -> None:
        if isinstance(event, Message):
            say(event.text)
        elif isinstance(event, Progress):
            self.show(event.step, event.steps, f"loss {event.loss:.4f}  {event.samples_per_second:,.0f} rows/s  ")

    def show(self, done: int, total: int, text: str) -> None:
        now = time.monotonic()
        began, first = self._first = self._first or (now, done)
        if done == self._shown:
            return
        if done > first:
            text += f"{timedelta(seconds=round((total - done) * (now - began) / (done - first)))} left"
        self._shown = done
        if self._bar.console.is_terminal:
            self._bar.update(self._task, completed=done, total=total, description=text)
            self._bar.start()
            self._bar.refresh()
        elif now - self._printed >= _PLAIN_SECONDS or done == total:
            self._printed = now
            say(f"{self._unit} {done}/{total}  {text}")

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()
