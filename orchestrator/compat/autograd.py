"""The state of the autograd engine and of function transforms, which torch keeps to itself."""

from collections.abc import Container, Iterator, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from orchestrator.compat.lookup import private

# Tells one backward from another that runs inside it or in another thread. It is -1 outside any.
backward_id = private("torch._C:_current_graph_task_id")
# Inside a backward: is it a plain one, not `autograd.grad` or `backward(inputs=...)`?
accumulating = private("torch.autograd:_is_checkpoint_valid")
# Inside a backward: was it given retain_graph=True?
keeps_graph = private("torch._C:_autograd._get_current_graph_task_keep_graph")
profiler_enabled = private("torch.autograd:_profiler_enabled")
# Activation checkpointing ends a repeated forward with this exception, which must not be taken for a failure.
StopRecomputation = private("torch.utils.checkpoint:_StopRecomputationError")

# torch.vmap does not tell its level, which operator rules need to look inside a batched tensor.
enter_vmap = private("torch._C:_functorch._vmap_increment_nesting")
leave_vmap = private("torch._C:_functorch._vmap_decrement_nesting")
add_batch_dim = private("torch._C:_functorch._add_batch_dim")
remove_batch_dim = private("torch._C:_functorch._remove_batch_dim")
is_batched = private("torch._C:_functorch.is_batchedtensor")
# The very tensor inside a batched one, as autograd knows it, and the axis on which it has the members.
unwrapped = private("torch._C:_functorch.get_unwrapped")
batch_axis = private("torch._C:_functorch.maybe_get_bdim")
# Under vmap, torch refuses `backward`, `requires_grad_` and autograd Functions. In this context it does not.
outside_vmap = private("torch._functorch.pyfunctorch:temporarily_clear_interpreter_stack")

_current_node = private("torch._C:_current_autograd_node")
_transforms_active = private("torch._C:_are_functorch_transforms_active")
_is_legacy_batched = private("torch._C:_functorch.is_legacy_batchedtensor")
_is_wrapped = private("torch._C:_functorch.is_functorch_wrapped_tensor")


def under_transform() -> bool:
    """Is a torch.func transform or forward-mode differentiation in progress?"""
    return _transforms_active() or torch.autograd.forward_ad._current_level >= 0


def any_transformed(tensors: Sequence[Tensor]) -> bool:
    """Is one a batch of gradients, as under `is_grads_batched` or vmap?"""
    return any(_is_legacy_batched(tensor) or _is_wrapped(tensor) for tensor in tensors)


def graph_nodes(tensors: Sequence[Tensor], ends: Container[Any] = ()) -> Iterator[Any]:
    """Each node that a backward from these tensors could reach before it came to one of `ends`."""
    waiting: list[Any] = [tensor.grad_fn for tensor in tensors]
    seen = set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen and node not in ends:
            seen.add(node)
            yield node
            waiting += [following for following, _ in node.next_functions]


def spending_node() -> Any:
    """Inside a backward: the node that is running, if it has saved tensors that are about to be freed; else None."""
    node = _current_node()
    kind: Any = type(node)
    if node is None or keeps_graph():
        return None
    try:
        saves = node._raw_saved_tensors if is_custom_function(node) else _saves_tensors(kind)
    except RuntimeError:  # it has run before, so it needs nothing that is freed
        return None
    return node if saves else None


@cache
def _saves_tensors(kind: type) -> bool:
    return any(name.startswith("_raw_saved_") for name in dir(kind))


def is_custom_function(node: Any) -> bool:
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def is_plain_view(tensor: Tensor) -> bool:
    """Does its gradient reach its base through torch's view operators alone? A custom Function may return a view."""
    base, node = tensor._base, tensor.grad_fn
    if base is None or not base.requires_grad or base.dtype != tensor.dtype:
        return False
    end = torch.autograd.graph.get_gradient_edge(base).node
    while node is not None and node is not end and not is_custom_function(node) and node.name()[-1].isdigit():
        node = node.next_functions[0][0]
    return node is end


def backward_can_be_intercepted() -> bool:
    """Does `backward(inputs=...)` tell the tensors in `inputs`, as `autograd.grad` does?"""
    return "handle_torch_function" in torch.autograd.backward.__code__.co_names
