"""`python -m benchmarks [NAME ...]`. Exits non-zero if a floor is missed."""

import argparse
import json
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from benchmarks import inference, jobs, loops, memory, mixtures, peers, steps, training
from benchmarks.workloads import GPU_ONLY, WORKLOADS
from orchestrator.tracking import hardware

_OURS = ("compiled", "scan", "recorded", "eager")


def show(name: str, values: dict[str, Any]) -> None:
    print(
        f"{name:<22}",
        ", ".join(f"{k} {v:,.2f}" if isinstance(v, float) else f"{k} {v}" for k, v in values.items()),
        flush=True,
    )


def table(results: dict[str, Any]) -> None:
    """The training workloads, in Markdown."""
    rows = {name: result for name, result in results.items() if name in WORKLOADS}
    columns = list(dict.fromkeys(who for result in rows.values() for who in result["speed_up"] if who != "loop"))
    if rows:
        print(
            "| workload | loop, ms | floors |",
            " | ".join(columns),
            "| recording |\n" + "|---" * (len(columns) + 4) + "|",
        )
    for name, result in rows.items():
        cells = [f"{result['speed_up'][who]:.3g}" if who in result["speed_up"] else "" for who in columns]
        floors = ", ".join(f"{floor:g}" for floor in result["floors"].values())
        print(f"| `{name}` | {result['ms']['loop']:.1f} | {floors} |", " | ".join(cells), f"| {result['recording']} |")


def chart(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    rows = {name: result["speed_up"] for name, result in results.items() if name in WORKLOADS}
    figure = Figure(figsize=(8.5, 8), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="speed-up of a training step over the loop")
    axes.yaxis.update_units(list(rows))  # in the table's order
    for who, marker in zip([*_OURS, *peers.PEERS], "hdo*sD^vpPX<>8"):
        points = [(row[who], name) for name, row in rows.items() if who in row]
        if points:
            axes.scatter(
                *zip(*points),
                label=f"ours, {who}" if who in _OURS else who,
                marker=marker,
                s=90 if who in _OURS else 30,
            )
    ticks = [0.2, 0.5, 1, 2, 5, 10, 20, 50, 100]
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=5)
    figure.savefig(path, dpi=110)


def main() -> int:
    on_a_cpu = [name for name in WORKLOADS if name not in GPU_ONLY]
    others = {
        "table": jobs.table,
        "memory": memory.run,
        "auto": lambda: training.automatic(on_a_cpu),
        "routed-auto": training.routed_choice,
        "routed-scaling": training.routed_scaling,
        "steps": lambda: steps.run("cuda" if given.gpu else "cpu"),
        "mixtures": lambda: mixtures.run("cuda" if given.gpu else "cpu"),
        "loops": lambda: loops.run("cuda" if given.gpu else "cpu"),
        "moe": lambda: mixtures.moe("cuda") if given.gpu else {},
        "sweeps": lambda: import_module("benchmarks.sweeps").run(),
        "placed-seeds": steps.placed_seeds,
        "traffic": lambda: import_module("benchmarks.traffic").run(),
        "recipes": lambda: import_module("benchmarks.recipes").run(),
        "features": lambda: inference.features(given.iterations),
        "uneven": inference.uneven,
        "job": jobs.default_job,
        "tracking": jobs.tracking,
        "independent": jobs.independent,
    }
    parser = argparse.ArgumentParser("python -m benchmarks")
    parser.add_argument(
        "names", nargs="*", help=f"training, or any of: {', '.join([*WORKLOADS, *others])}; all by default"
    )
    parser.add_argument("--peers", nargs="*", default=list(peers.PEERS), choices=list(peers.PEERS))
    parser.add_argument(
        "--gpu", action="store_true", help="the one-process workloads on a GPU; needs only torch and NumPy"
    )
    parser.add_argument("--iterations", type=int, default=1000, help="for the latency of `features`")
    parser.add_argument("--output", type=Path, help="a folder for results.json and chart.png")
    given = parser.parse_args()
    if given.gpu and not torch.cuda.is_available():
        print("GPU benchmarks skipped: no GPU was found.")
        return 0
    names = given.names or (
        [n for n, w in WORKLOADS.items() if not w.placed] + ["steps", "loops", "moe"]
        if given.gpu
        else [*on_a_cpu, *others]
    )
    names = [own for name in names for own in (on_a_cpu if name == "training" else [name])]
    for name in set(names) - {*WORKLOADS, *others}:
        parser.error(f"unknown benchmark {name!r}")
    torch.set_flush_denormal(True)
    device = "cuda" if given.gpu else "cpu"
    results: dict[str, Any] = {"machine": hardware.description() | {"matmul GFLOP/s": training.matmul_rate(device)}}
    show("machine", results["machine"])
    missed = []
    for name in names:
        if name in others:
            results[name] = others[name]()
            for row, values in results[name].items():
                show(f"{name}: {row}", values)
                floor = {**steps.FLOORS, **loops.FLOORS, "moe": 1.0}.get(row, 0)
                stepped = name in ("steps", "placed-seeds", "loops", "moe")
                missed += [row] if stepped and values.get("recorded", values.get("eager", 0)) < floor else []
                missed += [row] if name == "sweeps" and values["orc.map"] < values["floor"] else []
                missed += [f"job ({row})"] if name == "job" and jobs.is_short(row, values) else []
                missed += [row] if name == "mixtures" and values.get("eager", 0) < mixtures.FLOORS.get(row, 0) else []
            continue
        results[name] = result = training.run(name, device, given.peers, with_ray=not given.gpu)
        show(name, {"loop ms": result["ms"]["loop"]} | {k: v for k, v in result["speed_up"].items() if k != "loop"})
        show(
            "  warm-up s",
            result["warm_up_seconds"] | {"(our GFLOP/s)": result["gflops"], "recording": result["recording"]},
        )
        missed += [f"{name} ({who})" for who, floor in result["floors"].items() if result["speed_up"][who] < floor]
    table(results)
    if given.output:
        given.output.mkdir(parents=True, exist_ok=True)
        (given.output / "results.json").write_text(json.dumps(results, indent=1))
        chart(results, given.output / "chart.png")
    print(f"Under the floor: {', '.join(missed)}." if missed else "No training workload is under its floor.")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
