"""Writing a folder in MLflow's model format."""

import warnings
from pathlib import Path
from typing import Any

from orchestrator.tracking.mlflow_store import own_settings


@own_settings()
def save(
    path: Path, loader: str, data: Path, code: list[Path], takes: Any, gives: Any, requirements: list[str]
) -> None:
    """MLflow will load it by calling `_load_pyfunc`, in the module `loader`, on its copy of `data`.

    `takes` and `gives` are made-up rows, from which it infers the signature. With None, the model takes anything.
    """
    from mlflow import models, pyfunc

    with warnings.catch_warnings():
        # An example would put the user's rows into the store.
        warnings.filterwarnings("ignore", ".*(An input example was not provided|contains integer column)")
        pyfunc.save_model(
            str(path),
            loader_module=loader,
            data_path=str(data),
            code_paths=list(map(str, code)),
            signature=models.infer_signature(takes, gives),
            pip_requirements=requirements,
        )
