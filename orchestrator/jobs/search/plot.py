"""search.png: the trials' scores against each option."""

import math
from pathlib import Path
from typing import Any

from orchestrator.files import whole_file
from orchestrator.jobs.search.space import Categorical, Interval, Space, brief
from orchestrator.jobs.search.state import Status

Row = dict[str, Any]  # of the leaderboard

_MOST_TICKS = 12
_ON_THE_SCALE = 0.9  # of the scores set the axis, so that a few very bad trials do not flatten the others
_STOPPED, _FINISHED, _OFF = "stopped early", "finished", "off the scale or diverged"
_STYLES = {_STOPPED: ("darkgrey", "o"), _FINISHED: ("tab:blue", "o"), _OFF: ("tab:red", "x")}


def draw(path: Path, space: Space, rows: list[Row], score: str) -> None:
    """`rows` are best first, and `score` names their score."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    lines = math.ceil(len(space) / 4)
    columns = math.ceil(len(space) / lines)
    with rc_context({"text.parse_math": False}):  # names and values come from the user
        figure = Figure(figsize=(max(6.4, 1.6 + 3.2 * columns), 0.7 + 3 * lines), layout="constrained")
        panels = figure.subplots(lines, columns, sharey=True, squeeze=False)
        for axes in panels.flat[len(space) :]:
            axes.set_visible(False)
        for axes, (key, values) in zip(panels.flat, space.items()):
            _scatter(axes, _x_axis(axes, key, values, rows), rows, score)
        figure.supylabel(score.replace("_", " "))
        figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
        with whole_file(path) as temporary:
            figure.savefig(temporary, format="png", dpi=100)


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
