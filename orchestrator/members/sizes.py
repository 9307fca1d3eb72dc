"""How large a member's intermediate tensors are."""

from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from orchestrator.base import trees
from orchestrator.base.randomness import RandomState
from orchestrator.members.call import Call
from orchestrator.members.signature import ModuleSignature
from orchestrator.members.stand_in import StandIn
from orchestrator.watch.sampling import DROPOUTS

_MUCH_SHARED = 0.2  # of the bytes written; computing that once saves more than cache misses cost


class _Largest(TorchFunctionMode):
    """Follows which tensors would be a member's own in a fused call. The others are computed once for its group."""

    def __init__(self, own: list[Tensor]) -> None:
        super().__init__()
        self._own = WeakValueDictionary({id(tensor): tensor for tensor in own})
        self.size = self.own_bytes = self.shared_bytes = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        made = trees.tensors(result)
        sizes = [tensor.numel() * tensor.element_size() for tensor in made]
        drops = func in DROPOUTS and kwargs["training"] and kwargs["p"]
        if drops or any(id(tensor) in self._own for tensor in trees.tensors((args, kwargs))):
            self._own.update({id(tensor): tensor for tensor in made})
            self.size, self.own_bytes = max([self.size, *sizes]), self.own_bytes + sum(sizes)
        else:
            self.shared_bytes += sum(sizes)
        return result


def input_size(call: Call) -> int:
    """The elements of one member's positional arguments."""
    return sum(tensor.shape[call.split :].numel() for tensor in trees.tensors(call.args))


def largest_activation(signature: ModuleSignature, call: Call) -> int:
    """In bytes, from one run on copies, or 0 if the members share so much of their work that it does not matter.

    A member that raises will do so again in the real call.
    """
    with torch.no_grad():
        args = trees.map_tensors(lambda tensor: tensor[0], call.args) if call.split else call.args
        args, kwargs, own = trees.map_tensors(torch.Tensor.clone, (args, call.kwargs, list(signature.tensors)))
        largest = _Largest([*own, *trees.tensors(args if call.split else ())])
        forward, random = StandIn(signature).take(own), RandomState()
        with suppress(Exception), largest:
            forward(*args, **kwargs)
        random.restore()
    much_shared = largest.shared_bytes > _MUCH_SHARED * (largest.shared_bytes + largest.own_bytes)
    return 0 if much_shared and signature.shared else largest.size
