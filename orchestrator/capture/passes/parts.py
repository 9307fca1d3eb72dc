"""Cutting a recording into the parts that a CUDA graph can hold, and those that must run between two graphs.

A node stays outside if it needs the host: a host call, an operator that waits for the device, or one with a tensor on
another device. Work on the CPU that gives the same result at every replay does not count. It is done once, here.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import torch

from orchestrator.capture import codegen
from orchestrator.capture.codegen import Values
from orchestrator.capture.trace import NodeKind, Trace, TraceNode, View, views_in

# A kernel gets a CPU scalar by value. These copy it to the device instead, from an address that a graph would keep.
_TRANSFERS = ("copy_", "_to_copy", "index", "index_put", "index_put_", "_index_put_impl_")


@dataclass
class Part:
    in_graph: bool
    nodes: list[TraceNode]
    kept: list[int]  # the buffers that it makes for later parts, or for the caller
    exposed: list[View]  # of the buffers that it makes or edits, the views that something other than a graph reads


def main_gpu(nodes: Sequence[TraceNode]) -> torch.device | None:
    """The GPU that most of the nodes run on."""
    counts = Counter(view.device for node in nodes for view in node.given + node.made if view.device.type == "cuda")
    return counts.most_common(1)[0][0] if counts else None


def fold_constants(trace: Trace, nodes: Sequence[TraceNode]) -> tuple[list[TraceNode], Values]:
    """The nodes that are left, and the buffers that never change: literals, and what the CPU makes of them."""
    edited = {buffer for node in nodes for buffer in node.writes & node.reads}
    # A literal with a size is a NumPy array's memory, which may be edited between replays.
    literals = {n: b.value for n, b in enumerate(trace.buffers) if b.value is not None and not b.size}
    constants = {n: value for n, value in literals.items() if n not in edited}
    known, folded, left = set(constants), [], []
    for node in nodes:
        touches_cpu = any(view.device.type == "cpu" for view in node.given + node.made)
        if node.pure and touches_cpu and node.reads <= known and edited.isdisjoint(node.writes):
            known |= node.writes
            folded.append(node)
        else:
            left.append(node)
    codegen.in_order(trace, folded, known)(constants)
    return left, constants


def cut(trace: Trace, nodes: Sequence[TraceNode], constants: Values, device: torch.device) -> list[Part]:
    # Attention returns its dropout's seed for the backward: on the CPU, but on the GPU while it is being captured.
    seeds = {view.buffer for node in nodes if "attention" in node.name for view in node.made}

    def fits_a_graph(node: TraceNode) -> bool:
        if node.kind is NodeKind.HOST or node.waits or any(one.device.type != "cuda" for one in node.generators):
            return False
        views = node.given + node.made
        elsewhere = [view for view in views if view.device != device and (view.size or view.buffer not in seeds)]
        by_value = all(view.buffer in constants and not view.size for view in elsewhere) and node.name not in _TRANSFERS
        return not elsewhere or (by_value and any(view.device == device for view in views))

    parts: list[Part] = []
    exposed, needed = trace.outputs, trace.kept()
    for in_graph, run in reversed([(fits, list(run)) for fits, run in groupby(nodes, fits_a_graph)]):
        written = {buffer for node in run for buffer in node.writes}
        kept = [view.buffer for node in run for view in node.made if view.buffer in needed]
        parts.insert(0, Part(in_graph, run, kept, [view for view in dict.fromkeys(exposed) if view.buffer in written]))
        needed.update(*(node.reads for node in run))
        if not in_graph:
            exposed += views_in([(node.args, node.kwargs) for node in run])
    return parts
