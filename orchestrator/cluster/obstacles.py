"""Why a model's members cannot move to workers."""

from collections import Counter
from collections.abc import Iterator

from torch import Tensor, nn

from orchestrator.cluster.hosted import named_tensors
from orchestrator.compat.modules import HOOKS
from orchestrator.compat.tensors import have_hooks
from orchestrator.containers.base import Container, containers
from orchestrator.members.partition import shared_constants
from orchestrator.storage.fast_path import make_ordinary


def obstacle(model: nn.Module) -> str | None:
    """The first reason, with its remedy, or None if they can."""
    found = containers(model, outermost=True)
    if not found:
        return "The model has no container to place. Put its sub-networks in orc.Ensemble, Split, Routed or Sharded."
    uses = Counter(map(id, _outside(model)))
    members = [
        (f"member {i} of {name or 'the model'}", m) for name, c in found.items() for i, m in enumerate(c.member_list())
    ]
    for container in found.values():  # a frozen tensor that one container's members share goes to each worker once
        shared = shared_constants(container.member_list())
        own = (id(tensor) for member in container.member_list() for tensor in named_tensors(member).values())
        uses.update([*shared, *(key for key in own if key not in shared)])
    remedy = 'Remove that, or use the "local" placement.'
    for where, member in members:
        module_hooks = any(getattr(module, hooks) for module in member.modules() for hooks in HOOKS)
        if module_hooks or have_hooks([*member.parameters()]):
            return f"There is a hook on {where}, which would run on a worker, out of your sight. {remedy}"
        for name, tensor in named_tensors(member).items():
            make_ordinary(tensor)
            if tensor.is_meta:
                return (
                    f"`{name}` of {where} is on the meta device, so it has no values to send. Give the members their "
                    'weights first, as with to_empty(device="cpu") and load_state_dict.'
                )
            if uses[id(tensor)] > 1:
                return (
                    f"`{name}` of {where} is shared with another part of the model, and would become a copy. "
                    f"Only the members of one container may share a tensor, and it must be frozen. {remedy}"
                )
            if type(tensor) not in (nn.Parameter, Tensor):
                return f"`{name}` of {where} is lazy, already placed, or not a plain tensor. {remedy}"
    return None


def _outside(module: nn.Module) -> Iterator[Tensor]:
    if not isinstance(module, Container):
        yield from (*module.parameters(recurse=False), *module.buffers(recurse=False))
        for child in module.children():
            yield from _outside(child)
