"""The one comparison of a shortcut's result with the result that it stands for."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from orchestrator.base import trees
from orchestrator.watch import recording

Outcome = Mapping[str, Tensor | None]  # by names such as "output 0" and "gradient of weight"

# Relative to the largest value compared.
_TOLERANCES = {torch.float64: 1e-7, torch.float32: 1e-4, torch.bfloat16: 0.25, torch.float16: 0.1}
# Kernels that add with atomics round differently in each run. A result may differ from the operators' by this many
# times their difference from themselves, or by this many units of rounding, whichever is more.
_NOISE_MARGIN, _ROUNDING_MARGIN = 8, 8
_NUDGE, _LARGEST_NUDGE = 128, 2**-6


def difference(ours: Outcome, theirs: Outcome, scale: float | None = None) -> str | None:
    """The name of the first tensor that differs by more than rounding, relative to `scale` or else to its own size.

    A gradient that should be zero is all rounding, so gradients are judged by the largest of them.
    """
    present = {name: tensor for name, tensor in theirs.items() if tensor is not None}
    dtype = _coarsest(list(present.values()))
    largest_gradient = largest([tensor for name, tensor in present.items() if name.startswith("gradient")])
    for name in (*ours, *theirs):
        own_scale = scale or (largest_gradient if name.startswith("gradient") else None)
        if not agree(ours.get(name), theirs.get(name), dtype, own_scale):
            return name
    return None


def agree(ours: Tensor | None, theirs: Tensor | None, dtype: torch.dtype, scale: float | None = None) -> bool:
    if ours is None or theirs is None:
        return ours is theirs
    if ours.shape != theirs.shape or ours.dtype != theirs.dtype:
        return False
    ours, theirs = ours.to_dense(), theirs.to_dense()
    if not (ours.is_floating_point() or ours.is_complex()):
        return torch.equal(ours, theirs)
    slack = _TOLERANCES.get(dtype, 1e-2) * (largest([theirs]) if scale is None else scale)
    return torch.allclose(ours, theirs, rtol=0, atol=slack + 1e-12, equal_nan=True)


def within_noise(found: Tensor, expected: Tensor, again: Tensor, eps: float = 0.0, loose: bool = False) -> bool:
    """`expected` and `again` are from two runs of the same operators. `eps` is that of a coarser dtype on the way.

    `loose` is for a result of other operators than theirs, which must have half of its digits right.
    """
    if not (expected.is_floating_point() or expected.is_complex()):
        return int((found != expected).sum()) <= _NOISE_MARGIN * int((again != expected).sum())
    finite = expected.isfinite()
    if not torch.equal(found.isfinite(), finite):
        return False

    def size(tensor: Tensor) -> float:
        return math.sqrt(tensor[finite].abs().double().square().sum())

    eps = max(eps, torch.finfo(expected.dtype).eps)
    rounding = max(eps, loose * math.sqrt(eps) / _ROUNDING_MARGIN) * size(expected)
    noise = size((again - expected).nan_to_num(0, 0, 0))
    return size(found - expected) <= max(_NOISE_MARGIN * noise, _ROUNDING_MARGIN * rounding)


def nudge_(tensor: Tensor, noise: torch.Generator, eps: float = 0.0) -> Tensor:
    """Move it by some units of rounding, to see how far those move a result. Towards zero, so that bounds hold."""
    if not tensor.is_floating_point():
        return tensor
    size = min(_NUDGE * max(eps, torch.finfo(tensor.dtype).eps), _LARGEST_NUDGE)
    return tensor.mul_(
        (1 - size * torch.rand(tensor.shape, generator=noise, dtype=torch.float64, device="cpu")).to(tensor)
    )


def same_bits(one: Tensor, other: Tensor) -> bool:
    alike = (one.shape, one.dtype, one.device) == (other.shape, other.dtype, other.device)
    return alike and torch.equal(_words(one), _words(other))


def _words(tensor: Tensor) -> Tensor:
    flat = tensor.detach().resolve_conj().resolve_neg().reshape(-1)
    flat = flat.clone(memory_format=torch.contiguous_format) if flat.stride() != (1,) else flat
    return flat.view(torch.int32 if flat.itemsize % 4 == 0 else torch.uint8)


def on_host(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)


def largest(tensors: Sequence[Tensor | None]) -> float:
    dense = (tensor.detach().to_dense() for tensor in tensors if tensor is not None and tensor.numel())
    return max((tensor.abs().nan_to_num(0, 0, 0).max().item() for tensor in dense), default=0.0)


def _coarsest(tensors: Sequence[Tensor]) -> torch.dtype:
    """The least precise dtype in a computation on `tensors`."""
    floats = [tensor for tensor in tensors if tensor.is_floating_point()]
    dtypes = [tensor.dtype for tensor in floats]
    dtypes += [torch.get_autocast_dtype(t.device.type) for t in floats if torch.is_autocast_enabled(t.device.type)]
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float32)


def copies(tree: Any, cast: Callable[[Tensor], Tensor] = Tensor.detach) -> tuple[Any, list[Tensor]]:
    """A copy that may be edited in place, and the leaves that its gradients reach."""
    leaves: list[Tensor] = []

    def copy(tensor: Tensor) -> Tensor:
        leaf = cast(tensor.clone() if tensor.is_inference() else tensor.detach())
        leaves.append(leaf.requires_grad_(tensor.requires_grad))
        return leaf.clone()

    return trees.map_once(copy, tree), leaves


def gradients(outputs: Sequence[Tensor], leaves: Sequence[Tensor]) -> list[Tensor | None]:
    """For a loss that weighs each element of the outputs at random, and in the same way at each call."""
    used = [output for output in outputs if output.requires_grad]
    wanted = [leaf for leaf in leaves if leaf.requires_grad]
    if not used or not wanted:
        return [None] * len(leaves)
    with recording.paused():
        generator = torch.Generator().manual_seed(0)
        seeds = [torch.randn(output.shape, generator=generator, device="cpu").to(output) for output in used]
    # Given edges and no tensors, a mode is not asked. So it stays on for the Python that the backward runs.
    ends = [[get_gradient_edge(tensor) for tensor in side] for side in (used, wanted)]
    found = iter(torch.autograd.grad(ends[0], ends[1], seeds, allow_unused=True))
    return [next(found) if leaf.requires_grad else None for leaf in leaves]


def outcome(outputs: Sequence[Tensor], leaves: Mapping[str, Tensor]) -> dict[str, Tensor | None]:
    """The outputs, and the gradients that they give the named tensors."""
    found: dict[str, Tensor | None] = {f"output {n}": output for n, output in enumerate(outputs)}
    grads = gradients(outputs, list(leaves.values()))
    return found | {f"gradient of {name}": grad for name, grad in zip(leaves, grads)}
