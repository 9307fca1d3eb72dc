"""The `export` command: a run as one ONNX file, which is written only if it gives the run's own predictions."""

import itertools
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from orchestrator.base.files import whole_file
from orchestrator.data.rows import DatasetInfo
from orchestrator.errors import InputError, OrchestratorError
from orchestrator.fallbacks import first_line
from orchestrator.jobs import answers
from orchestrator.jobs.config import Config
from orchestrator.jobs.serving import load, portable
from orchestrator.jobs.serving.load import Fitted
from orchestrator.jobs.serving.portable import Portable, Vocabulary
from orchestrator.models.pretrained import OnBackbone
from orchestrator.placement import backends
from orchestrator.tracking.console import say

_TABLE_ROWS, _OTHER_ROWS, _TRACED_ROWS = 64, 5, 3
_TOLERANCE = 1e-4


class Interface(NamedTuple):
    """What the file takes, with made-up rows and the run's own predictions for them."""

    inputs: dict[str, Vocabulary | None]
    preprocessing: list[nn.Module]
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
    whole, example = Portable(splits, interface.preprocessing), [x[:_TRACED_ROWS].clone() for x in interface.example]
    classes = answers.class_names(facts) if facts.task == "classification" else None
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
    except Exception as error:
        raise InputError(
            f"This model cannot be written as ONNX: {first_line(error)}. It must not branch on its input's values, and "
            "must be under 2 GB. orc.load and the run's MLflow model serve any model."
        ) from error
    _require_same(found, interface.expected, classes, facts)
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


def _require_same(
    found: dict[str, np.ndarray], expected: dict[str, np.ndarray], classes: list[str] | None, facts: DatasetInfo
) -> None:
    if classes:
        expected = {"probabilities": np.column_stack([expected[f"probability_{name}"] for name in classes])}
    # The columns come target after target, and each is judged by its own target's standard deviation.
    for (name, own), size in zip(expected.items(), itertools.cycle(np.ravel(facts.scale))):
        if not np.allclose(found[name], own, rtol=0, atol=_TOLERANCE * size, equal_nan=True):
            raise InputError(
                f"Under ONNX Runtime, {name} differs from the run's by {np.abs(found[name] - own).max():.3g}, so "
                "no file was written. Use orc.load, or the run's MLflow model."
            )


def _table(splits: list[Fitted]) -> Interface:
    columns, table = portable.table_columns(splits), splits[0].facts.table or {}
    learnt = {feature["name"]: feature for own in splits for feature in reversed((own.facts.table or {})["features"])}
    diverged = {(own.facts.labels or [])[n] for own in splits if own.facts.labels for n in own.set_aside}
    random, example, feed = np.random.default_rng(0), [], {}
    for name, vocabulary in columns.items():
        is_gap = random.random(_TABLE_ROWS) < 0.1
        if vocabulary is None:
            values = learnt[name]["center"] + learnt[name]["scale"] * random.standard_normal(_TABLE_ROWS)
            feed[name] = values = np.where(
                is_gap, np.nan, (values * 24).round() / 24 if "date" in learnt[name] else values
            )
        else:
            spellings, values = (
                np.array([*vocabulary.values(), ""], object),
                random.integers(len(vocabulary), size=_TABLE_ROWS),
            )
            values[is_gap | (np.isin(spellings[values], list(diverged)) & (name == table["route_by"]))] = len(
                vocabulary
            )
            feed[name] = spellings[values]
        example.append(torch.from_numpy(values))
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
    preprocessing: list[nn.Module] = [portable.TableInputs(own.facts, columns) for own in splits]
    return Interface(columns, preprocessing, example, feed, expected, left_out)


def _arrays(splits: list[Fitted]) -> Interface:
    first, generator = splits[0], torch.Generator().manual_seed(0)
    config, facts, own_data = first.config, first.facts, first.config.targets.get("data", {}).get("_target_")
    usual = [{"dtype": "float32", "shape": facts.shape}] + [{"dtype": "int64", "shape": []}] * bool(facts.labels)
    entries: Sequence[dict[str, Any]] = first.inputs or usual
    example = [_made_up(entry, generator) for entry in entries]
    names, left_out = [f"input_{n}" for n in range(len(example))], []
    preprocess: nn.Module = portable.Unchanged()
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
        names[0], preprocess = "pixels", portable.Pixels()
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
