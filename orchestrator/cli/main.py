"""The `orchestrator` command, and the text of its --help."""

import argparse
import atexit
import gc
import io
import os
import sys
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from orchestrator import __version__
from orchestrator.base import collector
from orchestrator.base.files import new_run_folder
from orchestrator.cli import compose, grammar, ranges, sweeps
from orchestrator.errors import InputError, OrchestratorError
from orchestrator.jobs.config import Config
from orchestrator.jobs.runs.signals import Signals
from orchestrator.jobs.search.space import text
from orchestrator.placement.options import ON_WORKERS, parse

_PREDICTING = ("run", "output", "predict")
_TRAINING = ("train", "tracking", "loss", "optimizer", "model", "metric", "resume", "output_dir")


class _Command(NamedTuple):
    module: str  # in orchestrator.jobs, with a function of the command's name
    summary: str
    example: str


_COMMANDS = {
    "train": _Command("training.command", "Train a model.", "+placement=fractional"),
    "search": _Command(
        "search.command",
        "Train many configurations at once, and keep the best.",
        "data.path=flats.csv data.target=price",
    ),
    "predict": _Command(
        "serving.predict", "Run a trained or pretrained model on new rows.", "run=DIR data.path=new.csv output=out.csv"
    ),
    "export": _Command("serving.export", "Write a trained run as one ONNX file.", "run=DIR output=model.onnx"),
    "compare": _Command(
        "compare", "Train under several placements, and rank them.", "compare.placements=[local,fractional]"
    ),
    "plan": _Command(
        "training.command", "Print where a job would run, and why, without training.", "+placement=fractional"
    ),
    "doctor": _Command("doctor", "Check what works on this machine: kernels, graphs, Ray and transports.", ""),
}


def _parser(command: str) -> argparse.ArgumentParser:
    if command == "doctor":
        return argparse.ArgumentParser("orchestrator doctor", description=_COMMANDS[command].summary)
    parts = [_options_help(command), *([ranges.HELP] if command == "search" else [])]
    parser = argparse.ArgumentParser(
        f"orchestrator {command}",
        description=_COMMANDS[command].summary,
        epilog="\n\n".join([*parts, f"example: orchestrator {command} {_COMMANDS[command].example}"]),
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("-m", "--multirun", action="store_true", help="run every combination of KEY=A,B,...")
    parser.add_argument("-c", "--cfg", choices=["job"], help="print the composed options, and run nothing")
    parser.add_argument("--version", action="version", version=f"orchestrator {__version__}")
    parser.add_argument("--config-dir", type=Path, metavar="DIR", help="your config.yaml and GROUP/NAME.yaml")
    return parser


def _job(command: str) -> Callable[..., Any]:
    """Imported only once the options are known to be good, because that takes seconds."""
    # OpenMP's idle threads spin for milliseconds. That gains a step nothing, and on a busy machine they take the cores
    # from the thread that they are waiting for. It reads this when torch loads.
    if "OMP_WAIT_POLICY" not in os.environ and "torch" not in sys.modules:
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    with collector.paused():
        job = getattr(import_module(f"orchestrator.jobs.{_COMMANDS[command].module}"), command)
    atexit.register(gc.freeze)  # or Python's last collections take seconds
    return job


def _run(command: str, given: argparse.Namespace) -> None:
    own = given.config_dir
    arguments = [*compose.own_defaults(own, given.overrides, given.multirun), *given.overrides]
    pairs = grammar.pairs_of(arguments)
    multirun = grammar.is_multirun(pairs, given.multirun)
    if unused := _unused(command, pairs):
        remedy = " For heads on a pretrained model, set model.backbone." * ("predict.pretrained" in unused)
        print(f"Note: {command} does not use {', '.join(unused)}.{remedy}", file=sys.stderr)
    if multirun and command == "search":
        raise InputError("search takes its ranges without -m. Leave that out.")
    if given.cfg:
        print(yaml.safe_dump(compose.load(arguments, own).tree(), sort_keys=False, allow_unicode=True), end="")
    elif multirun:
        _sweep(command, sweeps.runs(arguments, own), pairs, own)
    elif command == "search" or (command == "train" and ranges.resumes_search(arguments)):
        request = ranges.load(arguments, own)
        _job("search")(request)
    else:
        _start(command, compose.load(arguments, own), arguments, own)


def _start(command: str, config: Config, arguments: Sequence[str], own: Path | None) -> Any:
    job = _job(command)
    if command in ("train", "plan", "compare"):
        from orchestrator.jobs import table_defaults

        config = table_defaults.completed(config, compose.given(arguments, own))
    return job(config)


def _sweep(command: str, runs: list[sweeps.Run], pairs: dict[str, str], own: Path | None) -> None:
    """Through the launcher's own `Sweep`. By default, runs that have workers of their own take turns."""
    options: dict[str, Any] = {
        key.removeprefix(grammar.LAUNCHER): grammar.parsed(key, value).value()
        for key, value in pairs.items()
        if key.startswith(grammar.LAUNCHER)
    }
    has_workers = any(run.config.placement.name in ON_WORKERS for run in runs)
    takes_turns = command != "train" or has_workers or pairs.get("hydra/launcher") == "basic"
    placement = parse(options.pop("placement", "local" if takes_turns else "auto"), options)
    _job(command)
    from orchestrator.sweeps.record import Record
    from orchestrator.sweeps.sweep import Sweep, results_of

    place = new_run_folder("sweep-").resolve()
    for run in runs if command == "train" else ():
        run.config.tracking.comparison = run.config.tracking.comparison or place.name
        run.config.tracking.name = run.config.tracking.name or " ".join(map("=".join, run.swept.items())) or None
        if not (run.config.output_dir or run.config.resume):
            run.config.output_dir = str(new_run_folder())
    with ExitStack() as stack:
        record = Record(place, command, {"enabled": False}, None, stack)
        sweep = Sweep(partial(_one_of_many, command, own), placement, record, stack)
        try:
            results_of(sweep.run(runs, [run.swept for run in runs]))
        finally:  # the runs before an interruption still count
            ended = [(run.config, run.outcome.result) for run in record.runs if run.outcome and not run.outcome.error]
            sweeps.rank(ended if command == "train" else [])


def _one_of_many(command: str, own: Path | None, run: sweeps.Run) -> Any:
    print(f"== {' '.join(run.arguments)}", flush=True)
    try:
        return _start(command, run.config, run.arguments, own)
    except InputError as error:
        sys.exit(f"Error: {error}")  # with no traceback


def main(arguments: Sequence[str] | None = None) -> int:
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or [""]
    if command == "--version":
        print(f"orchestrator {__version__}")
        return 0
    if command not in _COMMANDS:
        asked = command in ("-h", "--help")
        listing = "\n".join(f"  {name:<8} {one.summary}" for name, one in _COMMANDS.items())
        print(
            f"usage: orchestrator COMMAND [--help] [KEY=VALUE ...]\n\n{listing}",
            file=sys.stdout if asked else sys.stderr,
        )
        return 0 if asked else 2
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names from the data, on a terminal that lacks their letters
    given = _parser(command).parse_intermixed_args(rest)
    try:
        with Signals():  # also during imports, and between the runs of a sweep
            if command == "doctor":
                _job(command)()
            else:
                _run(command, given)
    except OrchestratorError as error:
        code = getattr(error, "exit_code", 1)
        print(f"{'Error: ' * (code == 1)}{error}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        return code
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    return 0


def _options_help(command: str) -> str:
    lines = ["groups, as GROUP=NAME or +GROUP=NAME:"]
    lines += [f"  {group:<10} {', '.join(compose.options_in(group, compose.CONF))}" for group in compose.GROUPS]
    lines += ["  Your own model, data, loss, metric or optimizer: GROUP._target_=module.Name GROUP.ARGUMENT=VALUE"]
    lines = [] if command == "export" else [*lines, ""]
    chosen = " (for a table, some are chosen from the data; see docs/tables.md)" * (command == "train")
    lines.append(f"keys, with defaults{chosen}:")
    files = {}  # what each choice of a group sets
    for file in sorted(compose.CONF.glob("*/*.yaml")):
        files[file.parent.name, file.stem] = compose.read(file)[1]
    for key, value in Config().flat().items():
        section, _, name = key.partition(".")
        if section in _hidden(command) or name == "name":
            continue
        others = [
            f"{text(values[name])} for {group}={choice}"
            for (group, choice), values in files.items()
            if group == section and name in values and value not in (values[name], [values[name]])
        ]
        lines.append(f"  {key}={text(value)}" + (f"  (but {', '.join(others)})" if others else ""))
    return "\n".join(lines)


def _hidden(command: str) -> tuple[str, ...]:
    if command == "export":
        return tuple(name for name in vars(Config()) if name not in ("run", "output"))
    return (_TRAINING if command == "predict" else _PREDICTING) + (() if command == "compare" else ("compare",))


def _unused(command: str, typed: Collection[str]) -> list[str]:
    """Those of the keys that the command takes no notice of."""
    # A run keeps predict.preprocess for its later use, and `predict` can build a model of the user's own.
    used = ["predict.preprocess", *(key for key in typed if key.startswith("model.") and "model._target_" in typed)]
    return [key for key in typed if key.partition(".")[0] in _hidden(command) and key not in used]
