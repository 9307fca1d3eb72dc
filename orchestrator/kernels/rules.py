"""Operator rules for the general kernel, where vmap alone is wrong, slow or raises.

A rule sees one member's view of each tensor. `OperatorRules.open` gives the real tensor, with the members on axis 0.

A tensor that is not batched is the same for all members, and no rule makes M copies of such a weight. A layer that the
members share runs once if its input is shared too, and else takes all their inputs as one larger batch.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from orchestrator.base import trees
from orchestrator.compat.autograd import (
    add_batch_dim,
    enter_vmap,
    is_batched,
    leave_vmap,
    outside_vmap,
    remove_batch_dim,
)
from orchestrator.compat.functions import intercepted
from orchestrator.compat.tensors import weight_norm
from orchestrator.kernels import block_norm, recurrent
from orchestrator.kernels.dropout import mask_for
from orchestrator.kernels.interface import Layout
from orchestrator.members.signature import Unfusable
from orchestrator.members.stand_in import Rates
from orchestrator.watch import recording
from orchestrator.watch.sampling import DROPOUTS, gumbel_softmax


class OperatorRules(TorchFunctionMode):
    """Applies the rules inside one vmap level over `layout.size` members or blocks."""

    def __init__(self, level: int, layout: Layout, own_memory: bool = False) -> None:
        """With `own_memory`, each member gets a copy of a shared layer's output, so that it can edit that in place."""
        super().__init__()
        self.level, self.layout, self.size, self.own_memory = level, layout, layout.size, own_memory

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        rule = _RULES.get(func)
        if rule is None:
            return func(*args, **kwargs or {})
        result = rule(self, func, *args, **kwargs or {})
        return trees.map_tensors(self.own_copy, result) if self.own_memory and func in _LAYERS else result

    def open(self, tensor: Tensor) -> Tensor:
        return remove_batch_dim(tensor, self.level, self.size, 0)

    def close(self, tensor: Tensor, axis: int = 0) -> Tensor:
        return add_batch_dim(tensor, axis, self.level)

    def own_copy(self, tensor: Tensor) -> Tensor:
        """With memory for each member, so that each can write to it."""
        return tensor if is_batched(tensor) else self.close(self.open(tensor).clone())

    def joined(self, tensor: Tensor | None) -> Any:
        """Each member's C x ... as (M C) x ..."""
        self.layout.joined = True
        return None if tensor is None else self.open(tensor).flatten(0, 1)

    def into_channels(self, x: Tensor) -> Tensor:
        """Each member's B x C x ... as B x (M C) x ..., channels last for images."""
        wide = self.open(x).movedim(0, 1)
        if wide.dim() == 5:
            return wide.permute(0, 3, 4, 1, 2).flatten(3).contiguous().permute(0, 3, 1, 2)
        return wide.flatten(1, 2)

    def out_of_channels(self, y: Tensor) -> Tensor:
        return self.close(y.unflatten(1, (self.size, -1)), 1)


@contextmanager
def vmapped(layout: Layout) -> Iterator[OperatorRules]:
    """A vmap level over the members. Its rules apply once they have been entered too."""
    level = enter_vmap(layout.size, "different")
    try:
        yield OperatorRules(level, layout)
    finally:
        leave_vmap()


def _shared(*tensors: Tensor | None) -> bool:
    return not any(tensor is not None and is_batched(tensor) for tensor in tensors)


class _Affine(torch.autograd.Function):
    """The backward of `baddbmm` would give the weights' gradient transposed, to be copied once more."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, weight if ctx.needs_input_grad[0] else None)
        return torch.baddbmm(bias.unsqueeze(1), x, weight.mT)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if grad is None:
            return None, None, None
        (x, weight), (for_x, _, for_bias) = ctx.saved_tensors, ctx.needs_input_grad
        return grad.bmm(weight) if for_x else None, grad.mT.bmm(x), grad.sum(1) if for_bias else None


def _linear(batch: OperatorRules, func: Any, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if _shared(weight, bias):
        if _shared(input):
            return func(input, weight, bias)
        x = batch.open(input)  # as a matrix, or torch might repeat the weight for each of its leading axes
        return batch.close(func(x.flatten(0, -2), weight, bias).view(*x.shape[:-1], *weight.shape[:-1]))
    device = input.device.type
    if torch.is_autocast_enabled(device) and weight.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device)
        return func(input.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))
    if weight.dim() != 2 or bias is None or bias.dim() != 1 or not input.numel() or not is_batched(weight):
        return func(input, weight, bias)
    x, weight, bias = batch.open(input), batch.open(weight), batch.open(bias)
    rows = x.reshape(batch.size, -1, x.shape[-1])
    if weight.requires_grad and weight.is_floating_point():
        with outside_vmap(), intercepted():
            y = _Affine.apply(rows, weight, bias)
    else:
        y = torch.baddbmm(bias.unsqueeze(1), rows, weight.mT)
    return batch.close(y.view(*x.shape[:-1], -1))


def _convolution(names: tuple[str, ...], batch: OperatorRules, func: Any, *args: Any, **kwargs: Any) -> Tensor:
    options = dict(zip(names, args), **kwargs)
    x, weight, bias, groups = (options.pop(name, None) for name in ("input", "weight", "bias", "groups"))
    groups = groups or 1
    if x.dim() != weight.dim():
        return _convolution(names, batch, func, x.unsqueeze(0), weight, bias, groups=groups, **options).squeeze(0)
    if _shared(weight):
        own_bias, bias = (None, bias) if _shared(bias) else (bias, None)
        y = func(x if _shared(x) else batch.joined(x), weight, bias, groups=groups, **options)
        y = y if _shared(x) else batch.close(y.unflatten(0, (batch.size, len(x))))
        return y if own_bias is None else y + own_bias.to(y.dtype).view(-1, *[1] * (y.dim() - 2))
    if groups == 1 and names is _CONV and not is_batched(x):
        wide = x  # one input for all: an ordinary convolution with M times the filters
    else:
        wide, groups = batch.into_channels(x), groups * batch.size
    filters = batch.joined(weight)
    if wide.dim() == 4:
        filters = filters.to(memory_format=torch.channels_last)
    return batch.out_of_channels(func(wide, filters, batch.joined(bias), groups=groups, **options))


def _normalise(
    batch: OperatorRules,
    func: Any,
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    updates = kwargs["training" if func is F.batch_norm else "use_input_stats"]
    if updates and any(running is not None and _shared(running) for running in (running_mean, running_var)):
        raise Unfusable("updates running statistics that it shares with other members")
    if _shared(input, running_mean, running_var, weight, bias):
        return func(input, running_mean, running_var, weight, bias, *args, **kwargs)
    # Those that are updated must be views.
    mean, variance = (
        batch.open(running).view(-1) if updates and running is not None else batch.joined(running)
        for running in (running_mean, running_var)
    )
    if batch.layout.blocks is not None and func is F.batch_norm and kwargs["training"]:
        running = (
            None if mean is None or variance is None else (mean.view(batch.size, -1), variance.view(batch.size, -1))
        )
        scale, shift = (None if tensor is None else batch.open(tensor) for tensor in (weight, bias))
        x, blocks = batch.open(input), batch.layout.blocks
        return batch.close(block_norm.batch_norm(x, blocks, running, scale, shift, kwargs["momentum"], kwargs["eps"]))
    y = func(batch.into_channels(input), mean, variance, batch.joined(weight), batch.joined(bias), *args, **kwargs)
    return batch.out_of_channels(y)


def _group_norm(
    batch: OperatorRules,
    func: Any,
    input: Tensor,
    num_groups: int,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> Tensor:
    if _shared(input, weight, bias):
        return func(input, num_groups, weight, bias, eps)
    wide = batch.into_channels(input).contiguous()
    return batch.out_of_channels(func(wide, num_groups * batch.size, batch.joined(weight), batch.joined(bias), eps))


def _pool(batch: OperatorRules, func: Any, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if input.dim() != 4 or not is_batched(input):
        return func(input, *args, **kwargs)
    y = func(batch.into_channels(input), *args, **kwargs)
    if y.requires_grad:  # a Flatten sends its gradient channels first, for which the backward would copy all it has
        y.register_hook(_channels_last)
    return batch.out_of_channels(y)


def _channels_last(grad: Tensor | None) -> Tensor | None:
    return None if grad is None else grad.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)


def _table_rows(batch: OperatorRules, indices: Tensor, weight: Tensor, max_norm: float | None, sparse: bool) -> Tensor:
    """Each member's indices into `_table`."""
    if max_norm is not None or (sparse and (is_batched(weight) or weight.requires_grad)):
        raise Unfusable("has an embedding with max_norm or sparse gradients")
    rows = batch.open(indices)
    if _shared(weight):
        return rows
    if rows.numel():  # an index out of range would read another member's table
        recording.validate(rows, partial(_out_of_range, len(weight)), partial(_refuse_out_of_range, len(weight)))
        rows = rows.clamp(0, len(weight) - 1) if recording.healthy() is not None else rows
    return rows + torch.arange(batch.size, device=rows.device).view(-1, *[1] * indices.dim()) * len(weight)


def _table(batch: OperatorRules, weight: Tensor) -> Tensor:
    """The table that the members share, or all their own laid end to end."""
    return weight if _shared(weight) else batch.joined(weight)


def _out_of_range(size: int, rows: Tensor) -> Tensor:
    return ((rows < 0) | (rows >= size)).any()


def _refuse_out_of_range(size: int, rows: Tensor) -> None:
    if _out_of_range(size, rows):
        raise IndexError("index out of range in an embedding")


def _embedding(
    batch: OperatorRules,
    func: Any,
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    rows = _table_rows(batch, input, weight, max_norm, sparse)
    if _shared(input, weight):
        return func(input, weight, padding_idx, None, norm_type, scale_grad_by_freq, sparse)
    if _shared(weight) and weight.requires_grad and scale_grad_by_freq:
        raise Unfusable("scales the gradient of a shared embedding by how often each member uses a row")
    y = batch.close(func(rows, _table(batch, weight), scale_grad_by_freq=scale_grad_by_freq))
    return y if padding_idx is None else torch.where((input == padding_idx % len(weight)).unsqueeze(-1), y.detach(), y)


def _embedding_bag(
    batch: OperatorRules, func: Any, input: Tensor, weight: Tensor, offsets: Tensor | None = None, **options: Any
) -> Tensor:
    rows = _table_rows(batch, input, weight, options.get("max_norm"), options.get("sparse", False))
    if _shared(input, weight, offsets, options.get("per_sample_weights")):
        return func(input, weight, offsets, **options)
    if options.get("scale_grad_by_freq"):
        raise Unfusable("has an EmbeddingBag with scale_grad_by_freq")
    if options.get("padding_idx") is not None:  # every member's padding becomes the first member's
        options["padding_idx"] %= len(weight)
        rows = rows.masked_fill(batch.open(input) == options["padding_idx"], options["padding_idx"])
    options["per_sample_weights"] = batch.joined(options.get("per_sample_weights"))
    if offsets is not None:
        starts = batch.open(offsets).long()
        ends = starts[:, -1] != len(input) if options.get("include_last_offset") else starts[:, -1] > len(input)
        if ends.any() or starts[:, 0].any():
            raise Unfusable("has an EmbeddingBag whose offsets do not cover its input")
        if options.pop("include_last_offset", False):
            starts = starts[:, :-1]
        offsets = (starts + torch.arange(batch.size, device=starts.device).unsqueeze(1) * len(input)).flatten()
    y = func(rows.flatten(0, 1), _table(batch, weight), offsets, **options)
    return batch.close(y.unflatten(0, (batch.size, -1)))


def _attention(batch: OperatorRules, func: Any, *args: Any, **kwargs: Any) -> Any:
    if _shared(*trees.tensors((args, kwargs))):
        if func is F.multi_head_attention_forward:
            drops = args[10] and kwargs["training"]
        else:
            drops = args[4] if len(args) > 4 else kwargs.get("dropout_p")
        if not drops:
            return func(*args, **kwargs)
        args, kwargs = _with_own_query(batch, *args, **kwargs)  # each member draws its own mask
    device = args[0].device.type if args else kwargs["query"].device.type
    if func is F.scaled_dot_product_attention and torch.is_autocast_enabled(device):  # vmap would leave the casts out
        args, kwargs = trees.map_tensors(partial(_lowered, torch.get_autocast_dtype(device)), (args, kwargs))
    with sdpa_kernel(SDPBackend.MATH):
        return func(*args, **kwargs)


def _lowered(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() and tensor.dtype != torch.float64 else tensor


def _with_own_query(batch: OperatorRules, query: Tensor, *args: Any, **kwargs: Any) -> Any:
    return (batch.close(batch.open(query)), *args), kwargs


def _recurrent(batch: OperatorRules, func: Any, input: Tensor, *args: Any) -> Any:
    if _shared(input, *trees.tensors(args)):
        if func not in recurrent.LAYERS or not recurrent.drops(*args):
            return func(input, *args)
        input = batch.close(batch.open(input))  # each member draws its own masks
    return recurrent.OPERATORS[func](input, *args)


def _dropout(batch: OperatorRules, func: Any, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if isinstance(rates := kwargs.get("p"), Rates):
        if not kwargs["training"]:
            return input
        draws = batch.open(torch.rand(input.shape, dtype=torch.float32, device=input.device)).contiguous()
        mask = batch.close(mask_for(batch.open(input), rates, batch.layout.index, draws))
        return input.mul_(mask) if kwargs["inplace"] else input * mask
    if not is_batched(input) and kwargs["training"] and kwargs["p"]:
        if kwargs.get("inplace"):  # as vmap would, also in the check, which draws nothing
            raise RuntimeError("dropout in place of a tensor that all members share")
        input = batch.close(batch.open(input))  # a shared input still gets one mask per member
    return func(input, *args, **kwargs)


def _empty(batch: OperatorRules, func: Any, *args: Any, **kwargs: Any) -> Tensor:
    """It is about to be filled, as by `normal_` in `rsample`, and each member needs its own numbers."""
    made = func(*args, **kwargs)
    if is_batched(made):
        return made
    return batch.close(made.new_empty_strided((batch.size, *made.shape), (made.numel(), *made.stride())))


def _gumbel_softmax(batch: OperatorRules, func: Any, *args: Any, **kwargs: Any) -> Tensor:
    with batch:
        return gumbel_softmax(*args, **kwargs)


def _by_copy(batch: OperatorRules, func: Any, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """vmap would run this in-place operator member by member, but it can batch the one that returns a new tensor."""
    old = input.clone() if torch.is_grad_enabled() else input  # a backward may need it
    return input.copy_(getattr(Tensor, func.__name__[:-1])(old, *args, **kwargs))


def _index_fill(batch: OperatorRules, func: Any, input: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    """vmap lays the members end to end, so that an index of -1, or one out of range, would reach another's."""
    size = input.shape[dim]
    chosen = torch.zeros(size, dtype=torch.bool, device=input.device)
    chosen = chosen.scatter(0, torch.where(index < 0, index + size, index).view(-1), True)
    chosen = chosen.view(size, *[1] * (input.dim() - 1 - dim % input.dim()))
    return input.masked_fill_(chosen, value) if func is Tensor.index_fill_ else input.masked_fill(chosen, value)


def _one_hot(batch: OperatorRules, func: Any, tensor: Tensor, num_classes: int = -1) -> Tensor:
    """vmap would give zeros for a class out of range."""
    if _shared(tensor) or num_classes < 0:
        return func(tensor, num_classes)
    return batch.close(func(batch.open(tensor), num_classes))


def _set_items(batch: OperatorRules, func: Any, input: Tensor, index: Any, value: Any) -> None:
    """`x[mask] = 0` needs no shape that depends on values, though vmap takes it to."""
    masks = isinstance(index, Tensor) and index.dtype == torch.bool and index.shape == input.shape[: index.dim()]
    if masks and isinstance(value, int | float):
        input.masked_fill_(index[(..., *[None] * (input.dim() - index.dim()))], value)
    else:
        func(input, index, value)


def _view(batch: OperatorRules, func: Any, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    try:
        return func(input, *args, **kwargs)
    except RuntimeError:  # channels last, where the member's own tensor would have been contiguous
        return func(input.contiguous(), *args, **kwargs)


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    others = [axis for axis in range(v.dim()) if dim == -1 or axis != dim % v.dim()]  # -1 stands for the whole norm
    return v * (g / (torch.linalg.vector_norm(v, dim=others, keepdim=True) if others else v.abs()))


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda batch, func, *args, **kwargs: function(*args, **kwargs)


_CONV = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
_TRANSPOSED = ("input", "weight", "bias", "stride", "padding", "output_padding", "groups", "dilation")
_LAYERS: dict[Any, Callable[..., Any]] = {
    F.linear: _linear,
    **dict.fromkeys((F.conv1d, F.conv2d, F.conv3d), partial(_convolution, _CONV)),
    **dict.fromkeys((F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d), partial(_convolution, _TRANSPOSED)),
    **dict.fromkeys((F.batch_norm, F.instance_norm), _normalise),
    **dict.fromkeys((F.max_pool2d, F.avg_pool2d, F.adaptive_avg_pool2d, F.adaptive_max_pool2d), _pool),
    F.group_norm: _group_norm,
    F.embedding: _embedding,
    F.embedding_bag: _embedding_bag,
    **dict.fromkeys((F.scaled_dot_product_attention, F.multi_head_attention_forward), _attention),
    **dict.fromkeys(recurrent.OPERATORS, _recurrent),
}
_RULES = _LAYERS | {
    **dict.fromkeys(DROPOUTS, _dropout),
    **dict.fromkeys((torch.empty, torch.empty_like, Tensor.new_empty), _empty),
    F.gumbel_softmax: _gumbel_softmax,
    **dict.fromkeys((Tensor.addcdiv_, Tensor.addcmul_, Tensor.clamp_, Tensor.lerp_, Tensor.scatter_), _by_copy),
    **dict.fromkeys((torch.index_fill, Tensor.index_fill, Tensor.index_fill_), _index_fill),
    F.one_hot: _one_hot,
    Tensor.view: _view,
    Tensor.__setitem__: _set_items,
    weight_norm: _plain(_weight_norm),
}
