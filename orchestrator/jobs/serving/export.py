"""The `export` command: a run as one ONNX file, which is written only if it gives the run's own predictions.

What is exported is `Portable`, one module of plain tensor operations: the preprocessing, the models and their mixture.
"""

import itertools
import tempfile
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from orchestrator.base import trees
from orchestrator.base.files import whole_file
from orchestrator.data import features, parsing
from orchestrator.data.cells import MISSING, Categories, column_of
from orchestrator.data.rows import DatasetInfo
from orchestrator.errors import InputError, OrchestratorError, StorageError
from orchestrator.fallbacks import first_line
from orchestrator.jobs import answers
from orchestrator.jobs.config import Config
from orchestrator.jobs.serving import load
from orchestrator.jobs.serving.load import Fitted
from orchestrator.models.pretrained import OnBackbone
from orchestrator.placement import backends
from orchestrator.tracking.console import say

_TABLE_ROWS, _OTHER_ROWS, _TRACED_ROWS = 64, 5, 3
_TOLERANCE = 1e-4
_UNKNOWN = "\x01"  # stands first in every vocabulary, with the code 0, for all the cells that are not in it
Preprocessing = Callable[..., list[Tensor]]  # from the file's inputs to one model's


class Interface(NamedTuple):
    """What the file takes, with made-up rows and the run's own predictions for them."""

    inputs: dict[str, Categories | None]  # text has a vocabulary
    preprocessing: list[Preprocessing]
    example: list[Tensor]  # as `Portable` takes it
    feed: dict[str, np.ndarray]  # the same rows, as the file takes them
    expected: dict[str, np.ndarray]
    left_out: list[str]  # what the file does not do


def export(config: Config) -> None:
    if not config.run or not config.output:
        raise InputError("export needs run=DIR and output=FILE.onnx.")
    output = Path(config.output).expanduser()
    if output.suffix.lower() != ".onnx":
        raise InputError(f"output={output} must end in .onnx.")
    onnx, onnxruntime = backends.onnx_packages("export")
    from orchestrator.jobs.serving import onnx_text

    splits = load.read(Path(config.run).expanduser())
    facts = splits[0].facts
    interface = _table(splits) if facts.table is not None else _arrays(splits)
    whole, example = Portable(splits, interface), [x[:_TRACED_ROWS].clone() for x in interface.example]
    classes = answers.class_values(facts).tolist() if facts.task == "classification" else []
    try:
        with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
            outputs = list(whole(*example))
            backends.write_onnx(whole, example, Path(folder, "model.onnx"))
            inner = onnx.load(Path(folder, "model.onnx"))
        content = onnx_text.finished(inner, interface.inputs, outputs, classes, interface.left_out).SerializeToString()
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
        found = dict(zip((own.name for own in session.get_outputs()), session.run(None, interface.feed)))
    except OrchestratorError:
        raise
    except OSError as error:
        raise StorageError(
            f"Could not write the model to the temporary folder {tempfile.gettempdir()}: {error}. Free some space "
            "there, or set TMPDIR to another folder."
        ) from error
    except Exception as error:
        raise InputError(
            f"This model cannot be written as ONNX: {first_line(error)}. It must not branch on its input's values, and "
            "must be under 2 GB. orc.load and the run's MLflow model serve any model."
        ) from error
    _require_same(found, interface.expected, facts)
    with whole_file(output) as temporary:
        temporary.write_bytes(content)
    for verb, entries in (("takes", session.get_inputs()), ("gives", session.get_outputs())):
        say(f"It {verb}: {', '.join(map(_described, entries))}")
    for line in interface.left_out:
        say(f"Not in the file: {line}")
    say(f"Wrote {output}. On made-up rows, ONNX Runtime gave the run's own predictions.")


def _described(entry: Any) -> str:
    kind = entry.type.removeprefix("tensor(").removesuffix(")")
    return f"{entry.name!r} ({' x '.join(map(str, entry.shape))}, {kind})"


def _require_same(found: dict[str, np.ndarray], expected: dict[str, np.ndarray], facts: DatasetInfo) -> None:
    if facts.task == "classification":
        expected = {"probabilities": np.column_stack([own for name, own in expected.items() if name != "prediction"])}
    # The columns come target after target, and each is judged by its own target's standard deviation.
    for (name, own), size in zip(expected.items(), itertools.cycle(np.ravel(facts.scale))):
        if not np.allclose(found[name], own, rtol=0, atol=_TOLERANCE * size, equal_nan=True):
            raise InputError(
                f"Under ONNX Runtime, {name} differs from the run's by {np.abs(found[name] - own).max():.3g}, so "
                "no file was written. Use orc.load, or the run's MLflow model."
            )


def _table(splits: list[Fitted]) -> Interface:
    columns = _needed_columns(splits)
    learnt = {feature["name"]: feature for own in splits for feature in reversed((own.facts.table or {})["features"])}
    random, example, feed = np.random.default_rng(0), [], {}
    for name, vocabulary in columns.items():
        if vocabulary is None:
            values = random.normal(learnt[name]["center"], learnt[name]["scale"], _TABLE_ROWS)
            if "date" in learnt[name]:
                values = (values * 24).round() / 24
            values[::10] = np.nan
            feed[name] = values = random.permutation(values)
        else:
            cells = vocabulary.written
            # Most of the vocabulary is words for missing, which would crowd the categories out.
            cells = cells.sample(_TABLE_ROWS, replace=True, weights=0.01 + (cells.index > 0), random_state=random)
            feed[name], values = cells.to_numpy(object), cells.index.to_numpy()
        example.append(torch.tensor(values))
    dated = [name for name, feature in learnt.items() if "date" in feature]
    frame = pd.DataFrame(feed).assign(**{name: pd.to_datetime(feed[name] * 86400, unit="s") for name in dated})
    _, expected = load.table_columns(splits, frame, None, _TABLE_ROWS, load.eagerly, lambda _: None, "missing")
    left_out = []
    if dated:
        left_out.append(f"reading dates. Give {dated} as days since 1970-01-01 00:00 UTC, with the time as a fraction.")
    if timed := [name for name, feature in learnt.items() if "duration" in feature]:
        left_out.append(f"reading times of day and durations. Give {timed} in seconds; 5:50 was read as 21,000.")
    if any(vocabulary is not None for vocabulary in columns.values()):
        left_out.append(
            "matching every spelling of a category. One that is not matched counts as missing, and unknown_categories "
            "counts those in each row."
        )
    preprocessing = [_table_inputs(own.facts, columns) for own in splits]
    return Interface(columns, preprocessing, example, feed, expected, left_out)


def _arrays(splits: list[Fitted]) -> Interface:
    first, generator = splits[0], torch.Generator().manual_seed(0)
    config, facts, own_data = first.config, first.facts, first.config.targets.get("data", {}).get("_target_")
    usual = [{"dtype": "float32", "shape": facts.shape}] + [{"dtype": "int64", "shape": []}] * bool(facts.labels)
    entries: Sequence[dict[str, Any]] = first.inputs or usual
    example = [_made_up(entry, generator) for entry in entries]
    names, left_out = [f"input_{n}" for n in range(len(example))], []
    preprocess: Preprocessing = _unchanged
    if isinstance(first.model, OnBackbone):
        shape = first.model.backbone.processor.shape
        names[0], example[0] = "pixel_values", torch.randn(_OTHER_ROWS, *shape, generator=generator)
        left_out.append(f"{config.model.backbone}'s image processor. Give what it makes of an image.")
    elif own_data:
        left_out.append(f"what {own_data} does to its rows. Prepare new ones in the same way.")
    elif facts.levels:
        left_out.append(f"reading and resizing images. Scale them so that {facts.levels} becomes [0, 1].")
    elif config.data.name == "images":
        channels, height, width = facts.shape
        names[0], preprocess = "pixels", _from_pixels
        example[0] = torch.randint(256, (_OTHER_ROWS, height, width, channels), generator=generator, dtype=torch.uint8)
        left_out.append(
            f"reading images. Resize them to {height} x {width} with Pillow's BILINEAR, on white if transparent."
        )
    if facts.labels is not None:
        names[1] = "label"
        left_out.append(f"the labels' names. Give a label as its place in {facts.labels}.")
    made = load.predictions(splits, [[tuple(preprocess(*example))]] * len(splits), load.eagerly)
    feed, expected = {name: x.numpy() for name, x in zip(names, example)}, answers.columns(list(made), facts)
    return Interface(dict.fromkeys(names), [preprocess] * len(splits), example, feed, expected, left_out)


def _made_up(entry: dict[str, Any], generator: torch.Generator) -> Tensor:
    """Whole numbers are zeros, which any embedding and any container takes."""
    zeros = torch.zeros(_OTHER_ROWS, *entry["shape"], dtype=getattr(torch, entry["dtype"]))
    if not zeros.is_floating_point():
        return zeros
    return zeros.normal_(entry.get("mean", 0.5), entry.get("std", 0.25), generator=generator)


def _needed_columns(splits: Sequence[Fitted]) -> dict[str, Categories | None]:
    """The columns that the models need. Those of numbers have no vocabulary."""
    spellings: dict[str, list[str]] = {}
    for facts in (own.facts for own in splits):
        assert facts.table is not None
        for feature in facts.table["features"]:
            known = spellings.setdefault(feature["name"], [])
            known += *feature.get("categories", ()), *feature.get("written", ()), *feature.get("spellings", {}).values()
        if facts.labels is not None:
            known = spellings.setdefault(facts.table["route_by"], [])
            known += *column_of(facts.labels).categories.keys, *facts.labels, *facts.table.get("written_labels", ())
    return {name: _vocabulary(known) if known else None for name, known in spellings.items()}


def _vocabulary(spellings: list[str]) -> Categories:
    """All the cells that the file can match, read as `predict` reads a column."""
    forms = features.usual_spellings(spellings)
    forms |= {f"{text}.0" for text in spellings if text.lstrip("+-").isdecimal()}
    forms |= {unicodedata.normalize("NFD", form) for form in forms}
    return column_of([_UNKNOWN, *sorted(set(map(features.folded, forms)) | MISSING)]).categories


def _table_inputs(facts: DatasetInfo, columns: dict[str, Any]) -> Preprocessing:
    """A column of text comes as codes of its vocabulary."""
    assert facts.table is not None
    encoder, route = features.Encoder(facts.table["features"], columns), facts.table["route_by"]
    labels = torch.from_numpy(parsing.lookup(columns[route], facts.labels)) if facts.labels else None

    def inputs(*given: Tensor) -> list[Tensor]:
        named = dict(zip(columns, given))
        return [encoder(named)] if labels is None else [encoder(named), labels[named[route]]]

    return inputs


def _from_pixels(pixels: Tensor, *labels: Tensor) -> list[Tensor]:
    """From B x height x width x channels in uint8, as image libraries give them."""
    return [pixels.permute(0, 3, 1, 2).float() / 255, *labels]


def _unchanged(*inputs: Tensor) -> list[Tensor]:
    return list(inputs)


class Portable(nn.Module):
    """Gives the tensors of `answers.tensors`, the place of the likeliest class, and the count of unknown categories.

    A row whose label has no member, or a diverged one, gets NaN, and -1 for its class.
    """

    def __init__(self, splits: Sequence[Fitted], interface: Interface) -> None:
        super().__init__()
        self._splits, self._interface = splits, interface
        self.models = nn.ModuleList(own.model for own in splits)
        self.eval()

    def forward(self, *given: Tensor) -> dict[str, Tensor]:
        parts, unanswered, computed = [], [], {}
        for own, preprocess in zip(self._splits, self._interface.preprocessing):
            x, *others = preprocess(*given)
            if own.facts.labels is not None and others[0].dim() == 1:
                last = len(own.facts.labels) - 1
                unanswered += [others[0] < 0, others[0] > last, *(others[0] == n for n in own.set_aside)]
                others[0] = others[0].clamp(0, last)
            if isinstance(own.model, OnBackbone):
                if (shared := id(own.model.backbone)) not in computed:  # folds have the same one
                    computed[shared] = own.model.backbone(x)
                output = own.model.on_features(computed[shared], *others)
            else:
                output = own.model(x, *others)
            parts.append(own.prediction(output, torch.float32))
        found = answers.tensors(answers.mixed(parts), self._splits[0].facts)
        for rows in unanswered:
            found = {name: own.masked_fill(trees.by_row(rows, own), np.nan) for name, own in found.items()}
        if (probabilities := found.get("probabilities")) is not None:
            found = {"prediction": probabilities.argmax(1).masked_fill(probabilities[:, 0].isnan(), -1)} | found
        if unknown := [codes == 0 for codes, is_text in zip(given, self._interface.inputs.values()) if is_text]:
            found["unknown_categories"] = torch.stack(unknown).sum(0)
        return found
