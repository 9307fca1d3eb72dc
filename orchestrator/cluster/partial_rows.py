"""Sending a worker only its own rows of tensors whose shapes a recording has fixed.

A recorded Routed call gives every worker all N rows, with labels that are zero for the other workers' rows. Where those
labels are on the host, the others' rows need not travel. The sender cuts them out. The worker pads what arrives to N
rows with zeros, and trims its answer to as many rows as came. The sender puts those back in their places.
"""

from collections.abc import Sequence

from torch import Tensor

from orchestrator.cluster import protocol
from orchestrator.cluster.server import WorkerServer
from orchestrator.transport import frames


def rows_with(labels: Tensor) -> Tensor:
    """At least one, so that no message is empty."""
    rows = labels.nonzero().squeeze(1)
    return rows if len(rows) else rows.new_zeros(1)


def cut(tensors: Sequence[Tensor], rows: Tensor) -> list[Tensor]:
    return [tensor.detach().index_select(0, rows) for tensor in tensors]


def pad(tensors: Sequence[Tensor], into: Sequence[Tensor]) -> None:
    for tensor, whole in zip(tensors, into):
        whole[: len(tensor)].copy_(tensor)
        whole[len(tensor) :].zero_()


def room_for(tensors: Sequence[Tensor], total: int) -> list[Tensor]:
    return [tensor.new_zeros(total, *tensor.shape[1:]) for tensor in tensors]


def spread(tensors: Sequence[Tensor], rows: Tensor, total: int) -> list[Tensor]:
    return [whole.index_copy_(0, rows, tensor) for whole, tensor in zip(room_for(tensors, total), tensors)]


def carry_out(server: WorkerServer, body: bytes, tensors: list[Tensor], total: int) -> tuple[bytes, list[Tensor]]:
    """A request that has been cut, outside a replay."""
    pad(tensors, padded := room_for(tensors, total))
    answer = frames.encode(protocol.carry_out(server, frames.decode(body, padded)))
    return answer.body, [tensor.detach()[: len(tensors[0])] for tensor in answer.tensors]
