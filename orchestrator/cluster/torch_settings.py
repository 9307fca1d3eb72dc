"""Torch's process-wide settings, which change what a member computes and so must follow it to its worker."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch.backends import cuda

Settings = tuple[Any, ...]
_Access = tuple[Callable[[], Any], Callable[[Any], Any]]


def _attribute(path: str) -> _Access:
    owner_path, _, name = path.rpartition(".")
    owner = attrgetter(owner_path)(torch)
    return partial(getattr, owner, name), partial(setattr, owner, name)


def _determinism() -> tuple[bool, bool]:
    return torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()


# Torch has an older and a newer interface for TF32. Setting the older also sets the newer, so it comes first.
_ACCESS: list[_Access] = [
    (torch.get_default_dtype, torch.set_default_dtype),
    (_determinism, lambda modes: torch.use_deterministic_algorithms(modes[0], warn_only=modes[1])),
    (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    _attribute("backends.cudnn.allow_tf32"),
    *(
        _attribute(f"backends.{part}fp32_precision")
        for part in ("", "cuda.matmul.", "cudnn.conv.", "cudnn.rnn.", "mkldnn.matmul.", "mkldnn.conv.", "mkldnn.rnn.")
    ),
    *(_attribute(f"backends.cudnn.{name}") for name in ("enabled", "benchmark", "deterministic")),
    *(_attribute(f"backends.mkldnn.{name}") for name in ("enabled", "deterministic")),
    _attribute("backends.cuda.matmul.allow_fp16_reduced_precision_reduction"),
    _attribute("backends.cuda.matmul.allow_bf16_reduced_precision_reduction"),
    _attribute("backends.cuda.matmul.allow_fp16_accumulation"),
    (cuda.flash_sdp_enabled, cuda.enable_flash_sdp),
    (cuda.mem_efficient_sdp_enabled, cuda.enable_mem_efficient_sdp),
    (cuda.math_sdp_enabled, cuda.enable_math_sdp),
    (cuda.cudnn_sdp_enabled, cuda.enable_cudnn_sdp),
]


def _read(get: Callable[[], Any]) -> Any:
    try:
        return get()
    except RuntimeError:  # the older TF32 interface refuses to be read once the newer has been used
        return None


def current() -> Settings:
    return tuple([_read(get) for get, _ in _ACCESS])


def apply(settings: Settings) -> None:
    for (get, put), value in zip(_ACCESS, settings):
        if value is not None and _read(get) != value:
            put(value)
