"""The `orchestrator` command."""

import argparse
import atexit
import gc
import io
import sys
from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path

from orchestrator import collector
from orchestrator.cli import compose
from orchestrator.errors import OrchestratorError
from orchestrator.jobs.config import Config

_COMMANDS = {
    "train": ("train", "Train a model.", "+placement=fractional"),
    "predict": (
        "predict",
        "Run a trained or pretrained model on new rows.",
        "run=DIR data.path=new.csv output=out.csv",
    ),
    "compare": ("compare", "Train under several placements, and rank them.", "compare.placements=[local,fractional]"),
    "plan": ("train", "Print where a job would run, and why, without training.", "+placement=fractional"),
}


def _options(command: str) -> str:
    lines = ["groups, as GROUP=NAME or +GROUP=NAME:"]
    lines += [f"  {group:<10} {', '.join(compose.options_in(group, compose.CONF))}" for group in compose.GROUPS]
    lines += [
        "  Your own model, data, loss, metric or optimizer: GROUP._target_=module.Name GROUP.ARGUMENT=VALUE",
        "",
        "keys, with defaults:",
    ]
    predicting = ("run", "output", "predict.")
    hidden = (
        ("train.", "tracking.", "loss.", "optimizer.", "model.", "resume", "output_dir")
        if command == "predict"
        else predicting
    )
    for key, value in Config().flat().items():
        shown = not key.startswith(hidden) or (key == "output_dir" and command != "predict")
        if shown and not key.endswith(".name") and (command == "compare" or not key.startswith("compare.")):
            lines.append(f"  {key}={'null' if value is None else str(value).replace(' ', '').replace(chr(39), '')}")
    return "\n".join([*lines, "", f"example: orchestrator {command} {_COMMANDS[command][2]}"])


def _parser(command: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        f"orchestrator {command}",
        description=_COMMANDS[command][1],
        epilog=_options(command),
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("-m", "--multirun", action="store_true", help="run every combination of KEY=A,B,...")
    parser.add_argument("--config-dir", type=Path, metavar="DIR", help="your own config files, as DIR/GROUP/NAME.yaml")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or [""]
    if command not in _COMMANDS:
        asked = command in ("-h", "--help")
        listing = "\n".join(f"  {name:<8} {text}" for name, (_, text, _) in _COMMANDS.items())
        print(
            f"usage: orchestrator COMMAND [--help] [KEY=VALUE ...]\n\n{listing}",
            file=sys.stdout if asked else sys.stderr,
        )
        return 0 if asked else 2
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names from the data, on a terminal that lacks their letters
    given = _parser(command).parse_intermixed_args(rest)
    try:
        runs = compose.sweep(given.overrides) if given.multirun else [given.overrides]
        configs = [compose.load(overrides, given.config_dir) for overrides in runs]
        with collector.paused():
            job = getattr(import_module(f"orchestrator.jobs.{_COMMANDS[command][0]}"), command)
        atexit.register(gc.freeze)  # or Python's last collections take seconds
        for n, config in enumerate(configs):
            if given.multirun:
                print(f"== {' '.join(runs[n])}", flush=True)
                config = replace(config, output_dir=config.output_dir and str(Path(config.output_dir) / str(n)))
            job(config)
    except OrchestratorError as error:
        code = getattr(error, "exit_code", 1)
        print(f"{'Error: ' * (code == 1)}{error}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        return code
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    return 0
