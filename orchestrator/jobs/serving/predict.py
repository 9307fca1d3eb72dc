"""The `predict` command: a trained run or a pretrained module, over a table, a folder of images or an array."""

import itertools
import time
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from orchestrator.base.files import whole_file, write_json
from orchestrator.data.folders import Batches, Reading
from orchestrator.data.rows import DatasetInfo
from orchestrator.errors import InputError
from orchestrator.jobs import answers, build
from orchestrator.jobs.config import Config
from orchestrator.jobs.runs import folder
from orchestrator.jobs.runs.signals import Signals
from orchestrator.jobs.serving import load
from orchestrator.jobs.serving.load import Fitted, function_of, inputs_for
from orchestrator.models.pretrained import Backbone
from orchestrator.placement.backends import synchronise
from orchestrator.placement.predict import Predictions
from orchestrator.tracking import console, hardware

_WARM_UP = 5  # batches
_IMAGE_SIDE = 224
_BATCH = 8  # rows, of images or an array


def predict(config: Config) -> dict[str, Any]:
    """Returns the report."""
    sources = [config.run, config.predict.pretrained, config.targets.get("model")]
    has_rows = config.data.path or "data" in config.targets
    if sum(source is not None for source in sources) != 1 or not has_rows or not config.output:
        raise InputError(
            "predict needs data.path=FILE, output=FILE, and one of run=DIR, predict.pretrained=NAME and "
            "model._target_=NAME."
        )
    output = Path(config.output).expanduser()
    if output.is_dir() or (config.data.path and output.resolve() == Path(config.data.path).expanduser().resolve()):
        raise InputError(f"output={output} is the input itself, or a folder. Name a new file.")
    report: dict[str, Any] = {}
    with Signals():
        splits = load.read(Path(config.run).expanduser()) if config.run else []
        (_table if splits and splits[0].facts.table else _rows)(config, splits, output, report)
    console.say(f"Wrote {output}. Placement {report['placement']}, backend {report['backend']}.")
    if "rows_per_second" in report:
        console.say(
            f"{report['rows_per_second']:,.1f} rows/s; a batch of {report['batch_size']} took "
            f"{report['median_ms']:.2f} ms "
            f"(median) and {report['p99_ms']:.2f} ms (99th percentile) over {report['iterations']} iterations "
            "after warm-up."
        )
    return report


def _outputs(config: Config, report: dict[str, Any], model: nn.Module, batches: Any) -> Iterator[Tensor]:
    """The batches' outputs, timed into `report`. With predict.benchmark, the first batch is then repeated and timed."""
    extra = config.predict.iterations + _WARM_UP if config.predict.benchmark else 0

    class Work:
        def __len__(self) -> int:
            return len(batches) + extra

        def __iter__(self) -> Iterator[Any]:
            return itertools.chain(batches, itertools.repeat(next(iter(batches)), extra) if extra else ())

    times = []
    size = batches.size if isinstance(batches, Batches) else len(batches[0][0])
    model = model.to(hardware.usable_device(console.say))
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


def _table(config: Config, splits: list[Fitted], output: Path, report: dict[str, Any]) -> None:
    from orchestrator.data import export

    if output.suffix.lower() not in export.SUFFIXES:
        raise InputError(f"output={output} must end in one of {', '.join(export.SUFFIXES)}.")
    if not config.data.path or config.predict.preprocess:
        raise InputError("A table's run has its own preprocessing. Give data.path=FILE, and no predict.preprocess.")
    size, execute = config.predict.batch_size or load.TABLE_BATCH, partial(_outputs, config, report)
    export.write(
        *load.table_columns(
            splits, config.data.path, config.data, size, execute, console.say, config.predict.unseen_labels
        ),
        output,
    )


def _source(config: Config) -> Any:
    if "data" not in config.targets:
        return config.data.path
    made = build.own_data(config)
    if isinstance(made, tuple) and not hasattr(made[0], "__array__"):
        console.say(f"The data's _target_ gives {len(made)} data sets. Predicting the last, its test rows.")
        return made[-1]
    return made


def _rows(config: Config, splits: list[Fitted], output: Path, report: dict[str, Any]) -> None:
    """Images, an array or a data set."""
    options, execute = config.predict, partial(_outputs, config, report)
    as_table = bool(splits) and output.suffix.lower() in (".csv", ".tsv", ".parquet", ".xlsx")
    if output.suffix != ".npy" and not as_table:
        raise InputError(f"For images or an array, output must be an .npy file, or a .csv for a run; not {output}.")
    source, size, workers = _source(config), options.batch_size or _BATCH, config.data.workers
    if splits:
        inputs = inputs_for(splits[0], source, size, options.preprocess, console.say, workers)
        predictions = load.predictions(splits, [inputs] * len(splits), execute)
        if as_table:
            _write_table(output, inputs, answers.columns(list(predictions), splits[0].facts))
            return
        _write_array(output, inputs, map(answers.values, predictions))
    else:
        model, reading = _untrained(config)
        inputs = Batches(source, size, reading, workers)
        _write_array(output, inputs, execute(model, inputs))
    write_json(output.with_suffix(".report.json"), {"format": folder.FORMAT} | report | {"files": inputs.names})


def _untrained(config: Config) -> tuple[nn.Module, Reading]:
    """A model that comes from no run, and how it takes its images."""
    options, preprocess = config.predict, function_of(config.predict.preprocess)
    if not options.pretrained:
        shape = [3, *((options.image_size or [_IMAGE_SIDE]) * 2)[:2]]
        return build.model(config, DatasetInfo("regression", 0, shape)), Reading(shape, False, preprocess)
    backbone = Backbone(options.pretrained, options.image_size)
    console.say(f"Features: {backbone.description}.")
    return backbone, Reading(backbone.processor.shape, False, preprocess, backbone.processor)


def _write_table(output: Path, batches: Batches, added: dict[str, np.ndarray]) -> None:
    import pandas as pd

    from orchestrator.data import export, sheets

    keys = pd.DataFrame({"file": batches.names} if batches.images else {"row": range(batches.rows)})
    export.write(sheets.from_frame(keys, sheets.Problems()), added, output)


def _write_array(output: Path, batches: Batches, outputs: Iterable[Tensor]) -> None:
    """Batch by batch, so that memory does not grow with the rows."""
    with whole_file(output) as temporary, temporary.open("wb") as file:
        written, row_shape = 0, None
        for raw in outputs:
            rows = raw.cpu().float().contiguous().numpy()
            if row_shape is None:
                row_shape = rows.shape[1:]
                np.lib.format.write_array_header_1_0(
                    file, {"descr": rows.dtype.str, "fortran_order": False, "shape": (batches.rows, *row_shape)}
                )
            if rows.shape != (min(batches.size, batches.rows - written), *row_shape):
                raise InputError(
                    f"For a batch of up to {batches.size} rows the model returned shape {rows.shape}. It must return "
                    "one row for each."
                )
            file.write(rows.tobytes())
            written += len(rows)
