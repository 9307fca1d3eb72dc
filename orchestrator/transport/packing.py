"""Pickling a model or a job for another process, which may have another device or none."""

import io
import pickle
import sys
from collections.abc import Mapping
from contextvars import ContextVar
from importlib import import_module
from types import ModuleType
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn

_destination: ContextVar[torch.device] = ContextVar("destination")


class CodePickler(cloudpickle.Pickler):
    """Cloudpickle, which takes the code of `__main__` along."""

    def reducer_override(self, value: Any) -> Any:
        # torch.ops and torch.backends.cudnn are modules of their own types, which cloudpickle would try to copy.
        if isinstance(value, ModuleType) and type(value) is not ModuleType and sys.modules.get(value.__name__) is value:
            return import_module, (value.__name__,)
        return super().reducer_override(value)


class _ModelPickler(CodePickler):
    """Torch would put a tensor back on the GPU that it came from. Here the receiver chooses."""

    reductions: Mapping[int, Any]

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self.reductions:
            return self.reductions[id(value)]
        if isinstance(value, torch.device) and value.type not in ("cpu", "meta"):
            return _own_device, ()
        if isinstance(value, Tensor) and not (value.is_cpu or value.is_meta or nn.parameter.is_lazy(value)):
            attributes = vars(value) if type(value) in (Tensor, nn.Parameter) else {}
            on_host = value.detach().cpu()
            return _on_own_device, (on_host, isinstance(value, nn.Parameter), value.requires_grad, attributes)
        return super().reducer_override(value)


def _own_device() -> torch.device:
    return _destination.get(torch.device("cpu"))


def _on_own_device(on_host: Tensor, is_parameter: bool, requires_grad: bool, attributes: dict[str, Any]) -> Tensor:
    moved = on_host.to(_own_device())
    tensor = nn.Parameter(moved, requires_grad) if is_parameter else moved.requires_grad_(requires_grad)
    vars(tensor).update(attributes)
    return tensor


def pack(value: Any, reductions: Mapping[int, Any] | None = None) -> bytes:
    """A pickle of a model or a job, with the code of `__main__` in it. Parameters stay Parameters.

    `reductions` has, by id, what to use in place of some objects' `__reduce__`.
    """
    packed = io.BytesIO()
    pickler = _ModelPickler(packed)
    pickler.reductions = reductions or {}
    pickler.dump(value)
    return packed.getvalue()


def unpack(packed: bytes, device: torch.device) -> Any:
    """What `pack` was given. Whatever was on an accelerator there is on `device` here."""
    token = _destination.set(device)
    try:
        return pickle.loads(packed)
    finally:
        _destination.reset(token)
