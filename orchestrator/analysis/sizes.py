"""How large a member's intermediate tensors are."""

from contextlib import suppress
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from orchestrator import trees
from orchestrator.analysis.equivalence import leaving_no_trace, with_shared_copies
from orchestrator.analysis.signature import ModuleSignature
from orchestrator.analysis.substitution import standing_in
from orchestrator.call import Call


class _Largest(TorchFunctionMode):
    size = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self.size = max([self.size, *(t.numel() * t.element_size() for t in trees.tensors(result))])
        return result


def input_size(call: Call) -> int:
    """The elements of one member's positional arguments."""
    return sum(tensor.shape[call.split :].numel() for tensor in trees.tensors(call.args))


def largest_activation(signature: ModuleSignature, call: Call) -> int:
    """In bytes, from one run on copies. A member that raises will do so again in the real call."""
    with torch.no_grad():
        args = trees.map_tensors(lambda tensor: tensor[0], call.args) if call.split else call.args
        args, kwargs, own = trees.map_tensors(torch.Tensor.clone, (args, call.kwargs, list(signature.tensors)))
        largest = _Largest()
        with (
            suppress(Exception),
            leaving_no_trace([signature]),
            with_shared_copies(signature, torch.Tensor.detach),
            standing_in(signature, own),
            largest,
        ):
            signature.member(*args, **kwargs)
    return largest.size
