"""The `predict` command: a trained run or a pretrained module, over a table, a folder of images or an array."""

import itertools
import json
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from orchestrator.data.folders import Batches
from orchestrator.data.rows import DatasetInfo
from orchestrator.errors import InputError, StorageError
from orchestrator.files import whole_file, write_json
from orchestrator.jobs import build, folder
from orchestrator.jobs.checkpoints import load_tensors
from orchestrator.jobs.config import Config, from_stored
from orchestrator.jobs.objective import Objective, Prediction, variance
from orchestrator.jobs.signals import Signals
from orchestrator.placement.backends import synchronise
from orchestrator.placement.predict import Predictions
from orchestrator.tracking import console

_WARM_UP = 5  # batches


@dataclass(frozen=True)
class Trained:
    model: nn.Module
    objective: Objective
    result: dict[str, Any]

    def prediction(self, output: Tensor) -> Prediction:
        output = output.cpu().unsqueeze(1) if output.dim() == 1 else output.cpu()
        if output.dim() == 3:
            output = output[[n for n in range(len(output)) if n not in self.result["set_aside"]]]
        return self.objective.predict(output, self.result["noise_variance"])


def load_run(path: Path) -> Trained:
    record = folder.read_record(path)
    if "facts" not in record:
        raise InputError(f"{path} holds several repeats. Name one, such as run={path / 'repeat-0'}.")
    try:
        result = json.loads((path / "result.json").read_text(encoding="utf-8"))
        weights, _ = load_tensors(path / "model.safetensors")
    except (OSError, ValueError) as error:
        raise StorageError(
            f"The run in {path} has not finished, or its model is damaged ({error}). Finish it with resume={path}"
        ) from error
    config, facts = from_stored(record["config"]), DatasetInfo(**record["facts"])
    model = build.model(config, facts, record["repeat"])
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(f"The model's code has changed since {path} was trained: {error}") from error
    return Trained(model, build.objective(config, facts), result)


def predict(config: Config) -> dict[str, Any]:
    """Returns the report."""
    sources = [config.run, config.predict.pretrained, config.targets.get("model")]
    if sum(source is not None for source in sources) != 1 or not config.data.path or not config.output:
        raise InputError(
            "predict needs data.path=FILE, output=FILE, and one of run=DIR, predict.pretrained=NAME and "
            "model._target_=NAME."
        )
    source, output = Path(config.data.path).expanduser(), Path(config.output).expanduser()
    if output.resolve() == source.resolve() or output.is_dir():
        raise InputError(f"output={output} is the input itself, or a folder. Name a new file.")
    report: dict[str, Any] = {}
    with Signals():
        trained = load_run(Path(config.run).expanduser()) if config.run else None
        (_table if trained and trained.objective.facts.table else _arrays)(config, trained, source, output, report)
    console.say(f"Wrote {output}. Placement {report['placement']}, backend {report['backend']}.")
    if "rows_per_second" in report:
        console.say(
            f"{report['rows_per_second']:,.1f} rows/s; a batch of {report['batch_size']} took "
            f"{report['median_ms']:.2f} ms "
            f"(median) and {report['p99_ms']:.2f} ms (99th percentile) over {report['iterations']} iterations "
            "after warm-up."
        )
    return report


def _outputs(config: Config, model: nn.Module, batches: Any, size: int, report: dict[str, Any]) -> Iterator[Tensor]:
    """The batches' outputs, timed into `report`. With predict.benchmark, the first batch is then repeated and timed."""
    extra = config.predict.iterations + _WARM_UP if config.predict.benchmark else 0

    class Work:
        def __len__(self) -> int:
            return len(batches) + extra

        def __iter__(self) -> Iterator[Any]:
            return itertools.chain(batches, itertools.repeat(next(iter(batches)), extra) if extra else ())

    times = []
    model = model.to("cuda") if torch.cuda.is_available() else model
    with closing(Predictions(model, Work(), config.placement, config.predict.backend)) as predictions:
        for n in console.counted(range(len(Work())), len(Work())):
            began = time.perf_counter()
            output = next(predictions)
            synchronise()
            times.append(time.perf_counter() - began)
            if not isinstance(output, Tensor):
                raise InputError(
                    f"The model must return one tensor, but returned a {type(output).__name__}. Wrap it in a "
                    "module that picks one."
                )
            if n < len(batches):
                yield output
    report |= predictions.notes
    timed = np.array(times[-config.predict.iterations :] if extra else times[_WARM_UP:-1])
    if len(timed):
        median, slow = np.percentile(timed * 1000, [50, 99]).tolist()
        report |= {"batch_size": size, "iterations": len(timed), "rows_per_second": size / timed.mean().item()}
        report |= {"median_ms": median, "p99_ms": slow}


def _table(config: Config, trained: Any, source: Path, output: Path, report: dict[str, Any]) -> None:
    from orchestrator.data import sheets, table

    if output.suffix.lower() not in sheets.SUFFIXES:
        raise InputError(f"output={output} must end in one of {', '.join(sheets.SUFFIXES)}.")
    sheet, facts = sheets.read(str(source), config.data.sheet), trained.objective.facts
    mark = table.mark_of(sheet, config.data)
    inputs = table.inputs(sheet, facts, mark)
    for note in table.unlearnt(sheet, facts):
        console.say(note)
    for n in trained.result["set_aside"] if facts.labels else ():
        if (rows := (inputs[1] == n).nonzero()).numel():
            raise InputError(
                f"Row {sheet.frame.index[int(rows[0])]} has the label {facts.labels[n]!r}, whose member diverged. "
                "Train again with a lower optimizer.lr."
            )
    size = min(config.predict.batch_size or 4096, len(inputs[0]))
    batches = list(zip(*(x.split(size) for x in inputs)))
    parts = []
    for raw in _outputs(config, trained.model, batches, size, report):
        parts.append(_columns(trained, raw))
        if taken := [name for name in parts[0] if name in sheet.frame.columns]:
            raise InputError(f"{source} already has the columns {taken}, which the output would replace. Rename them.")
    added = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    sheets.write(sheet, added, output, mark or ".")


def _columns(trained: Trained, raw: Tensor) -> dict[str, np.ndarray]:
    prediction, classes = trained.prediction(raw), trained.objective.facts.classes
    if prediction.log_probabilities is not None and classes is not None:
        probabilities = prediction.log_probabilities.exp().float().numpy()[:, : len(classes)]
        named = {f"probability_{name}": probabilities[:, n] for n, name in enumerate(classes)}
        return {"prediction": np.array(classes, dtype=object)[probabilities.argmax(1)]} | named
    columns: dict[str, Any] = {"prediction": prediction.mean}
    if trained.objective.name == "gaussian_nll" or raw.dim() == 3:
        spreads: dict[str, Any] = {
            "std": variance(prediction),
            "std_noise": prediction.noise,
            "std_disagreement": prediction.disagreement,
        }
        columns |= {name: spread.sqrt() for name, spread in spreads.items()}
    return {name: column[:, 0].numpy() for name, column in columns.items()}


def _arrays(config: Config, trained: Trained | None, source: Path, output: Path, report: dict[str, Any]) -> None:
    if output.suffix != ".npy":
        raise InputError(f"For images or an array, output must be an .npy file, not {output}.")
    if trained is not None and trained.objective.facts.labels is not None:
        raise InputError(
            "This run's model needs a label beside each image. Call orc.predict with (images, labels) batches."
        )
    shape = trained.objective.facts.shape if trained else [3, *(config.predict.image_size * 2)[:2]]
    batches = Batches(source, config.predict.batch_size or 8, shape)
    given = list(next(iter(batches)).shape[1:])
    if trained is not None and given != shape:
        raise InputError(
            f"The rows of {source} have shape {given}, but the model was trained on {shape}. Reshape them."
        )
    if trained is not None:
        model = trained.model
    elif config.predict.pretrained:
        from orchestrator.models.pretrained import Features

        model = Features(config.predict.pretrained)
    else:
        model = build.model(config, DatasetInfo("regression", 0, shape))
    size = min(config.predict.batch_size or 8, batches.rows)
    # Written batch by batch, so that memory does not grow with the rows.
    with whole_file(output) as temporary, temporary.open("wb") as file:
        written, row_shape = 0, None
        for raw in _outputs(config, model, batches, size, report):
            if trained is not None:
                prediction: Any = trained.prediction(raw)
                raw = prediction.mean if prediction.log_probabilities is None else prediction.log_probabilities.exp()
            rows = raw.cpu().float().contiguous().numpy()
            if row_shape is None:
                row_shape = rows.shape[1:]
                np.lib.format.write_array_header_1_0(
                    file, {"descr": rows.dtype.str, "fortran_order": False, "shape": (batches.rows, *row_shape)}
                )
            if rows.shape != (min(size, batches.rows - written), *row_shape):
                raise InputError(
                    f"For a batch of up to {size} rows the model returned shape {rows.shape}. It must return one "
                    "row for each."
                )
            file.write(rows.tobytes())
            written += len(rows)
    write_json(
        output.with_suffix(".report.json"),
        {"format": folder.FORMAT} | report | {"files": [str(f.relative_to(source)) for f in batches.files]},
    )
