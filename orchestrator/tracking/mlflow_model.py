"""Writing a folder in MLflow's model format."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from orchestrator.tracking.mlflow_store import own_settings


@dataclass(frozen=True)
class Interface:
    """What a model takes or gives: named columns, or arrays with a row on each entry of the first axis."""

    columns: dict[str, str] = field(default_factory=dict)  # each with an MLflow type
    arrays: Sequence[tuple[str, Sequence[int]]] = ()  # NumPy type, and one row's shape


def _schema(interface: Interface) -> Any:
    from mlflow.types.schema import ColSpec, Schema, TensorSpec

    if interface.columns:
        return Schema([ColSpec(kind, name) for name, kind in interface.columns.items()])
    several = len(interface.arrays) > 1
    specs = [
        TensorSpec(np.dtype(dtype), (-1, *shape), f"input_{n}" if several else None)
        for n, (dtype, shape) in enumerate(interface.arrays)
    ]
    return Schema(specs) if specs else None


@own_settings()
def save(
    path: Path, loader: str, data: Path, code: list[Path], takes: Interface, gives: Interface, requirements: list[str]
) -> None:
    """MLflow will load it by calling `_load_pyfunc`, in the module `loader`, on its copy of `data`."""
    from mlflow import pyfunc
    from mlflow.models import ModelSignature

    with warnings.catch_warnings():
        # An example would put the user's rows into the store.
        warnings.filterwarnings("ignore", ".*An input example was not provided")
        pyfunc.save_model(
            str(path),
            loader_module=loader,
            data_path=str(data),
            code_paths=list(map(str, code)),
            signature=ModelSignature(_schema(takes), _schema(gives)),
            pip_requirements=requirements,
        )
