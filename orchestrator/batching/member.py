"""The module that a batched function is given for "the member".

It is a stand-in for a group's first member, which for one call holds batched tensors on the whole group's.

The function's backward does not touch the Parameters. Each tensor that could get a gradient has a `Leaf`, which keeps
that gradient for all members at once. `StackGradients` lays a stack's into one M x P tensor, for the optimiser's step
and, when the call ends, for the members' own `.grad`.
"""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from orchestrator.batching.active import ActiveRows
from orchestrator.compat.autograd import outside_vmap
from orchestrator.compat.modules import GLOBAL_HOOKS, HOOKS
from orchestrator.compat.tensors import version, without_modes
from orchestrator.containers.group import Group, as_blocks
from orchestrator.kernels import columns
from orchestrator.kernels.function import ChainKernel
from orchestrator.kernels.interface import Layout
from orchestrator.kernels.mask import GradMask
from orchestrator.members import chain as chains
from orchestrator.members.call import Call
from orchestrator.members.stand_in import StandIn
from orchestrator.storage.gradients import ALL, Presence
from orchestrator.storage.stack import Stack
from orchestrator.watch import recording
from orchestrator.watch.call import Refusal

_UNEVEN = "uses gradients that only some of the members have; call zero_grad first"


class Found(Enum):
    """Which members have a gradient for a parameter when the call begins."""

    NONE = auto()
    ALL = auto()
    SOME = auto()


@dataclass(eq=False)
class Leaf:
    """A parameter, or a tensor that the function has called `requires_grad_` on. Its tensors are not batched ones."""

    value: Tensor
    axis: int = 0  # of the members, in `value`
    grad: Tensor | None = None  # with the members on axis 0
    uneven: bool = False  # only some members have one
    # A gradient from autograd may share memory with others, and one in the buffer will be overwritten. So it is copied
    # before the function gets hold of it. From then on it is that one tensor, as `.grad` is.
    handed_out: bool = False
    frozen: bool = False  # by the function, for a while
    awaited: bool = False  # a backward is under way that will give it its first gradient

    def hand_out(self) -> Tensor | None:
        if self.uneven:
            raise Refusal(_UNEVEN)
        if self.grad is not None and not self.handed_out:
            self.grad, self.handed_out = self.grad.clone(memory_format=torch.contiguous_format), True
        return self.grad

    def set(self, grad: Tensor | None) -> None:
        self.grad, self.uneven, self.handed_out = grad, False, grad is not None

    def add(self, grad: Tensor) -> None:
        if self.uneven or grad.layout != torch.strided:
            raise Refusal(_UNEVEN if self.uneven else "has sparse gradients")
        if self.grad is None:
            self.grad = grad
        elif self.handed_out:
            self.grad.add_(grad)
        else:
            self.grad = self.grad + grad


def found_in(stack: Stack) -> tuple[Found, ...]:
    """For each of the stack's K parameters."""
    collected, count = stack.grads.collected(), stack.grads.shape[1]
    if collected is None or collected[1].rows is not None:
        return (Found.SOME,) * count
    if (cells := collected[1].cells) is None:
        return (Found.ALL,) * count
    return tuple(Found.ALL if own.all() else Found.SOME if own.any() else Found.NONE for own in cells.T)


class StackGradients:
    def __init__(self, stack: Stack, columns: list[Tensor], found: tuple[Found, ...], tentative: bool) -> None:
        """If `tentative`, the members' gradients stay as they are until `commit`."""
        self._stack, self._tentative = stack, tentative
        self.leaves = [Leaf(column, uneven=own is Found.SOME) for column, own in zip(columns, found)]
        if Found.ALL in found:
            flat, _ = stack.grads.collected()  # type: ignore[misc]
            for leaf, own, column in zip(self.leaves, found, stack.grads.columns_of(flat)):  # type: ignore[arg-type]
                leaf.grad = column if own is Found.ALL else None
        self._at_first = [(leaf.grad, leaf.uneven) for leaf in self.leaves]
        self._flat: Tensor | None = None
        self._copied: dict[int, tuple[Tensor, int]] = {}  # by column: a gradient that was handed out, and its version

    def gathered(self, columns: Iterable[int]) -> tuple[Tensor, Presence]:
        """An M x P tensor in which these columns are up to date, and which parameters have a gradient."""
        grads = self._stack.grads
        flat = self._working_buffer()
        for k in columns:
            leaf, target = self.leaves[k], self._targets[k]
            if leaf.uneven:
                raise Refusal(_UNEVEN)
            if leaf.grad is None or leaf.grad.data_ptr() == target.data_ptr() or self._is_copied(k, leaf.grad):
                continue
            target.copy_(leaf.grad.detach())
            if leaf.handed_out:
                self._copied[k] = leaf.grad, version(leaf.grad)
            elif not leaf.grad.requires_grad:
                leaf.grad = target
        present = [leaf.grad is not None for leaf in self.leaves]
        return flat, ALL if all(present) else Presence(np.tile(present, (grads.shape[0], 1)))

    def _is_copied(self, k: int, grad: Tensor) -> bool:
        then: Any = self._copied.pop(k, (None, 0))
        if same := then[0] is grad and then[1] == version(grad):
            self._copied[k] = then
        return same

    def _working_buffer(self) -> Tensor:
        """The stack's own if that is free, so that `commit` has nothing to copy."""
        grads = self._stack.grads
        if self._flat is None:
            if not self._tentative:
                grads.clear()
            flat = torch.zeros_like(self._stack.weights.flat) if self._tentative else grads.blank()
            self._flat = grads.flat if grads.flat is not None and flat.data_ptr() == grads.flat.data_ptr() else flat
            self._targets = grads.columns_of(self._flat)
        return self._flat

    def room_for(self, positions: list[int]) -> Tensor:
        """For a kernel's backward. The first gradient of a parameter is written where the optimiser will read it."""
        leaves = [self.leaves[k] for k in positions if k < len(self.leaves)]
        if not all(leaf.awaited for leaf in leaves):
            return torch.empty_like(self._stack.weights.flat)
        for k, leaf in zip((k for k in positions if k < len(self.leaves)), leaves):
            leaf.awaited = False
            self._copied.pop(k, None)
        return self._working_buffer()

    def finish(self) -> None:
        """Raises if the members could not be left with these gradients."""
        pairs = zip(self.leaves, self._at_first)
        if self._flat is not None or any(one.grad is not grad or one.uneven != was for one, (grad, was) in pairs):
            if any(leaf.grad is not None and leaf.grad.requires_grad for leaf in self.leaves):
                raise Refusal("leaves gradients that have a graph of their own; use torch.autograd.grad")
            self.gathered(range(len(self.leaves)))

    def commit(self, active: ActiveRows | None) -> None:
        """After `finish`, or after an error."""
        if self._flat is None:
            return
        flat, found = self.gathered(k for k, leaf in enumerate(self.leaves) if not leaf.uneven)
        self._stack.grads.clear()
        presence = found if any(leaf.grad is not None for leaf in self.leaves) else None
        for leaf, target in zip(self.leaves, self._targets) if presence or active else ():
            if leaf.grad is None:
                target.zero_()
        if active is not None:
            presence = active.gradients(flat, presence, self._stack.grads.shape)
        if presence is not None:
            self._stack.grads.add(flat, presence)


_SHADOWS: "weakref.WeakKeyDictionary[Group, Shadow]" = weakref.WeakKeyDictionary()


class Shadow(StandIn):
    """One that lasts as long as its group, and whose chains run on our kernels."""

    def __init__(self, group: Group) -> None:
        super().__init__(group.template, group.rates)
        self.running: BatchedMember | None = None
        for module in self.modules:
            if sum(type(inner) is nn.Linear for inner in module.modules()) > 1 and "forward" not in vars(module):
                vars(module)["forward"] = _ChainForward(self, module)

    @staticmethod
    def of(group: Group) -> "Shadow":
        if group not in _SHADOWS:
            with recording.paused():
                _SHADOWS[group] = Shadow(group)
        return _SHADOWS[group]


class _ChainForward:
    """Takes the place of a module's forward, and gives the call to a kernel if that forward is a chain."""

    def __init__(self, shadow: Shadow, module: nn.Module) -> None:
        self._shadow, self._module, self._may_be_a_chain = shadow, module, True
        inner = list(module.modules())[1:]
        self._hooks = [*GLOBAL_HOOKS, *(getattr(layer, name) for layer in inner for name in HOOKS)]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        forward, member = type(self._module).forward.__get__(self._module), self._shadow.running
        takes_one_tensor = len(args) == 1 and not kwargs and type(args[0]) is Tensor
        if self._may_be_a_chain and takes_one_tensor and member is not None and not any(self._hooks):
            chain = member.trace(forward)
            self._may_be_a_chain = chain is not None
            if chain is not None and (output := member.run_chain(chain, args[0])) is not None:
                return output
        return forward(*args, **kwargs)


class BatchedMember:
    """One group's members in one call."""

    def __init__(self, group: Group, found: tuple[Found, ...], tentative: bool, active: Tensor | None) -> None:
        self.group, self.stack, self.shadow = group, group.stack, Shadow.of(group)
        self.module = self.shadow.module
        self.stack.enter_recording()
        self.active = None if active is None else ActiveRows(active, group.members, self.stack)
        weights, count = self.stack.weights, len(self.stack.weights.shapes)
        self.mask = GradMask(self.stack)
        if self.mask.handle.requires_grad:  # a result's graph then leads to the Parameters, for a backward outside
            self.columns = columns.columns(self.mask, None)[:count]
        else:  # the function may still turn gradients on
            trainable = self.stack.fast_path.trainable()
            wanted = [True] * count if trainable is None else trainable[0].tolist()
            self.columns = [column.data.requires_grad_(flag) for column, flag in zip(weights.columns, wanted)]
        self.columns += [column.data for column in weights.constants]
        self.gradients = StackGradients(self.stack, self.columns[:count], found, tentative)
        self._versions = list(map(version, self.columns))
        self._switched: dict[int, bool] = {}  # by module: the `training` that the function has given it

    @contextmanager
    def standing_in(self, rules: Any) -> Iterator[None]:
        modes = [vars(module)["training"] for module in self.shadow.modules]
        self._rules, self.stand_ins = rules, [rules.close(column) for column in self.columns]
        self._position = {id(stand_in): k for k, stand_in in enumerate(self.stand_ins)}
        self.shadow.running = self
        try:
            with self.shadow.holding(self.stand_ins):
                yield
        finally:
            self.shadow.running = None
            del self._rules, self.stand_ins
            for n, (module, mode) in enumerate(zip(self.shadow.modules, modes)):
                if vars(module)["training"] != mode:
                    self._switched[n], vars(module)["training"] = not mode, mode

    def trace(self, forward: Any) -> chains.Chain | None:
        self._rules.tracing, self.shadow.running = True, None
        try:
            return chains.trace_part(forward, self._position)
        finally:
            self._rules.tracing, self.shadow.running = False, self

    def run_chain(self, chain: chains.Chain, x: Tensor) -> Tensor | None:
        """None if no kernel with a backward of its own suits the call."""
        rules = self._rules
        x = rules.received(x)
        with without_modes(), outside_vmap():
            draws = any(isinstance(step, chains.Dropout) for step in chain.steps)
            if x.layout != torch.strided or x.dim() < 1 + chain.flatten or not x.numel() or (draws and rules.draws):
                return None
            blocks, leading = as_blocks(Call((rules.open(x),), {}, True), chain, rules.size)
            kernel = self.group.kernels.choose(chain, Call((blocks,), {}, True), Layout(rules.size))
            if not isinstance(kernel, ChainKernel):
                return None
            frozen = {k for k, leaf in enumerate(self.gradients.leaves) if leaf.frozen}
            used = [self.columns[k].detach() if k in frozen else self.columns[k] for k in chain.positions]
            return rules.close(
                kernel.on_columns(blocks, rules.layout, used, self.gradients.room_for).view(rules.size, *leading, -1)
            )

    def finish(self) -> None:
        """Raises if what the function has done cannot be passed on to the members."""
        if any(leaf.frozen for leaf in self.gradients.leaves):
            raise Refusal("leaves a parameter frozen; set requires_grad outside the function, or set it back")
        if self._switched and self.active is not None:
            raise Refusal("is given `active`, and leaves its member in another mode; call train() or eval() outside")
        self.gradients.finish()

    def commit(self) -> None:
        """Tell the members what the call has changed, beyond the memory that it has written."""
        stack, tensors = self.stack, self.group.template.tensors
        self.gradients.commit(self.active)
        if self.active is not None:
            self.active.put_back()
        pairs = zip(tensors, self.columns, self._versions)
        if any(isinstance(tensor, nn.Parameter) and version(column) != then for tensor, column, then in pairs):
            stack.edited()
            recording.repeat(stack.edited)
            stack.fast_path.stepped()
            if self.mask.handle.requires_grad:  # the columns' own versions say which of this call's graphs are stale
                self.mask.renew()
        if self._switched:
            switch = _Switch([signature.modules for signature in self.group.signatures], self._switched)
            switch()
            recording.repeat(switch)


class _Switch:
    """Passes a `train()` or an `eval()` on to the real members."""

    def __init__(self, members: list[list[nn.Module]], modes: dict[int, bool]) -> None:
        self._changes = [(vars(modules[n]), mode) for modules in members for n, mode in modes.items()]

    def __call__(self) -> None:
        for attributes, mode in self._changes:
            attributes["training"] = mode
