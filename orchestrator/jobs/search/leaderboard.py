"""The trials in order: on the terminal as they train, in leaderboard.csv, and against each option in search.png."""

import csv
import math
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from orchestrator.base.files import whole_file
from orchestrator.jobs.search.halving import Halving
from orchestrator.jobs.search.space import Categorical, Interval, Space, brief, text
from orchestrator.jobs.search.state import Status, Trial, ranked
from orchestrator.tracking import console, plots

_SHOWN = 10
_REDRAW_SECONDS = 0.25
_PLAIN_SECONDS = 10.0  # between reports, where there is no terminal to redraw
Row = dict[str, Any]  # of the leaderboard

_MOST_TICKS = 12
_ON_THE_SCALE = 0.9  # of the scores set the axis, so that a few very bad trials do not flatten the others
_STOPPED, _FINISHED, _OFF = "stopped early", "finished", "off the scale or diverged"
_STYLES = {_STOPPED: ("darkgrey", "o"), _FINISHED: ("tab:blue", "o"), _OFF: ("tab:red", "x")}


class Leaderboard:
    def __init__(self, halving: Halving, folder: Path) -> None:
        self._halving, self._folder = halving, folder
        self._keys = list(halving.request.space)
        self._score = f"validation_{halving.scorer.name}"
        self._live = Live(console=Console(), auto_refresh=False, transient=True)
        self._terminal, self._shown = self._live.console.is_terminal, time.monotonic()

    def rows(self, picked: Sequence[Trial] = (), most: int | None = None) -> list[Row]:
        """Best first. `picked` is the ensemble, once it is known."""
        scorer, picks = self._halving.scorer, Counter(trial.number for trial in picked)
        rows = []
        for rank, trial in enumerate(ranked(self._halving.state.trials)[:most], 1):
            row: Row = {"rank": rank, "trial": trial.number}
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
            self._live.start()
            self._live.update(Group(Text(self._status()), console.as_table(header, cells)), refresh=True)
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
            _draw(self._folder / "search.png", self._halving.request.space, self.rows(), self._score)


def _cell(value: Any) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return "" if value is None else text(value)


def _draw(path: Path, space: Space, rows: list[Row], score: str) -> None:
    """`rows` are best first, and `score` names their score."""
    lines = math.ceil(len(space) / 4)
    columns = math.ceil(len(space) / lines)
    with plots.drawn_to(path, max(6.4, 1.6 + 3.2 * columns), 0.7 + 3 * lines) as figure:
        panels = figure.subplots(lines, columns, sharey=True, squeeze=False)
        for axes in panels.flat[len(space) :]:
            axes.set_visible(False)
        for axes, (key, values) in zip(panels.flat, space.items()):
            _scatter(axes, _x_axis(axes, key, values, rows), rows, score)
        figure.supylabel(score.replace("_", " "))
        figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)


def _scatter(axes: Any, places: list[float], rows: list[Row], score: str) -> None:
    scores = [row[score] for row in rows if row[score] is not None]
    best, edge = scores[0], scores[math.ceil(_ON_THE_SCALE * (len(scores) - 1))]
    low, high = sorted((best, edge))
    points: dict[str, list[tuple[float, float]]] = {kind: [] for kind in _STYLES}
    for place, row in zip(places, rows):
        if row[score] is not None and low <= row[score] <= high:
            points[_FINISHED if row["status"] == Status.FINISHED else _STOPPED].append((place, row[score]))
        elif row["status"] != Status.FAILED:
            points[_OFF].append((place, edge + 0.05 * ((edge - best) or edge)))
    for kind, (color, marker) in _STYLES.items():
        if points[kind]:
            axes.scatter(*zip(*points[kind]), s=18, color=color, marker=marker, label=kind)
    axes.scatter(places[0], best, s=140, color="tab:orange", marker="*", label="best")


def _x_axis(axes: Any, key: str, values: Categorical | Interval, rows: list[Row]) -> list[float]:
    """Set up the axis, and return each row's place on it."""
    axes.set_xlabel(key)
    listed = [values.low, values.high] if isinstance(values, Interval) else values.values
    many_numbers = len(listed) > _MOST_TICKS and all(type(value) in (int, float) for value in listed)
    if isinstance(values, Interval) or many_numbers:
        if values.log if isinstance(values, Interval) else 0 < 50 * min(listed) < max(listed):
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter("{x:g}")  # the usual labels are mathtext, which is turned off
            axes.xaxis.set_minor_formatter("{x:g}" if max(listed) < 10 * min(listed) else "")
            axes.tick_params("x", which="minor", labelrotation=45)
        return [row[key] for row in rows]
    ticks = range(0, len(listed), math.ceil(len(listed) / _MOST_TICKS))
    labels = [brief(listed[n])[:24] for n in ticks]
    axes.set_xticks(ticks, labels, rotation=20 if sum(map(len, labels)) > 24 else 0)
    axes.set_xlim(-0.5, len(listed) - 0.5)
    return [listed.index(row[key]) for row in rows]
