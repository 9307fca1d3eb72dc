"""The general kernel: one member's own forward, run under vmap on all the members' weights."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch._C import _functorch

from orchestrator import trees
from orchestrator.analysis.signature import RNN_CACHES, ModuleSignature, Unfusable
from orchestrator.call import Call
from orchestrator.kernels.rules import Batch


@contextmanager
def standing_in(signature: ModuleSignature, tensors: Sequence[Tensor]) -> Iterator[None]:
    """Let the member compute with `tensors` in place of its parameters and buffers."""
    recurrent = [vars(module) for module in signature.modules if isinstance(module, nn.RNNBase)]
    caches = [{name: attributes[name] for name in RNN_CACHES} for attributes in recurrent]
    for table, name, k in signature.homes:
        table[name] = tensors[k]
    for attributes in recurrent:
        weights = [attributes["_parameters"].get(name) for name in attributes["_flat_weights_names"]]
        attributes.update(zip(RNN_CACHES, (weights, [None if w is None else weakref.ref(w) for w in weights])))
    try:
        yield
        if any(table.get(name) is not tensors[k] for table, name, k in signature.homes):
            raise Unfusable("assigns to one of its parameters or buffers in forward")
    finally:
        for table, name, k in signature.homes:
            table[name] = signature.tensors[k]
        for attributes, cache in zip(recurrent, caches):
            attributes.update(cache)


def run(
    signature: ModuleSignature,
    columns: Sequence[Tensor],
    call: Call,
    size: int,
    gate: Callable[[Tensor], Tensor] | None = None,
) -> Any:
    """The outputs of `size` members, whose tensors are `columns`, with the members on axis 0."""
    gated: set[int] = set()

    def through_gate(tensor: Tensor, split: bool) -> Tensor:
        if gate is not None and tensor.requires_grad:
            tensor = gate(tensor if split else tensor.expand(size, *tensor.shape))
            gated.add(id(tensor))
        return tensor

    args = trees.map_tensors(lambda tensor: through_gate(tensor, call.split), call.args)
    kwargs = trees.map_tensors(lambda tensor: through_gate(tensor, False), call.kwargs)
    level = _functorch._vmap_increment_nesting(size, "different")
    try:
        batch = Batch(level, size)
        args = trees.map_tensors(lambda t: batch.close(t) if call.split or id(t) in gated else t, args)
        kwargs = trees.map_tensors(lambda t: batch.close(t) if id(t) in gated else t, kwargs)
        with standing_in(signature, [batch.close(column) for column in columns]), batch:
            output = signature.member(*args, **kwargs)
        leaves, spec = trees.flatten(output)
        if not all(leaf is None or isinstance(leaf, Tensor) for leaf in leaves):
            raise Unfusable("returns something other than tensors, or tuples and dicts of them")
        leaves = [None if leaf is None else batch.open(leaf) for leaf in leaves]
    finally:
        _functorch._vmap_decrement_nesting()
    # A copy, as torch.stack makes: the result may be edited in place, and may so far be a weight or an input.
    return trees.unflatten([None if leaf is None else _fresh(leaf) for leaf in leaves], spec)


def _fresh(tensor: Tensor) -> Tensor:
    contiguous = tensor.contiguous()
    return tensor.clone() if contiguous is tensor else contiguous
