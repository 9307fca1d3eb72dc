"""Letting one member run with other tensors, and with the dropout rates of its whole group."""

import weakref
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor, nn

from orchestrator.analysis.signature import ModuleSignature, Unfusable
from orchestrator.compat.modules import RNN_CACHES, recurrent_weights


class Rates:
    """The rates of one dropout layer, for each row of a stack.

    It takes the place of the layer's `p`. It is no number, so a forward that uses `p` for anything but dropout raises,
    and does not quietly get the first member's.
    """

    def __init__(self, values: Sequence[float]) -> None:
        self.values = values
        self.tables: dict[Hashable, Tensor] = {}  # kept by the kernels

    def __bool__(self) -> bool:
        raise TypeError("the members' dropout rates differ")


@contextmanager
def with_rates(signature: ModuleSignature, rates: dict[int, Rates]) -> Iterator[None]:
    """`rates` are by position among the member's dropout layers."""
    before = {n: signature.dropouts[n].p for n in rates}
    for n, own in rates.items():
        vars(signature.dropouts[n])["p"] = own
    try:
        yield
    finally:
        for n, p in before.items():
            vars(signature.dropouts[n])["p"] = p


@contextmanager
def standing_in(signature: ModuleSignature, tensors: Sequence[Tensor]) -> Iterator[None]:
    """Let the member compute with `tensors` in place of its parameters and buffers."""
    recurrent = [module for module in signature.modules if isinstance(module, nn.RNNBase)]
    caches = [{name: vars(module)[name] for name in RNN_CACHES} for module in recurrent]
    for table, name, k in signature.homes:
        table[name] = tensors[k]
    for module in recurrent:
        weights = recurrent_weights(module)
        vars(module).update(zip(RNN_CACHES, (weights, [None if w is None else weakref.ref(w) for w in weights])))
    try:
        yield
        if any(table.get(name) is not tensors[k] for table, name, k in signature.homes):
            raise Unfusable("assigns to one of its parameters or buffers in forward")
    finally:
        for table, name, k in signature.homes:
            table[name] = signature.tensors[k]
        for module, cache in zip(recurrent, caches):
            vars(module).update(cache)
