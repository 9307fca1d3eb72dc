"""Nested state as one safetensors file, so that loading it runs no code.

The header's `structure` is the state as JSON, with references to the tensors, and `sha256` covers both. A file gets
version 2 only if it needs what version 1 lacks: another kind of value, or room for very many tensors.
"""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from orchestrator.base.files import whole_file
from orchestrator.errors import StorageError

VERSION = 2
_HEADER_BYTES = 90_000_000  # safetensors allows 100 million
_ENTRY_BYTES = 120  # of the header for each tensor, beside its name
_MANY_TENSORS = 10_000  # safetensors takes 60 us for each, which is most of the time for thousands of small members
_SEQUENCES = {"list": list, "tuple": tuple, "set": set}


class TreeEncoder:
    """Turns a value into JSON, and collects its tensors by name."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.version = 1

    def __call__(self, value: Any, name: str = "") -> Any:
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, Tensor) and is_plain(value):
            while name in self.tensors:  # as from the keys 1 and "1"
                name += "'"
            self.tensors[name] = value
            return {"tensor": name}
        if isinstance(value, dict):
            return {"dict": [[self(key, name), self(item, f"{name}/{key}".lstrip("/"))] for key, item in value.items()]}
        if isinstance(value, list | tuple):
            kind = "list" if isinstance(value, list) else "tuple"
            return {kind: [self(item, f"{name}/{n}") for n, item in enumerate(value)]}
        self.version = 2
        return self._newer(value, name)

    def _newer(self, value: Any, name: str) -> Any:
        if isinstance(value, Tensor) and value.layout != torch.strided:
            blocks = value.values().shape[1:3] if value.layout in (torch.sparse_bsr, torch.sparse_bsc) else None
            entries = value.detach().to_sparse_coo().coalesce()
            layout = str(value.layout).removeprefix("torch.")
            return {"sparse": self([entries.indices(), entries.values(), value.shape, layout, blocks], name)}
        if isinstance(value, Tensor):
            return {"complex": self(torch.view_as_real(value.detach().resolve_conj()), name)}
        if isinstance(value, np.generic):
            return self(value.item(), name)
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
            return {"numpy": self(torch.from_numpy(value.copy()), name)}
        if isinstance(value, bytes):
            return {"bytes": value.hex()}
        if isinstance(value, set):
            return {"set": [self(item, name) for item in value]}
        raise StorageError(
            f"A checkpoint cannot hold {name}, a {type(value).__name__}. Let get_extra_state return tensors, arrays, "
            "numbers, text or bytes, or lists, sets and dicts of them."
        )


def is_plain(value: Any) -> bool:
    """Can safetensors store it as it is?"""
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_complex()


def require_storable(state_dict: dict[str, Any]) -> None:
    """Refuse now what a checkpoint would refuse later."""
    TreeEncoder()({name: value for name, value in state_dict.items() if not isinstance(value, Tensor)})


def _decode(value: Any, tensors: dict[str, Tensor]) -> Any:
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "tensor":
        return tensors[content]
    if kind == "dict":
        return {_decode(key, tensors): _decode(item, tensors) for key, item in content}
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](_decode(item, tensors) for item in content)
    if kind == "bytes":
        return bytes.fromhex(content)
    inner = _decode(content, tensors)
    if kind == "sparse":
        indices, values, shape, layout, blocks = inner
        entries = torch.sparse_coo_tensor(indices, values, shape, check_invariants=True).coalesce()
        return entries.to_sparse(layout=getattr(torch, layout), blocksize=blocks)
    return torch.view_as_complex(inner) if kind == "complex" else inner.numpy()


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8)


def checksum(tensors: dict[str, Tensor], structure: str = "") -> str:
    digest = hashlib.sha256(structure.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(_bytes_of(tensor).numpy().data)
    return digest.hexdigest()


def _packed(tensors: dict[str, Tensor], structure: str) -> dict[str, Tensor]:
    """All in two tensors of bytes, for a state with very many tensors."""
    entries = [[name, str(t.dtype).removeprefix("torch."), list(t.shape), t.nbytes] for name, t in tensors.items()]
    index = json.dumps({"structure": structure, "tensors": entries}).encode()
    content = torch.cat([_bytes_of(tensor) for tensor in tensors.values()])
    return {"index": torch.frombuffer(bytearray(index), dtype=torch.uint8), "content": content}


def _unpacked(packed: dict[str, Tensor]) -> tuple[dict[str, Tensor], str]:
    index = json.loads(packed["index"].numpy().tobytes())
    pieces = packed["content"].split([size for *_, size in index["tensors"]])
    tensors = {
        name: piece.clone().view(getattr(torch, dtype)).view(shape)
        for (name, dtype, shape, _), piece in zip(index["tensors"], pieces)
    }
    return tensors, index["structure"]


def save(path: Path, state: dict[str, Any]) -> None:
    """A dict of ordinary tensors needs no `structure`, and loads without this package."""
    encode = TreeEncoder()
    structure = json.dumps(encode(state))
    structure = "" if all(map(is_plain, state.values())) else structure
    tensors, metadata = encode.tensors, {"format": "pt", "version": str(encode.version)}
    header = len(json.dumps(structure)) + sum(len(json.dumps(name)) + _ENTRY_BYTES for name in tensors)
    if header > _HEADER_BYTES or (structure and len(tensors) > _MANY_TENSORS):
        tensors, structure = _packed(tensors, structure), ""
        metadata |= {"version": "2", "packed": "true"}
    else:  # copies, because safetensors refuses tensors that share memory, as tied weights do
        options: Any = {"memory_format": torch.contiguous_format, "copy": True}
        tensors = {name: tensor.detach().to("cpu", **options) for name, tensor in tensors.items()}
    metadata |= {"sha256": checksum(tensors, structure)} | ({"structure": structure} if structure else {})
    with whole_file(path) as temporary:
        try:
            safetensors.torch.save_file(tensors, temporary, metadata)
        except safetensors.SafetensorError as error:  # which is how it reports a failed write
            raise OSError(str(error)) from error


def load(path: Path) -> dict[str, Any]:
    """What `save` was given. Raises ValueError if the file is damaged."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            names = file.keys()
            tensors, metadata = {name: file.get_tensor(name).clone() for name in names}, file.metadata() or {}
    except (OSError, safetensors.SafetensorError) as error:
        raise ValueError(f"it is missing, truncated or unreadable: {error}") from error
    if metadata.get("version", "").isdigit() and int(metadata["version"]) > VERSION:
        raise StorageError(
            f"{path} has format {metadata['version']}, and this release reads up to {VERSION}. Upgrade orchestrator."
        )
    structure = metadata.get("structure", "")
    if metadata.get("sha256") != checksum(tensors, structure):
        raise ValueError("its checksum does not match")
    if "packed" in metadata:
        tensors, structure = _unpacked(tensors)
    return _decode(json.loads(structure), tensors) if structure else tensors
