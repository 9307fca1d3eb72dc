"""The trials in order: on the terminal as they train, and in leaderboard.csv."""

import csv
import math
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from orchestrator.files import whole_file
from orchestrator.jobs.search import plot
from orchestrator.jobs.search.halving import Halving
from orchestrator.jobs.search.space import brief, text
from orchestrator.jobs.search.state import Trial, ranked
from orchestrator.tracking import console

_SHOWN = 10
_REDRAW_SECONDS = 0.25
_PLAIN_SECONDS = 10.0  # between reports, where there is no terminal to redraw


class Leaderboard:
    def __init__(self, halving: Halving, folder: Path) -> None:
        self._halving, self._folder = halving, folder
        self._keys = list(halving.request.space)
        self._score = f"validation_{halving.scorer.name}"
        self._live = Live(console=Console(), auto_refresh=False, transient=True)
        self._terminal, self._shown = self._live.console.is_terminal, time.monotonic()

    def rows(self, picked: Sequence[Trial] = (), most: int | None = None) -> list[dict[str, Any]]:
        """Best first. `picked` is the ensemble, once it is known."""
        scorer, picks = self._halving.scorer, Counter(trial.number for trial in picked)
        rows = []
        for rank, trial in enumerate(ranked(self._halving.state.trials)[:most], 1):
            row: dict[str, Any] = {"rank": rank, "trial": trial.number}
            row[self._score] = scorer.score(trial.loss) if math.isfinite(trial.loss) else None
            if scorer.objective.name == "cross_entropy":
                row["validation_accuracy"] = trial.accuracy
            row |= {"status": str(trial.status), "epochs": trial.epochs}
            row["best_epoch"] = " ".join(map(str, trial.best_epochs))
            row["ensemble_weight"] = picks[trial.number] / len(picked) if picked else None
            rows.append(row | trial.options | {"parameters": trial.parameters, "error": trial.error})
        return rows

    def write(self, picked: Sequence[Trial] = ()) -> None:
        rows = self.rows(picked)
        with whole_file(self._folder / "leaderboard.csv") as path, path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([list(rows[0]), *(map(_cell, row.values()) for row in rows)])

    def _top(self, picked: Sequence[Trial], most: int) -> tuple[list[str], list[list[str]]]:
        rows = [row for row in self.rows(picked, most) if row[self._score] is not None]
        names = ["trial", self._score, "status", "epochs", *["ensemble_weight"] * bool(picked), *self._keys]
        cells = [[f"{row[name]:.5g}" if name == self._score else brief(row[name]) for name in names] for row in rows]
        return [name.rpartition(".")[2].removeprefix("ensemble_") for name in names], cells

    def show(self) -> None:
        """Redraw the best trials on a terminal. Elsewhere, print them now and then."""
        terminal = self._terminal
        if time.monotonic() - self._shown < (_REDRAW_SECONDS if terminal else _PLAIN_SECONDS):
            return
        self._shown = time.monotonic()
        header, cells = self._top((), _SHOWN if terminal else 3)
        if terminal:
            table = Table(*header, box=None)
            for row in cells:
                table.add_row(*map(Text, row))
            self._live.start()
            self._live.update(Group(Text(self._status()), table), refresh=True)
        else:
            console.say(self._status())
            if cells:
                console.table(header, cells)

    def _status(self) -> str:
        halving, state = self._halving, self._halving.state
        wave = f"Trials {state.wave_start}-{len(state.trials) - 1} of {halving.request.search.trials}"
        if not state.running():
            return f"{wave}: done."
        goal = f"to epoch {halving.rungs[state.rung]} of {halving.rungs[-1]}"
        return f"{wave}: {len(state.running())} are training {goal} ({halving.rung_progress():.0%})."

    def close(self) -> None:
        self._live.stop()

    def finish(self, picked: Sequence[Trial]) -> None:
        self.write(picked)
        console.table(*self._top(picked, _SHOWN))
        if self._keys:
            plot.draw(self._folder / "search.png", self._halving.request.space, self.rows(), self._score)


def _cell(value: Any) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return "" if value is None else text(value)
