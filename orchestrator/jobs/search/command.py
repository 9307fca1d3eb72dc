"""The `search` command: prepare a search, place it, and record its winner."""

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
from orchestrator.jobs.runs.log import logged
from orchestrator.jobs.runs.signals import Signals
from orchestrator.jobs.runs.supervision import command_run
from orchestrator.jobs.search import preparation
from orchestrator.jobs.search.halving import Halving
from orchestrator.jobs.search.members import joined_facts
from orchestrator.jobs.search.pack import Trainer
from orchestrator.jobs.search.progress import SearchProgress, start_runner
from orchestrator.jobs.search.space import Request, describe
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
    config, facts = request.config, joined_facts([fold.facts for fold in folds])
    stored = folder.record_for(path, config, build.digests(folds[0], config.data.workers), asdict(facts))
    if facts.table is None:
        stored["inputs"] = input_summary(folds[0].train)
    stored["search"] = preparation.description(request, folds)
    ranges = " ".join(shlex.quote(f"{key}={values}") for key, values in request.space.items())
    say(f"{request.search.trials} trials of: {ranges}")

    device = hardware.usable_device(say)
    halving = Halving(request, folds, State(hardware.granted_memory() // _WAVE_SHARE))
    if not config.resume:
        with collector.paused():  # building members would make it run often
            halving.start_wave()  # now, so that a model that cannot be built leaves no folder behind
    with ExitStack() as stack:
        runner = start_runner(Trainer(config, folds), device, stack)
        with logged(path, config, stored, signals) as log:
            log.begin(runner.plan)
            progress = SearchProgress(halving, path, log, device)
            stack.callback(progress.leaderboard.close)
            startup, signals.deferring = time.monotonic() - began, True
            progress.train(runner, signals)
            signals.deferring = False
            result, objective = progress.finish(), build.objective(config, folds[-1].facts)
            result["baselines"], notes = baselines.scores(folds[-1], objective, config.data.workers)
            verdict = baselines.verdict(result, objective) + notes
            return log.finish(result | {"startup_seconds": startup}, facts), verdict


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
