"""The tables inside nn.Module and Optimizer. Torch's public accessors copy them, and hide hooks altogether."""

import sys
from collections.abc import Callable, Iterator
from functools import cache, wraps
from operator import attrgetter
from typing import Any

from torch import Tensor, nn, optim

from orchestrator.compat.lookup import private

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
TABLES = ("_parameters", "_buffers", "_modules", *HOOKS)
# A recurrent layer keeps its weights in these lists as well as in its table of parameters.
RNN_CACHES = ("_flat_weights", "_flat_weight_refs")
GLOBAL_HOOKS: list[dict] = [private(f"torch.nn.modules.module:_global{name}") for name in HOOKS]
GLOBAL_STEP_HOOKS: list[dict] = [
    private(f"torch.optim.optimizer:_global_optimizer_{when}_hooks") for when in ("pre", "post")
]

children: Callable[[nn.Module], dict[str, Any]] = attrgetter("_modules")
own_parameters: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")
own_buffers: Callable[[nn.Module], dict[str, Any]] = attrgetter("_buffers")
step_hooks: Callable[[optim.Optimizer], tuple[dict, dict]] = attrgetter(
    "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"
)
# Gives a tensor of a loaded state the dtype and device that the optimiser needs.
cast_state = private("torch.optim:Optimizer._process_value_according_to_param_policy")
# The base of every BatchNorm.
BatchNorm = private("torch.nn.modules.batchnorm:_BatchNorm")

_FUNCTIONAL_CALL = getattr(private("torch.nn.utils.stateless:_functional_call"), "__code__", None)
_LOADERS = nn.Module.load_state_dict.__code__.co_consts


@cache
def spare_optimizers_the_compiler() -> None:
    """For a whole process. These methods hide from torch.compile, and take over a second to import it for that.

    While nothing else has imported it, there is nothing to hide from.
    """

    def when_needed(hidden: Any) -> Any:
        @wraps(hidden)
        def method(*args: Any, **kwargs: Any) -> Any:
            return (hidden if "torch._dynamo" in sys.modules else hidden.__wrapped__)(*args, **kwargs)

        return method

    for name in ("add_param_group", "zero_grad", "state_dict", "load_state_dict"):
        if hasattr(hidden := getattr(optim.Optimizer, name), "__wrapped__"):
            setattr(optim.Optimizer, name, when_needed(hidden))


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


def feed_children_in_turn(module: nn.Module, state: dict[str, Any], prefix: str) -> None:
    """For `_load_from_state_dict`: make the loading of many children take linear time.

    Next, torch's loader goes through `module._modules.items()` and searches all of `state` for each child's keys. So
    `_modules` is replaced, until that call, by a table that leaves only the current child's keys in `state`.
    """
    if sys._getframe(2).f_code not in _LOADERS:
        return
    table, shares = module._modules, dict[str, dict[str, Any]]()
    for key, value in state.items():
        if key.startswith(prefix):
            shares.setdefault(key[len(prefix) :].partition(".")[0], {})[key] = value

    class Feeding(dict):
        def items(self) -> Iterator[tuple[str, Any]]:  # type: ignore[override]
            vars(module)["_modules"] = table
            for name, child in table.items():
                state.clear()
                state.update(shares.get(name, ()))
                yield name, child

    vars(module)["_modules"] = Feeding(table)
