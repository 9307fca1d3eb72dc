"""Checking the labels of a Routed call."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from orchestrator import recording
from orchestrator.errors import InputError


def checked(labels: Any, inputs: Sequence[Any], size: int) -> Tensor:
    """The labels as B integers or B x M weights, on the inputs' device."""
    for n, x in enumerate(inputs):
        if not isinstance(x, Tensor) or x.dim() == 0 or len(x) != len(inputs[0]):
            given = f"has shape {tuple(x.shape)}" if isinstance(x, Tensor) else f"is a {type(x).__name__}"
            raise InputError(f"Every input of Routed must be a tensor with the same rows, but input {n} {given}.")
    rows = len(inputs[0])
    try:
        labels = torch.as_tensor(labels, device=inputs[0].device)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"Labels must be numbers, but got {labels!r:.80}. Map each name to an index first.") from error
    if labels.shape not in ((rows,), (rows, size)):
        raise InputError(
            f"The labels have shape {tuple(labels.shape)}, but there are {rows} rows and {size} members. "
            f"Give {rows} integers, or {rows} x {size} weights."
        )
    if labels.dim() == 1:
        recording.validate(labels.detach(), partial(_any_bad_index, size), partial(_refuse_bad_index, size))
        return labels.long()
    if labels.is_floating_point():
        recording.validate(labels.detach(), _any_bad_weight, _refuse_bad_weight)
    return labels


def _any_bad_index(size: int, labels: Tensor) -> Tensor:
    return (labels != labels.long().clamp(0, size - 1)).any()


def _refuse_bad_index(size: int, labels: Tensor) -> None:
    values = labels.cpu()
    numbers = (values.double() if values.is_floating_point() else values).numpy()
    bad = (numbers < 0) | (numbers >= size) | (numbers != np.floor(numbers) if values.is_floating_point() else False)
    if bad.any():
        row = int(bad.argmax())
        raise InputError(
            f"Label {values[row].item():g} in row {row} is not an integer from 0 to {size - 1}, one for each member. "
            f"To weight members or leave a row out, give {len(labels)} x {size} labels."
        )


def _any_bad_weight(labels: Tensor) -> Tensor:
    return ~labels.isfinite().all()


def _refuse_bad_weight(labels: Tensor) -> None:
    if _any_bad_weight(labels):
        row, column = (~labels.isfinite()).nonzero()[0].tolist()
        raise InputError(f"Label weight {labels[row, column].item()} in row {row}, column {column}, is not finite.")


def rows_per_label(labels: Tensor, size: int) -> np.ndarray:
    return (labels.bincount(minlength=size) if labels.dim() == 1 else (labels != 0).sum(0)).cpu().numpy()
