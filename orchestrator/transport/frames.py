"""A message as a small pickle and a list of tensors, and how those tensors lie in a run of bytes."""

import io
import math
import pickle
import threading
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from orchestrator.transport.packing import CodePickler

_ALIGNMENT = 64  # as torch aligns its own memory, so that kernels take the same path
_NAMES = {dtype: str(dtype).removeprefix("torch.") for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
_DTYPES = {name: dtype for dtype, name in _NAMES.items()}
_decoding = threading.local()

TensorLayout = tuple[tuple[str, tuple[int, ...]], ...]  # each tensor's dtype and shape


class EncodedMessage(NamedTuple):
    """A message. `body` is its pickle, in which each tensor is only its position in `tensors`."""

    body: bytes
    tensors: list[Tensor]


def _tensor_at(position: int, requires_grad: bool) -> Tensor:
    tensor = _decoding.tensors[position]
    return tensor.detach().requires_grad_() if requires_grad else tensor


def _set_aside(tensor: Tensor, tensors: list[Tensor]) -> Any:
    tensors.append(tensor)
    return _tensor_at, (len(tensors) - 1, tensor.requires_grad)


class _Unusual(Exception):
    pass


class _StepPickler(pickle.Pickler):
    """For messages of tensors and built-in values, as a step's are. Cloudpickle's set-up would double their cost."""

    tensors: list[Tensor]

    def reducer_override(self, value: Any) -> Any:
        if type(value) is Tensor and value.layout == torch.strided:
            return _set_aside(value, self.tensors)
        if value is _tensor_at or value is range or type(value) is range:
            return NotImplemented
        raise _Unusual


class _GeneralPickler(CodePickler):
    tensors: list[Tensor]

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor) and value.layout == torch.strided:
            return _set_aside(value, self.tensors)
        return super().reducer_override(value)


def _encode_with(kind: type[_StepPickler | _GeneralPickler], message: Any) -> EncodedMessage:
    body = io.BytesIO()
    pickler = kind(body, protocol=5)
    pickler.tensors = []
    pickler.dump(message)
    return EncodedMessage(body.getvalue(), pickler.tensors)


def encode(message: Any) -> EncodedMessage:
    try:
        return _encode_with(_StepPickler, message)
    except _Unusual:
        return _encode_with(_GeneralPickler, message)


def decode(body: bytes, tensors: Sequence[Tensor]) -> Any:
    """The message, with `tensors` in it. Those that needed a gradient are leaves that need one."""
    _decoding.tensors = tensors
    try:
        return pickle.loads(body)
    finally:
        _decoding.tensors = ()


def layout_of(tensors: Sequence[Tensor]) -> TensorLayout:
    return tuple([(_NAMES[tensor.dtype], tuple(tensor.shape)) for tensor in tensors])


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


@lru_cache
def size_of(layout: TensorLayout) -> int:
    """In bytes."""
    return sum(_aligned(math.prod(shape) * _DTYPES[name].itemsize) for name, shape in layout)


def views(data: Tensor, layout: TensorLayout) -> list[Tensor]:
    """The tensors of `layout`, as views of the bytes in `data`."""
    found, offset = [], 0
    for name, shape in layout:
        size = math.prod(shape) * _DTYPES[name].itemsize
        found.append(data[offset : offset + size].view(_DTYPES[name]).view(shape))
        offset += _aligned(size)
    return found
