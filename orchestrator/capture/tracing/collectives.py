"""Collectives of torch.distributed, such as DDP's, as host calls of a recording.

A replay starts each one where the step did, and waits for it there. Every process starts its collectives in the same
order whether it replays or not, so they need not all have recorded. The price is that DDP no longer overlaps its
communication with the backward. Sends and receives are not taken, as waiting early for those could deadlock.
"""

from typing import Any

from torch import Tensor

from orchestrator.base import trees
from orchestrator.compat.dispatch import Schema

_NAMES = {"allreduce_", "allreduce_coalesced_", "broadcast_", "reduce_", "gather_", "scatter_", "barrier"}
_NAMES |= {"allgather_", "_allgather_base_", "reduce_scatter_", "_reduce_scatter_base_", "alltoall_", "alltoall_base_"}


def is_collective(schema: Schema) -> bool:
    return schema.namespace == "c10d" and schema.name in _NAMES


class Collective:
    """One call, with its group and its options. It is given the tensors anew at each replay."""

    def __init__(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self._operator, self.__qualname__ = operator, str(operator)
        leaves, self._spec = trees.flatten((args, kwargs))
        self._leaves = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]

    def run(self, tensors: list[Tensor]) -> Any:
        given = iter(tensors)
        args, kwargs = trees.unflatten([next(given) if leaf is Tensor else leaf for leaf in self._leaves], self._spec)
        result = self._operator(*args, **kwargs)
        if (work := result[-1] if isinstance(result, tuple) else result) is not None:
            work.wait()
        return result

    def __call__(self, tensors: list[Tensor]) -> None:
        self.run(tensors)
