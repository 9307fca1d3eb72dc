"""Trial calls of a member that shares frozen tensors with others, such as the base model under adapters."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import Tensor, nn

from orchestrator import trees
from orchestrator.analysis.signature import ModuleSignature, Unfusable
from orchestrator.analysis.values import bytes_of
from orchestrator.compat.dispatch import DispatchMode, schema_of

_LARGE = 1 << 20  # bytes of a matrix, from which it is not copied for a trial


class _CopyOnWrite(DispatchMode):
    """Saves a tensor's values before the first operator that edits its memory."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        super().__init__()
        self._untouched = {tensor.untyped_storage().data_ptr(): tensor for tensor in tensors}
        self.saved: list[tuple[Any, Any]] = []  # a storage, and its copy

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        schema, kwargs = schema_of(func), kwargs or {}
        named = dict(zip(schema.arguments, args), **kwargs) if schema.written else {}
        for edited in trees.tensors([named.get(name) for name in schema.written]):
            if not edited.is_sparse and self._untouched.pop(edited.untyped_storage().data_ptr(), None) is not None:
                self.saved.append((edited.untyped_storage(), edited.untyped_storage().clone()))
        return func(*args, **kwargs)


def _is_large(tensor: Tensor) -> bool:
    """Statistics are vectors, and BatchNorm edits them although its operator's signature does not say so."""
    plain = type(tensor) is nn.Parameter and tensor.device.type in ("cpu", "cuda") and not tensor.is_sparse
    return plain and tensor.dim() > 1 and tensor.nbytes >= _LARGE


@contextmanager
def left_unchanged(signature: ModuleSignature, cast: Callable[[Tensor], Tensor] = lambda t: t) -> Iterator[None]:
    """Keep the block from changing what the member shares, and raise Unfusable if it would have.

    A group calls a shared layer once where the loop calls it M times, so that layer must not change. The member gets
    copies of the small tensors. The large ones may fill most of the memory, and are copied only if they are edited.
    """
    originals = [table[name] for table, name in signature.shared_homes]
    given = {id(t): cast(t.data if _is_large(t) else t.detach().clone()) for t in originals}
    writes = _CopyOnWrite(large := [tensor for tensor in originals if _is_large(tensor)])
    for (table, name), original in zip(signature.shared_homes, originals):
        table[name] = given[id(original)]
    try:
        try:
            with writes if large else nullcontext():
                yield
        except Unfusable:
            if not writes.saved:  # else that is the cause
                raise
        replaced = any(table[name] is not given[id(t)] for (table, name), t in zip(signature.shared_homes, originals))
        edited = any(not _is_large(t) and bytes_of(given[id(t)]) != bytes_of(cast(t)) for t in originals)
        if replaced or edited or writes.saved:
            raise Unfusable("updates a layer that it shares with other members")
    finally:
        for storage, values in writes.saved:
            storage.copy_(values)
        for (table, name), original in zip(signature.shared_homes, originals):
            table[name] = original
