"""The pictures in a run folder."""

import math
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from orchestrator.base.files import whole_file

STEP_PARTS = ("data", "members", "transfer", "head", "optimiser")
STEP_TITLE = "Parts of a step, ms"
_MOST_NAMED = 10  # curves, which is the number of colours
_MOST_DRAWN = 200
_MOST_COUNTED = 15  # classes, for which the cells have room for numbers


@contextmanager
def drawn_to(path: Path, width: float = 6.4, height: float = 4.2) -> Iterator[Any]:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context({"text.parse_math": False}):  # names come from users' data
        figure = Figure(figsize=(width, height), layout="constrained")
        yield figure
        with whole_file(path) as temporary:
            figure.savefig(temporary, format="png", dpi=110)


def learning_curves(
    path: Path, curves: Mapping[str, Sequence[float]], members: Sequence[Mapping[str, Any]] = ()
) -> None:
    """The whole model's losses, and beside them each part's validation loss, if parts are judged by themselves.

    `members` are as in result.json. An ensemble's losses are sums over its members, and are drawn as means.
    """
    whole = {name: values for name, values in curves.items() if ", " not in name}
    parts = {name.partition(", ")[2]: values for name, values in curves.items() if ", " in name}
    if members:
        ends = [member["ended_epoch"] for member in members if member["status"] == "diverged"]
        counts = [len(members) - sum(end <= n + 1 for end in ends) for n in range(len(curves["train"]))]
        whole = {name: [total / count for total, count in zip(values, counts)] for name, values in whole.items()}
        if parts:
            whole["validation"] = [_mean_at(n, parts.values()) for n in range(len(counts))]
    for member in members:
        name, options = f"member {member['member']}", member.get("options", {})
        if name in parts:
            notes = [f"{key} {value:g}" for key, value in options.items()]
            notes += [member["status"]] if member["status"] != "trained" else []
            parts[", ".join([name, *notes])] = parts.pop(name)
    with drawn_to(path, 12 if parts else 6.4) as figure:
        title = "Mean loss of the members that have not diverged" if members else "Learning curves"
        _draw_curves(figure.add_subplot(1, 1 + bool(parts), 1, title=title), whole)
        if parts:
            best_first = dict(sorted(parts.items(), key=lambda item: min(item[1])))
            _draw_curves(figure.add_subplot(1, 2, 2, title="Validation loss of each, best first"), best_first, True)


def _mean_at(epoch: int, curves: Iterable[Sequence[float]]) -> float:
    values = [curve[epoch] for curve in curves if epoch < len(curve)]
    return sum(values) / len(values) if values else math.nan


def _draw_curves(axes: Any, curves: Mapping[str, Sequence[float]], legend_beside: bool = False) -> None:
    """The first few have a colour and a name, and the rest are grey."""
    for n, (name, values) in enumerate(list(curves.items())[:_MOST_DRAWN]):
        style: dict[str, Any] = {"label": name[:48], "marker": ".", "markersize": 3}
        if n >= _MOST_NAMED:
            label = f"{len(curves) - n} more" if n == _MOST_NAMED else None
            style = {"label": label, "color": "lightgrey", "linewidth": 0.8, "zorder": 1}
        axes.plot(range(1, len(values) + 1), values, **style)
    finite = [value for values in curves.values() for value in values if math.isfinite(value)]
    if finite and 0 < 20 * min(finite) < max(finite):
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
    axes.set(xlabel="epoch", ylabel="loss")
    axes.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
    axes.legend(fontsize="small", **({"loc": "upper left", "bbox_to_anchor": (1, 1)} if legend_beside else {}))


def calibration(path: Path, claimed: Sequence[float], observed: Sequence[float], classes: bool) -> None:
    x, y = ("confidence", "accuracy") if classes else ("probability of the interval", "share of targets inside it")
    with drawn_to(path) as figure:
        axes = figure.add_subplot(title="Calibration on the test rows", xlabel=x, ylabel=y)
        axes.plot([0, 1], [0, 1], "--", color="grey")
        axes.plot(claimed, observed, marker="o")


def predicted_against_true(
    path: Path, true: Sequence[float], predicted: Sequence[float], classes: Sequence[str] | None
) -> None:
    with drawn_to(path) as figure:
        axes = figure.add_subplot(title="Predicted against true, on the test rows", xlabel="true", ylabel="predicted")
        if classes is None:
            axes.axline((true[0], true[0]), slope=1, linestyle="--", color="grey")
            axes.scatter(true, predicted, s=10, alpha=0.6)
            return
        edges = [n - 0.5 for n in range(len(classes) + 1)]
        counts, *_, image = axes.hist2d(true, predicted, [edges, edges], cmap="Blues")
        figure.colorbar(image, label="rows")
        for x, y in zip(*counts.nonzero()) if len(classes) <= _MOST_COUNTED else ():  # one row is too pale to see
            color = "white" if counts[x, y] > counts.max() / 2 else "black"
            axes.text(x, y, f"{counts[x, y]:.0f}", color=color, fontsize="x-small", ha="center", va="center")
        if len(classes) <= 30:
            short = [name[:16] for name in classes]
            axes.set_xticks(range(len(classes)), short, rotation=45)
            axes.set_yticks(range(len(classes)), short)


def compared_figures(runs: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    """The keys of result.json that a comparison shows beside the parts of a step, with their titles."""
    figures = {"samples_per_second": "Rows per second", "peak_memory_mb": "Peak memory, MB"}
    if any(run["gpu_utilisation"] is not None for run in runs):
        return figures | {"gpu_utilisation": "GPU busy, %", "peak_gpu_memory_mb": "Peak GPU memory, MB"}
    return figures | {"cpu_utilisation": "CPU, % of a core"}


def comparison(path: Path, runs: Sequence[Mapping[str, Any]], failed: Mapping[str, str]) -> None:
    """Each run's throughput, best first, and why: the parts of its step, its memory and its use of the hardware."""
    figures = compared_figures(runs)
    names = [f"{run['name']}\n({'recorded' if run['recorded'] else 'not recorded'})" for run in runs]
    with drawn_to(path, 11, 1.3 + 0.5 * (len(runs) + len(failed))) as figure:
        widths = [1.1, 3, *[1] * (len(figures) - 1)]
        speed, steps, *others = figure.subplots(1, len(widths), sharey=True, width_ratios=widths)
        for axes, (key, title) in zip([speed, *others], figures.items()):
            bars = axes.barh(range(len(runs)), [run[key] or 0 for run in runs], color="slategrey")
            axes.bar_label(bars, ["-" if run[key] is None else f"{run[key]:,.0f}" for run in runs], padding=3)
            axes.set_title(title, fontsize="medium")
            axes.set(xticks=[], xmargin=0.7)
        _draw_steps(steps, [run["step_ms"] for run in runs])
        for n, error in enumerate(failed.values(), len(runs)):
            speed.text(0, n, " failed", color="firebrick", va="center")
            steps.text(
                0,
                n,
                textwrap.fill(error, 66, max_lines=2, initial_indent=" ", subsequent_indent=" "),
                color="firebrick",
                va="center",
                fontsize="small",
            )
        speed.set_yticks(range(len(runs) + len(failed)), [*names, *failed])
        speed.set_ylim(len(runs) + len(failed) - 0.4, -0.6)
        figure.legend(loc="outside lower center", ncols=len(STEP_PARTS), frameon=False)


def _draw_steps(axes: Any, steps: Sequence[Mapping[str, float]]) -> None:
    """On one scale. A fast run's bar may be too short to read, so its largest part is also named."""
    ends = [0.0] * len(steps)
    for part in STEP_PARTS:
        spent = [step.get(part, 0) for step in steps]
        bars = axes.barh(range(len(steps)), spent, left=ends, label=part)
        ends = [end + own for end, own in zip(ends, spent)]
    largest = [max(step, key=step.__getitem__, default="") for step in steps]
    labels = [
        f"{end:.3g}: {step[part] / end:.0%} {part}" if end else "" for step, part, end in zip(steps, largest, ends)
    ]
    axes.bar_label(bars, labels, padding=3, fontsize="small")
    axes.set_title(STEP_TITLE, fontsize="medium")
    axes.set_xlim(0, 1.45 * max(ends) or 1)
