"""What DistributedDataParallel keeps in compiled objects, and does not say in public."""

from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

# Between two steps these hold nothing that decides the next one's operators.
_NAMES = ("Reducer", "Logger", "ProcessGroup", "ReduceOp")
COMPILED_CLASSES: tuple[type, ...] = tuple(
    getattr(torch.distributed, name) for name in _NAMES if torch.distributed.is_available()
)


def is_cache(owner: Any, name: str) -> bool:
    """DDP lists its module's buffers anew in each forward."""
    return name in ("modules_buffers", "named_module_buffers") and isinstance(owner, DistributedDataParallel)


def unseen_work(module: Any) -> str | None:
    """What this module, if it is a DDP, does in a step besides operators and collectives on the step's own thread."""
    if not isinstance(module, DistributedDataParallel):
        return None
    if module._get_ddp_logging_data().get("comm_hook") or module.mixed_precision is not None:
        return "a communication hook"
    if module.find_unused_parameters:
        return "find_unused_parameters=True"
    if module.static_graph:
        return "static_graph=True"
    return "join()" if module._join_config.enable else None
