"""The tables inside nn.Module and Optimizer. Torch's public accessors copy them, and hide hooks altogether."""

import sys
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from torch import Tensor, nn, optim
from torch.nn.modules.batchnorm import _NormBase

from orchestrator.compat.lookup import private

NormBase = _NormBase  # of BatchNorm and InstanceNorm, which have no public base
# A module that shares these with another has that one's tensors under the same names, with no prefix.
NAME_TABLES = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set")


def convert_tensors(module: nn.Module, function: Callable[[Tensor], Tensor], recurse: bool) -> None:
    """What `module.to` does. That cannot leave out the children, or take a function."""
    module._apply(function, recurse)


def load_own_state(module: nn.Module, *args: Any, **kwargs: Any) -> None:
    """One module's part of `load_state_dict`, which a user's class may override."""
    module._load_from_state_dict(*args, **kwargs)


HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
STEP_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
TABLES = ("_parameters", "_buffers", "_modules", *HOOKS)
STEPPED = "_opt_called"  # a scheduler warns if it does not find this on its optimiser
# A recurrent layer keeps its weights in these lists as well as in its table of parameters.
RNN_CACHES = ("_flat_weights", "_flat_weight_refs")
GLOBAL_HOOKS: list[dict] = [private(f"torch.nn.modules.module:_global{name}") for name in HOOKS]
GLOBAL_STEP_HOOKS: list[dict] = [
    private(f"torch.optim.optimizer:_global_optimizer_{when}_hooks") for when in ("pre", "post")
]

children: Callable[[nn.Module], dict[str, Any]] = attrgetter("_modules")
own_parameters: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")
own_buffers: Callable[[nn.Module], dict[str, Any]] = attrgetter("_buffers")
step_hooks: Callable[[optim.Optimizer], tuple[dict, dict]] = attrgetter(*STEP_HOOKS)
# Gives a tensor of a loaded state the dtype and device that the optimiser needs.
cast_state = private("torch.optim:Optimizer._process_value_according_to_param_policy")
# The base of every BatchNorm.
BatchNorm = private("torch.nn.modules.batchnorm:_BatchNorm")

_FUNCTIONAL_CALL = getattr(private("torch.nn.utils.stateless:_functional_call"), "__code__", None)


def parameters_in(module: nn.Module) -> list[Tensor]:
    """Without `parameters()`, which would end a container's fast path. One that is tied is listed each time."""
    found = [parameter for parameter in own_parameters(module).values() if parameter is not None]
    for child in children(module).values():
        found += () if child is None else parameters_in(child)
    return found


def undecorated(method: Any) -> Any:
    """Of an Optimizer. The decorator hides the method from torch.compile, and takes a second to import that."""
    return method if "torch._dynamo" in sys.modules else getattr(method, "__wrapped__", method)


def has_plain_state(module: nn.Module) -> bool:
    """Are this layer's entries in a `state_dict` just its parameters and buffers?"""
    return type(module).get_extra_state is nn.Module.get_extra_state and not module._state_dict_hooks


def note_stepped(optimizer: optim.Optimizer) -> None:
    vars(optimizer)[STEPPED] = True


def is_compiled(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None


def caching_parametrizations() -> bool:
    """Inside `parametrize.cached()` a computed weight is kept under its module's identity."""
    return bool(nn.utils.parametrize._cache_enabled)


def recurrent_weights(module: nn.Module) -> list[Tensor | None]:
    """What belongs in a recurrent layer's list of weights, given its table of parameters."""
    return [module._parameters.get(name) for name in vars(module)["_flat_weights_names"]]


def inside_functional_call() -> bool:
    """`functional_call` lends a model other tensors for one call, and leaves no sign but its frame."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code is not _FUNCTIONAL_CALL:
        frame = frame.f_back
    return frame is not None


def called_by_parameter_constructor() -> bool:
    """For a tensor method: is its caller `nn.Parameter(...)`, which insists on getting its argument's type back?"""
    return sys._getframe(2).f_code is nn.Parameter.__new__.__code__
