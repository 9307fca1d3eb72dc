"""Finding what a replay could not repeat: reads of values on the host, and shapes that depend on values."""

import os
import site
import sysconfig
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from orchestrator import recording, trees
from orchestrator.compat.dispatch import Schema, caller

_TORCH, _PACKAGE = str(Path(torch.__file__).parent) + os.sep, str(Path(__file__).parents[1]) + os.sep
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"), _PACKAGE, "<frozen")
_UNTAGGED = ("_pack_padded_sequence", "_nested_tensor_from_mask", "_nested_tensor_from_mask_left_aligned")
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index")
_RESIZING = ("resize_", "resize_as_", "set_")
READS = "reads a tensor's value on the host"


@cache
def is_users(filename: str) -> bool:
    return not filename.startswith(_INSTALLED)


def users_line() -> str:
    """ " at FILE:LINE" for the innermost frame of the user's own code, or failing that of any library but torch."""
    frame: Any = caller(0)
    library = ""
    while frame is not None and frame.f_code.co_name != "call_under_recorder":
        filename = frame.f_code.co_filename
        if is_users(filename):
            return f" at {filename}:{frame.f_lineno}"
        if not library and not filename.startswith((_TORCH, _PACKAGE)):
            library = f" at {filename}:{frame.f_lineno}"
        frame = frame.f_back
    return library


def objection(operator: Any, schema: Schema, args: Any, kwargs: dict[str, Any]) -> str | None:
    """Why this operator cannot be replayed, worded to follow 'it'."""
    name = schema.name
    if schema.namespace.lstrip("_").startswith("c10d"):
        return f"communicates with other processes ({name})"
    if name == "set_" and not args[0].numel() and len(args) > 1:  # a way to make a view, which cuDNN's layers use
        return None
    if name in _RESIZING:
        return f"gives a tensor another size or storage ({name})"
    if torch.Tag.data_dependent_output in operator.tags:
        return f"{READS}, as .item(), float() or an `if` on a tensor does"
    if name in _INDEXING:
        masks = [index for index in args[1] if index is not None and index.dtype in (torch.bool, torch.uint8)]
        fills = name != "index" and len(args) > 2 and args[2].numel() == 1 and len(args[1]) == 1
        return "indexes with a boolean mask, whose size depends on its values" if masks and not fills else None
    if name == "repeat_interleave" and kwargs.get("output_size") is not None:
        return None
    if torch.Tag.dynamic_output_shape in operator.tags or name in _UNTAGGED:
        return f"calls {name}, whose result's shape depends on values"
    return None


def _refusing(original: Callable[..., Any], name: str, reads: Callable[..., bool]) -> Callable[..., Any]:
    def method(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)  # first, as torch also tries these just to see whether they work
        if (listener := recording.active()) is not None and reads(caller(1).f_code.co_filename, *args):
            listener.refuse(f"{READS} ({name})")
        return result

    return method


def _always(*_: Any) -> bool:
    return True


def _from_outside(filename: str, *_: Any) -> bool:
    """An address goes to a kernel that the recorder cannot see. Torch and this package only compare addresses."""
    return not filename.startswith((_TORCH, _PACKAGE))


def _from_tensors(_: str, data: Any = None, *__: Any) -> bool:
    return isinstance(data, list | tuple) and bool(trees.tensors(data))


def replacements() -> list[tuple[Any, dict[str, Any]]]:
    """These read a CPU tensor without any operator, so they are replaced while a call is being recorded."""
    methods = dict.fromkeys(("tolist", "numpy", "__dlpack__", "__repr__", "apply_"), _always)
    methods |= dict.fromkeys(("__float__", "__index__"), _always)  # as every constructor reads tensors in a list
    return [
        (Tensor, {n: _refusing(getattr(Tensor, n), n, r) for n, r in (methods | {"data_ptr": _from_outside}).items()}),
        (
            torch,
            {n: _refusing(getattr(torch, n), f"torch.{n} of tensors", _from_tensors) for n in ("tensor", "as_tensor")},
        ),
    ]
