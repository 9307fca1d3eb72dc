"""Tensors that report any use of them to an owner.

Two things let a Parameter fall behind the truth: a placement, where the weights are on a worker, and the fast path,
where the gradients are not attached. Nobody else should have to know. So for that time the Parameter has a class that
tells its owner before it is used, and the owner puts things right. A stock optimiser, a penalty, stock clipping or
GradScaler then finds what it would find in the loop.
"""

import copy
from collections.abc import Callable
from enum import Enum, auto
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from orchestrator.compat.dispatch import caller
from orchestrator.compat.modules import called_by_parameter_constructor
from orchestrator.compat.tensors import without_interception

# Reading these says nothing about a tensor's values or gradient.
_METADATA = {"shape", "dtype", "device", "layout", "ndim", "requires_grad", "is_leaf", "retains_grad", "grad_fn"}
_METADATA |= {"is_cuda", "is_cpu", "is_meta", "is_sparse", "is_quantized", "is_floating_point", "is_complex"}
_METADATA |= {"size", "dim", "numel", "nelement", "element_size", "__len__", "is_contiguous"}


class Use(Enum):
    VALUE = auto()
    GRAD = auto()
    HOOK = auto()  # a gradient hook is being registered
    GRAPH = auto()  # it is among the inputs of `autograd.grad` or of `backward`


class Owner:
    """Whatever knows better than the tensors themselves what their values or gradients are."""

    active = True  # is every change to the tensors reported? Then nobody else needs to watch them.

    def before_use(self, use: Use) -> None:
        raise NotImplementedError

    def differentiate(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Serve `autograd.grad` or `backward(inputs=...)`."""
        return function(*args, **kwargs)


class Reporting:
    """Mixed into Parameter or Tensor by `reporting_class`."""

    __slots__ = ()
    reports_to: ClassVar[Owner]


def owner_of(tensor: Tensor) -> Owner | None:
    return tensor.reports_to if isinstance(tensor, Reporting) else None


def reporting_class(plain: type, owner: Owner) -> type:
    """A subclass of Parameter or Tensor, to assign to a tensor's `__class__`. Copies and pickles are plain again."""

    def as_plain(tensor: Tensor) -> Tensor:
        twin = nn.Parameter(tensor.data, tensor.requires_grad) if plain is nn.Parameter else tensor.data
        vars(twin).update(vars(tensor))
        return twin

    members = {
        "reports_to": owner,
        "__torch_function__": classmethod(_torch_function),
        "detach": _detach,
        "__hash__": _hash,
        "__deepcopy__": lambda self, memo: copy.deepcopy(as_plain(self), {}),
        "__reduce_ex__": lambda self, protocol: as_plain(self).__reduce_ex__(protocol),
    }
    return type(plain.__name__, (plain, Reporting), members)


def _use_by(function: Any) -> Use | None:
    if function is torch.autograd.grad or function is torch.autograd.backward:
        return Use.GRAPH
    name = action = getattr(function, "__name__", "")
    if action in ("__get__", "__set__", "__delete__"):  # of a property
        name = getattr(function.__self__, "__name__", "")
    if name in _METADATA and action != "__set__":
        return None
    if name.endswith("_hook"):
        return Use.HOOK
    return Use.GRAD if name in ("grad", "_grad") else Use.VALUE


def _torch_function(cls: type[Reporting], function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    use = _use_by(function)
    with without_interception():
        for kind in types:  # one call may take tensors of several owners
            if use is not None and issubclass(kind, Reporting):
                kind.reports_to.before_use(use)
        if use is Use.GRAPH:
            return cls.reports_to.differentiate(function, args, kwargs or {})
        return function(*args, **kwargs or {})


def _hash(self: Any) -> int:
    """A tracer lists the parameters first. Later it would record their first use as a line of ours."""
    if caller(1).f_globals.get("__name__") == "torch.jit._trace":
        self.reports_to.before_use(Use.VALUE)
    return id(self)


def _detach(self: Tensor) -> Tensor:
    detached = Tensor.detach(self)
    if called_by_parameter_constructor():
        detached = nn.Parameter(detached, False)
        detached.__class__ = type(self)  # type: ignore[assignment]
    return detached
