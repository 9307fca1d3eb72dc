"""Routed members whose only weights are linear layers, such as gated experts and LoRA adapters, with no padding.

Such members differ only in those layers. So one member's forward runs once, on the rows of all, and each of its linear
layers becomes a *grouped product*, which multiplies every member's rows by that member's weight. All else, a shared
base model included, is ordinary operators on an ordinary batch. members/rows.py establishes that rows stay apart.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from orchestrator.base import trees
from orchestrator.compat.functions import intercepted
from orchestrator.kernels import blocks
from orchestrator.kernels.c_kernel import CKernel
from orchestrator.kernels.columns import Room, columns
from orchestrator.kernels.function import ChainKernel
from orchestrator.kernels.interface import KernelContext, Layout
from orchestrator.kernels.mask import GradMask
from orchestrator.kernels.triton_kernel import TritonKernel
from orchestrator.members.call import Call
from orchestrator.members.chain import Chain, Linear
from orchestrator.members.rows import DESCRIBE, name_of
from orchestrator.members.signature import Unfusable
from orchestrator.members.stand_in import StandIn
from orchestrator.watch import recording

Product = Callable[[Tensor, Linear], Tensor]  # of rows x features
_ALIGNMENT = 16  # bytes, of what torch's grouped product takes
# Such a processor multiplies bfloat16 in float32 anyway, and is several times faster if it is given that.
_EMULATES_HALVES = torch.backends.cpu.get_cpu_capability() == "AVX2"
# On any other, float32 wins up to these weights and multiply-adds of one member: each half product is slow to set up.
_SMALL_LAYER, _SMALL_PRODUCT = 1 << 14, 1 << 20
_MOST_GROUPS = 1023  # that torch's grouped product takes on a GPU
_TORCHS = "torch's grouped product"


class _Weight(Tensor):
    """Takes the place of a member's tensor. It has no values, so nothing can compute with one member's by mistake."""

    position: int
    column: Tensor
    product: Product

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear:
            return _linear(*args, **kwargs or {})
        if name_of(func) in DESCRIBE or name_of(func) in ("size", "shape"):
            return func(args[0].column[0], *args[1:], **kwargs or {})
        _refuse()


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise Unfusable("used its weights only in linear layers when it was first called, and now does more")


def _linear(input: Tensor, weight: Any, bias: Any = None) -> Tensor:
    if isinstance(input, _Weight) or not isinstance(weight, _Weight) or not isinstance(bias, _Weight | None):
        _refuse()
    layer = Linear(weight.position, None if bias is None else bias.position)
    with intercepted():  # the products are autograd Functions of our own
        y = weight.product(input.flatten(0, -2), layer)
    return y if input.dim() == 2 else y.view(*input.shape[:-1], -1)


def _forward(stand_in: StandIn, tensors: Sequence[Tensor], product: Product, rows: Sequence[Tensor]) -> Any:
    weights = [torch.empty(0, device="meta").as_subclass(_Weight) for _ in tensors]
    for k, weight in enumerate(weights):
        vars(weight).update(position=k, column=tensors[k], product=product)
    with stand_in.holding(weights) as member, intercepted(_refuse, _refuse):
        output = member(*rows)
    if any(isinstance(leaf, _Weight) or leaf.shape[:1] != rows[0].shape[:1] for leaf in trees.tensors(output)):
        raise Unfusable("returns something that does not have one row for each row")
    return output


def on_equal_rows(stand_in: StandIn, tensors: Sequence[Tensor], rows: Sequence[Tensor], size: int) -> Any:
    """For the check against the loop: `size` members with the weights `tensors`, each on all the rows."""

    def product(x: Tensor, layer: Linear) -> Tensor:
        y = x.unflatten(0, (size, -1)) @ tensors[layer.weight].mT
        return (y if layer.bias is None else y + tensors[layer.bias].unsqueeze(1).to(y.dtype)).flatten(0, 1)

    output = _forward(stand_in, tensors, product, [torch.cat([x] * size) for x in rows])
    return trees.map_tensors(lambda leaf: leaf.unflatten(0, (size, -1)), output)


class GroupedProducts:
    """The kernel of one group. For each layer it takes our C or Triton kernel if that suits, or else torch's."""

    def __init__(self, members: KernelContext) -> None:
        self._members, self._weights = members, members.stack.weights
        self._kernels: dict[Linear, list[ChainKernel]] = {}

    def description(self, layers: Sequence[Linear], layout: Layout, rows: int) -> str | None:
        """How these layers would run on so many rows, or None if one of them cannot."""
        ways: dict[str, None] = {}
        for layer in layers:
            column = self._weights.columns[layer.weight]
            with recording.paused():
                kernel = self._kernel(column.new_empty(column.shape[2]).expand(rows, -1), layer, layout)
            if kernel is None and not self._torch_serves(layer):
                return None
            ways[_TORCHS if kernel is None else kernel.description] = None
        return f"its own forward around {' and '.join(ways)}"

    def __call__(self, call: Call, layout: Layout, mask: GradMask) -> Any:
        assert layout.starts is not None
        rows, room = call.args, Room(mask.stack)
        tensors = columns(mask, None, room)
        if layout.spare:
            rows = tuple(blocks.without_spare(x, layout.starts) for x in rows)
        segments = _Segments(layout, len(rows[0]))
        product = partial(self._product, tensors, segments, room)
        return mask.guarded(_forward(self._members.stand_in, tensors, product, rows))

    def _product(
        self, tensors: Sequence[Tensor], segments: "_Segments", room: Room, x: Tensor, layer: Linear
    ) -> Tensor:
        segments = segments.of(len(x))
        if (kernel := self._kernel(x, layer, segments.layout)) is not None:
            return kernel.on_columns(x, segments.layout, [tensors[k] for k in layer if k is not None], room)
        if not self._torch_serves(layer):
            raise Unfusable("gives a linear layer an input that no grouped product takes")
        return segments.product(x, tensors[layer.weight], None if layer.bias is None else tensors[layer.bias])

    def _kernel(self, x: Tensor, layer: Linear, layout: Layout) -> ChainKernel | None:
        if layer not in self._kernels:
            self._kernels[layer] = self._build(layer)
        return next((kernel for kernel in self._kernels[layer] if kernel.suits(Call((x,), {}, True), layout)), None)

    @recording.paused()
    def _build(self, layer: Linear) -> list[ChainKernel]:
        with torch.inference_mode(False):
            built = [kind.build(self._members, Chain(False, (layer,))) for kind in (TritonKernel, CKernel)]
        return [kernel for kernel in built if kernel is not None]

    def _torch_serves(self, layer: Linear) -> bool:
        column = self._weights.columns[layer.weight]
        dtype = _computed_in(column)
        if column.is_cuda:  # with any other type or card, torch reads the counts on the host
            usable = dtype == torch.bfloat16 and torch.cuda.get_device_capability(column.device)[0] in (9, 10)
            usable &= len(column) <= _MOST_GROUPS
        else:
            usable = column.is_cpu and dtype in (torch.float32, torch.bfloat16, torch.float16)
        return usable and all(size * dtype.itemsize % _ALIGNMENT == 0 for size in column.shape[1:])


def _computed_in(tensor: Tensor) -> torch.dtype:
    device = tensor.device.type
    casts = torch.is_autocast_enabled(device) and tensor.dtype != torch.float64
    return torch.get_autocast_dtype(device) if casts else tensor.dtype


class _Segments:
    """Which of `rows` rows are each member's, in the forms that the products take."""

    def __init__(self, layout: Layout, rows: int) -> None:
        assert layout.starts is not None
        self.layout, self._starts, self._rows = layout, layout.starts, rows
        self._longer: dict[int, _Segments] = {}

    def of(self, rows: int) -> "_Segments":
        """For a layer that gets several rows for each of ours, such as a sequence's tokens."""
        if rows != self._rows and rows not in self._longer:
            each, layout = rows // self._rows, self.layout
            if rows % self._rows:
                _refuse()
            longer = Layout(layout.size, None, self._starts * each, layout.most * each, layout.spare)
            self._longer[rows] = _Segments(longer, rows)
        return self._longer.get(rows, self)

    @cached_property
    def _ends(self) -> Tensor:
        return self._starts[1:].int()

    @cached_property
    def _owners(self) -> Tensor:
        return torch.searchsorted(self._starts[1:-1], torch.arange(self._rows, device=self._starts.device), right=True)

    def product(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Torch leaves the spare rows unwritten, in the result and in the input's gradient."""
        dtype = _computed_in(weight)
        x = blocks.without_spare(x, self._starts) if self.layout.spare else x
        x, weight = x.to(_computed_in(x)), weight.to(dtype)
        size = weight.shape[1:].numel()
        small = size <= _SMALL_LAYER and len(x) * size <= len(weight) * _SMALL_PRODUCT
        if x.is_cpu and x.dtype == dtype and (_EMULATES_HALVES or small):
            x, weight = x.float(), weight.float()
        y = _TorchsProduct.apply(x, weight, self._ends).to(dtype)
        y = y if bias is None else y + blocks.pick(bias, self._owners).to(dtype)
        return blocks.without_spare(y, self._starts) if self.layout.spare else y


def _aligned(tensor: Tensor) -> Tensor:
    """A matrix, or one for each member, as torch's grouped product takes it."""
    places = tensor.storage_offset(), *tensor.stride()[:-1]
    fits = tensor.stride()[-2:] == (tensor.shape[-1], 1) and not any(n * tensor.itemsize % _ALIGNMENT for n in places)
    return tensor if fits else tensor.clone(memory_format=torch.contiguous_format)


class _TorchsProduct(torch.autograd.Function):
    """Torch's own derivative refuses a gradient with other strides, such as that of a sum."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, weight, ends)
        return F.grouped_mm(_aligned(x), _aligned(weight).mT, offs=ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if grad is None:
            return None, None, None
        (x, weight, ends), (for_x, for_weight, _) = ctx.saved_tensors, ctx.needs_input_grad
        x_grad = _TorchsProduct.apply(grad, weight.mT, ends) if for_x and torch.is_grad_enabled() else None
        if for_x and x_grad is None:
            x_grad = F.grouped_mm(_aligned(grad), _aligned(weight), offs=ends)
        weight_grad = F.grouped_mm(_aligned(grad).mT, _aligned(x), offs=ends) if for_weight else None
        # Some cards leave the gradient of a member with no row unwritten. An H100 is known to write zeros.
        if weight_grad is not None and (x.is_cpu or torch.cuda.get_device_capability(x.device)[0] != 9):
            idle = ends.diff(prepend=ends.new_zeros(1)) == 0
            weight_grad = weight_grad.masked_fill(idle.view(-1, 1, 1), 0)
        return x_grad, weight_grad, None
