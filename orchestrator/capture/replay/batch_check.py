"""Comparing a batched trace with the recorded one, on a call's own arguments, before it is trusted. Nothing is changed.

The two round differently, and one step can make much of that: Adam takes a full step in the direction of a gradient
that is all rounding. So the recorded operators are also run from weights that are off by a little, which shows how far
rounding can move each result. A value that lands across a ReLU's corner is rare, so one agreement in three will do.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from orchestrator.capture import codegen
from orchestrator.capture.codegen import Values
from orchestrator.capture.replay.operators import edited_spans, literals
from orchestrator.capture.trace import NodeKind, Trace, TraceNode, generators_of
from orchestrator.watch.compare import nudge_, on_host, same_bits, within_noise
from orchestrator.watch.ledger import Ledger

_TRIES = 3


def can_repeat(trace: Trace) -> bool:
    """Host calls are left out, so none may have a result. An operator that is not torch's may have any effect."""
    return not any(node.foreign or (node.kind is NodeKind.HOST and node.made) for node in trace.nodes)


def _repeatable(trace: Trace) -> Sequence[TraceNode]:
    return [node for node in codegen.live_nodes(trace) if node.kind is not NodeKind.HOST or node.only_checks]


def agrees(recorded: Trace, batched: Trace, given: Values) -> bool:
    """It raises what the recorded operators raise."""
    state = codegen.tensors_at(recorded, edited_spans(_repeatable(recorded)))(literals(recorded) | given)
    ledger = Ledger(state, on_host=True)
    for generator in generators_of(recorded.nodes):
        ledger.save_generator(generator)
    functions = {
        id(one): (codegen.in_order(one, _repeatable(one), one.kept()), codegen.tensors_at(one, one.outputs))
        for one in (recorded, batched)
    }

    def outcome(trace: Trace, nudges: int) -> list[Tensor]:
        (run, outputs), values = functions[id(trace)], literals(trace) | given
        try:
            for tensor in state if nudges else ():
                nudge_(tensor, torch.Generator().manual_seed(nudges))
            run(values)
            return list(map(on_host, [*outputs(values), *state]))
        finally:
            ledger.undo()

    expected = outcome(recorded, 0)
    for n in range(_TRIES):
        try:
            found = outcome(batched, n)
        except (RuntimeError, IndexError):
            return False
        if all(map(same_bits, found, expected)):
            return True
        if all(map(partial(within_noise, loose=True), found, expected, nudged := outcome(recorded, n + 1))):
            return True
        expected = nudged
    return False
