"""The private parts of torch that placing needs."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn, optim
from torch.nn.modules.batchnorm import _NormBase

NormBase = _NormBase  # of BatchNorm and InstanceNorm, which have no public base
# A module that shares these with another has that one's tensors under the same names, with no prefix.
NAME_TABLES = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set")


def convert_tensors(module: nn.Module, function: Callable[[Tensor], Tensor], recurse: bool) -> None:
    """What `module.to` does. That cannot leave out the children, or take a function."""
    module._apply(function, recurse)


def load_own_state(module: nn.Module, *args: Any, **kwargs: Any) -> None:
    """One module's part of `load_state_dict`, which a user's class may override."""
    module._load_from_state_dict(*args, **kwargs)


def mark_stepped(optimizer: optim.Optimizer) -> None:
    """Workers have stepped it. Without this mark, a scheduler warns that it was stepped before its optimiser."""
    optimizer._opt_called = True  # type: ignore[attr-defined]
