"""`python -m benchmarks.soak`: a long placed run whose actors are killed at random, beside an undisturbed one."""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from safetensors.torch import load_file

from benchmarks.jobs import TRAIN

_JOBS = {"branches": ["model.members=8"], "routed": ["model=routed", "data=rotated_digits"]}
_STEPS_PER_EPOCH = 23
_STALL_SECONDS = 600


def _step(folder: Path) -> int:
    with suppress(OSError, ValueError, IndexError), (folder / "metrics.jsonl").open("rb") as file:
        file.seek(max(0, file.seek(0, 2) - 8192))
        return json.loads(file.read().splitlines()[-1])["step"]
    return 0


def _actors(driver: psutil.Process) -> list[psutil.Process]:
    found = []
    for child in driver.children(recursive=True):
        with suppress(psutil.Error):
            found += [child] if " ".join(child.cmdline()).startswith(("ray::serve", "ray::Coordinator")) else []
    return found


def run(folder: Path, model: str, steps: int, kills: int) -> dict[str, object]:
    chance = random.Random(0)
    due = sorted(chance.sample(range(steps // 50, steps - steps // 50), kills))
    job = ["placement=cpu_workers", "placement.workers=2", *_JOBS[model], "tracking.dashboard=false"]
    job += [f"train.epochs={-(-steps // _STEPS_PER_EPOCH)}", f"train.restarts={2 * kills}", f"output_dir={folder}"]
    driver = psutil.Popen([*TRAIN, *job], cwd=folder.parent, stdout=subprocess.DEVNULL)
    samples, seen, moved, passed = [], 0, time.monotonic(), 0
    try:
        while driver.poll() is None:
            time.sleep(0.5)
            if (step := _step(folder)) != seen:
                seen, moved = step, time.monotonic()
                with suppress(psutil.Error):
                    if len(actors := _actors(driver)) == 3:
                        everyone = [driver, *actors]
                        samples.append(
                            (sum(p.memory_info().rss for p in everyone) >> 20, sum(p.num_fds() for p in everyone))
                        )
                        if due and step > max(due[0], passed):  # one fault at a time: wait until it has caught up
                            chance.choice(actors).kill()
                            due, passed = due[1:], step + 200
            elif time.monotonic() - moved > _STALL_SECONDS:
                raise TimeoutError(f"The run has stood at step {seen} for {_STALL_SECONDS} s.")
    finally:
        if driver.poll() is None:
            driver.terminate()
    result, fifth = json.loads((folder / "result.json").read_text()), max(1, len(samples) // 5)
    early, late = ([statistics.median(column) for column in zip(*part)] for part in (samples[:fifth], samples[-fifth:]))
    return {
        "steps": result["steps"],
        "kills": kills - len(due),
        "restarts": result["restarts"],
        "recorded": result["recorded"],
        "MB and descriptors, first fifth": early,
        "last fifth": late,
    }


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.soak")
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--model", choices=list(_JOBS), default="branches")
    given, weights, flat = parser.parse_args(), [], True
    with tempfile.TemporaryDirectory() as parent:
        for name, kills in (("disturbed", given.kills), ("undisturbed", 0)):
            found = run(Path(parent, name), given.model, given.steps, kills)
            print(name, found, flush=True)
            flat &= all(
                late <= 1.1 * early
                for early, late in zip(found["MB and descriptors, first fifth"], found["last fifth"])
            )
            weights.append(load_file(Path(parent, name, "model.safetensors")))
    same = all(torch.equal(weights[0][name], weights[1][name]) for name in weights[1])
    print(
        f"The weights are {'equal bit for bit' if same else 'DIFFERENT'}; memory and descriptors are "
        f"{'flat' if flat else 'GROWING'}."
    )
    return not (same and flat)


if __name__ == "__main__":
    sys.exit(main())
