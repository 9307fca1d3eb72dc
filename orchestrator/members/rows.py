"""Establishing, from its operators, that a member treats each row by itself.

Only then may a routed member be given padding rows, or its rows in several blocks. The member runs once on a probe
whose number of rows is a prime that no other axis has, so the axis of that length is the rows' in every tensor. Each
operator that touches rows must be a known one, used in a way that leaves that axis alone. The number of rows is
hidden from the forward: it gets a token that can be passed to a reshape and is good for nothing else.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from orchestrator.base import trees
from orchestrator.base.randomness import RandomState
from orchestrator.compat.functions import intercepted
from orchestrator.members.chain import Linear
from orchestrator.members.signature import ModuleSignature, Unfusable
from orchestrator.members.stand_in import StandIn
from orchestrator.watch.patches import Patches

_PRIMES = (7, 11, 13, 17, 19, 23, 29, 31, 37)


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


DESCRIBE = _names("dim ndim ndimension dtype device layout is_cuda is_cpu requires_grad is_floating_point is_nested")
_ELEMENTWISE = _names(
    "relu relu6 elu celu selu gelu silu mish softplus softsign softshrink hardshrink tanhshrink hardtanh hardswish "
    "hardsigmoid leaky_relu log_sigmoid logsigmoid threshold _threshold dropout alpha_dropout where masked_fill clamp "
    "clip to type_as float double half bfloat16 long int bool contiguous clone detach data zeros_like ones_like "
    "full_like rand_like randn_like add sub rsub mul div truediv floordiv mod pow neg abs and or xor invert lt le gt "
    "ge eq ne radd rmul rdiv rtruediv rpow iadd isub imul idiv itruediv square"
)
# These take the rows on axis 0 of their first argument, if it has at least so many axes.
_LAYERS = {"linear": 2, "group_norm": 2, "batch_norm": 2, "prelu": 2, "embedding": 1, "one_hot": 1, "interpolate": 3}
_LAYERS |= {"pixel_shuffle": 4, "pixel_unshuffle": 4, "instance_norm": 3, "local_response_norm": 3}
for _n in (1, 2, 3):
    for _layer in _names("conv conv_transpose max_pool avg_pool adaptive_avg_pool adaptive_max_pool dropout"):
        _LAYERS[f"{_layer}{_n}d"] = _n + 2
# These work along the axes that they are given: the position of that argument, and its default (None for all axes).
_ALONG: dict[str, tuple[int, int | None]] = dict.fromkeys(
    _names("sum mean amax amin max min prod logsumexp softmax log_softmax cumsum cumprod var std argmax argmin flip"),
    (1, None),
)
_ALONG |= dict.fromkeys(_names("squeeze select narrow unflatten index_select"), (1, None))
_ALONG |= dict.fromkeys(_names("cat concat concatenate unbind"), (1, 0))
_ALONG |= {"chunk": (2, 0), "split": (2, 0), "norm": (2, None), "linalg_vector_norm": (2, None), "roll": (2, None)}
_ALONG |= {"linalg_norm": (2, None), "glu": (1, -1), "normalize": (2, 1), "topk": (2, -1), "sort": (1, -1)}
_REARRANGE = _names("transpose permute movedim swapaxes t T mT unsqueeze stack expand expand_as")
_RESHAPE = _names("view reshape flatten view_as reshape_as")
_FILLED = _names("zeros ones full new_zeros new_ones new_full")


class RowFacts(NamedTuple):
    """Of a member that treats rows independently, but for BatchNorm."""

    work: float  # multiply-adds and elements written, for each row
    operators: int
    convolves: bool
    fewest_rows: int  # 2 if a BatchNorm in training has only one value for each row and channel
    # Its linear layers, if it has no BatchNorm in training and uses its own tensors nowhere else.
    linears: tuple[Linear, ...] | None = None


class _MixesRows(BaseException):
    """Not an Exception, so that a forward with its own try block cannot swallow it."""


class _RowCount:
    def _refuse(self, *_: Any) -> Any:
        raise _MixesRows("uses the number of its rows")

    __bool__ = __int__ = __float__ = __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __hash__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __pow__ = __mod__ = __neg__ = _refuse
    __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = __format__ = __repr__ = _refuse

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:  # its presence lets torch's functions accept the token
        raise _MixesRows("uses the number of its rows")


def name_of(func: Any) -> str:
    """Of a function, method or property of torch's, the same for its in-place form."""
    name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
    return name.strip("_") if name != "_threshold" else name


@cache
def _is_pointwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None) if name not in _ALONG else None
    overloads: list[str] = getattr(packet, "overloads", list)()
    return name in _ELEMENTWISE or any(torch.Tag.pointwise in getattr(packet, one).tags for one in overloads)


class _Probe(TorchFunctionMode):
    def __init__(self, inputs: Sequence[Tensor], own: Sequence[Tensor]) -> None:
        super().__init__()
        self._positions = {id(tensor): k for k, tensor in enumerate(own)}
        self.linears: dict[Linear, None] | None = {}
        self.count = len(inputs[0])
        self.with_rows = {id(tensor): tensor for tensor in inputs}
        self.work, self.operators, self.convolves, self.fewest_rows = 0.0, 0, False, 1

    def axis(self, tensor: Tensor) -> int:
        return tensor.shape.index(self.count)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_of(func)
        (args, kwargs), counted = self._with_real_count((args, kwargs or {}))
        operands = trees.tensors((args, kwargs))
        rows = [tensor for tensor in operands if id(tensor) in self.with_rows]
        if name not in DESCRIBE and name not in ("size", "shape"):
            self._note_own_tensors(name, args, kwargs, operands)
        if not rows and not counted:
            if "rand" in name or ("dropout" in name and kwargs.get("training", True)):
                raise _MixesRows("draws random numbers that all its rows share")
            return func(*args, **kwargs)
        if name in DESCRIBE:
            return func(*args, **kwargs)
        if name in ("size", "shape"):
            sizes = func(*args, **kwargs)
            hidden = [_RowCount() if n == self.count else n for n in ([sizes] if isinstance(sizes, int) else sizes)]
            return hidden[0] if isinstance(sizes, int) else tuple(hidden)
        if name in ("len", "numel") or (counted and name not in _RESHAPE | _FILLED | {"expand"}):
            raise _MixesRows("uses the number of its rows")
        shapes = [tensor.shape for tensor in rows]
        result = func(*args, **kwargs)
        outputs = trees.tensors(result)
        if name.startswith("new_") and not counted:
            return result
        positional = any(self.count in tensor.shape for tensor in operands if id(tensor) not in self.with_rows)
        kept = bool(outputs) and all(output.shape.count(self.count) == 1 for output in outputs)
        unchanged = shapes == [tensor.shape for tensor in rows] and kwargs.get("out") is None
        if positional or not kept or not unchanged or not self._allows(name, args, kwargs, rows, outputs[0]):
            raise _MixesRows(f"calls `{name}` in a way that is not known to keep rows apart")
        self.with_rows |= {id(output): output for output in outputs}
        self._add_cost(name, args, outputs[0])
        return result

    def _note_own_tensors(self, name: str, args: Any, kwargs: dict[str, Any], operands: list[Tensor]) -> None:
        positions = [self._positions.get(id(tensor)) for tensor in operands]
        if name == "batch_norm" and kwargs.get("training", True):
            self.linears = None
        elif self.linears is not None and any(k is not None for k in positions):
            x, weight = operands[:2] if name == "linear" and len(args) > 1 else (None, None)
            on_rows = x is not None and id(x) in self.with_rows and self.axis(x) == 0
            own: Any = positions[1:]
            if on_rows and weight is not None and weight.dim() == 2 and None not in own:
                self.linears[Linear(own[0], own[1] if len(own) > 1 else None)] = None
            else:
                self.linears = None

    def _with_real_count(self, tree: Any) -> tuple[Any, bool]:
        leaves, spec = trees.flatten(tree)
        if not any(isinstance(leaf, _RowCount) for leaf in leaves):
            return tree, False
        return trees.unflatten([self.count if isinstance(leaf, _RowCount) else leaf for leaf in leaves], spec), True

    def _allows(self, name: str, args: Any, kwargs: dict[str, Any], rows: list[Tensor], output: Tensor) -> bool:
        """The output is known to have one axis with as many entries as there are rows."""

        def argument(position: int, keyword: str, default: Any = None) -> Any:
            return args[position] if len(args) > position else kwargs.get(keyword, default)

        if name in _FILLED or name in _REARRANGE:
            return True
        if not rows:
            return False
        x, axis = rows[0], self.axis(rows[0])
        only_first = len(rows) == 1 and bool(args) and x is args[0]
        if _is_pointwise(name) or (name in ("max", "min") and isinstance(argument(1, "other"), Tensor)):
            return True  # two axes of rows that did not line up would have given the output two
        if name in _RESHAPE:
            return x is args[0] and prod(x.shape[:axis]) == prod(output.shape[: self.axis(output)])
        if name in _ALONG:
            position, default = _ALONG[name]
            dims = argument(position, "dims" if name in ("flip", "roll") else "dim", kwargs.get("axis", default))
            dims = [dims] if isinstance(dims, int) else dims
            selects_by_rows = name == "index_select" and not only_first
            named = bool(dims) and not any(isinstance(dim, bool) for dim in dims)
            return named and axis not in [dim % x.dim() for dim in dims] and not selects_by_rows
        if name == "getitem":
            return only_first and axis == 0 and _keeps_first_axis(args[1], x.dim()) and self.axis(output) == 0
        if name in ("layer_norm", "rms_norm"):
            return only_first and axis < x.dim() - len(argument(1, "normalized_shape"))
        if name == "pad":
            return only_first and axis < x.dim() - len(argument(1, "pad")) // 2
        if name == "linear":
            return only_first and axis < x.dim() - 1
        if name in ("matmul", "mm", "bmm", "einsum", "scaled_dot_product_attention", "bilinear"):
            return self._keeps_rows_in_product(name, args, rows, output)
        if name == "multi_head_attention_forward":
            return all(t.dim() == 3 and self.axis(t) == 1 for t in rows)
        if name == "instance_norm" and argument(1, "running_mean") is not None and argument(5, "use_input_stats"):
            return False
        if name == "embedding" and argument(5, "scale_grad_by_freq"):
            return False
        if name == "batch_norm" and argument(5, "training") and x.shape[2:].numel() == 1:
            self.fewest_rows = 2
        return name in _LAYERS and only_first and axis == 0 and x.dim() >= _LAYERS[name]

    def _keeps_rows_in_product(self, name: str, args: Any, rows: list[Tensor], output: Tensor) -> bool:
        if name == "einsum":
            terms, _, result = args[0].replace(" ", "").partition("->")
            operands = zip(terms.split(","), trees.tensors(args))
            letters = {term[0] if self.axis(t) == 0 else None for term, t in operands if id(t) in self.with_rows}
            return len(letters) == 1 and letters == {result[:1]}
        if len(rows) == 1 and name != "scaled_dot_product_attention":
            return True  # had the rows been summed over, the other operand would have an axis of their length
        return all(self.axis(tensor) == 0 and tensor.dim() == output.dim() > 2 for tensor in rows)

    def _add_cost(self, name: str, args: Any, output: Tensor) -> None:
        weighted = name == "linear" or name.startswith("conv")
        self.convolves |= name.startswith("conv")
        self.operators += 1
        self.work += output.numel() / self.count * (8 + (args[1][0].numel() if weighted and len(args) > 1 else 0))


def _keeps_first_axis(index: Any, axes: int) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    if parts[0] is Ellipsis:
        return sum(part is not None for part in parts[1:]) < axes and not trees.tensors(parts)
    return isinstance(parts[0], slice) and parts[0] == slice(None)


def analyse(signature: ModuleSignature, inputs: Sequence[Tensor]) -> RowFacts | str:
    """The facts, or why the member must be given exactly its own rows. `inputs` have at least one row."""
    sizes = {size for tensor in (*signature.tensors, *signature.shared) for size in tensor.shape}
    sizes |= {size for x in inputs for size in x.shape[1:]}
    counts = [prime for prime in _PRIMES if not any(size % prime == 0 for size in sizes if size)]
    verdict: RowFacts | str = "has too many sizes to tell its rows from its other axes"
    for count in counts[:2]:  # an axis inside the member may happen to have the first length
        verdict = _run(signature, [x.detach()[:1].expand(count, *x.shape[1:]).clone() for x in inputs])
        if isinstance(verdict, RowFacts):
            break
    return verdict


def _refuse_function(*_: Any, **__: Any) -> None:
    raise _MixesRows("uses a custom autograd.Function, whose backward may mix rows")


def _expanding_by_tuples() -> Patches:
    """Torch takes the token for the rows in `x.expand((rows, 3))`, but not in `x.expand(rows, 3)`."""
    original, patches = Tensor.expand, Patches()

    def expand(x: Tensor, *sizes: Any, **named: Any) -> Tensor:  # the probe knows an operator by its name
        return original(x, *([sizes] if len(sizes) > 1 else sizes), **named)

    patches.replace(Tensor, "expand", expand)
    return patches


def _run(signature: ModuleSignature, inputs: Sequence[Tensor]) -> RowFacts | str:
    copies = [tensor.detach().clone() for tensor in signature.tensors]
    forward, random = StandIn(signature).take(copies), RandomState()
    probe, checkpoints = _Probe(inputs, copies), list[Any]()

    def checkpoint(function: Any, *_: Any) -> Iterator[None]:
        checkpoints.append(function)
        yield

    try:
        with intercepted(_refuse_function, checkpoint), _expanding_by_tuples(), probe:
            outputs = trees.tensors(forward(*inputs))
    except (_MixesRows, Unfusable) as error:
        return str(error)
    except Exception as error:
        return f"could not be run on trial rows ({type(error).__name__})"
    finally:
        random.restore()
    if not all(id(output) in probe.with_rows and probe.axis(output) == 0 for output in outputs):
        return "returns something that does not have one row for each row"
    linears = tuple(probe.linears) if probe.linears and not checkpoints else None
    return RowFacts(probe.work, probe.operators, probe.convolves, probe.fewest_rows, linears)
