"""A finished run as an MLflow model, which works without the run folder and without this package installed."""

import ast
import shutil
import sys
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from importlib.util import resolve_name
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from orchestrator.base.process import PACKAGE, users_modules
from orchestrator.data.rows import DatasetInfo
from orchestrator.jobs import answers, build, features
from orchestrator.jobs.config import Config
from orchestrator.jobs.objective import Prediction
from orchestrator.tracking import mlflow_model

_LOADER = "orchestrator_model_loader"
_RUN_FILES = ("run.json", "result.json", "model.safetensors")
# What loading and predicting import. This package travels as code, so that no package index is asked for its name.
_REQUIREMENTS = (
    "torch",
    "numpy",
    "pandas",
    "pyarrow",
    "pillow",
    "safetensors",
    "hydra-core",
    "filelock",
    "psutil",
    "rich",
    "cloudpickle",
)


def export(run: Path, config: Config, facts: DatasetInfo, stored: dict[str, Any], scratch: Path) -> Path:
    """Write the model into the empty folder `scratch`, and return its path. `stored` is the content of run.json."""
    data, code = scratch / "run", scratch / "code"
    data.mkdir()
    for name in _RUN_FILES:
        shutil.copyfile(run / name, data / name)
    if facts.backbone is not None:
        shutil.copytree(run / features.FOLDER, data / features.FOLDER)
    code.mkdir()
    shutil.copyfile(PACKAGE / "jobs" / "serving" / "model_loader.py", code / f"{_LOADER}.py")
    with zipfile.ZipFile(
        code / "orchestrator.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False
    ) as archive:
        for file in PACKAGE.rglob("*"):
            if "__pycache__" not in file.parts:
                archive.write(file, file.relative_to(PACKAGE.parent))
    own = {module.__name__: (Path(str(module.__file__)), root) for module, root in users_modules().items()}
    imported = _imported(list(_named(config)), {name: source for name, (source, _) in own.items()})
    for name in imported & own.keys():
        source, root = own[name]
        (code / source.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, code / source.relative_to(root))
    takes, gives = _examples(config, facts, stored)
    requirements = _requirements(config, (imported & sys.modules.keys()) - own.keys())
    mlflow_model.save(scratch / "model", _LOADER, data, sorted(code.iterdir()), takes, gives, requirements)
    return scratch / "model"


def _examples(config: Config, facts: DatasetInfo, stored: dict[str, Any]) -> tuple[Any, Any]:
    """A made-up row of what the model takes, and of what it gives."""
    if facts.table is not None:
        # With types, MLflow would refuse whole numbers in a column of doubles, and a gap in one of integers. With
        # names and no types it refuses CSV. The run checks the columns itself.
        return None, _columns(config, facts, stored)
    preprocess = config.predict.preprocess
    from_files = config.data.name == "images" and "data" not in config.targets
    if from_files or (preprocess and len(facts.shape) == 3):
        label = {"label": [""]} if from_files and facts.labels else {}
        return pd.DataFrame({"image": [b""]} | label), _columns(config, facts, stored)
    values = np.zeros((1, facts.outputs), np.float32)
    # A preprocessing or a backbone may take rows of any shape.
    if preprocess not in (None, "none") or facts.backbone is not None or not stored["inputs"]:
        return None, values
    arrays = {
        f"input_{n}": np.zeros((1, *entry["shape"]), entry["dtype"].replace("bfloat16", "float32"))
        for n, entry in enumerate(stored["inputs"])
    }
    return arrays if len(arrays) > 1 else arrays["input_0"], values


def _columns(config: Config, facts: DatasetInfo, stored: dict[str, Any]) -> pd.DataFrame:
    """An ensemble of the user's own may add spreads to these."""
    blank = torch.zeros(1, facts.outputs, dtype=torch.float64)
    built_in_ensemble = "search" in stored or config.built_in == "ensemble"
    if facts.task == "classification":
        example = Prediction(blank)
    elif built_in_ensemble or build.loss_name(config, facts) == "gaussian_nll":
        example = Prediction(None, blank, blank, blank)
    else:
        example = Prediction(mean=blank)
    return pd.DataFrame(answers.columns([example], facts))


def _named(config: Config) -> Iterator[str]:
    """The `_target_`s that predicting builds."""
    waiting: list[Any] = [config.targets.get("model")]
    if config.predict.preprocess not in (None, "none"):
        waiting.append({"_target_": config.predict.preprocess})
    while waiting:
        entry = waiting.pop()
        if isinstance(entry, dict) and "_target_" in entry:
            yield str(entry["_target_"]).replace(":", ".")
        waiting += entry.values() if isinstance(entry, dict) else entry if isinstance(entry, list) else ()


def _imported(targets: list[str], sources: dict[str, Path]) -> set[str]:
    """The dotted names that the targets import, at any remove through the user's own `sources`.

    A file beside them may hold secrets, so it travels only if it is imported. An import does not count if it is inside
    a function or a class that nothing mentions, such as the one that loads the training data.
    """
    paths, mentioned, size = set(targets), set[str](), 0
    while size < len(paths) + len(mentioned):
        size = len(paths) + len(mentioned)
        paths |= {path.rpartition(".")[0] for path in paths}
        mentioned |= {path.rpartition(".")[2] for path in paths}
        for module in paths & sources.keys():
            package = sys.modules[module].__package__
            for node in _reached(sources[module], mentioned):
                if isinstance(node, ast.Import):
                    paths |= {alias.name for alias in node.names}
                elif isinstance(node, ast.ImportFrom):
                    with suppress(ImportError):  # a relative one, tried outside a package
                        parent = resolve_name("." * node.level + (node.module or ""), package)
                        paths |= {f"{parent}.{alias.name}" for alias in node.names}
                elif isinstance(node, ast.Name | ast.Attribute):
                    mentioned.add(node.id if isinstance(node, ast.Name) else node.attr)
    return paths


def _reached(source: Path, mentioned: set[str]) -> Iterator[ast.AST]:
    for statement in ast.parse(source.read_bytes()).body:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef) and not statement.decorator_list:
            yield from ast.walk(statement) if statement.name in mentioned else ()
        else:
            yield from ast.walk(statement)


def _requirements(config: Config, modules: set[str]) -> list[str]:
    imported = {name.partition(".")[0] for name in modules} - {PACKAGE.name, *sys.stdlib_module_names}
    imported |= {"transformers"} if config.model.backbone else set()
    providers = metadata.packages_distributions() if imported - {"torch", "numpy"} else {}
    names = {*_REQUIREMENTS, *(name.lower() for module in imported for name in providers.get(module, ()))}
    pinned = []
    for name in sorted(names):
        with suppress(metadata.PackageNotFoundError):
            pinned.append(f"{name}=={metadata.version(name).partition('+')[0]}")
    return pinned
