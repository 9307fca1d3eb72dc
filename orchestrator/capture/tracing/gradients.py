"""Following `.grad` through a replay. Autograd sets it without any operator, so it is compared before and after."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress, repeat
from operator import attrgetter, is_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from orchestrator.capture.trace import Origin
from orchestrator.capture.tracing.recorder import Recorder
from orchestrator.compat.tensors import set_grads, without_interception
from orchestrator.storage import memory
from orchestrator.storage.gradients import in_stack
from orchestrator.watch import recording

_GRAD = attrgetter("grad")
_DESCRIPTION = attrgetter("shape", "dtype", "requires_grad")


def _place(grad: Tensor | None) -> tuple[int, tuple[int, ...]] | None:
    return None if grad is None or grad.layout != torch.strided else (grad.data_ptr(), grad.stride())


@dataclass(frozen=True)
class GradientChanges:
    """The `.grad`s that a call found, which a replay must find too, and those that it left."""

    leaves: list[Tensor]
    absent: list[bool]
    stacked: list[bool]
    addresses: list[int]  # of the stacked ones
    used: list[tuple[int, int, Any]]  # those that operators read: the buffer, the leaf's position, a description
    cleared: list[Tensor]
    attached: list[tuple[Tensor, "weakref.ref[Tensor]"]]
    computed: list[Tensor]

    def inputs(self) -> dict[int, Tensor] | None:
        """By buffer, the gradients that the operators read. None if they are not as the recorded call found them."""
        if not self.leaves:
            return {}
        with without_interception():
            grads = list(map(_GRAD, self.leaves))
        if list(map(is_, grads, repeat(None))) != self.absent:
            return None
        if self.addresses and list(map(Tensor.data_ptr, compress(grads, self.stacked))) != self.addresses:
            return None
        for _, n, description in self.used:
            if grads[n].layout != torch.strided or (*_DESCRIPTION(grads[n]), grads[n].stride()) != description:
                return None
        return {buffer: grads[n] for buffer, n, _ in self.used}

    def leave(self, computed: Sequence[Tensor]) -> None:
        if self.cleared or self.attached or computed:
            with without_interception():
                set_grads(self.cleared)
                for leaf, grad in self.attached:
                    leaf.grad = grad()
                set_grads(self.computed, computed)


class _Found(NamedTuple):
    leaf: Tensor
    grad: "weakref.ref[Tensor] | None"
    place: tuple[int, tuple[int, ...]] | None
    stacked: bool


class LeafGradients:
    """Notes each leaf's gradient when the step first gets hold of the leaf, and compares them all afterwards."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._found = recorder, list[_Found]()
        self._ids: set[int] = set()
        itself = weakref.proxy(self)  # a cycle would keep a dropped step's model alive
        recorder.add_leaf = lambda leaf: itself.add(leaf)

    def add(self, leaf: Tensor) -> None:
        if id(leaf) in self._ids or not (leaf.is_floating_point() or leaf.is_complex()):
            return
        self._ids.add(id(leaf))
        grad = leaf.grad
        stacked = grad is not None and in_stack(grad)
        if grad is not None and not stacked and grad.layout == torch.strided and grad.numel():
            if grad.untyped_storage().nbytes() != grad.nbytes and not grad.requires_grad:
                with recording.paused():
                    leaf.grad = grad = memory.alias(grad)  # so that each gradient can be told by its storage
            self._recorder.add_gradient(grad, len(self._found))
        self._found.append(_Found(leaf, None if grad is None else weakref.ref(grad), _place(grad), stacked))

    def changes(self) -> GradientChanges:
        recorder, found = self._recorder, self._found
        cleared, attached, computed = [], [], []
        with without_interception():
            for leaf, before, place, _ in found:
                if (grad := leaf.grad) is None:
                    cleared += [] if before is None else [leaf]
                elif grad.requires_grad or grad.layout != torch.strided:
                    recorder.refuse("leaves a gradient that is sparse or has a graph of its own")
                elif before is not None and before() is grad and _place(grad) == place:  # `.data` can be set
                    continue
                elif in_stack(grad):
                    attached.append((leaf, weakref.ref(grad)))
                elif not recorder.refusal:
                    computed.append(leaf)
                    recorder.trace.gradients.append(recorder.view(grad))
        buffers = [(n, buffer) for n, buffer in enumerate(recorder.trace.buffers) if buffer.origin is Origin.GRADIENT]
        return GradientChanges(
            leaves=[one.leaf for one in found],
            absent=[one.grad is None for one in found],
            stacked=[one.stacked for one in found],
            addresses=[one.place[0] for one in found if one.stacked and one.place is not None],
            used=[(n, b.position, (b.base.size, b.base.dtype, False, b.base.stride)) for n, b in buffers],
            cleared=cleared,
            attached=attached,
            computed=computed,
        )
