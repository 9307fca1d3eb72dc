"""A member's own `autograd.Function`, applied once for its whole group.

Autograd gets one Function of ours, on the real tensors with the members on axis 0. Its forward and its backward run the
user's under vmap, with a stand-in for the context.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction

from orchestrator import fallbacks
from orchestrator.base import trees
from orchestrator.compat.autograd import any_transformed, is_batched, outside_vmap, under_transform
from orchestrator.compat.functions import has_setup_context, intercepted
from orchestrator.compat.tensors import version
from orchestrator.errors import FusionError
from orchestrator.kernels.interface import Layout
from orchestrator.kernels.rules import OperatorRules, vmapped
from orchestrator.members.signature import Unfusable
from orchestrator.watch.values import is_constant

_REENTRANT = "uses activation checkpointing with use_reentrant=True; pass use_reentrant=False"


class _Context:
    """What the user's code takes for `ctx`. Its own attributes go into its `__dict__`."""

    __slots__ = ("__dict__", "_constant", "_materialize", "needs_input_grad", "saved_tensors")

    def __init__(self, needs_input_grad: Sequence[bool], saved: Sequence[Any] = ()) -> None:
        self.needs_input_grad, self.saved_tensors = tuple(needs_input_grad), tuple(saved)
        self._constant: Sequence[Tensor] = ()
        self._materialize = True

    @property
    def saved_variables(self) -> tuple[Any, ...]:
        return self.saved_tensors

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        self.saved_tensors = tensors

    def save_for_forward(self, *tensors: Tensor) -> None:
        """Forward-mode derivatives see the loop."""

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self._constant = tensors

    def set_materialize_grads(self, value: bool) -> None:
        self._materialize = value

    def mark_dirty(self, *tensors: Tensor) -> None:
        raise Unfusable("uses a custom autograd.Function that edits its input in place")


class _Stacked:
    """A tensor that has the members on axis 0, among others that are the same for all."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


def _unwrapped(tree: Any, function: Callable[[Tensor], Tensor]) -> Any:
    leaves, spec = trees.flatten(tree)
    return trees.unflatten([function(leaf.tensor) if isinstance(leaf, _Stacked) else leaf for leaf in leaves], spec)


def _is_plain(value: Any) -> bool:
    return all(is_constant(leaf) or isinstance(leaf, slice | torch.Size) for leaf in trees.flatten(value)[0])


class Options(NamedTuple):
    gate: Callable[[Tensor], Tensor] | None  # for the inputs, as a backward may make something of a zero gradient
    checking: bool  # is this the comparison with the loop, which is to fail if a backward cannot be batched?


def apply(batch: OperatorRules, options: Options, function: Any, *args: Any, **kwargs: Any) -> Any:
    """In place of `function.apply`, inside `batch`."""
    gate = options.gate
    if function is CheckpointFunction:
        raise Unfusable(_REENTRANT)
    if has_setup_context(function):
        bound = inspect.signature(function.forward).bind(*args, **kwargs)
        bound.apply_defaults()
        args, kwargs = bound.args, bound.kwargs
    if kwargs or not all(isinstance(arg, Tensor) or _is_plain(arg) for arg in args):
        raise Unfusable(
            f"gives the custom autograd.Function {function.__name__} something other than tensors and numbers"
        )

    stacked = [isinstance(arg, Tensor) and (is_batched(arg) or arg.requires_grad) for arg in args]
    given = [batch.open(arg) if own else arg for arg, own in zip(args, stacked)]
    with outside_vmap(), intercepted():
        given = [gate(arg) if own and gate is not None else arg for arg, own in zip(given, stacked)]
        result = _ForAll.apply((function, batch.layout, stacked, options._replace(gate=None)), *given)
    return trees.map_tensors(batch.close, result)


class _ForAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, how: tuple[Any, Layout, list[bool], Options], *given: Any) -> Any:
        function, layout, stacked, options = ctx.how = how
        ctx.shapes = [arg.shape[1:] if own else None for arg, own in zip(given, stacked)]
        ctx.stands_for, context = function, _Context(ctx.needs_input_grad[1:])
        with vmapped(layout) as batch:
            args = tuple(batch.close(arg) if own else arg for arg, own in zip(given, stacked))
            with batch, intercepted(partial(apply, batch, options)):
                if has_setup_context(function):
                    function.setup_context(context, args, result := function.forward(*args))
                else:
                    result = function.forward(context, *args)
            outputs = result if isinstance(result, tuple) else (result,)
            if not all(output is None or isinstance(output, Tensor) for output in outputs):
                raise Unfusable("uses a custom autograd.Function that returns something other than tensors")
            opened = [output if output is None else _real(batch, output) for output in outputs]
            # Autograd knows a saved input or output by its identity, and needs that for a second derivative.
            real: dict[int, Any] = {id(one): other for one, other in zip((*outputs, *args), (*opened, *given))}

            def kept(tensor: Tensor) -> Any:
                if not is_batched(tensor):
                    return tensor
                return _Stacked(real[id(tensor)] if id(tensor) in real else batch.open(tensor))

            saved, ctx.attributes = trees.map_tensors(kept, (context.saved_tensors, vars(context)))
        if not all(isinstance(leaf, Tensor) or _is_plain(leaf) for leaf in trees.flatten(vars(context))[0]):
            raise Unfusable("uses a custom autograd.Function that keeps something other than tensors and numbers")
        ctx.stacked = [isinstance(one, _Stacked) for one in saved]
        ctx.save_for_backward(*_unwrapped(saved, lambda tensor: tensor))
        ctx.mark_non_differentiable(*(real[id(tensor)] for tensor in context._constant))
        ctx.set_materialize_grads(context._materialize)
        return tuple(opened) if isinstance(result, tuple) else opened[0]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        function, layout, _, options = ctx.how
        needed = ctx.needs_input_grad[1:]
        saved = [_Stacked(tensor) if own else tensor for tensor, own in zip(ctx.saved_tensors, ctx.stacked)]

        def for_one(pick: Callable[[Tensor], Tensor]) -> list[Tensor | None]:
            context = _Context(needed, _unwrapped(saved, pick))
            vars(context).update(_unwrapped(ctx.attributes, pick))
            found = function.backward(context, *trees.map_tensors(pick, grads))
            found = found if isinstance(found, tuple) else (found,)
            if len(found) < len(needed):
                raise RuntimeError(f"{function.__name__}.backward returned {len(found)} gradients, not {len(needed)}")
            # Autograd would sum a broadcast gradient too, but would take the members' axis for the first of its own.
            wanted = zip(found, needed, ctx.shapes)
            return [grad.sum_to_size(shape) if own and grad is not None else None for grad, own, shape in wanted]

        # A graph of the backward depends on `requires_grad`, which vmap hides from `once_differentiable`.
        decorated = torch.is_grad_enabled() and hasattr(function.backward, "__wrapped__")
        if not (decorated or under_transform() or any_transformed(trees.tensors(grads))):
            given = trees.tensors((grads, _unwrapped((saved, ctx.attributes), lambda tensor: tensor)))
            versions = list(map(version, given))
            try:
                with vmapped(layout) as batch:
                    with batch, intercepted(partial(apply, batch, options)):
                        found = for_one(batch.close)
                    return None, *trees.map_tensors(batch.open, found)
            except (RuntimeError, Unfusable) as error:  # it has taken a branch that the check did not see
                if options.checking or isinstance(error, torch.OutOfMemoryError) or versions != [*map(version, given)]:
                    raise
                fallbacks.report(f"{function.__name__}.backward runs member by member: {fallbacks.first_line(error)}")
        members = [for_one(lambda tensor, n=n: tensor[n]) for n in range(layout.size)]  # type: ignore[misc]
        return None, *map(_stacked, zip(*members))


def _stacked(grads: Sequence[Any]) -> Tensor | None:
    if all(grad is None for grad in grads):
        return None
    if any(grad is None for grad in grads):
        raise FusionError('A custom backward returns None for only some members. Use execution="loop" for them.')
    return torch.stack(list(grads))


def _real(batch: OperatorRules, output: Tensor) -> Tensor:
    """Autograd refuses an edit of a view that a Function has made, and `open` may make one."""
    return batch.open(batch.own_copy(output)).detach()
