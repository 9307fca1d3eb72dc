"""The rules by which `execution="auto"` leaves members in the loop although they could fuse.

They are rules, not timings, so that a seeded run repeats. Those for a GPU come from whole steps in one CUDA graph on an
H200, where members that do not fuse run side by side on streams.
"""

from collections.abc import Sequence

import torch
from torch import nn

from orchestrator.members.signature import ModuleSignature
from orchestrator.watch import recording

_LARGE_MEMBER = 4_000_000  # parameters; from here on a member's own kernels fill the device
_FEWEST_LSTMS, _WIDEST_LSTM = 16, 16  # for batching the time steps' small products to beat oneDNN's kernel
# Bytes of a group's largest activation on a CPU. Beyond them it leaves the cache, where one member's would stay.
_CACHED, _CACHED_CHANNELS_LAST = 8 << 20, 24 << 20
_SMALL_ACTIVATION = 128 << 10  # of one member; below it the loop's calls cost more than any cache miss
_MUCH_SHARED = 0.2  # of a member's weights; computing with those once saves more than cache misses cost
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def against_stacking(signatures: Sequence[ModuleSignature]) -> str | None:
    """Why these look-alikes should not even be moved into a stack."""
    for layer in signatures[0].modules:
        if not isinstance(layer, nn.RNNBase):
            continue
        weight = next(layer.parameters())
        if id(weight) not in signatures[0].position:  # it is shared, and stays where it is
            continue
        if weight.is_cuda:
            return "has a recurrent layer, which cuDNN runs faster from its own flat weights"
        has_own_kernel = layer.mode == "LSTM" and not layer.proj_size and weight.dtype == torch.float32
        if has_own_kernel and (len(signatures) < _FEWEST_LSTMS or layer.hidden_size > _WIDEST_LSTM):
            return "has an LSTM, which torch's own kernel runs faster than batching would"
    return None


def against_vmap(template: ModuleSignature, width: int) -> str | None:
    """Why a group that is no chain should run in the loop for this call. `width` counts one member's parameters."""
    if width > _LARGE_MEMBER:
        return "is so large that batching would cost memory and save no time"
    if recording.capturing() and template.tensors and template.tensors[0].is_cuda:
        kernels = [layer.kernel_size for layer in template.modules if isinstance(layer, _CONVOLUTIONS)]
        if kernels and all(set(size) == {1} for size in kernels):
            return "has only pointwise convolutions, which run faster side by side in a CUDA graph than grouped"
    return None


def against_size(template: ModuleSignature, members: int, activation: float) -> str | None:
    """The same on a CPU, by `activation`: the bytes of one member's largest."""
    shared, own = (sum(tensor.numel() for tensor in tensors) for tensors in (template.shared, template.tensors))
    if shared > _MUCH_SHARED * (shared + own):
        return None
    limit = _CACHED_CHANNELS_LAST if any(isinstance(layer, nn.Conv2d) for layer in template.modules) else _CACHED
    if activation > _SMALL_ACTIVATION and members * activation >= limit:
        return "has activations so large that the whole group's would not fit in the processor's cache"
    return None
