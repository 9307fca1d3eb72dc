"""The pictures in a run folder."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from orchestrator.files import whole_file

_MOST_CURVES = 10


@contextmanager
def _axes(path: Path, title: str, x: str, y: str) -> Iterator[Any]:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context({"text.parse_math": False}):  # names come from users' data
        figure = Figure(figsize=(6.4, 4.2), layout="constrained")
        axes = figure.add_subplot(title=title, xlabel=x, ylabel=y)
        yield axes
        with whole_file(path) as temporary:
            figure.savefig(temporary, format="png", dpi=110)


def learning_curves(path: Path, curves: Mapping[str, Sequence[float]]) -> None:
    with _axes(path, "Learning curves", "epoch", "loss") as axes:
        for name, values in list(curves.items())[:_MOST_CURVES]:
            axes.plot(range(1, len(values) + 1), values, label=name, marker=".", markersize=3)
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.legend(fontsize="small")


def calibration(path: Path, claimed: Sequence[float], observed: Sequence[float], classes: bool) -> None:
    names = ("confidence", "accuracy") if classes else ("probability of the interval", "share of targets inside it")
    with _axes(path, "Calibration on the test rows", *names) as axes:
        axes.plot([0, 1], [0, 1], "--", color="grey")
        axes.plot(claimed, observed, marker="o")


def predicted_against_true(
    path: Path, true: Sequence[float], predicted: Sequence[float], classes: Sequence[str] | None
) -> None:
    with _axes(path, "Predicted against true, on the test rows", "true", "predicted") as axes:
        if classes is None:
            axes.axline((true[0], true[0]), slope=1, linestyle="--", color="grey")
            axes.scatter(true, predicted, s=10, alpha=0.6)
            return
        edges = [n - 0.5 for n in range(len(classes) + 1)]
        axes.figure.colorbar(axes.hist2d(true, predicted, [edges, edges], cmap="Blues")[3], label="rows")
        if len(classes) <= 30:
            short = [name[:16] for name in classes]
            axes.set_xticks(range(len(classes)), short, rotation=45)
            axes.set_yticks(range(len(classes)), short)


def comparison(path: Path, speeds: Mapping[str, float]) -> None:
    with _axes(path, "Throughput", "rows per second", "") as axes:
        axes.bar_label(axes.barh(list(speeds), list(speeds.values())), fmt="{:,.0f}", padding=3)
        axes.margins(x=0.15)
        axes.invert_yaxis()
