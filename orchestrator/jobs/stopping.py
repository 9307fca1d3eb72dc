"""Early stopping and divergence, for each part of a model that learns by itself."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

_DIVERGED = 1000  # times the loss before training (or 1, if that is more)


def _weights(module: nn.Module) -> dict[str, Tensor]:
    return {name: value.detach().to("cpu", copy=True) for name, value in module.state_dict().items()}


class Stopping:
    """`parts` are the members if they share nothing, else the whole model alone."""

    def __init__(self, parts: Sequence[nn.Module], patience: int | None, may_set_aside: bool) -> None:
        self._parts, self._patience = parts, patience
        # "weights" are a part's best so far, or its first: what it goes back to when it stops or diverges.
        self.records: list[dict[str, Any]] = [
            {
                "status": "training",
                "epoch": None,
                "best": math.inf,
                "best_epoch": None,
                "first": None,
                "weights": _weights(part) if patience or may_set_aside else None,
            }
            for part in parts
        ]

    def having(self, status: str) -> list[int]:
        return [n for n, record in enumerate(self.records) if record["status"] == status]

    def hold_still(self) -> None:
        """Call after `model.train()`. No gradient means no step: no momentum and no weight decay."""
        for part, record in zip(self._parts, self.records):
            if record["status"] != "training":
                part.eval().requires_grad_(False)

    def start_from(self, losses: Sequence[float]) -> None:
        for record, loss in zip(self.records, losses):
            record["first"] = loss

    def judge(self, epoch: int, training: Sequence[float | None], validation: Sequence[float | None]) -> list[int]:
        """Take an epoch's losses (None where a part had no row), and return the parts that end here."""
        ended = []
        for n in self.having("training"):
            record, loss, score = self.records[n], training[n], validation[n]
            limit = _DIVERGED * max(1.0, abs(record["first"] or 0))
            if (loss is not None and not loss <= limit) or (score is not None and math.isnan(score)):
                record["status"] = "diverged"
            elif self._patience is None or score is None:
                continue
            elif score < record["best"]:
                record |= {"best": score, "best_epoch": epoch, "weights": _weights(self._parts[n])}
            elif epoch - (record["best_epoch"] or 0) >= self._patience:
                record["status"] = "stopped"
            if record["status"] != "training":
                record["epoch"] = epoch
                ended.append(n)
                self._restore(n)
        return ended

    def restore_best(self) -> None:
        for n in self.having("training"):
            if self.records[n]["best_epoch"] is not None:
                self._restore(n)

    def _restore(self, n: int) -> None:
        if self.records[n]["weights"] is not None:
            self._parts[n].load_state_dict(self.records[n]["weights"])
