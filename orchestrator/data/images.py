"""The built-in image data sets."""

import gzip
import hashlib
import math
import urllib.request
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from orchestrator.base.files import cache_folder, whole_file
from orchestrator.data.config import DataConfig
from orchestrator.data.rows import Data, from_datasets
from orchestrator.errors import InputError

FASHION_URL = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/"
FASHION_DEBIAN = Path("/usr/share/datasets/fashion-mnist")
# SHA-256 of each file's unpacked content.
FASHION_FILES = {
    "train-images-idx3-ubyte": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1-ubyte": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    "t10k-images-idx3-ubyte": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1-ubyte": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
}
_DIGITS = "sklearn/datasets/data/digits.csv.gz"
_MAX_DOWNLOAD = 64 << 20
_TURNS = ["0", "90", "180", "270"]


def load(config: DataConfig, repeat: int, labelled: bool | None) -> Data:
    """`labelled`: does the model take a label? If so, each image is turned by a quarter turn, which is its label."""
    for key in ("target", "route_by", "test_path", *["path"] * (config.name != "fashion_mnist")):
        if getattr(config, key):
            raise InputError(
                f"data={config.name} does not use data.{key}. For a table, add data=table data.target=COLUMN."
            )
    parts = _fashion(config.path) if config.name == "fashion_mnist" else _digits(config, repeat)
    rotated = config.name == "rotated_digits"
    labelled = rotated if labelled is None else labelled
    generator, sets = torch.Generator().manual_seed(config.split_seed), []
    for images, classes in parts:
        turns = torch.randint(4, (len(images),), generator=generator)
        for k in range(1, 4) if rotated or labelled else ():
            images[turns == k] = images[turns == k].rot90(k, (2, 3))
        sets.append(TensorDataset(images, *[turns] * labelled, classes))
    data = from_datasets(tuple(sets) if len(sets) == 2 else sets[0], config, repeat, _TURNS if labelled else None)
    if labelled and not rotated:
        data.notes.append(
            f"{config.name} has no labels to route by, so each image is turned, and the turn is its label."
        )
    return data


def _digits(config: DataConfig, repeat: int) -> list[tuple[Tensor, Tensor]]:
    """From scikit-learn's file. To import that package takes longer than to train on these."""
    table = np.loadtxt(str(distribution("scikit-learn").locate_file(_DIGITS)), np.int64, delimiter=",")
    images, classes = torch.tensor(table[:, :-1] / 16).float().view(-1, 1, 8, 8), torch.tensor(table[:, -1])
    if not config.test_fraction:
        return [(images, classes)]
    tested = math.ceil(config.test_fraction * len(table))
    if min(tested, len(table) - tested) < 10:
        raise InputError(f"data.test_fraction={config.test_fraction} leaves a split without some digit.")
    seed = config.split_seed + (0 if config.folds > 1 else repeat)
    return [(images[part], classes[part]) for part in stratified(table[:, -1], tested, seed)]


def stratified(classes: np.ndarray, tested: int, seed: int) -> list[np.ndarray]:
    """The training and the test rows that scikit-learn's `train_test_split` would pick, as stored runs have them."""
    generator, counts = np.random.RandomState(seed), np.bincount(classes)
    exact = counts / len(classes) * (len(classes) - tested)
    kept, remainders = exact.astype(int), exact % 1
    for remainder in np.unique(remainders)[::-1]:  # the rows that are left go to the largest, with ties by lot
        if missing := len(classes) - tested - kept.sum():
            tied = np.flatnonzero(remainders == remainder)
            kept[generator.choice(tied, min(missing, len(tied)), replace=False)] += 1
    halves = [np.split(generator.permutation(np.flatnonzero(classes == n)), [count]) for n, count in enumerate(kept)]
    return [generator.permutation(np.concatenate(half)) for half in zip(*halves)]


def _fashion(path: str | None) -> list[tuple[Tensor, Tensor]]:
    cache = cache_folder() / "fashion-mnist"
    folder = Path(path).expanduser() if path else FASHION_DEBIAN if FASHION_DEBIAN.is_dir() else cache
    contents = []
    for name in FASHION_FILES:
        file = next((f for f in (folder / f"{name}.gz", folder / name) if f.is_file()), None)
        if file is None and folder != cache:
            raise InputError(f"{folder} has no {name}.gz. Set data.path to the folder with Fashion-MNIST's four files.")
        contents.append(_download(name, cache) if file is None else _checked(file.read_bytes(), name, str(file)))
    # Images begin after a header of 16 bytes, and classes after one of 8.
    arrays = [torch.from_numpy(np.frombuffer(raw, np.uint8)[at:].copy()) for raw, at in zip(contents, (16, 8, 16, 8))]
    return [(images.view(-1, 1, 28, 28) / 255, classes.long()) for images, classes in (arrays[:2], arrays[2:])]


def _checked(raw: bytes, name: str, source: str) -> bytes:
    try:
        content = gzip.decompress(raw) if raw[:2] == b"\x1f\x8b" else raw
    except Exception:
        content = b""
    if hashlib.sha256(content).hexdigest() != FASHION_FILES[name]:
        raise InputError(
            f"{source} is damaged, or is not Fashion-MNIST's {name}: its checksum differs. Fetch it again."
        )
    return content


def _download(name: str, cache: Path) -> bytes:
    url = f"{FASHION_URL}{name}.gz"
    try:
        with urllib.request.urlopen(url, timeout=30) as response:
            raw = response.read(_MAX_DOWNLOAD)
    except OSError as error:
        raise InputError(
            f"Could not download {url}: {error}. Set data.path to a folder with the files, or install Debian's "
            "dataset-fashion-mnist."
        ) from error
    content = _checked(raw, name, url)
    with whole_file(cache / f"{name}.gz") as temporary:
        temporary.write_bytes(raw)
    return content
