"""`orc.verify`: a whole model against the plain loop."""

from typing import Any

import torch
from torch import Tensor, nn

from orchestrator import trees
from orchestrator.analysis import equivalence
from orchestrator.analysis.sampling import DeterministicMode
from orchestrator.containers.base import containers
from orchestrator.errors import FusionError
from orchestrator.placement.copies import copy_of


def verify(model: nn.Module, *example: Any, **kwargs: Any) -> None:
    """Raise unless outputs, gradients and buffers on `example` are the loop's. Runs on copies, in this process.

    Args:
        model: any module with containers in it.
        *example: its arguments, for one batch. Dropout is turned off for the comparison.
        **kwargs: its keyword arguments.

    Examples:
        >>> orc.verify(orc.Ensemble([nn.Linear(8, 2) for _ in range(3)]), torch.randn(5, 8))
    """
    try:
        _compare(model, example, kwargs, None)
    except equivalence.Differs as error:
        try:  # in float64, where no activation rounds to the other side of a kink
            _compare(model, example, kwargs, torch.float64)
        except Exception:
            raise FusionError(str(error)) from None


def _compare(model: nn.Module, example: Any, kwargs: dict[str, Any], cast: torch.dtype | None) -> None:
    example, kwargs = trees.map_tensors(lambda t: t.to(dtype=cast) if t.is_floating_point() else t, (example, kwargs))
    ours, loops = (_observe(model, example, kwargs, loop, cast) for loop in (False, True))
    dtype = equivalence.coarsest([tensor for tensor in loops.values() if tensor is not None])
    # A gradient that should be zero is all rounding, so gradients are judged by the largest of them.
    scale = equivalence.largest([tensor for name, tensor in loops.items() if "gradient" in name])
    for name in ours | loops:
        mine, theirs = ours.get(name), loops.get(name)
        if not equivalence.agree(mine, theirs, dtype, scale if "gradient" in name else None):
            if mine is not None and theirs is not None and mine.shape == theirs.shape:
                how = f"by up to {equivalence.largest([mine.double() - theirs.double()]):.3g}"
            else:
                how = f"in shape: {getattr(mine, 'shape', None)} against {getattr(theirs, 'shape', None)}"
            raise equivalence.Differs(
                f'The {name} differs from the loop\'s {how}. Use execution="loop" for that container.'
            )


def _observe(model: nn.Module, example: Any, kwargs: dict[str, Any], loop: bool, cast: Any) -> dict[str, Tensor | None]:
    with copy_of(model) as spare, torch.enable_grad(), DeterministicMode():
        for container in containers(spare.to(dtype=cast)).values():
            container.execution = "loop" if loop else container.execution
        (args, named), inputs = equivalence.copies((example, kwargs))
        outputs = trees.tensors(spare(*args, **named))
        wanted = [output for output in outputs if output.requires_grad]
        torch.autograd.backward(wanted, equivalence.cotangents(wanted))
    seen: dict[str, Tensor | None] = {f"output {n}": output for n, output in enumerate(outputs)}
    seen |= {f"gradient of {name}": parameter.grad for name, parameter in spare.named_parameters()}
    seen |= {f"gradient of input {n}": tensor.grad for n, tensor in enumerate(inputs)}
    return seen | {f"buffer {name}": buffer for name, buffer in spare.named_buffers()}
