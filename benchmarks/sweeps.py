"""`orc.map` beside a loop of runs on one thread, and beside Ray Tune. Each is timed as a whole process."""

import os
import sys
import tempfile
import time
from functools import partial

import torch
from torch import nn

import orchestrator as orc
from benchmarks.search import timed


def train(config: dict[str, float]) -> float:
    """A small job that Python limits, for about so many seconds of one core."""
    torch.manual_seed(int(config["seed"]))
    model, x = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 1)), torch.randn(64, 16)
    optimizer, end = torch.optim.Adam(model.parameters()), time.thread_time() + config["seconds"]
    while time.thread_time() < end:
        optimizer.zero_grad()
        (loss := nn.functional.mse_loss(model(x), x[:, :1].sin())).backward()
        optimizer.step()
    return loss.item()


def _in_a_loop(configs: list[dict[str, float]]) -> list[float]:
    torch.set_num_threads(1)
    return list(map(train, configs))


def _on_tune(configs: list[dict[str, float]]) -> list[float]:
    from orchestrator.cluster import runtime

    with runtime.session(None, cpus=len(os.sched_getaffinity(0)), dashboard=False):
        from ray import tune

        results = tune.Tuner(
            lambda given: {"loss": train(given["config"])},
            param_space={"config": tune.grid_search(configs)},
            tune_config=tune.TuneConfig(reuse_actors=True),
            run_config=tune.RunConfig(storage_path=os.path.abspath("tune"), verbose=0),
        ).fit()
        return [result.metrics["loss"] for result in results]


_WAYS = {
    "loop": _in_a_loop,
    "Ray Tune": _on_tune,
    "orc.map": partial(orc.map, train),
    "cpu_workers": partial(orc.map, train, placement="cpu_workers"),
}


def _timed(way: str, runs: int, seconds: float) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        return timed([sys.executable, "-m", "benchmarks.sweeps", way, str(runs), str(seconds)], folder)


def run() -> dict[str, dict[str, float]]:
    found = {}
    for peer, runs, each, floor in (("loop", 16, 10.0, 1.7), ("Ray Tune", 200, 0.1, 2.0)):
        (theirs, _), (ours, memory) = _timed(peer, runs, each), _timed("orc.map", runs, each)
        row = found[f"{runs} runs of {each:g} s"] = {f"{peer} s": theirs, "orc.map": theirs / ours, "floor": floor}
        row["with cpu_workers"] = theirs / _timed("cpu_workers", runs, each)[0]
    longer, more = _timed("orc.map", 10 * runs, each)
    row |= {"ten times as many: time": longer / ours, "memory": more / memory}
    return found


if __name__ == "__main__":
    way, runs, seconds = sys.argv[1:]
    results = _WAYS[way]([{"seed": seed, "seconds": float(seconds)} for seed in range(int(runs))])
    sys.exit(len(results) != int(runs))
