"""BatchNorm in training on padded blocks, with the statistics of each member's real rows in all its blocks."""

import torch
from torch import Tensor

from orchestrator.kernels.blocks import Blocks, pick, sum_by_owner


def batch_norm(
    x: Tensor,
    blocks: Blocks,
    running: tuple[Tensor, Tensor] | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
) -> Tensor:
    """`x` is blocks x R x C x ..., and the other tensors blocks x C. The `running` mean and variance are updated."""
    dtype, positions = x.dtype, tuple(range(3, x.dim()))
    x = x.to(torch.promote_types(dtype, torch.float32))
    rows = blocks.counts.index_select(0, blocks.owner).clamp(min=1).unsqueeze(1).to(x.dtype)

    def member_mean(values: Tensor) -> Tensor:
        by_row = values.mean(positions) if positions else values
        by_block = torch.where(blocks.real.unsqueeze(2), by_row, 0).sum(1)
        return pick(sum_by_owner(by_block, blocks.owner, len(blocks.counts)), blocks.owner) / rows

    def spread(per_channel: Tensor) -> Tensor:
        return per_channel.view(len(x), 1, -1, *[1] * len(positions))

    mean = member_mean(x)
    centred = x - spread(mean)
    variance = member_mean(centred * centred)
    if running is not None:
        with torch.no_grad():
            values = rows * x.shape[3:].numel()
            for kept, new in zip(running, (mean, variance * values / (values - 1))):
                kept.mul_(1 - momentum).add_(new.to(kept.dtype), alpha=momentum)
    scale = (variance + eps).rsqrt() if weight is None else (variance + eps).rsqrt() * weight
    return (centred * spread(scale) if bias is None else torch.addcmul(spread(bias), centred, spread(scale))).to(dtype)
