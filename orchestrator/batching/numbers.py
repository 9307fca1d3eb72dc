"""An `orc.per_member` argument inside a batched call.

A tensor with no axes would not do: it would turn a float32 loss into float64, and torch would read it on the host
wherever it wants a number. So it stays a list of Python numbers until it meets a tensor, whose dtype it takes.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from orchestrator.base import trees
from orchestrator.compat.dispatch import caller
from orchestrator.compat.tensors import CLIPPING_CODE
from orchestrator.kernels.rules import OperatorRules
from orchestrator.storage import memory
from orchestrator.watch.call import Refusal

_NEEDS_ONE = "needs a per_member value as one Python number; use it only in arithmetic and with tensors"
_FROM_DATA = ("tensor", "as_tensor", "scalar_tensor")
# These take a tensor wherever they take a number. Names are without their underscores.
_ELEMENTWISE = {"add", "sub", "mul", "div", "truediv", "pow", "lt", "le", "gt", "ge", "eq", "ne", "lerp", "where"}
_ELEMENTWISE |= {side + name for side in "ri" for name in ("add", "sub", "mul", "div", "truediv", "pow")}
_ELEMENTWISE |= {"addcmul", "addcdiv", "clamp", "clip", "setitem"}
_CLAMPS = ("clamp", "clamp_", "clip", "clip_")


class Numbers:
    """One number for each member of a batch, not all the same."""

    def __init__(self, values: Sequence[Any], floats: dict[int, Any]) -> None:
        self.values, self._floats = tuple(values), floats

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` gives the answer that it gives in the loop."""
        return type(self.values[0])

    def _with(self, function: Callable[..., Any], other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        others = other.values if type(other) is Numbers else [other] * len(self.values)
        return for_batch(list(map(function, self.values, others)), self._floats)

    def __neg__(self) -> Any:
        return self * -1  # type: ignore[operator]

    def __abs__(self) -> Any:
        return for_batch(list(map(abs, self.values)), self._floats)

    def __bool__(self) -> bool:
        if len(answers := set(map(bool, self.values))) > 1:
            raise Refusal("branches on a per_member value; multiply by it, or choose with torch.where")
        return answers.pop()

    def __float__(self) -> float:
        """Stock clipping gets a float that stands for these numbers, and is known again when it meets a tensor."""
        if caller(1).f_code is not CLIPPING_CODE:
            raise Refusal(_NEEDS_ONE)
        stand_in = float("nan")
        self._floats[id(stand_in)] = stand_in, self
        return stand_in

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise Refusal(_NEEDS_ONE)

    __index__ = __int__ = __round__ = __format__ = __repr__ = __hash__ = _refuse
    __torch_function__ = classmethod(_refuse)  # type: ignore[arg-type,var-annotated]  # so torch lets it reach the mode


def _define(name: str) -> None:
    function = getattr(operator, name)
    setattr(Numbers, f"__{name}__", lambda self, other: self._with(function, other))
    setattr(Numbers, f"__r{name}__", lambda self, other: self._with(lambda a, b: function(b, a), other))


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lt", "le", "gt", "ge", "eq", "ne"):
    _define(_name)


def for_batch(values: Sequence[Any], floats: dict[int, Any]) -> Any:
    """What the function gets for these values. `floats` is the call's table of floats that stand for Numbers."""
    if all(value is values[0] or (type(value) in (int, float, str) and _alike(value, values[0])) for value in values):
        return values[0]
    if not all(isinstance(value, int | float) for value in values):
        raise Refusal("is given per_member values that are neither numbers nor tensors")
    return Numbers([*map(float, values)] if any(isinstance(value, float) for value in values) else values, floats)


def _alike(one: Any, other: Any) -> bool:
    return type(one) is type(other) and one == other


def among(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    values = [*args, *kwargs.values()]
    values += [item for value in values if type(value) in (list, tuple) for item in value]
    return any(type(value) is Numbers for value in values)


def as_tensors(
    rules: OperatorRules, func: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Any, Sequence[Any], dict[str, Any]] | None:
    """The same call of a torch function, with a batched tensor in place of each Numbers. None if it takes none."""
    name, tensors = getattr(func, "__name__", ""), trees.tensors((args, kwargs))
    if name.strip("_") not in _ELEMENTWISE and not (name in _FROM_DATA and type(args[0]) is Numbers):
        return None
    like = next((tensor for tensor in tensors if tensor.is_floating_point()), tensors[0] if tensors else None)

    def tensor(number: Any) -> Tensor:
        values = number.values if type(number) is Numbers else (number,) * rules.size
        if like is None:
            dtype, device = torch.result_type(values[0], values[0]), torch.get_default_device()
        else:
            dtype, device = torch.result_type(like, values[0]), like.device
        dtype, device = kwargs.get("dtype") or dtype, torch.device(kwargs.get("device") or device)
        return rules.close(memory.constant(values, dtype, device))

    if name in _FROM_DATA:
        return Tensor.clone, [tensor(args[0])], {}
    for factor in ("alpha", "value"):  # torch takes these only as numbers, and scales the second argument by them
        if type(kwargs.get(factor)) is Numbers and name.startswith(("add", "sub")):
            args = [args[0], args[1] * tensor(kwargs[factor]), *args[2:]]
            kwargs = {key: value for key, value in kwargs.items() if key != factor}

    def converted(value: Any) -> Any:
        is_bound = name in _CLAMPS and isinstance(value, int | float)  # both must be numbers, or both tensors
        return tensor(value) if type(value) is Numbers or is_bound else value

    return func, list(map(converted, args)), {key: converted(value) for key, value in kwargs.items()}
