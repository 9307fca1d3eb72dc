"""Dividing rows among replicas by their measured speed."""

from dataclasses import dataclass

import numpy as np

_ADAPTATION = 0.5  # the weight of the latest call


@dataclass(frozen=True)
class WorkerShare:
    worker: int
    share: float
    rows: int
    compute_seconds: float
    transfer_seconds: float


class Shares:
    def __init__(self, speeds: dict[int, float]) -> None:
        self._shares = {worker: speed / sum(speeds.values()) for worker, speed in speeds.items()}
        self._planned = dict(self._shares)
        self._rows: dict[int, int] = {}
        self._compute: dict[int, float] = {}
        self._transfer: dict[int, float] = {}

    def divide(self, rows: int, fixed: bool = False) -> dict[int, int]:
        """Rows for each worker that gets some. Each gets at least one if it can, so that it stays measured.

        `fixed` shares are the plan's, as a recording needs the same shapes at every call.
        """
        self._adapt()
        by_worker = self._planned if fixed else self._shares
        workers = sorted(sorted(by_worker, key=lambda worker: -by_worker[worker])[: max(rows, 1)])
        shares = np.array([by_worker[worker] for worker in workers])
        sizes = np.maximum((shares / shares.sum() * rows).astype(int), min(rows, 1))
        while sizes.sum() > rows:
            sizes[sizes.argmax()] -= 1
        while sizes.sum() < rows:
            sizes[((sizes + 1) / shares).argmin()] += 1
        self._rows, self._compute, self._transfer = dict(zip(workers, sizes.tolist())), {}, {}
        return self._rows

    def measured(self, seconds: dict[int, tuple[float, float]]) -> None:
        """Add a forward's or backward's compute time and round trip, by worker, in the order of their answers."""
        waited = 0.0
        for worker, (compute, round_trip) in seconds.items():
            self._compute[worker] = self._compute.get(worker, 0.0) + compute
            self._transfer[worker] = self._transfer.get(worker, 0.0) + max(round_trip - max(compute, waited), 0.0)
            waited = round_trip

    def _adapt(self) -> None:
        speeds = {worker: self._rows[worker] / time for worker, time in self._compute.items() if self._rows.get(worker)}
        part = sum(self._shares[worker] for worker in speeds)
        for worker, speed in speeds.items():
            self._shares[worker] += _ADAPTATION * (part * speed / sum(speeds.values()) - self._shares[worker])

    def report(self) -> list[WorkerShare]:
        """The latest call."""
        total = sum(self._rows.values())
        return [
            WorkerShare(
                w,
                self._rows.get(w, 0) / total if total else share,
                self._rows.get(w, 0),
                self._compute.get(w, 0.0),
                self._transfer.get(w, 0.0),
            )
            for w, share in self._shares.items()
        ]
