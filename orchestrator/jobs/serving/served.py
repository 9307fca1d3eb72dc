"""A run behind the interface of MLflow's models."""

import base64
import binascii
from pathlib import Path
from typing import Any

import numpy as np

from orchestrator.errors import InputError
from orchestrator.jobs.serving import fitted
from orchestrator.jobs.serving.load import TrainedRun


class Served:
    """What `mlflow.pyfunc.load_model` wraps. For a table or images it gives the columns that `predict` adds."""

    def __init__(self, path: str) -> None:
        splits = fitted.read(Path(path))
        self._run, self._table = TrainedRun(splits), splits[0].facts.table is not None
        self._labelled = splits[0].facts.labels is not None

    def predict(self, data: Any, params: dict[str, Any] | None = None) -> Any:
        if self._table and not hasattr(data, "columns"):  # MLflow passes on JSON records or columns as they came
            import pandas as pd

            data = pd.DataFrame(
                {name: np.atleast_1d(own) for name, own in data.items()} if isinstance(data, dict) else list(data)
            )
        if isinstance(data, dict):
            return self._run.predict(tuple(data[f"input_{n}"] for n in range(len(data))))
        if not hasattr(data, "columns"):
            return self._run.predict(data)
        if self._table:
            return self._run.predict(data).iloc[:, len(data.columns) :]
        if "image" not in data.columns:
            return self._run.predict(data.to_numpy())
        images = [_content(cell) for cell in data["image"]]
        given = (images, list(data["label"])) if self._labelled and "label" in data.columns else images
        return self._run.predict(given).drop(columns="file").set_axis(data.index)


def _content(cell: str | bytes) -> bytes:
    """Text is base64, and never a path: a request must not make the server read its own files."""
    try:
        return base64.b64decode(cell) if isinstance(cell, str) else bytes(cell)
    except (binascii.Error, TypeError, ValueError) as error:
        raise InputError(f"The column 'image' must hold each file's content, as bytes or base64: {error}") from error
