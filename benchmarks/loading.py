"""What `data.workers` gives a data set whose `__getitem__` waits for 5 ms: python -m benchmarks.loading"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import torch

from orchestrator.cli.main import main as command

_WAIT_SECONDS = 0.005


class Waiting(torch.utils.data.Dataset):
    def __init__(self, rows: int) -> None:
        self.x = torch.randn(rows, 16, generator=torch.Generator().manual_seed(0))

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        time.sleep(_WAIT_SECONDS)
        return self.x[index], int(self.x[index, :3].argmax())


def measure(workers: int, rows: int, epochs: int) -> tuple[float, float]:
    """Rows per second in the steps, and the seconds of the whole command, with its evaluations."""
    with tempfile.TemporaryDirectory() as folder:
        job = ["data._target_=benchmarks.loading.Waiting", f"data.rows={rows}", f"data.workers={workers}"]
        job += ["placement=local", "tracking.enabled=false", f"train.epochs={epochs}", f"output_dir={folder}"]
        began = time.perf_counter()
        if command(["train", *job]):
            raise SystemExit(1)
        seconds = time.perf_counter() - began
        return json.loads(Path(folder, "result.json").read_text())["samples_per_second"], seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2000)
    parser.add_argument("--epochs", type=int, default=3)
    given = parser.parse_args()
    measure(0, 20, 1)  # the imports
    found = {workers: measure(workers, given.rows, given.epochs) for workers in (0, 4)}
    print("| data.workers | rows/s | speed-up | whole command, s | speed-up |\n|---|---|---|---|---|")
    for workers, (speed, seconds) in found.items():
        print(
            f"| {workers} | {speed:.0f} | {speed / found[0][0]:.2f}x | {seconds:.1f} | {found[0][1] / seconds:.2f}x |"
        )


if __name__ == "__main__":
    main()
