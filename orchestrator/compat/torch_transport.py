"""The undocumented parts of torch that tensor transports need."""

import inspect
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.multiprocessing import reductions


def gloo_pair(store: Any, rank: int, ip: str, timeout: float) -> Any:
    """A gloo group of two that listens on `ip` alone.

    `init_process_group` would take the process's default group from the user, and listen wherever the host name points.
    """
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(hostname=ip)], timedelta(seconds=timeout)
    return gloo(store, rank, 2, options)


def nccl_pair(store: Any, rank: int, timeout: float) -> Any:
    """An NCCL group of two, apart from the default group."""
    nccl: Any = dist.ProcessGroupNCCL
    options = nccl.Options()
    options._timeout = timedelta(seconds=timeout)
    return nccl(store, rank, 2, options)


def export_cuda_tensor(tensor: Tensor) -> dict[str, Any]:
    """What `torch.multiprocessing` would send of a CUDA tensor: a handle to its memory.

    The caller keeps the tensor for as long as the other process reads it, so torch's count of that process's
    references is ended here. One that is still open at exit, as a killed worker's is, crashes torch's clean-up.
    """
    arguments = inspect.signature(reductions.rebuild_cuda_tensor).bind(*reductions.reduce_tensor(tensor)[1]).arguments
    torch.UntypedStorage._release_ipc_counter_cuda(arguments["ref_counter_handle"], arguments["ref_counter_offset"])
    return arguments | {"ref_counter_handle": b"/no-such-counter"}


def import_cuda_tensor(exported: dict[str, Any], device: torch.device) -> Tensor:
    """The handle has the GPU's number in the process that made it, and here the same GPU may have another."""
    return reductions.rebuild_cuda_tensor(**exported | {"storage_device": device.index})
