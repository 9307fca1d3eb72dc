"""The real commands, with data, progress bar and tracking."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

TRAIN = [sys.executable, str(Path(__file__).parents[1] / "scripts" / "train.py")]
FLOORS = {"local": 22, "fractional": 9}  # of the default job's training phase, over `baseline`'s


def train(folder: str, *overrides: str, watch: bool = False) -> dict[str, Any]:
    """`watch` samples memory often enough for "peak", which unlike the run's own figure covers reading the data."""
    import psutil

    output, began, peak = Path(tempfile.mkdtemp(dir=folder)), time.perf_counter(), 0
    with psutil.Popen([*TRAIN, f"output_dir={output}", *overrides], cwd=folder, stdout=subprocess.DEVNULL) as command:
        while command.poll() is None and time.perf_counter() - began < 3600:
            peak = max(peak, command.memory_info().rss)
            time.sleep(0.02 if watch else 0.05)
        if command.poll() != 0:
            with suppress(psutil.NoSuchProcess):
                command.kill()
            raise RuntimeError(f"train {' '.join(overrides)} failed or took over an hour.")
    lines = [json.loads(line)["values"] for line in (output / "metrics.jsonl").read_text().splitlines()]
    data = [line["step_ms/data"] / line["step_ms/total"] for line in lines if "step_ms/total" in line]
    extra = {"seconds": time.perf_counter() - began, "data_share": statistics.median(data), "peak": peak / 2**20}
    return json.loads((output / "result.json").read_text()) | extra


def _medians(runs: dict[str, list[str]], rounds: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        found = [{name: train(folder, *run)["samples_per_second"] for name, run in runs.items()} for _ in range(rounds)]
    return {name: statistics.median(one[name] for one in found) for name in runs}


def _in_an_empty_folder(*overrides: str) -> dict[str, Any]:
    """So MLflow's database is new too."""
    with tempfile.TemporaryDirectory() as folder:
        return train(folder, *overrides)


def default_job(rounds: int = 3) -> dict[str, Any]:
    """The whole command from start to end, and its training phase with evaluation and warm-up."""
    names = ("baseline", *FLOORS)
    runs = [{name: _in_an_empty_folder(f"placement={name}") for name in names} for _ in range(rounds)]
    found = {
        name: {
            "seconds": statistics.median(run[name]["seconds"] for run in runs),
            "rows/s": statistics.median(run[name]["samples_per_second"] for run in runs),
        }
        for name in names
    }
    for own in found.values():
        own["speed-up of the command"] = found["baseline"]["seconds"] / own["seconds"]
        own["speed-up of training"] = own["rows/s"] / found["baseline"]["rows/s"]
    for name, argument in (("--help", "--help"), ("config error", "placment=local")):
        began = time.perf_counter()
        subprocess.run([*TRAIN, argument], capture_output=True, timeout=60, check=False)
        found[name] = {"seconds": time.perf_counter() - began}
    return found


def is_short(name: str, values: dict[str, float]) -> bool:
    return name in FLOORS and values["speed-up of training"] < FLOORS[name]


def tracking(rounds: int = 5) -> dict[str, Any]:
    job = ["placement=local", "train.epochs=200"]  # long enough for MLflow to be written to during training
    speeds = _medians({"on": job, "off": [*job, "tracking.enabled=false"]}, rounds)
    return {"rows/s": speeds | {"cost %": 100 * (1 - speeds["on"] / speeds["off"])}}


def independent(rounds: int = 3) -> dict[str, Any]:
    job = ["placement=cpu_workers", "model=ensemble", "model.members=32", "train.epochs=60"]
    speeds = _medians({"coupled": job, "independent": [*job, "train.independent=true"]}, rounds)
    return {"rows/s": speeds | {"gain": speeds["independent"] / speeds["coupled"]}}


def table() -> dict[str, Any]:
    """One epoch on a CSV of 50 columns."""
    import pandas as pd

    found = {}
    with tempfile.TemporaryDirectory() as folder:
        values = np.random.default_rng(0).normal(size=(100_000, 49)).round(4)
        frame = pd.DataFrame(values).add_prefix("x").assign(y=values[:, :5].sum(1).round(4))
        header, body = frame.to_csv(index=False).split("\n", 1)
        for copies in (1, 10):
            Path(folder, "t.csv").write_text(f"{header}\n{body * copies}")
            job = "model=ensemble data=table data.path=t.csv data.target=y train.epochs=1 placement=local"
            result = train(folder, *job.split(), watch=True)
            found[f"{copies * len(frame):,} rows"] = {
                "seconds": result["seconds"],
                "peak MB": result["peak"],
                "data %": 100 * result["data_share"],
            }
    return found
