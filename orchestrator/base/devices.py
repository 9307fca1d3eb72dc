"""The one place where GPU devices are made, and what differs between kinds of device.

`torch.device("cuda")` means "whichever GPU is current". It is not equal to the device of any tensor, and some of
`torch.cuda` refuses it. So every device that this package passes around has an index.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch


def gpu(index: int | None = None) -> torch.device:
    """The GPU with this number, or else the current one."""
    return torch.device("cuda", torch.cuda.current_device() if index is None else index)


def device_of(*holders: torch.Tensor | torch.nn.Module) -> torch.device:
    """That of their first tensor which is not on the CPU, if there is one."""
    tensors = (t for one in holders for t in ([one] if torch.is_tensor(one) else (*one.parameters(), *one.buffers())))
    return next((tensor.device for tensor in tensors if not tensor.is_cpu), torch.device("cpu"))


def made_current(device: torch.device) -> AbstractContextManager[Any]:
    """Triton, CUDA events and graphs act on the current GPU, whichever one their tensors are on."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def widest_float(device: torch.device) -> torch.dtype:
    """For the few numbers that float32 would round badly, such as Adam's bias correction. Apple's MPS lacks float64."""
    return torch.float32 if device.type == "mps" else torch.float64


def autocast_on(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


@contextmanager
def in_modes(device: torch.device, grad: bool, autocast: torch.dtype | None) -> Iterator[None]:
    """For work that another process has asked for in these modes."""
    with torch.set_grad_enabled(grad), torch.autocast(device.type, autocast) if autocast else nullcontext():
        yield
