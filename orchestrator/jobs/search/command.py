"""The `search` command: prepare a search, place it, and record its winner."""

import gc
import shlex
import time
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

from orchestrator.base import collector
from orchestrator.data.rows import input_summary
from orchestrator.jobs import baselines, build
from orchestrator.jobs.runs import folder
from orchestrator.jobs.runs.lifecycle import command_run, logged
from orchestrator.jobs.runs.signals import Signals
from orchestrator.jobs.search import preparation, runners, winner
from orchestrator.jobs.search.config import Request
from orchestrator.jobs.search.halving import Halving
from orchestrator.jobs.search.pack import Trainer
from orchestrator.jobs.search.progress import SearchProgress
from orchestrator.jobs.search.space import describe
from orchestrator.jobs.search.state import State
from orchestrator.tracking import hardware
from orchestrator.tracking.console import say

_WAVE_SHARE = 8  # one part in this many of the memory holds a wave's state; a checkpoint copies it


def search(request: Request) -> dict[str, Any]:
    """Returns what it writes to result.json."""
    with command_run(request.config, "search") as (path, signals):
        if request.config.resume:
            preparation.require_same_job(path, request)
        result, verdict = _search(request, path, signals)
    _summarise(result, verdict, path)
    return result


def _search(request: Request, path: Path, signals: Signals) -> tuple[dict[str, Any], list[str]]:
    """The result, and the lines that put it beside the baselines."""
    began = time.monotonic()
    request, folds = preparation.prepared(request)
    config, facts = request.config, winner.joined([fold.facts for fold in folds])
    stored: dict[str, Any] = {"identity": build.digests(folds[0]), "facts": asdict(facts), "repeat": 0}
    if config.resume:
        earlier = folder.read_record(path)
        folder.require_same(path, earlier["identity"], stored["identity"])
        stored = earlier
    if facts.table is None:
        stored["inputs"] = input_summary(folds[0].train)
    stored["search"] = preparation.description(request, folds)
    ranges = " ".join(shlex.quote(f"{key}={values}") for key, values in request.space.items())
    say(f"{request.search.trials} trials of: {ranges}")

    device = hardware.usable_device(say)
    halving = Halving(request, folds, State(hardware.granted_memory() // _WAVE_SHARE))
    if not config.resume:
        with collector.paused():  # for the same reason as the freeze below
            halving.start_wave()  # now, so that a model that cannot be built leaves no folder behind
    with ExitStack() as stack:
        gc.freeze()  # building members makes the collector run often, and it would walk all the libraries each time
        stack.callback(gc.unfreeze)
        runner = runners.start(Trainer(config, folds), device, stack)
        with logged(path, config, stored, signals) as log:
            log.begin(runner.plan)
            progress = SearchProgress(halving, path, log, device)
            stack.callback(progress.leaderboard.close)
            startup, signals.deferring = time.monotonic() - began, True
            progress.train(runner, signals)
            signals.deferring = False
            result, objective = progress.finish(), build.objective(config, folds[-1].facts)
            result["baselines"], notes = baselines.scores(folds[-1], objective, config.data.workers)
            return log.finish(result | {"startup_seconds": startup}, facts), baselines.verdict(
                result, objective
            ) + notes


def _summarise(result: dict[str, Any], verdict: list[str], path: Path) -> None:
    def scores(entry: dict[str, Any]) -> str:
        test = "".join(f", test {name} {value:.4f}" for name, value in entry["test"].items())
        return f"validation {result['score_name']} {entry['score']:.4f}{test}"

    best, count = result["best"], len(result["selected"])
    say(f"Best trial: number {best['trial']}, {describe(best['options'])}\n  {scores(best)}")
    say(
        f"The run's model is an ensemble of {count} trials:\n  {scores(result)}"
        if count > 1
        else "It is the run's model."
    )
    for line in verdict:
        say(line)
    ends = ", ".join(f"{count} {status}" for status, count in result["trials"].items())
    say(f"Done: {ends}. Results: {path / 'leaderboard.csv'}")
