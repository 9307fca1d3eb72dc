"""The trials in order: on the terminal as they train, in leaderboard.csv, and plotted against each option."""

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
from orchestrator.jobs.search.halving import Halving
from orchestrator.jobs.search.space import Choice, Interval, brief, text
from orchestrator.jobs.search.state import Status, Trial, ranked
from orchestrator.tracking import console

_SHOWN = 10
_PLAIN_SECONDS = 10.0  # between reports, where there is no terminal to redraw
_MOST_TICKS = 12
_PLOTTED_SHARE = 0.9  # of the scores set the axis, so that a few very bad trials do not flatten the others


class Leaderboard:
    def __init__(self, halving: Halving, folder: Path) -> None:
        self._halving, self._folder = halving, folder
        self._keys = list(halving.request.space)
        self._score = f"validation_{halving.scorer.name}"
        self._live = Live(console=Console(), auto_refresh=False, transient=True)
        self._shown = time.monotonic()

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
        terminal = self._live.console.is_terminal
        if time.monotonic() - self._shown < (0.2 if terminal else _PLAIN_SECONDS):
            return
        self._shown = time.monotonic()
        header, cells = self._top((), _SHOWN if terminal else 3)
        if terminal:
            table = Table(*map(Text, header), box=None)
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
        self._plot()

    def _plot(self) -> None:
        from matplotlib import rc_context
        from matplotlib.figure import Figure

        space = self._halving.request.space
        if not space:
            return
        rows = self.rows()
        columns = min(len(space), 4)
        lines = math.ceil(len(space) / columns)
        with rc_context({"text.parse_math": False}):  # names and values come from the user
            figure = Figure(figsize=(1.6 + 3.2 * columns, 0.5 + 3 * lines), layout="constrained")
            panels = figure.subplots(lines, columns, sharey=True, squeeze=False)
            for axes in panels.flat[len(space) :]:
                axes.set_visible(False)
            for axes, (key, values) in zip(panels.flat, space.items()):
                self._panel(axes, key, values, rows)
            figure.supylabel(self._score.replace("_", " "))
            figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
            with whole_file(self._folder / "search.png") as path:
                figure.savefig(path, format="png", dpi=100)

    def _panel(self, axes: Any, key: str, values: Choice | Interval, rows: list[dict[str, Any]]) -> None:
        places = _x_axis(axes, key, values, rows)
        scores = [row[self._score] for row in rows if row[self._score] is not None]
        best, edge = scores[0], scores[math.ceil(_PLOTTED_SHARE * (len(scores) - 1))]
        low, high = sorted((best, edge))
        points: dict[str, list[tuple[float, float]]] = {
            "stopped early": [],
            "finished": [],
            "off the scale or diverged": [],
        }
        for place, row in zip(places, rows):
            if row[self._score] is not None and low <= row[self._score] <= high:
                kind = "finished" if row["status"] == Status.FINISHED else "stopped early"
                points[kind].append((place, row[self._score]))
            elif row["status"] != Status.FAILED:
                points["off the scale or diverged"].append((place, edge + 0.05 * (edge - best)))
        for (label, own), color, marker in zip(points.items(), ("darkgrey", "tab:blue", "tab:red"), "oox"):
            if own:
                axes.scatter(*zip(*own), s=18, color=color, marker=marker, label=label)
        axes.scatter(places[0], best, s=140, color="tab:orange", marker="*", label="best")


def _x_axis(axes: Any, key: str, values: Choice | Interval, rows: list[dict[str, Any]]) -> list[float]:
    """Set up the axis, and return each row's place on it."""
    axes.set_xlabel(key)
    if isinstance(values, Interval):
        axes.set_xscale("log" if values.log else "linear")
        axes.tick_params("x", which="minor", labelbottom=not values.log or values.high < 4 * values.low)
        return [row[key] for row in rows]
    listed = values.values
    if len(listed) > _MOST_TICKS and all(type(value) in (int, float) for value in listed):
        axes.set_xscale("log" if 0 < 50 * min(listed) < max(listed) else "linear")
        return [row[key] for row in rows]
    places = range(0, len(listed), math.ceil(len(listed) / _MOST_TICKS))
    labels = [brief(listed[n])[:24] for n in places]
    axes.set_xticks(places, labels, rotation=30 if sum(map(len, labels)) > 30 else 0)
    axes.set_xlim(-0.5, len(listed) - 0.5)
    return [listed.index(row[key]) for row in rows]


def _cell(value: Any) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return "" if value is None else text(value)
