"""Dropout masks for a group."""

import torch
from torch import Tensor

from orchestrator.base import trees
from orchestrator.members.stand_in import Rates
from orchestrator.watch import recording

_LEVELS = 1 << 16


def mask_for(x: Tensor, rate: float | Rates, index: Tensor | None, draws: Tensor | None = None) -> Tensor:
    """What dropout multiplies by. `x` has the rows `index` of the stack (None for all) on axis 0.

    `draws` are uniform numbers to use, for a caller under vmap.
    """
    # On a CPU the generator costs more than a small member's products, so each draw serves four elements. The rate is
    # then a multiple of 1 / 65536, which is close enough except near 0 and 1.
    values = rate.values if isinstance(rate, Rates) else [rate]
    coarse = draws is None and x.is_cpu and all(p == 0 or 0.01 <= p <= 0.99 for p in values)
    dtype = torch.promote_types(x.dtype, torch.float32)
    if isinstance(rate, Rates):
        table = _table(rate, x.device, dtype, coarse)
        threshold, scale = (table if index is None else table[index]).view(-1, *[1] * (x.dim() - 1), 2).unbind(-1)
    else:
        threshold, scale = _threshold_and_scale(rate, coarse)  # type: ignore[assignment]
    if coarse:
        bits = torch.empty(-(-x.numel() // 4), dtype=torch.int64, device="cpu").random_(-(2**63), None)
        draws = bits.view(torch.int16)[: x.numel()].view(x.shape).to(dtype)
    elif draws is None:
        draws = torch.empty(x.shape, dtype=dtype, device=x.device).uniform_()
    return draws.ge_(threshold).mul_(scale).to(x.dtype)


def mask_from(kept: Tensor, rate: float | Rates, dtype: torch.dtype) -> Tensor:
    """What dropout multiplied by, given which elements it kept. Axis 0 has all the rows of the stack."""
    if isinstance(rate, Rates):
        return kept * trees.by_row(_table(rate, kept.device, dtype, False)[:, 1], kept)
    return kept.to(dtype) * _threshold_and_scale(rate, False)[1]


def _threshold_and_scale(rate: float, coarse: bool) -> tuple[float, float]:
    """An element is kept if its draw is at least the threshold."""
    return round(rate * _LEVELS) - _LEVELS // 2 if coarse else rate, 1 / (1 - rate) if rate < 1 else 0.0


def _table(rates: Rates, device: torch.device, dtype: torch.dtype, coarse: bool) -> Tensor:
    if (device, dtype, coarse) not in rates.tables:
        with recording.paused(), torch.inference_mode(False):
            pairs = [_threshold_and_scale(rate, coarse) for rate in rates.values]
            rates.tables[device, dtype, coarse] = torch.tensor(pairs, dtype=dtype, device="cpu").to(device)
    return rates.tables[device, dtype, coarse]
