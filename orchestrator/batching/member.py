"""The module that a batched function is given for "the member".

It is a stand-in for a group's first member, which for one call holds batched tensors on the whole group's.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.batching.gradients import Found, StackGradients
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
from orchestrator.watch import recording
from orchestrator.watch.call import Refusal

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

    def __init__(self, group: Group, found: tuple[Found, ...], tentative: bool) -> None:
        self.group, self.stack, self.shadow = group, group.stack, Shadow.of(group)
        self.module = self.shadow.module
        self.stack.enter_recording()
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
        self.gradients.finish()

    def commit(self) -> None:
        """Tell the members what the call has changed, beyond the memory that it has written."""
        stack, tensors = self.stack, self.group.template.tensors
        self.gradients.commit()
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
