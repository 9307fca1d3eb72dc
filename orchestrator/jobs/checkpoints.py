"""Checkpoints: one safetensors file each, with the structure as JSON in its header and a checksum over both."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from orchestrator.errors import StorageError
from orchestrator.files import whole_file

FORMAT = 1


def save_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    # Copies, because safetensors refuses tensors that share memory, as tied weights do.
    own = {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in tensors.items()
    }
    with whole_file(path) as temporary:
        try:
            safetensors.torch.save_file(own, temporary, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from error


def _encode(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, Tensor):
        tensors[name] = value
        return {"tensor": name}
    if isinstance(value, dict):
        return {"dict": [[key, _encode(item, f"{name}/{key}".lstrip("/"), tensors)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        return {
            "list" if isinstance(value, list) else "tuple": [
                _encode(v, f"{name}/{n}", tensors) for n, v in enumerate(value)
            ]
        }
    if not (value is None or isinstance(value, bool | int | float | str)):
        raise StorageError(f"A checkpoint cannot hold {name}, a {type(value).__name__}: only tensors and plain values.")
    return value


def _decode(value: Any, tensors: dict[str, Tensor]) -> Any:
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "tensor":
        return tensors[content]
    if kind == "dict":
        return {key: _decode(item, tensors) for key, item in content}
    return (list if kind == "list" else tuple)(_decode(item, tensors) for item in content)


def checksum(tensors: dict[str, Tensor], structure: str = "") -> str:
    digest = hashlib.sha256(structure.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def load_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Raises ValueError if the file is damaged."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            names = file.keys()
            tensors, metadata = {name: file.get_tensor(name).clone() for name in names}, file.metadata() or {}
    except (OSError, safetensors.SafetensorError) as error:
        raise ValueError(f"it is missing, truncated or unreadable: {error}") from error
    if metadata.get("version", "").isdigit() and int(metadata["version"]) > FORMAT:
        raise StorageError(
            f"{path} has format {metadata['version']}, and this release reads up to {FORMAT}. Upgrade orchestrator."
        )
    if metadata.get("sha256") != checksum(tensors, metadata.get("structure", "")):
        raise ValueError("its checksum does not match")
    return tensors, metadata


def save_weights(path: Path, tensors: dict[str, Tensor]) -> None:
    save_tensors(path, tensors, {"format": "pt", "version": str(FORMAT), "sha256": checksum(tensors)})


class Checkpoints:
    def __init__(self, run: Path, keep: int) -> None:
        self._folder, self._keep = run / "checkpoints", keep

    def paths(self) -> list[Path]:
        """Newest first."""
        return sorted(self._folder.glob("step-*.safetensors"), reverse=True)

    def last_step(self) -> int:
        numbers = [path.stem.removeprefix("step-") for path in self.paths()]
        return max((int(number) for number in numbers if number.isdigit()), default=0)

    def save(self, step: int, state: dict[str, Any]) -> None:
        tensors: dict[str, Tensor] = {}
        structure = json.dumps(_encode(state, "", tensors))
        metadata = {"version": str(FORMAT), "structure": structure, "sha256": checksum(tensors, structure)}
        save_tensors(self._folder / f"step-{step:012}.safetensors", tensors, metadata)
        for old in self.paths()[self._keep :]:
            old.unlink()

    def latest(self, say: Callable[[str], None]) -> dict[str, Any] | None:
        """The newest whole checkpoint. Damaged ones after it are named, and renamed out of the way."""
        paths = self.paths()
        for n, path in enumerate(paths):
            try:
                tensors, metadata = load_tensors(path)
            except ValueError as error:
                say(f"Checkpoint {path} is damaged ({error}). Trying the one before it.")
                continue
            for damaged in paths[:n]:
                damaged.rename(damaged.with_suffix(".damaged"))
            return _decode(json.loads(metadata["structure"]), tensors)
        if paths:
            raise StorageError(
                f"Every checkpoint in {self._folder} is damaged. Restore one, or remove them all to start again."
            )
        return None
