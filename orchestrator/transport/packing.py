"""Pickling a model or a job for another process, which may have another device or none."""

import io
import pickle
import pkgutil
import sys
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from importlib import import_module
from types import CodeType, ModuleType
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
        if type(value) is CodeType:  # cloudpickle drops the file's name, without which a traceback shows no line
            return _in_file, (value.co_filename, *self.dispatch_table[CodeType](value))
        return super().reducer_override(value)


def _in_file(name: str, make: Callable[..., CodeType], fields: tuple[Any, ...]) -> CodeType:
    return make(*fields).replace(co_filename=name)


class _ModelPickler(CodePickler):
    """Torch would put a tensor back on the GPU that it came from. Here the receiver chooses."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.device) and value.type not in ("cpu", "meta"):
            return _own_device, ()
        if isinstance(value, nn.Module) and nn.utils.parametrize.is_parametrized(value):
            # Torch refuses, as pickle cannot name a class that was made for one layer. Cloudpickle sends the class.
            return object.__new__, (type(value),), vars(value)
        if isinstance(value, Tensor) and not (value.is_cpu or value.is_meta or nn.parameter.is_lazy(value)):
            attributes = vars(value) if type(value) in (Tensor, nn.Parameter) else {}
            on_host = value.detach().cpu()
            return _on_own_device, (on_host, isinstance(value, nn.Parameter), value.requires_grad, attributes)
        return super().reducer_override(value)


class _NamingPickler(_ModelPickler):
    names: Mapping[int, Callable[[], Any]]

    def persistent_id(self, value: Any) -> Any:
        return self.names.get(id(value))


class _ResultPickler(_ModelPickler):
    """The script's classes go by name. A copy would replace their methods, by ones with a copy of its variables."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and value.__module__ == "__main__" and "<" not in value.__qualname__:
            return _of_script, (value.__qualname__, pack(value))
        return super().reducer_override(value)


def _of_script(name: str, packed: bytes) -> type:
    try:
        return pkgutil.resolve_name(f"__main__:{name}")
    except AttributeError:
        return pickle.loads(packed)


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, get: Callable[[], Any]) -> Any:
        return get()


def _own_device() -> torch.device:
    return _destination.get(torch.device("cpu"))


def _on_own_device(on_host: Tensor, is_parameter: bool, requires_grad: bool, attributes: dict[str, Any]) -> Tensor:
    moved = on_host.to(_own_device())
    tensor = nn.Parameter(moved, requires_grad) if is_parameter else moved.requires_grad_(requires_grad)
    vars(tensor).update(attributes)
    return tensor


def pack(value: Any, names: Mapping[int, Callable[[], Any]] | None = None) -> bytes:
    """A pickle of a model or a job, with the code of `__main__` in it. Parameters stay Parameters.

    `names` has, by id, objects that the receiver has too, each as a function that gets it there.
    """
    packed = io.BytesIO()
    pickler: Any = (_NamingPickler if names else _ModelPickler)(packed)
    pickler.names = names
    pickler.dump(value)
    return packed.getvalue()


def pack_result(value: Any) -> bytes:
    """For the script that has asked for it."""
    _ResultPickler(packed := io.BytesIO()).dump(value)
    return packed.getvalue()


def unpack(packed: bytes, device: torch.device) -> Any:
    """What `pack` was given. Whatever was on an accelerator there is on `device` here."""
    token = _destination.set(device)
    try:
        return _Unpickler(io.BytesIO(packed)).load()
    finally:
        _destination.reset(token)
