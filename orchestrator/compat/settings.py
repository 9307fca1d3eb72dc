"""Torch's global settings, which change what the same code computes.

This is the one list of them. A recording is kept for the settings under which it was made, and workers are sent them.
"""

from collections.abc import Callable
from functools import partial
from operator import attrgetter, call
from typing import Any, NamedTuple

import torch
from torch.backends import cuda, mha
from torch.distributions import Distribution

from orchestrator.compat.lookup import private

Values = tuple[Any, ...]


class Setting(NamedTuple):
    name: str
    get: Callable[[], Any]
    put: Callable[[Any], Any]
    # Quick readers whose results change whenever the setting does. The public ones take a tenth of a small step.
    marks: tuple[Callable[[], Any], ...]
    in_operators: bool = True  # False if it only decides which operators are called


_precision = private("torch._C:_get_fp32_precision_getter")
_function_modes = private("torch.overrides:_get_current_function_mode_stack")
_function_mode_count = private("torch._C:_len_torch_function_stack")
_saved_tensor_hooks = private("torch._C:_autograd._top_saved_tensors_default_hooks")
_DeviceContext = private("torch.utils._device:DeviceContext")


def _getter(name: str) -> Callable[[], Any]:
    return private(f"torch._C:_get_{name}")


def _attribute(path: str, *marks: Callable[[], Any]) -> Setting:
    owner_path, _, name = path.rpartition(".")
    owner = attrgetter(owner_path)(torch.backends) if owner_path else torch.backends
    return Setting(f"torch.backends.{path}", partial(getattr, owner, name), partial(setattr, owner, name), marks)


def _determinism() -> tuple[bool, bool]:
    return torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()


def _attention_kernel(name: str) -> Setting:
    enabled, enable = getattr(cuda, f"{name}_sdp_enabled"), getattr(cuda, f"enable_{name}_sdp")
    return Setting(f"the {name} attention kernel", enabled, enable, (_getter(f"{name}_sdp_enabled"),), False)


def _attention_order() -> tuple[int, ...]:
    return tuple(_sdp_order())


_validates = partial(getattr, Distribution, "_validate_args")
_sdp_order = _getter("sdp_priority_order")
_REDUCTIONS = ("fp16_reduced_precision_reduction", "bf16_reduced_precision_reduction", "fp16_accumulation")
TABLE = (
    Setting("the default dtype", torch.get_default_dtype, torch.set_default_dtype, (torch.get_default_dtype,)),
    Setting(
        "deterministic algorithms",
        _determinism,
        lambda modes: torch.use_deterministic_algorithms(modes[0], warn_only=modes[1]),
        (_getter("deterministic_algorithms"), _getter("deterministic_algorithms_warn_only")),
    ),
    # Torch has an older and a newer interface for TF32. The first three show in the six after them, so they come first.
    Setting("the precision of products", torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, ()),
    _attribute("cudnn.allow_tf32"),
    _attribute("fp32_precision"),
    _attribute("cuda.matmul.fp32_precision", partial(_precision, "cuda", "matmul")),
    *(_attribute(f"cudnn.{op}.fp32_precision", partial(_precision, "cuda", op)) for op in ("conv", "rnn")),
    *(_attribute(f"mkldnn.{op}.fp32_precision", partial(_precision, "mkldnn", op)) for op in ("matmul", "conv", "rnn")),
    *(_attribute(f"cudnn.{name}", _getter(f"cudnn_{name}")) for name in ("enabled", "benchmark", "deterministic")),
    *(_attribute(f"mkldnn.{name}", _getter(f"mkldnn_{name}")) for name in ("enabled", "deterministic")),
    *(_attribute(f"cuda.matmul.allow_{name}", _getter(f"cublas_allow_{name}")) for name in _REDUCTIONS),
    *map(_attention_kernel, ("flash", "mem_efficient", "math", "cudnn")),
    Setting(
        "the order of attention kernels",
        _attention_order,
        private("torch._C:_set_sdp_priority_order"),
        (_attention_order,),
        False,
    ),
    Setting(
        "the fast path of attention",
        mha.get_fastpath_enabled,
        mha.set_fastpath_enabled,
        (mha.get_fastpath_enabled,),
        False,
    ),
    Setting(
        "the validation of distributions", _validates, Distribution.set_default_validate_args, (_validates,), False
    ),
)
_MARKS = [(setting, read) for setting in TABLE for read in setting.marks]
_READERS = [read for _, read in _MARKS]


def mark() -> Values:
    """Changes whenever a setting does."""
    return tuple(map(call, _READERS))


def changed_since(then: Values) -> list[Setting]:
    """`then` is an earlier `mark()`."""
    now = mark()
    return [] if now == then else [setting for (setting, _), one, other in zip(_MARKS, now, then) if one != other]


def _read(setting: Setting) -> Any:
    try:
        return setting.get()
    except RuntimeError:  # the older TF32 interface refuses to be read once the newer has been used
        return None


def current() -> Values:
    """For `apply`, in any process."""
    return tuple(map(_read, TABLE))


def apply(values: Values) -> None:
    for setting, value in zip(TABLE, values):
        if value is not None and _read(setting) != value:
            setting.put(value)


class Modes(NamedTuple):
    """The settings that belong to a thread, and that `with` blocks change."""

    grad: bool
    inference: bool
    autocast: tuple[tuple[str, torch.dtype], ...]  # for each kind of device on which it is on
    default_device: torch.device | None


def modes() -> Modes:
    autocast: tuple[Any, ...] = ()
    if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
        kinds = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
        autocast = tuple((kind, torch.get_autocast_dtype(kind)) for kind in kinds)
    device = None
    if _function_mode_count():
        device = next((mode.device for mode in reversed(_function_modes()) if type(mode) is _DeviceContext), None)
    return Modes(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast, device)


def runs_python_around_operators() -> bool:
    """Is a function mode or a hook for saved tensors active? The mode that holds the default device does not count."""
    if _saved_tensor_hooks(True) is not None:
        return True
    return bool(_function_mode_count()) and any(type(mode) is not _DeviceContext for mode in _function_modes())


def matmul_allows_tf32() -> bool:
    """Right under both of torch's ways to set it, of which the older raises once the newer has been used."""
    return _precision("cuda", "matmul") == "tf32"
