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


def export_cuda_tensor(tensor: Tensor) -> tuple[Any, ...]:
    """What `torch.multiprocessing` would send of a CUDA tensor: a handle to its memory."""
    return reductions.reduce_tensor(tensor)[1]


def import_cuda_tensor(exported: tuple[Any, ...], device: torch.device) -> Tensor:
    """The handle has the GPU's number in the process that made it, and here the same GPU may have another."""
    arguments = inspect.signature(reductions.rebuild_cuda_tensor).bind(*exported).arguments
    return reductions.rebuild_cuda_tensor(**arguments | {"storage_device": device.index})
