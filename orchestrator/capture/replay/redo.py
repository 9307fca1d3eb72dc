"""Giving a recorded call the numbers of a compiled replay.

Compiled code rounds differently. If only replays were compiled, a run's numbers would depend on which of its calls were
recorded, and those are others after a restart. So a recorded call is undone, and its operators are done again compiled.
That is shown to be safe first: done again as they are, they must give the call's own result, bit for bit.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor, UntypedStorage

from orchestrator.capture import codegen
from orchestrator.capture.passes import merging
from orchestrator.capture.passes.compiler import COMPILED, Compiler
from orchestrator.capture.replay import operators
from orchestrator.capture.trace import NodeKind, Origin, Trace, TraceNode
from orchestrator.compat.tensors import without_modes
from orchestrator.watch.compare import on_host, same_bits
from orchestrator.watch.ledger import Ledger


def _bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class Redo:
    """Keeps, on the host, what a recorded call overwrites."""

    def __init__(self, compiler: Compiler) -> None:
        self._compiler, self.ledger = compiler, Ledger(on_host=True)
        # By buffer, its old bytes. A tensor on the memory itself would count as the user's keeping a gradient.
        self._edited: dict[int, Tensor] = {}
        self._given: dict[int, UntypedStorage] = {}

    def given(self, buffer: int, tensor: Tensor) -> None:
        """An argument or a gradient, which the step may let go of."""
        self._given[buffer] = tensor.untyped_storage()

    def before_edit(self, trace: Trace, buffers: Iterable[int]) -> None:
        for n in buffers:
            if n not in self._edited and (storage := self._storage(trace, n)) is not None:
                with without_modes():
                    self._edited[n] = on_host(_bytes(storage))

    def _storage(self, trace: Trace, n: int) -> UntypedStorage | None:
        reference = trace.buffers[n].storage
        return self._given.get(n) if reference is None else reference()

    def __call__(self, trace: Trace, alive: Mapping[int, UntypedStorage]) -> None:
        """`alive` has the memory of the buffers that the call has left. If it cannot be done again, it stands."""
        if not _can_repeat(trace, alive):
            return
        merged = merging.merged(trace)
        nodes = [node for node in codegen.live_nodes(merged) if node.kind is not NodeKind.HOST]
        compiled = self._compiler.applied(merged, nodes)
        if not any(node.name == COMPILED for node in compiled[1]):
            return
        left = {v.buffer for v in trace.outputs if v.buffer >= 0} - self._edited.keys()
        made = [n for n in left if trace.buffers[n].origin is Origin.OPERATOR]
        if not alive.keys() >= {*made}:
            return
        self.ledger.saved = {n: (_bytes(alive[n]), before) for n, before in self._edited.items()}
        real = self.ledger.as_it_is_now()
        results = [codegen.tensor_at(alive[n], trace.buffers[n].base) for n in made]
        again = partial(self._again, made)
        try:
            same = all(same_bits(on_host(one), on_host(other)) for one, other in zip(again(merged, nodes), results))
            if same and all(same_bits(on_host(tensor), after) for tensor, after in real.saved.values()):
                for result, value in zip(results, again(*compiled)):
                    result.copy_(value)
                real.saved.clear()
        finally:
            real.undo()

    def _again(self, made: Sequence[int], trace: Trace, nodes: Sequence[TraceNode]) -> list[Tensor]:
        self.ledger.undo()
        values = {n: literal.clone() for n, literal in operators.literals(trace).items()}
        values |= {n: codegen.tensor_at(storage, trace.buffers[n].base) for n, storage in self._given.items()}
        codegen.in_order(trace, nodes, made)(values)
        return [values[n] for n in made]


def _can_repeat(trace: Trace, alive: Mapping[int, UntypedStorage]) -> bool:
    """Host calls are left out, so none may have a result. An operator that is not torch's may have any effect."""
    if any(node.foreign or (node.kind is NodeKind.HOST and any(node.made)) for node in trace.nodes):
        return False
    outside = [(n, buffer) for n, buffer in enumerate(trace.buffers) if buffer.storage is not None]
    return all(n in alive and alive[n].data_ptr() == buffer.address for n, buffer in outside)
