"""Which members may be computed together."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from itertools import pairwise

from torch import Tensor, nn

from orchestrator.members import chain
from orchestrator.members.signature import Aspect, ModuleSignature

_MANY_ALIKE = 8  # members of one shape, which are better off in a group of their own
_FEWEST_SHAPES = 4  # for padding to save enough calls
_SMALL = 1 << 15  # weights; below this a member's cost is mostly overhead, so much padding is cheap
_LARGEST_PADDED = 1 << 18


def shared_constants(members: Sequence[nn.Module]) -> set[int]:
    """The ids of the frozen parameters and buffers that several members hold, such as the base under adapters."""
    holders = Counter(
        id(tensor)
        for member in {id(member): member for member in members}.values()
        for tensor in (*member.parameters(), *member.buffers())
        if not tensor.requires_grad
    )
    return {key for key, count in holders.items() if count > 1}


def tied(signatures: Sequence[ModuleSignature]) -> dict[int, str]:
    """Members that share a tensor, or some of its memory. A stack would turn it into separate copies."""
    listed = Counter(id(signature.member) for signature in signatures)
    holders = Counter(id(tensor) for signature in signatures for tensor in signature.tensors)
    overlapping = overlapping_ids([t for signature in signatures if not signature.reason for t in signature.tensors])
    reasons = {}
    for i, signature in enumerate(signatures):
        shared = [t for t in signature.tensors if holders[id(t)] > 1 or id(t) in overlapping]
        if listed[id(signature.member)] > 1:
            reasons[i] = "is listed more than once"
        elif shared:
            reasons[i] = f"shares `{signature.name(shared[0])}` with another member or layer"
    return reasons


def overlapping_ids(tensors: Sequence[Tensor]) -> set[int]:
    spans, found = [], set()
    for tensor in tensors:
        if tensor.numel():
            extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
            spans.append((tensor.data_ptr(), tensor.data_ptr() + extent * tensor.element_size(), id(tensor)))
            if extent < tensor.numel():  # an expanded tensor, whose elements share memory with each other
                found.add(id(tensor))
    furthest, reaching = 0, 0
    for start, end, key in sorted(spans):
        if start < furthest:
            found |= {key, reaching}
        if end > furthest:
            furthest, reaching = end, key
    return found


def look_alikes(
    signatures: dict[int, ModuleSignature], labels: Mapping[int, Hashable] | None = None
) -> list[list[int]]:
    """Sets of members that differ at most in their dropout rates and, if they are chains, their hidden widths.

    With `labels`, by the members' ids, those in a set also have the same label and the same widths.
    """
    alike = defaultdict(list)
    for i, signature in signatures.items():
        label = None if labels is None else labels.get(id(signature.member))
        alike[signature.key_without(Aspect.DROPOUT_RATE), label].append(i)
    if labels is not None:
        return sorted(alike.values())
    found, families = [], defaultdict(list)
    for indices in alike.values():
        family = _family(signatures[indices[0]]) if len(indices) < _MANY_ALIKE else None
        if family is None:
            found.append(indices)
        else:
            families[family].append(indices)
    for shapes in families.values():
        for bucket in _buckets(shapes, signatures):
            found += [sorted(i for indices in bucket for i in indices)] if len(bucket) >= _FEWEST_SHAPES else bucket
    return sorted(found)


def _family(signature: ModuleSignature) -> Hashable | None:
    """A key that is equal for chains of stock layers that differ only in hidden widths and dropout rates."""
    if signature.constant or signature.shared or _weights(signature) > _LARGEST_PADDED:
        return None
    traced = chain.trace(signature) if chain.is_stock(signature) else None
    if traced is None:
        return None
    shapes = [signature.tensors[step.weight].shape for step in traced.steps if isinstance(step, chain.Linear)]
    if any(a[0] != b[1] for a, b in pairwise(shapes)) or not all(shape.numel() for shape in shapes):
        return None
    return signature.key_without(Aspect.DROPOUT_RATE, Aspect.WIDTH, Aspect.SHAPE), shapes[0][1], shapes[-1][0]


def _weights(signature: ModuleSignature) -> int:
    return sum(tensor.numel() for tensor in signature.trainable)


def _buckets(shapes: list[list[int]], signatures: dict[int, ModuleSignature]) -> list[list[list[int]]]:
    """Runs of shapes of similar size, so that padding to the largest costs less than the calls that it saves."""
    buckets: list[list[list[int]]] = []
    smallest = 0
    for indices in sorted(shapes, key=lambda indices: _weights(signatures[indices[0]])):
        size = _weights(signatures[indices[0]])
        if not buckets or size > smallest * (8 if size <= _SMALL else 2):
            buckets.append([])
            smallest = size
        buckets[-1].append(indices)
    return buckets
