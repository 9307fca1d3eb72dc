"""A message as one run of bytes: a pickle, with the tensors' memory beside it instead of inside it."""

import ctypes
import io
import pickle
import struct
import sys
from importlib import import_module
from types import ModuleType
from typing import Any, Protocol

import cloudpickle
import numpy as np
import torch
from torch import Tensor

_ALIGNMENT = 64
_DTYPE_NAMES = {dtype: name for name, dtype in vars(torch).items() if isinstance(dtype, torch.dtype)}


class Closed(Exception):
    """The other end is gone."""


class Channel(Protocol):
    """An ordered, two-way connection. `send` does not wait for the other end."""

    def send(self, message: Any) -> None: ...

    def receive(self, timeout: float | None) -> Any:
        """Raises Closed, or TimeoutError after `timeout` seconds."""

    def close(self) -> None: ...


def _tensor(raw: Any, dtype: str, shape: tuple[int, ...], requires_grad: bool) -> Tensor:
    # Always a copy: the bytes will be overwritten by a later message, perhaps before this tensor's backward.
    tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu", pin_memory=torch.cuda.is_initialized())
    _bytes_of(tensor)[:] = raw
    return tensor.requires_grad_() if requires_grad else tensor


def _bytes_of(tensor: Tensor) -> memoryview:
    """Of a contiguous CPU tensor. Several times quicker than going through NumPy."""
    raw: Any = (ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())
    raw.owner = tensor
    return memoryview(raw).cast("B") if tensor.nbytes else memoryview(bytearray())


def _array(raw: bytes, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    return np.frombuffer(raw, dtype).reshape(shape).copy()


class _CodePickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # torch.ops and torch.backends.cudnn are modules of their own types, which cloudpickle would try to copy.
        if isinstance(value, ModuleType) and type(value) is not ModuleType and sys.modules.get(value.__name__) is value:
            return import_module, (value.__name__,)
        return super().reducer_override(value)


def pack(value: Any) -> bytes:
    """A pickle of a model or a job, with the code of `__main__` in it. Parameters stay Parameters."""
    packed = io.BytesIO()
    _CodePickler(packed).dump(value)
    return packed.getvalue()


def _reduce_tensor(value: Tensor) -> Any:
    host = value if type(value) is Tensor else value.detach()
    if not (host.is_cpu and host.is_contiguous()) or host.is_conj() or host.is_neg():
        host = torch.empty(host.shape, dtype=host.dtype, device="cpu", pin_memory=host.is_cuda).copy_(host.detach())
    raw = pickle.PickleBuffer(_bytes_of(host))
    return _tensor, (raw, _DTYPE_NAMES[value.dtype], tuple(value.shape), value.requires_grad)


class _Pickler(_CodePickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor) and value.layout == torch.strided:
            return _reduce_tensor(value)
        if type(value) is np.ndarray and not value.dtype.hasobject:  # NumPy's own pickle would point into the frame
            return _array, (value.tobytes(), value.dtype, value.shape)
        return super().reducer_override(value)


class _Unusual(Exception):
    pass


class _StepPickler(pickle.Pickler):
    """For a step's messages, which hold only tensors and built-in values: cloudpickle's set-up would double their
    cost.
    """

    def reducer_override(self, value: Any) -> Any:
        if type(value) is Tensor and value.layout == torch.strided:
            return _reduce_tensor(value)
        if value is _tensor or value is range or type(value) is range:
            return NotImplemented
        raise _Unusual


def _pickled(kind: type[pickle.Pickler], message: Any) -> list[memoryview]:
    buffers: list[pickle.PickleBuffer] = []
    body = io.BytesIO()
    kind(body, protocol=5, buffer_callback=buffers.append).dump(message)
    return [body.getbuffer(), *[buffer.raw() for buffer in buffers]]


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


class Frame:
    def __init__(self, message: Any) -> None:
        try:
            parts = _pickled(_StepPickler, message)
        except _Unusual:
            parts = _pickled(_Pickler, message)
        self._parts: list[Any] = [struct.pack(f"<{len(parts) + 1}Q", len(parts), *map(len, parts)), *parts]
        self.size = sum(_aligned(len(part)) for part in self._parts)

    def write(self, into: memoryview) -> None:
        at = 0
        for part in self._parts:
            into[at : at + len(part)] = part
            at += _aligned(len(part))


def read(frame: memoryview) -> Any:
    (count,) = struct.unpack_from("<Q", frame)
    at, parts = _aligned(8 * (count + 1)), []
    for size in struct.unpack_from(f"<{count}Q", frame, 8):
        parts.append(frame[at : at + size])
        at += _aligned(size)
    return pickle.loads(parts[0], buffers=parts[1:])
