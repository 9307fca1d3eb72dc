"""The kernels of one replayed step, counted on the null device: `tests/nullcuda/run -m benchmarks.kernels [NAME ...]`.

Launches bound a small step on any card, so these counts stand in for times. Exits non-zero if a floor is missed.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from unittest import mock

import nullcuda
import torch

import orchestrator as orc
from benchmarks import mixtures
from benchmarks.training import ours
from benchmarks.workloads import WORKLOADS, Ours, Step, Workload, fed
from orchestrator.capture.replay.cuda import GraphMaker
from orchestrator.jobs import build
from orchestrator.jobs.config import Config, TrainConfig
from orchestrator.jobs.training import step as training
from orchestrator.jobs.training.batches import Order

_WARM_UP = 8  # steps


def kernels(step: Step) -> int:
    """Those that are put in the step's graphs, and the copies around them."""
    in_graphs, capture = 0, GraphMaker.capture

    def counted(*args: object) -> object:
        nonlocal in_graphs
        with nullcuda.counting() as counts:
            launch = capture(*args)
        in_graphs += counts["launches"]
        return launch

    with mock.patch.object(GraphMaker, "capture", counted):
        for _ in range(_WARM_UP):
            step()
    with nullcuda.counting() as counts:
        step()
    if counts["graph_launches"] != 1:
        raise AssertionError(f"the step is {counts['graph_launches']} graphs")
    return in_graphs + counts["launches"]


def _step(workload: Workload, compile: bool = False) -> Step:
    return ours(workload, "cuda", ExitStack(), recorded=True, compile=compile)


def _optimizer_alone(workload: Workload) -> Step:
    model = Ours(replace(workload, rows=2), execution="loop").cuda()
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    return fed(orc.capture(orc.optimizer(model, torch.optim.Adam).step), [()])


def _default_job(compile: bool) -> Step:
    """The command's own step, which picks its rows on the device."""
    config = Config(train=TrainConfig(compile=compile))
    data = build.data(config)
    model = build.model(config, data.facts).cuda()
    order = Order({0: data.train}, [(0, 0)], config.train.batch_size)
    step = training.Step(order, None, build.objective(config, data.facts), config.train, False, None)
    optimizer = build.optimizer_factory(config)(model, False)
    runner = training.InProcess(step, model, [optimizer], torch.device("cuda", 0), 0)
    return lambda: runner.take(0, 1)


# How to make each step, and the most kernels that we accept.
STEPS: dict[str, tuple[Callable[[], Step], int]] = {
    "tiny": (partial(_step, WORKLOADS["tiny"]), 12),
    "tiny-compiled": (partial(_step, WORKLOADS["tiny"], compile=True), 8),
    "job": (partial(_default_job, compile=False), 30),
    "job-compiled": (partial(_default_job, compile=True), 18),
    "routed": (partial(_step, WORKLOADS["routed"]), 30),
    "routed-normed": (partial(_step, WORKLOADS["routed-normed"]), 150),
    "points-optimizer": (partial(_optimizer_alone, WORKLOADS["points"]), 12),
    "moe": (lambda: mixtures.moe_contenders("cuda", mixtures.Sizes(64, 64, 32, 8, 128), ["recorded"])["recorded"], 40),
}


def main(names: list[str]) -> int:
    missed = []
    for name in names:
        make, most = STEPS[name]
        count = kernels(make())
        print(f"{name:<18}{count:>4} kernels (floor {most})", flush=True)
        missed += [name] * (count > most)
    print(f"Over the floor: {', '.join(missed)}." if missed else "Every floor holds.")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or list(STEPS)))
