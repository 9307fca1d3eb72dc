"""Counting the training rows of each label, on the device, so that a replayed step counts them too."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.containers.base import containers
from orchestrator.containers.routed import Routed


def empty_tallies(model: nn.Module, device: torch.device) -> dict[str, Tensor]:
    """A count for each member, by the name of each Routed."""
    routed = {name: one for name, one in containers(model, outermost=True).items() if isinstance(one, Routed)}
    return {name: torch.zeros(len(one), dtype=torch.long, device=device) for name, one in routed.items()}


@contextmanager
def counting(model: nn.Module, tallies: dict[str, Tensor]) -> Iterator[None]:
    with ExitStack() as hooks:
        for name, tally in tallies.items():
            hooks.enter_context(
                model.get_submodule(name).register_forward_hook(partial(_count, tally), with_kwargs=True)
            )
        yield


def _count(tally: Tensor, routed: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
    if not routed.training:
        return
    labels = torch.as_tensor(args[1] if len(args) > 1 else kwargs["labels"], device=tally.device).detach()
    if labels.dim() == 2:
        tally.add_((labels != 0).sum(0))
    else:
        # On a GPU a bad label is reported a little later, and must not fail here first.
        members = labels.long().clamp(0, len(tally) - 1)
        tally.index_add_(0, members, torch.ones_like(members))
