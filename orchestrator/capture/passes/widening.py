"""One recorded operator for many members: vmap runs it on scratch tensors, and what vmap calls is noted."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from orchestrator.base import trees
from orchestrator.capture.trace import Buffer, Origin, TraceNode, View, describe, extent, map_views, node_like, views_in
from orchestrator.compat.dispatch import DispatchMode, decomposition_of, schema_of, without_vmap_fallback
from orchestrator.watch.ledger import edited_arguments

_ATEN = torch.ops.aten
# These take a tensor in place of a number, so members may differ in it. `alpha` and `value` scale the second argument.
TAKE_NUMBERS = ("add", "sub", "mul", "div", "lerp", "addcmul", "addcdiv")
# Of the operators that take integers, vmap keeps the members apart in these, whatever the values. For others, such as
# index_fill, it lays the members end to end, so that an index of -1 or one out of range would reach a neighbour.
_SAFE_ON_INTEGERS = "to_copy add sub mul div neg abs clamp clone copy cat stack sum eq ne ge gt le lt where masked_fill"
_SAFE_ON_INTEGERS += " gather scatter scatter_add index index_put index_put_impl index_select index_add embedding"
_SAFE_ON_INTEGERS += " embedding_dense_backward nll_loss_forward nll_loss_backward max_pool2d_with_indices_backward"


def holds_for_all_values(node: TraceNode) -> bool:
    """One call's values cannot show that. With `beta=0`, torch ignores a NaN in the term, and vmap does not."""
    integers = any(not view.dtype.is_floating_point and view.dtype != torch.bool for view in node.given)
    known = node.name.strip("_") in _SAFE_ON_INTEGERS.split()
    return (known or not integers) and node.kwargs.get("beta") != 0 and not node.name.startswith("_foreach")


class _Notes(DispatchMode):
    def __init__(self, like: TraceNode, buffers: list[Buffer]) -> None:
        super().__init__()
        self._like, self._buffers, self.nodes = like, buffers, list[TraceNode]()
        self._places: dict[torch.UntypedStorage, tuple[int, int]] = {}  # a buffer, and where in it the storage begins

    def scratch(self, view: View) -> Tensor:
        make = torch.empty if view.dtype.is_floating_point else torch.zeros  # zeros are good indices
        memory = make(max(0, extent(view)), dtype=view.dtype, device=view.device)
        self._places[memory.untyped_storage()] = view.buffer, view.offset
        return memory.as_strided(view.size, view.stride)

    def view(self, tensor: Tensor) -> View:
        if not tensor.numel():
            return describe(tensor, -1)
        buffer, start = self._places[tensor.untyped_storage()]
        return describe(tensor, buffer)._replace(offset=start + int(tensor.storage_offset()))

    def _made(self, result: Any) -> Any:
        if isinstance(result, list | tuple):
            return list(map(self._made, result))
        if not isinstance(result, Tensor) or not result.numel() or result.untyped_storage() in self._places:
            return None
        self._places[result.untyped_storage()] = len(self._buffers), 0
        self._buffers.append(Buffer(Origin.OPERATOR, self.view(result)))
        return self._buffers[-1].base

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        own_args, own_kwargs = trees.map_tensors(self.view, (args, kwargs or {}))
        result = func(*args, **kwargs or {})
        node, schema = node_like(self._like, func, own_args, own_kwargs, self._made(result)), schema_of(func)
        edited = views_in(edited_arguments(schema, dict(zip(schema.arguments, own_args)) | own_kwargs))
        node.writes = {view.buffer for view in (*edited, *node.made)}
        node.pure = node.writes.isdisjoint(node.reads)
        if node.writes and torch.Tag.inplace_view not in func.tags:
            self.nodes.append(node)
        return result


def _with_numbers(name: str, first: Tensor, second: Any, *rest: Any, **options: Any) -> Tensor:
    for option in options.keys() & {"alpha", "value"}:
        second = second * options.pop(option)
    return getattr(Tensor, name)(first, second, *rest, **options)


def _ways(node: TraceNode, numbers_differ: bool) -> list[Callable[..., Any]]:
    """vmap has no rule for many operators in place, or for the backwards of rarer activations."""
    name = node.name.removesuffix("_")
    if name == "embedding":  # vmap's own rule does not check the range
        return [lambda weight, ids, *_: weight.index_select(0, ids.flatten().long()).view(*ids.shape, -1)]
    own: Any = getattr(_ATEN, name, None)
    if numbers_differ:
        own = lambda *args, **kwargs: _with_numbers(name, *args, **kwargs)  # noqa: E731
    if name != node.name:
        by_copy = [lambda first, *args, **kwargs: first.copy_(own(first, *args, **kwargs))]
        return by_copy if numbers_differ else [node.operator, *by_copy]
    simpler = [decomposition_of(node.operator)] if isinstance(node.result, View) else []
    return [own] if numbers_differ else [node.operator, *simpler]


def widened(
    node: TraceNode, columns: Sequence[Any], axes: Sequence[int | None], buffers: list[Buffer], numbers_differ: bool
) -> tuple[list[TraceNode], list[View]] | None:
    """The nodes and their results, which have the members on axis 0, or None if vmap cannot. It may add buffers.

    `columns` are the node's positional and keyword arguments. Those whose axis is 0 are views with one more axis.
    """
    for way in _ways(node, numbers_differ):

        def one(*given: Any, way: Callable[..., Any] = way) -> list[Tensor]:
            result = way(*given[: len(node.args)], **dict(zip(node.kwargs, given[len(node.args) :])))
            pairs = zip(result, node.result) if isinstance(node.result, list) else [(result, node.result)]
            return [tensor for tensor, view in pairs if view is not None]

        notes = _Notes(node, buffers)
        given = map_views(notes.scratch, list(columns))
        with suppress(RuntimeError, TypeError, KeyError, ValueError, IndexError), without_vmap_fallback():
            with notes:
                results = (
                    _products(*given, **node.kwargs) if _is_affine(node, axes) else torch.vmap(one, tuple(axes))(*given)
                )
            if [(r.shape[1:], r.dtype) for r in results] == [(view.size, view.dtype) for view in node.made]:
                return notes.nodes, list(map(notes.view, results))
    return None


def _is_affine(node: TraceNode, axes: Sequence[int | None]) -> bool:
    """vmap would take four operators for it."""
    return node.name == "addmm" and not node.kwargs and axes[0] == axes[2] == 0 and len(node.args[0].size) == 1


def _products(bias: Tensor, x: Tensor, weight: Tensor) -> list[Tensor]:
    return [torch.baddbmm(bias.unsqueeze(1), x.expand(len(weight), -1, -1), weight)]
