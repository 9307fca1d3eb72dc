"""A recorded call as plain data: buffers, views of them, and the operators that ran on those views.

Tensors are followed by their memory, not by their identity. So a view operator leaves no node, and an alias that no
operator made (`p.data`, a saved tensor) is still recognised.
"""

import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from orchestrator.compat.dispatch import direct
from orchestrator.watch.values import bytes_of


class Origin(Enum):
    ARGUMENT = auto()  # a tensor argument of the call
    GRADIENT = auto()  # a `.grad` that was there when the call began
    EXTERNAL = auto()  # memory that outlives the call, such as a weight. A replay uses its address.
    LITERAL = auto()  # made from Python values in the call, as by torch.tensor([1, 2])
    OPERATOR = auto()
    CALL = auto()  # the result of a host call


class View(NamedTuple):
    """A tensor, by its place in a buffer. A tensor with no elements has the buffer -1."""

    buffer: int
    offset: int
    size: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    conjugated: bool = False
    negated: bool = False


@dataclass
class Buffer:
    origin: Origin
    base: View  # the tensor by which a replay gets hold of it
    position: int = 0  # among the arguments, or the gradients
    storage: "weakref.ref[torch.UntypedStorage] | None" = None  # of an external one
    address: int = 0
    size: int = 0  # in bytes
    value: Tensor | None = None  # of a literal
    unwritten: bool = False  # from torch.empty, and not filled yet


class NodeKind(Enum):
    OPERATOR = auto()
    KERNEL = auto()  # one of our own, which a CUDA graph can hold
    HOST = auto()  # Python that must run at each replay


@dataclass
class TraceNode:
    kind: NodeKind
    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]  # with Views in place of tensors
    kwargs: dict[str, Any]
    result: Any  # the same, with None for all that is not a new buffer
    reads: set[int]
    writes: set[int]
    where: str
    grad_mode: bool | None = None  # if the function looks at it
    pure: bool = False  # may it be dropped if nothing uses its result?
    drew: bool = False  # did it take random numbers? Attention with no dropout may, and does not.
    waits: bool = False  # does it wait for the device?
    foreign: bool = False  # not torch's, so the shapes of its results are not known to be fixed
    only_checks: bool = False  # is it a host call that does nothing but raise at bad values?
    operator: Any = None  # as `torch.ops` has it

    @property
    def generators(self) -> list[torch.Generator]:
        return [value for value in (*self.args, *self.kwargs.values()) if isinstance(value, torch.Generator)]

    @cached_property
    def given(self) -> list[View]:
        return list(views_in((self.args, self.kwargs)))

    @cached_property
    def made(self) -> list[View]:
        return list(views_in(self.result))


def generators_of(nodes: Sequence[TraceNode]) -> set[torch.Generator]:
    return {generator for node in nodes for generator in node.generators}


def dense_strides(size: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(size[axis + 1 :]) for axis in range(len(size)))


def extent(view: View) -> int:
    """The elements from its first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(view.size, view.stride))


def describe(tensor: Tensor, buffer: int) -> View:
    place = int(tensor.storage_offset()) if tensor.numel() else 0, tuple(tensor.shape), tensor.stride()
    return View(buffer, *place, tensor.dtype, tensor.device, tensor.is_conj(), tensor.is_neg())


def node_like(like: TraceNode, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> TraceNode:
    """One that was not recorded, for the place of `like`. Without a result it edits its first argument."""
    reads, writes = ({view.buffer for view in views_in(tree)} - {-1} for tree in ((args, kwargs), result or args[:1]))
    name = operator.overloadpacket.__name__
    node = TraceNode(NodeKind.OPERATOR, name, direct(operator), args, kwargs, result, reads, writes, like.where)
    node.operator, node.pure = operator, result is not None
    return node


def allocation(like: TraceNode, view: View) -> TraceNode:
    options = {"dtype": view.dtype, "device": view.device}
    return node_like(like, torch.ops.aten.empty_strided.default, (list(view.size), list(view.stride)), options, view)


def views_in(tree: Any) -> Iterator[View]:
    if isinstance(tree, View):
        yield tree
    elif isinstance(tree, list | tuple | dict):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from views_in(item)


def map_views(function: Callable[[View], Any], tree: Any) -> Any:
    if isinstance(tree, View):
        return function(tree)
    if isinstance(tree, list | tuple):
        return (list if isinstance(tree, list) else tuple)(map_views(function, item) for item in tree)
    return {name: map_views(function, item) for name, item in tree.items()} if type(tree) is dict else tree


@dataclass
class Trace:
    buffers: list[Buffer] = field(default_factory=list)
    nodes: list[TraceNode] = field(default_factory=list)
    results: list[Any] = field(default_factory=list)  # the leaves of what the call returned
    result_spec: Any = None
    stored: tuple[str, ...] = ()  # attributes that it assigned. If there are any, the results are (result, *values).
    gradients: list[View] = field(default_factory=list)  # the new `.grad`s that the call left
    checked_at: int = 0  # how many nodes it has up to its last check that a GPU defers
    draws: set[bytes] = field(default_factory=set)  # the states in which it found generators that it was given

    @property
    def outputs(self) -> list[View]:
        return list(views_in((self.results, self.gradients)))

    def kept(self) -> set[int]:
        """The buffers that the caller gets."""
        return {view.buffer for view in self.outputs}

    def written(self) -> set[int]:
        """The buffers that operators and kernels edit."""
        return {buffer for node in self.nodes if node.kind is not NodeKind.HOST for buffer in node.writes}


def difference(one: Trace, other: Trace) -> str | None:
    """How two calls differed, worded to follow 'it'; None if a replay of one is the other."""
    for first, second in zip(one.nodes, other.nodes):
        if (first.kind, first.name) != (second.kind, second.name):
            return f"ran other operators from one call to the next: {first.name}, then {second.name}{second.where}"
        if not _same_arguments(first, second):
            return f"gave {second.name} other numbers or shapes from one call to the next{second.where}"
        for view in second.given:
            if view.buffer >= 0 and not _same_buffer(one.buffers[view.buffer], other.buffers[view.buffer]):
                return f"gave {second.name} another tensor from outside from one call to the next{second.where}"
    if len(one.nodes) != len(other.nodes):
        extra = max(one.nodes, other.nodes, key=len)[min(len(one.nodes), len(other.nodes))]
        return f"ran {extra.name} in one call and not in the next{extra.where}"
    ends = [(trace.results, trace.result_spec, trace.stored, trace.gradients) for trace in (one, other)]
    if not _same_value(*ends) or not all(map(_same_buffer, one.buffers, other.buffers)):
        return "returned or stored other Python values or outside tensors from one call to the next"
    return None


def _same_arguments(one: TraceNode, other: TraceNode) -> bool:
    if one.kind is NodeKind.HOST:  # its other arguments are its own affair
        return list(views_in((one.args, one.result))) == list(views_in((other.args, other.result)))
    return _same_value((one.args, one.kwargs, one.result), (other.args, other.kwargs, other.result))


def _same_value(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    if isinstance(one, list | tuple) and not isinstance(one, View):
        return len(one) == len(other) and all(map(_same_value, one, other))
    if isinstance(one, dict):
        return _same_value(list(one.items()), list(other.items()))
    if isinstance(one, torch.Generator):  # torch wraps it anew for each operator
        return one.initial_seed() == other.initial_seed()
    return bool(one == other) or (one != one and other != other)


def _same_buffer(one: Buffer, other: Buffer) -> bool:
    if (one.origin, one.position) != (other.origin, other.position):
        return False
    if one.value is not None and other.value is not None:
        return one.address == other.address or bytes_of(one.value) == bytes_of(other.value)
    if one.storage is None or other.storage is None:
        return True
    return one.storage() is other.storage() is not None and one.address == other.address
