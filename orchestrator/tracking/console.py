"""The terminal: messages, and a progress bar."""

import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rich import progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from orchestrator.tracking.events import Event, Message, Progress

_PLAIN_SECONDS = 5.0  # between lines, where there is no terminal to redraw


def say(text: str) -> None:
    """Never as markup: names come from users' data."""
    print(text, flush=True)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    made = Table(*header, box=None)
    for row in rows:
        made.add_row(*map(Text, row))
    Console(width=200).print(made)


def counted(items: Iterable[Any], total: int) -> Iterator[Any]:
    yield from progress.track(items, "predict", total)


class Bar:
    def __init__(self) -> None:
        self._bar = progress.Progress(
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.description}"),
            auto_refresh=False,
        )
        self._task = self._bar.add_task("")
        self._printed, self._ended = -_PLAIN_SECONDS, False
        self._first: tuple[float, int] | None = None

    def __call__(self, event: Event) -> None:
        if isinstance(event, Message):
            say(event.text)
        elif isinstance(event, Progress):
            now = time.monotonic()
            began, first = self._first = self._first or (now, event.step)
            left = (
                round((event.steps - event.step) * (now - began) / (event.step - first)) if event.step > first else None
            )
            text = f"loss {event.loss:.4f}  {event.samples_per_second:,.0f} rows/s  "
            text += "" if left is None else f"{left // 3600}:{left // 60 % 60:02}:{left % 60:02} left"
            if self._bar.console.is_terminal:
                self._bar.update(self._task, completed=event.step, total=event.steps, description=text)
                self._bar.start()
                self._bar.refresh()
            elif not self._ended and (now - self._printed >= _PLAIN_SECONDS or event.step == event.steps):
                self._printed, self._ended = now, event.step == event.steps
                say(f"step {event.step}/{event.steps}  {text}")

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()
