"""Reading and checking the labels of a Routed call."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from orchestrator.errors import InputError
from orchestrator.watch import recording

_PER_TOKEN = "For a label on each token, add an axis: routed(x, labels[..., None], weights=weights[..., None])."


class Routes(NamedTuple):
    """Where each of B rows goes.

    | `labels` | `weights` | |
    |---|---|---|
    | B | None | one member for each row |
    | B x K | B x K | K *slots* for each row, each with a member and its weight |
    | None | B x M | *gates*: a weight for every member, of which zero means not called |
    """

    labels: Tensor | None
    weights: Tensor | None
    spare: bool = False  # may a label be M, which stands for no member?
    unbounded: bool = False  # were they gates, of which every one got a slot because nothing bounds a row's labels?
    used: float | None = None  # only on a worker: the share of the labels that is expected to name a member there

    @property
    def first(self) -> Tensor:
        """A tensor with the rows on axis 0, on their device."""
        found = self.weights if self.labels is None else self.labels
        assert found is not None
        return found


def row_axes(labels: Tensor) -> int:
    """How many leading axes of the inputs count as rows: two for batch x time x experts."""
    return max(1, labels.dim() - 1)


def as_routes(labels: Tensor, weights: Tensor | None, size: int, ignored: int | None) -> Routes:
    """With no check."""
    if weights is None and labels.dim() > 1:
        return Routes(None, labels.flatten(0, -2))
    labels = labels.long()
    if ignored is not None:
        labels = labels.masked_fill(labels == ignored, size)
    if weights is None:
        return Routes(labels, None, ignored is not None)
    slots = [own.flatten(0, -2) if own.dim() > 1 else own.unsqueeze(1) for own in (labels, weights)]
    return Routes(slots[0], slots[1], ignored is not None)


def checked(
    labels: Any, weights: Any, inputs: Sequence[Any], size: int, ignored: int | None
) -> tuple[Tensor, Tensor | None]:
    """The labels and the weights as tensors on the inputs' device."""
    for n, x in enumerate(inputs):
        if not isinstance(x, Tensor) or x.dim() == 0 or len(x) != len(inputs[0]):
            given = f"has shape {tuple(x.shape)}" if isinstance(x, Tensor) else f"is a {type(x).__name__}"
            raise InputError(f"Every input of Routed must be a tensor with the same rows, but input {n} {given}.")
    x = inputs[0]
    labels = _tensor("Labels", labels, x, "Map each name to an index first.")
    if weights is not None:
        weights = _tensor("Weights", weights, x, "Give one for each label.")
        _require_slots(labels, weights, x)
    elif labels.shape != x.shape[:1]:
        _require_gates(labels, x, size)
    rows = labels.shape[: row_axes(labels)]
    for n, own in enumerate(inputs):
        if own.shape[: len(rows)] != rows:
            raise InputError(
                f"The labels have shape {tuple(labels.shape)}, so every input's shape must begin with {tuple(rows)}, "
                f"but input {n} has shape {tuple(own.shape)}."
            )
    if weights is not None or labels.dim() == 1:
        recording.validate(
            labels.detach(), partial(_any_bad_index, size, ignored), partial(_refuse_bad_index, size, ignored)
        )
    elif labels.is_floating_point():
        recording.validate(labels.detach().flatten(0, -2), _any_bad_weight, _refuse_bad_weight)
    return labels, weights


def _tensor(what: str, given: Any, like: Tensor, remedy: str) -> Tensor:
    try:
        return torch.as_tensor(given, device=like.device)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{what} must be numbers, but got {given!r:.80}. {remedy}") from error


def _is_integer(tensor: Tensor) -> bool:
    return not tensor.is_floating_point() and tensor.dtype != torch.bool


def _could_be_per_token(labels: Tensor, x: Tensor) -> bool:
    """The last axis of floats has features, and that of integers has tokens."""
    has_tokens = x.dim() > labels.dim() or _is_integer(x)
    return labels.dim() > 1 and labels.shape[-1] > 1 and has_tokens and x.shape[: labels.dim()] == labels.shape


def _require_slots(labels: Tensor, weights: Tensor, x: Tensor) -> None:
    if not _is_integer(labels) or not labels.dim() or labels.shape != weights.shape:
        raise InputError(
            f"With weights=, the labels must be integers of the weights' shape, but they are {labels.dtype} of shape "
            f"{tuple(labels.shape)}, and the weights have shape {tuple(weights.shape)}. Give topk's indices and values."
        )
    if _could_be_per_token(labels, x):
        raise InputError(
            f"For an input of shape {tuple(x.shape)}, labels of shape {tuple(labels.shape)} could be one for each "
            f"token or the top {labels.shape[-1]} for each sequence. {_PER_TOKEN} For whole sequences, scatter the "
            "weights into gates, with one column for each member, and give those as the labels."
        )


def _require_gates(labels: Tensor, x: Tensor, size: int) -> None:
    if labels.dim() < 2 or labels.shape[-1] != size or len(labels) != len(x):
        raise InputError(
            f"The labels have shape {tuple(labels.shape)}, but there are {len(x)} rows and {size} members. "
            f"Give {len(x)} integers, or {len(x)} x {size} weights. For a router's top k, give its weights too, as "
            "weights=. For a label on each token, flatten the batch and time axes of both arguments."
        )
    if _is_integer(labels) and labels.dim() > 2:
        raise InputError(
            f"Integer labels of shape {tuple(labels.shape)} could be members' indices or their gates. With indices, "
            "give weights= too. Give gates as floats or bools."
        )
    if _is_integer(labels) and x.dim() <= 3 and _could_be_per_token(labels, x):
        recording.validate(labels, _any_beyond_one, _refuse_beyond_one)


def _any_beyond_one(labels: Tensor) -> Tensor:
    return (labels != labels.clamp(0, 1)).any()


def _refuse_beyond_one(labels: Tensor) -> None:
    if _any_beyond_one(labels):
        raise InputError(
            f"Integer labels of shape {tuple(labels.shape)} could be one for each token, or weights for the "
            f"{labels.shape[1]} members. For tokens, call routed(x.flatten(0, 1), labels.flatten()). "
            "Give weights as floats."
        )


def _any_bad_index(size: int, ignored: int | None, labels: Tensor) -> Tensor:
    bad = labels != labels.long().clamp(0, size - 1)
    return (bad if ignored is None else bad & (labels.long() != ignored)).any()


def _refuse_bad_index(size: int, ignored: int | None, labels: Tensor) -> None:
    values = labels.cpu()
    numbers = (values.double() if values.is_floating_point() else values).numpy()
    bad = (numbers < 0) | (numbers >= size) | (numbers != np.floor(numbers) if values.is_floating_point() else False)
    if ignored is not None:
        bad &= numbers != ignored
    if bad.any():
        place = tuple(map(int, np.argwhere(bad)[0]))
        row = place[0] if len(place) < 3 else place[:-1]
        raise InputError(
            f"Label {values[place].item():g} in row {row} is not an integer from 0 to {size - 1}, one for each member. "
            f"To leave a row out, name its label in Routed(..., ignore_label=), or give {len(labels)} x {size} weights."
        )


def _any_bad_weight(labels: Tensor) -> Tensor:
    return ~labels.isfinite().all()


def _refuse_bad_weight(labels: Tensor) -> None:
    if _any_bad_weight(labels):
        row, column = (~labels.isfinite()).nonzero()[0].tolist()
        raise InputError(f"Label weight {labels[row, column].item()} in row {row}, column {column}, is not finite.")


def rows_per_member(routes: Routes, size: int) -> Tensor:
    """Counted on the device. There a bad label is reported a little later, and must not fail here first."""
    if routes.labels is None:
        return (routes.first != 0).sum(0)
    labels = routes.labels.flatten().clamp(0, size)
    return labels.new_zeros(size + 1).index_add_(0, labels, torch.ones_like(labels))[:size]
