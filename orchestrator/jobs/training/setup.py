"""What stays the same throughout one attempt at a job."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn, optim

from orchestrator.cluster.members import RemoteMembers
from orchestrator.data.rows import Data
from orchestrator.jobs.config import Config
from orchestrator.jobs.objective import Objective


@dataclass(frozen=True)
class Setup:
    config: Config
    data: Data
    model: nn.Module
    objective: Objective
    optimizer: optim.Optimizer
    placement: str
    folder: Path
    seed: int
    device: torch.device
    site: RemoteMembers | None  # the workers that hold the members, if there are any
    capture: str  # as train.capture
