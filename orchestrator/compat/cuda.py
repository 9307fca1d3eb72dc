"""The private parts of torch.cuda that a recording needs, to own the memory of its graphs and to see waits."""

import warnings
from collections.abc import Callable
from typing import Any

import torch

from orchestrator.compat.lookup import private

# cuBLAS keeps a workspace for each stream, and a graph keeps its address. Torch frees a stream's workspace when any
# graph of that stream is dropped. So each capture starts and ends without any, and has its own in its own pool.
clear_cublas_workspaces = private("torch._C:_cuda_clearCublasWorkspaces")
_end_allocating_to_pool = private("torch._C:_cuda_endAllocateToPool")
_release_pool = private("torch._C:_cuda_releasePool")
_apply = private("torch._C:TensorBase.apply_")
_ONE_ELEMENT = torch.zeros(1, device="cpu")


def abandon_pool(device: torch.device, pool: Any) -> None:
    """After a failed capture the allocator may believe that it is still under way, and then never frees memory."""
    try:
        _end_allocating_to_pool(device.index, pool)
    except RuntimeError:  # this torch has seen to it
        return
    _release_pool(device.index, pool)


def run_watching_for_waits(operator: Callable[[], Any]) -> tuple[Any, bool]:
    """The result of calling an operator, and whether it waited for the GPU.

    Torch warns of a wait from C++, and holds such warnings back until the outermost call into its Python bindings
    returns, which under a dispatch mode is too late. `Tensor.apply_` is a binding that calls back into Python, so
    the operator is run inside one, and its warnings come when that returns.
    """
    results = []

    def run(element: float) -> float:
        results.append(operator())
        return element

    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            _apply(_ONE_ELEMENT, run)
        finally:
            torch.cuda.set_sync_debug_mode(before)
    assert caught is not None
    for other in (warning for warning in caught if "ynchroniz" not in str(warning.message)):
        warnings.warn_explicit(other.message, other.category, other.filename, other.lineno)
    return results[0], any("called a synchronizing" in str(warning.message) for warning in caught)
