"""A group's weights, gradients and fast path, and their link to autograd.

A kernel differentiates with respect to `autograd_handle()`, the M x P buffer as a single tensor. Ordinarily the
handle's node has an edge to every Parameter, so that `autograd.grad`, DDP and hooks see what they would see in the
loop. A plain backward does not send gradients down those edges: it attaches views of one M x P gradient. On the fast
path there are no such edges, and a request that needs them is answered from the handle's own gradient.
"""

import weakref
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from orchestrator.base.cache import BoundedCache
from orchestrator.compat.autograd import accumulating, backward_id
from orchestrator.compat.tensors import have_hooks, spare_hooks_from_none, version, without_interception
from orchestrator.errors import FusionError
from orchestrator.members.signature import ModuleSignature
from orchestrator.storage.fast_path import FastPath, GradientState, PathState, distributed, make_ordinary
from orchestrator.storage.gradients import ALL, GradientBuffer, Presence, selectors
from orchestrator.storage.parameters import FlatParameters
from orchestrator.watch import recording
from orchestrator.watch.intercept import owner_of

_BY_TENSOR: "weakref.WeakValueDictionary[int, Stack]" = weakref.WeakValueDictionary()
_BY_PATH: "weakref.WeakValueDictionary[object, Stack]" = weakref.WeakValueDictionary()


def stack_of(tensor: Tensor) -> "Stack | None":
    """The stack that `tensor` was last put in. It may have been moved out since."""
    return _BY_TENSOR.get(id(tensor))


def stacks_of(parameters: Sequence[Tensor]) -> "list[Stack]":
    """Those that train any of the parameters now."""
    found = dict.fromkeys(stack for p in parameters if (stack := stack_of(p)) and id(p) in stack.trainable_ids)
    return [stack for stack in found if not stack.detached()]


class Version(NamedTuple):
    """How often the weights had been edited at some moment."""

    steps: int
    parameters: list[int]  # M x K
    frozen: list[int]


class Stack:
    def __init__(self, signatures: Sequence[ModuleSignature]) -> None:
        for signature in signatures:  # they may come from another stack
            for parameter in signature.trainable:
                make_ordinary(parameter)
        self.weights = FlatParameters(signatures)
        self.grads = GradientBuffer(self.weights)
        self.fast_path = FastPath(self.weights, self.grads, _differentiate)
        self.has_containers = signatures[0].has_containers
        self.owner: Callable[[], object] = lambda: None
        self.steps = 0  # edits of the whole buffer, which the Parameters' own versions do not show
        self.row_of = {id(row[0]): n for n, row in enumerate(self.weights.rows) if row}
        self.trainable_ids = frozenset(map(id, self.weights.parameters))
        self._handles = BoundedCache[bytes | None, Tensor](4)
        self.edgeless_handle: Tensor | None = None
        # On the fast path the Parameters and their autograd nodes form a cycle that Python cannot collect.
        weakref.finalize(self, self.fast_path.release).atexit = False
        _BY_PATH[self.fast_path] = self
        _BY_TENSOR.update({id(tensor): self for row in self.weights.rows for tensor in row})

    def claim(self, owner: object) -> None:
        """While `owner` lives, others compute on rows of this stack and do not move its members to one of theirs."""
        self.owner = weakref.ref(owner)

    def detached(self) -> bool:
        """Has a member's tensor left the buffer?"""
        moved = (not self.fast_path.active and self.weights.parameters_moved()) or self.weights.constants_moved()
        if moved:
            self.forget_edges()
        return moved

    def forget_edges(self) -> None:
        """Autograd expects a Parameter to keep its shape for as long as an edge to it is kept, and pruning does not."""
        self._handles.clear()

    def version(self) -> Version:
        return Version(self.steps, self.fast_path.versions(), list(map(version, self.weights.frozen)))

    def require_version(self, then: Version, rows: np.ndarray | None) -> None:
        """Raise if the weights of the members `rows` (None for all) have been edited since."""
        now = self.version()
        if now == then:
            return
        if now.steps == then.steps and rows is not None:
            edited = np.not_equal(now.parameters, then.parameters), np.not_equal(now.frozen, then.frozen)
            if not any(flags.reshape(self.weights.size, -1)[rows].any() for flags in edited):
                return
        raise FusionError(
            "A member's weights were modified in place between this forward and its backward. "
            "Call backward before the optimiser's step, or run the forward again."
        )

    def edited(self) -> None:
        self.steps += 1

    def autograd_handle(self, trainable: np.ndarray | None) -> Tensor:
        """The buffer, for a forward in grad mode in which the parameters `trainable` need a gradient."""
        if not self.weights.parameters or (trainable is not None and not trainable.any()):
            return self.weights.flat
        if self.fast_path.active:
            if self.edgeless_handle is None:
                with recording.paused():
                    anchor = torch.zeros((), device=self.weights.flat.device, requires_grad=True)
                    self.edgeless_handle = _Handle.apply(weakref.ref(self), False, anchor)
            return self.edgeless_handle
        key = None if trainable is None else trainable.tobytes()
        if key not in self._handles:
            with without_interception():
                self._handles[key] = _Handle.apply(weakref.ref(self), True, *self.weights.parameters)
        return self._handles[key]

    def enter_recording(self, clearing: bool = False) -> None:
        """Call before using the gradients. `clearing` says that they are about to be dropped."""
        recording.join(self, lambda: GradientState(self.grads, self.fast_path, clearing))

    def gradient_cells(self, grad: Tensor, presence: Presence) -> list[Tensor | None]:
        """One gradient for each parameter, as autograd would give them."""
        cells = self.weights.cells(grad.clone(memory_format=torch.contiguous_format))
        return [cell if wanted else None for cell, wanted in zip(cells, selectors(presence.on_host(self.grads.shape)))]


class _Handle(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stack: "weakref.ref[Stack]", has_edges: bool, *edges: Tensor) -> Tensor:
        ctx.stack, ctx.has_edges, ctx.nothing = stack, has_edges, (None,) * (2 + len(edges))
        ctx.set_materialize_grads(False)
        return ctx.stack().weights.flat.data

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        stack: Stack = ctx.stack()
        if grad is None:
            return ctx.nothing
        presence, parameters = stack.grads.reached(backward_id()), stack.weights.parameters
        if (trainable := stack.fast_path.trainable()) is not None:  # some may have been frozen since the forward
            if stack.fast_path.active and not trainable.any():
                return ctx.nothing
            cells = trainable if presence.cells is None else presence.cells & trainable
            presence = Presence(cells, presence.rows)
        plain = accumulating() and not torch.is_grad_enabled()
        if plain and (stack.fast_path.active or not (distributed() or have_hooks(parameters))):
            with stack.grads.lock:
                stack.grads.add(grad, presence)
            return ctx.nothing
        grads = stack.gradient_cells(grad, presence)
        if ctx.has_edges:
            for parameter in compress(parameters, [cell is None for cell in grads]):
                spare_hooks_from_none(parameter)
            return None, None, *grads
        stack.fast_path.before_use()
        reached = [cell is not None for cell in grads]
        torch.autograd.backward(
            list(compress(parameters, reached)),
            list(compress(grads, reached)),
            create_graph=torch.is_grad_enabled(),
        )
        return ctx.nothing


def _differentiate(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`autograd.grad` or `backward(inputs=...)`, where a forward may have had no edges to the inputs."""
    inputs = args[1] if func is torch.autograd.grad else kwargs.get("inputs") or ()
    owners = dict.fromkeys(_BY_PATH.get(owner_of(tensor)) for tensor in inputs if isinstance(tensor, Tensor))
    stacks = [stack for stack in owners if stack is not None and stack.fast_path.state is PathState.DRAINING]
    if not stacks:
        return func(*args, **kwargs)
    if func is torch.autograd.grad:
        return _gradients(args[0], inputs, stacks, kwargs)
    options = {"grad_outputs": kwargs["grad_tensors"], "retain_graph": kwargs["retain_graph"]}
    options |= {"create_graph": kwargs["create_graph"], "allow_unused": True}
    inputs = list({id(tensor): tensor for tensor in inputs}.values())
    for tensor, grad in zip(inputs, _gradients(args[0], inputs, stacks, options)):
        if grad is not None:
            with torch.set_grad_enabled(kwargs["create_graph"]):
                tensor.grad = grad.clone() if tensor.grad is None else tensor.grad + grad
    return None


def _gradients(outputs: Any, inputs: Sequence[Any], stacks: Sequence[Stack], options: dict[str, Any]) -> Any:
    reached: dict[Stack, Presence] = dict.fromkeys(stacks, ALL)

    def note_reached(stack: Stack) -> Any:
        return lambda _: reached.__setitem__(stack, stack.grads.reached(backward_id()))

    handles = [stack.edgeless_handle for stack in stacks if stack.edgeless_handle is not None]
    stacks = [stack for stack in stacks if stack.edgeless_handle is not None]
    hooks = [handle.register_hook(note_reached(stack)) for stack, handle in zip(stacks, handles)]
    try:
        lenient: Any = options | {"allow_unused": True, "materialize_grads": False}
        found = list(torch.autograd.grad(outputs, [*inputs, *handles], **lenient))
    finally:
        for hook in hooks:
            hook.remove()
    through_handles: dict[int, Tensor | None] = {}
    with torch.set_grad_enabled(bool(options.get("create_graph"))):
        for stack, flat in zip(stacks, found[len(inputs) :]):
            if flat is not None:
                batched = options.get("is_grads_batched")
                parts = [stack.gradient_cells(one, reached[stack]) for one in (flat if batched else [flat])]
                cells = [c[0] if c[0] is None or not batched else torch.stack(c) for c in zip(*parts)]
                through_handles |= zip(map(id, stack.weights.parameters), cells)
        for n, tensor in enumerate(inputs):
            if (cell := through_handles.get(id(tensor))) is not None:
                found[n] = cell if found[n] is None else found[n] + cell
    for n, tensor in enumerate(inputs):
        if found[n] is None and options.get("materialize_grads"):
            found[n] = torch.zeros_like(tensor, requires_grad=True)
        elif found[n] is None and not options.get("allow_unused"):
            raise RuntimeError(
                f"The differentiated Tensor at index {n} appears to not have been used in the graph. "
                "Set allow_unused=True if this is the desired behavior."
            )
    return tuple(found[: len(inputs)])
