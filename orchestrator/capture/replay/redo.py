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
from orchestrator.capture.passes.batch import Batched
from orchestrator.capture.passes.compiler import COMPILED, Compiler
from orchestrator.capture.replay import batch_check, operators
from orchestrator.capture.trace import NodeKind, Origin, Trace, TraceNode
from orchestrator.compat.tensors import without_modes
from orchestrator.storage.memory import distinct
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

    def __call__(self, trace: Trace, alive: Mapping[int, UntypedStorage], batches: bool) -> None:
        """`alive` has the memory of the buffers that the call has left. If it cannot be done again, it stands."""
        if not (batch_check.can_repeat(trace) and _is_whole(trace, alive)):
            return
        batched = Batched(trace).trace if batches else trace
        compiled = self._compiler.applied(batched, _on_device(batched))
        if not any(node.name == COMPILED for node in compiled[1]):
            return
        outputs = trace.outputs
        made = [
            n
            for n, view in enumerate(outputs)
            if view.buffer >= 0 and trace.buffers[view.buffer].origin is Origin.OPERATOR
        ]
        if not alive.keys() >= {outputs[n].buffer for n in made}:
            return
        self.ledger.saved = {n: (_bytes(alive[n]), before) for n, before in self._edited.items()}
        real = self.ledger.as_it_is_now()
        results = [codegen.tensor_at(alive[outputs[n].buffer], outputs[n]) for n in made]
        again = partial(self._again, made)
        try:
            same = all(
                same_bits(on_host(one), on_host(other)) for one, other in zip(again(trace, _on_device(trace)), results)
            )
            same = same and all(same_bits(on_host(tensor), after) for tensor, after in real.saved.values())
            self.ledger.undo()
            if same and (batched is trace or batch_check.agrees(trace, batched, self._inputs(trace))):
                for result, value in zip(results, again(*compiled)):
                    distinct(result).copy_(distinct(value))
                real.saved.clear()
        finally:
            real.undo()

    def _inputs(self, trace: Trace) -> codegen.Values:
        return {n: codegen.tensor_at(storage, trace.buffers[n].base) for n, storage in self._given.items()}

    def _again(self, made: Sequence[int], trace: Trace, nodes: Sequence[TraceNode]) -> list[Tensor]:
        """The outputs at the positions `made`."""
        self.ledger.undo()
        values = {n: literal.clone() for n, literal in operators.literals(trace).items()} | self._inputs(trace)
        codegen.in_order(trace, nodes, trace.kept())(values)
        outputs = trace.outputs
        return codegen.tensors_at(trace, [outputs[n] for n in made])(values)


def _on_device(trace: Trace) -> list[TraceNode]:
    return [node for node in codegen.live_nodes(trace) if node.kind is not NodeKind.HOST]


def _is_whole(trace: Trace, alive: Mapping[int, UntypedStorage]) -> bool:
    outside = [(n, buffer) for n, buffer in enumerate(trace.buffers) if buffer.storage is not None]
    return all(n in alive and alive[n].data_ptr() == buffer.address for n, buffer in outside)
