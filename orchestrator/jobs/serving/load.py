"""`orc.load`: a run folder as a model that predicts."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from orchestrator.base import trees
from orchestrator.errors import InputError, one_of
from orchestrator.jobs import answers
from orchestrator.jobs.objective import Prediction
from orchestrator.jobs.serving import fitted
from orchestrator.jobs.serving.fitted import Fitted
from orchestrator.jobs.serving.preprocessing import Inputs, Preprocess, inputs_for

TABLE_BATCH, OTHER_BATCH = 4096, 64  # rows
Execute = Callable[[nn.Module, Any], Iterable[Tensor]]  # a model's output for each of some batches

_log = logging.getLogger("orchestrator")


def load(run: str | os.PathLike[str]) -> "TrainedRun":
    """The trained model of a run folder, with the preprocessing that it was trained with.

    Args:
        run: a folder that `train` or `search` finished, in this release or an earlier one. A model of your own is
            built by importing its `_target_` again, so load only folders that you trust.

    Examples:
        >>> run = orc.load("runs/prices")
        >>> predictions = run.predict("new.csv")["prediction"]  # one for each row
        >>> isinstance(run.model, nn.Module)
        True
    """
    if not isinstance(run, str | os.PathLike):
        raise InputError(f"orc.load takes the path of a run folder, not a {type(run).__name__}.")
    return TrainedRun(fitted.read(Path(run).expanduser()))


class TrainedRun:
    """What `orc.load` returns.

    `model` is the trained `nn.Module`, on the CPU and in eval mode; `predict` follows it to any device. For a run with
    folds or repeats it is an `nn.ModuleList` of their models, and `predict` gives their mixture.
    """

    def __init__(self, splits: list[Fitted]) -> None:
        self._splits = splits
        self.model: nn.Module = splits[0].model if len(splits) == 1 else nn.ModuleList(own.model for own in splits)

    def predict(
        self, data: Any, *, preprocess: Preprocess = None, batch_size: int | None = None, unseen_labels: str = "refuse"
    ) -> Any:
        """What the `predict` command writes.

        | run | `data` | result |
        |---|---|---|
        | a table's | a DataFrame, or a table's path | its columns, `prediction`, and probabilities or spreads |
        | any other | a folder, or a list of paths, PIL images or bytes | a DataFrame of `file` and the same |
        | | an array or tensor B x ..., a tuple of them, an .npy file, a Dataset | an array B x outputs |

        `preprocess` turns a PIL image or an array's row into the model's input. A run on a data set of your own needs
        it for images, or "none" to say that they only have to be scaled to [0, 1].

        With `unseen_labels="missing"`, a table's row whose label has no member is predicted as missing, not refused.
        """
        import pandas as pd

        if batch_size is not None and not (isinstance(batch_size, int) and batch_size > 0):
            raise InputError(f"batch_size must be a whole number of 1 or more, but is {batch_size!r}.")
        one_of("unseen_labels", unseen_labels, ("refuse", "missing"))
        splits, facts = self._splits, self._splits[0].facts
        if facts.table is not None:
            if preprocess is not None:
                raise InputError("A table's run has its own preprocessing. Leave out preprocess.")
            sheet, added = table_columns(
                splits, data, None, batch_size or TABLE_BATCH, eagerly, _log.warning, unseen_labels
            )
            frame = data if isinstance(data, pd.DataFrame) else sheet.frame.reset_index(drop=True)
            return pd.concat([frame, pd.DataFrame(added, index=frame.index)], axis=1)
        inputs = inputs_for(splits[0], data, batch_size or OTHER_BATCH, preprocess, _log.warning)
        made = list(predictions(splits, [inputs] * len(splits), eagerly))
        if inputs.batches.images:
            return pd.DataFrame({"file": inputs.batches.names} | answers.columns(made, facts))
        return torch.cat([answers.values(prediction) for prediction in made]).numpy()


def eagerly(model: nn.Module, batches: Any) -> Iterator[Tensor]:
    device = next(model.parameters(), torch.empty(0)).device
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        for batch in batches:
            with torch.no_grad():
                output = model(*trees.map_tensors(lambda tensor: tensor.to(device), batch))
            yield output
    finally:
        for module, training in modes:
            module.training = training


def predictions(splits: list[Fitted], inputs: list[Inputs] | list[list[Any]], execute: Execute) -> Iterator[Prediction]:
    """For each batch, the mixture of the splits' models, each on its own `inputs`."""
    streams: list[Iterable[Prediction]] = []
    for own, batches in zip(splits, inputs):
        stream = map(own.prediction, execute(own.model, batches))
        streams.append(stream if len(splits) == 1 else list(stream))  # one model at a time has the device
    return map(answers.mixed, zip(*streams))


def table_columns(
    splits: list[Fitted],
    source: Any,
    options: Any,
    size: int,
    execute: Execute,
    say: Callable[[str], None],
    unseen_labels: str,
) -> tuple[Any, dict[str, np.ndarray]]:
    """The table as it was read, and the columns to add to it. `options` say how to read a file."""
    from orchestrator.data import table

    encoded = [table.encode(source, own.facts, options, unseen_labels == "missing") for own in splits]
    sheet = encoded[0].sheet
    for note in encoded[0].notes:
        say(note)
    for own, rows in zip(splits, encoded):
        _refuse_diverged_labels(own, rows.inputs, sheet)
    unseen = np.zeros(len(sheet.frame), bool)
    for labels in (labels for rows in encoded for labels in rows.inputs[1:]):
        unseen |= (labels < 0).numpy()
        labels.clamp_(min=0)
    batches = [list(zip(*(x.split(size) for x in rows.inputs))) for rows in encoded]
    added = answers.columns(list(predictions(splits, batches, execute)), splits[0].facts)
    if unseen.any():
        for column in added.values():
            column[unseen] = None
        say(
            f"{unseen.sum()} of {len(unseen)} rows have no label that was trained on, and get no prediction. The first "
            f"is row {sheet.frame.index[unseen.argmax()]}."
        )
    if taken := [name for name in added if name in sheet.frame.columns]:
        raise InputError(f"{sheet.path} already has the columns {taken}, which the output would replace. Rename them.")
    return sheet, added


def _refuse_diverged_labels(own: Fitted, inputs: list[Tensor], sheet: Any) -> None:
    labels = own.facts.labels or []
    for n in own.set_aside if labels else ():
        if (rows := (inputs[1] == n).nonzero()).numel():
            raise InputError(
                f"Row {sheet.frame.index[int(rows[0])]} has the label {labels[n]!r}, whose member diverged. "
                "Train again with a lower optimizer.lr."
            )
