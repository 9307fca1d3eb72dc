"""Following `.grad` through a replay. Autograd sets it without any operator, so it is compared before and after."""

import weakref
from collections.abc import Sequence
from itertools import compress, repeat
from operator import attrgetter, is_

import torch
from torch import Tensor

from orchestrator.capture.recorder import Recorder
from orchestrator.capture.trace import Origin
from orchestrator.compat.tensors import set_grads, without_interception
from orchestrator.storage import memory

_GRAD = attrgetter("grad")
_DESCRIPTION = attrgetter("shape", "dtype", "requires_grad")


def in_stack(grad: Tensor) -> bool:
    """Is it a cell of a stack's buffer? That keeps its address, and a recording must not hold on to it."""
    return grad.layout == torch.strided and hasattr(grad.untyped_storage(), "holds_gradients")


def _place(grad: Tensor | None) -> tuple[int, tuple[int, ...]] | None:
    return None if grad is None or grad.layout != torch.strided else (grad.data_ptr(), grad.stride())


class LeafGradients:
    """The `.grad`s that a call found, which a replay must find too, and those that it left."""

    def __init__(self, leaves: Sequence[Tensor], recorder: Recorder) -> None:
        self._leaves = list(leaves)
        self._absent = [leaf.grad is None for leaf in leaves]
        self._stacked = [leaf.grad is not None and in_stack(leaf.grad) for leaf in leaves]
        self._addresses = [grad.data_ptr() for grad in compress(map(_GRAD, leaves), self._stacked)]
        for n, leaf in enumerate(leaves):
            grad = leaf.grad
            if grad is not None and not self._stacked[n] and grad.layout == torch.strided and grad.numel():
                if grad.untyped_storage().nbytes() != grad.nbytes and not grad.requires_grad:
                    leaf.grad = grad = memory.alias(grad)  # so that each gradient can be told by its storage
                recorder.add_gradient(grad, n)
        self._found = [None if leaf.grad is None else weakref.ref(leaf.grad) for leaf in leaves]
        self._places = [_place(leaf.grad) for leaf in leaves]

    def finish(self, recorder: Recorder, stepped: bool) -> None:
        """`stepped` says whether an optimiser took part."""
        self._cleared: list[Tensor] = []
        self._attached: list[tuple[Tensor, weakref.ref[Tensor]]] = []
        self._computed: list[Tensor] = []
        with without_interception():
            for leaf, absent, found, place in zip(self._leaves, self._absent, self._found, self._places):
                if (grad := leaf.grad) is None:
                    self._cleared += [] if absent else [leaf]
                elif grad.requires_grad or grad.layout != torch.strided:
                    recorder.refuse("leaves a gradient that is sparse or has a graph of its own")
                elif found is not None and found() is grad and _place(grad) == place:  # `.data` can be set
                    continue
                elif in_stack(grad):
                    self._attached.append((leaf, weakref.ref(grad)))
                elif not recorder.refusal:
                    self._computed.append(leaf)
                    recorder.trace.gradients.append(recorder.view(grad))
        used = [buffer for buffer in recorder.trace.buffers if buffer.origin is Origin.GRADIENT]
        self._used = [(b.position, (b.base.size, b.base.dtype, False), b.base.stride) for b in used]
        changed = bool(self._cleared or self._attached or self._computed)
        self._matter = stepped or changed or bool(used) or recorder.ran_backward or self._reads_stacked(recorder)

    def _reads_stacked(self, recorder: Recorder) -> bool:
        storages = [buffer.storage() for buffer in recorder.trace.buffers if buffer.storage is not None]
        return any(hasattr(storage, "holds_gradients") for storage in storages)

    def inputs(self) -> list[Tensor] | None:
        """The gradients that the operators read, or None if the gradients are not as the recorded call found them."""
        if not self._matter or not self._leaves:
            return []
        with without_interception():
            grads = list(map(_GRAD, self._leaves))
        if list(map(is_, grads, repeat(None))) != self._absent:
            return None
        if self._addresses and list(map(Tensor.data_ptr, compress(grads, self._stacked))) != self._addresses:
            return None
        for n, description, stride in self._used:
            if grads[n].layout != torch.strided or _DESCRIPTION(grads[n]) != description or grads[n].stride() != stride:
                return None
        return [grads[n] for n, _, _ in self._used]

    def leave(self, computed: Sequence[Tensor]) -> None:
        if self._cleared:
            set_grads(self._cleared)
        for leaf, grad in self._attached:
            leaf.grad = grad()
        if computed:
            set_grads(self._computed, computed)
