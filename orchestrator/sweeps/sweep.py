"""`orc.map`: which runs are missing, where they run, and what is done when one fails."""

import gc
import itertools
import os
import random
import zlib
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from orchestrator import fallbacks
from orchestrator.base.files import new_run_folder
from orchestrator.cluster import runtime, variables
from orchestrator.cluster.plan import CUDA_CONTEXT, GB, Node
from orchestrator.errors import ActorLost, InputError, PlacementError, SweepError
from orchestrator.placement import launch
from orchestrator.placement.options import IN_PROCESS, MAX_WORKERS, Placement, parse
from orchestrator.placement.planner import Workload
from orchestrator.sweeps import run as one_run
from orchestrator.sweeps import summary
from orchestrator.sweeps.fingerprint import fingerprint
from orchestrator.sweeps.record import Record, Run
from orchestrator.sweeps.run import Outcome, Surroundings
from orchestrator.tracking import hardware, track
from orchestrator.tracking.console import say
from orchestrator.transport.packing import pack, unpack

MAX_RUNS = 100_000
_START_SECONDS = 8.0  # of Ray and its workers, with their imports
_IMPORT_SECONDS = 4.0  # a first run that is shorter may have spent them on imports, so the second decides
_HEADROOM = 1.25  # over the first run's memory
_MOST_ON_A_GPU = 16  # processes take turns on it, so more gain nothing


def map(
    function: Callable[[Any], Any],
    configs: Iterable[Any],
    placement: str = "auto",
    output_dir: str | os.PathLike[str] | None = None,
    name: str | None = None,
    *,
    tracking: track.Tracking | bool = True,
    **options: Any,
) -> list[Any]:
    """`[function(config) for config in configs]`, with the runs side by side on cores or on fractions of GPUs.

    A run that fails costs only itself. The others finish, and then a `SweepError` names it and holds their results.

    Args:
        function: any Python, such as a whole training script. On a worker, "cuda" is that worker's share of a GPU.
        configs: anything that pickles. The fields of dicts, dataclasses and namespaces become MLflow's parameters.
        placement: as for `orc.place`. "auto" makes the first run in this process, and decides by what it has used.
        output_dir: where each result is stored as it comes. A later call runs only what is missing or has changed.
        name: of the MLflow run, which has a child for each config. It defaults to the function's.
        tracking: False for no MLflow, or a dict with its `uri` and `experiment`.
        **options: `workers`, `fraction`, `address`, `require_gpu`, `timeout` and `wait`, as for `orc.place`.

    Examples:
        >>> orc.map(lambda config: config["lr"] * 2, [{"lr": 1}, {"lr": 2}], tracking=False)  # doctest: +ELLIPSIS
        Logs: ...
        [2, 4]
    """
    if not callable(function):
        raise InputError(f"map takes a function, not a {type(function).__name__}. Do not call it first.")
    if isinstance(configs, str | Mapping) or not isinstance(configs, Iterable):
        raise InputError(f"map takes a list with a config for each run, not a {type(configs).__name__}.")
    asked, configs = parse(placement, options), list(itertools.islice(configs, MAX_RUNS + 1))
    if len(configs) > MAX_RUNS:
        raise InputError(f"map takes up to {MAX_RUNS:,} configs. Give each run more of the work.")
    if not configs:
        return []
    keys = None if output_dir is None else _keys(function, configs)
    folder = Path(output_dir or new_run_folder("map-")).expanduser().resolve()
    name = getattr(function, "__name__", "map") if name is None else name
    tracking = tracking if isinstance(tracking, Mapping) else {"enabled": bool(tracking)}
    with ExitStack() as stack:
        record = Record(folder, name, tracking, fingerprint(keys) if keys else None, stack)
        runs = Sweep(function, asked, record, stack).run(configs, keys=keys)
        record.conclude()
        return results_of(runs)


def _keys(function: Callable[..., Any], configs: Sequence[Any]) -> list[str]:
    """A config that is listed twice is run twice."""
    code, counts, keys = fingerprint(function), Counter[str](), []
    for config in configs:
        counts[own := fingerprint(config)] += 1
        keys.append(fingerprint((code, own, counts[own])))
    return keys


def results_of(runs: Sequence[Run]) -> list[Any]:
    outcomes = [run.outcome or Outcome() for run in runs]
    results = [outcome.result for outcome in outcomes]
    if not (failures := {n: outcome.error for n, outcome in enumerate(outcomes) if outcome.error is not None}):
        return results
    alike = defaultdict(list)
    for n, error in failures.items():
        alike[error].append(runs[n].name)
    listing = "\n".join(f"== {', '.join(names)}\n{error}" for error, names in alike.items())
    heading = f"{len(failures)} of {len(runs)} runs failed. The others have finished."
    raise SweepError(f"{heading}\n\n{listing}", results, failures)


class Sweep:
    """Runs one function on batches of configs. Its workers stay until `stack` closes."""

    def __init__(
        self,
        function: Callable[[Any], Any],
        options: Placement,
        record: Record,
        stack: ExitStack,
        score_of: Callable[[Any], Any] = lambda result: result,
        users_function: Any = None,
    ) -> None:
        """`users_function` is the one that `function` calls, if that has state of its own which its runs change."""
        self._users_function = users_function or function
        self._function, self._options, self._record, self._score_of = function, options, record, score_of
        self._ray = stack.enter_context(ExitStack())
        self._workers = stack.enter_context(ExitStack())  # they end first
        self._pool: Any = None
        self._imports, self._batch = one_run.Imports(), 0
        self._threads, self._reasons = torch.get_num_threads(), list[str]()
        # A run that seeds nothing draws by its number and by these states, which are left as they are.
        states = repr(random.getstate()), repr(np.random.get_state()), torch.get_rng_state().numpy().tobytes()
        self._entropy = [zlib.crc32(state if isinstance(state, bytes) else state.encode()) for state in states]

    def run(
        self, configs: Sequence[Any], params: Sequence[summary.Params] | None = None, keys: Sequence[str] | None = None
    ) -> list[Run]:
        """Each of the runs has its outcome afterwards."""
        record, params = self._record, params or [summary.parameters(config) for config in configs]
        described = zip(configs, summary.names(params, len(record.runs)), params, keys or itertools.repeat(None))
        runs = [Run(n, *fields) for n, fields in enumerate(described, len(record.runs))]
        record.runs += runs
        self._batch = len(runs)  # stored ones too, so that a resumed run gets the threads that it would have had
        for run in runs if keys else ():
            record.recall(run, hardware.usable_device())
        missing = deque(run for run in runs if run.outcome is None)
        if len(missing) < len(runs):
            say(f"{len(runs) - len(missing)} of {len(runs)} results are stored already.")
        if missing and self._options.name == "auto":
            self._run_until_workers_pay(missing)
        if missing and self._options.name in IN_PROCESS:
            self._begin_here()
            while missing:
                self._run_here(missing)
        while missing:
            missing = self._run_on_workers(missing)
        return runs

    def _seeds(self, run: Run) -> Any:
        return [int(np.random.SeedSequence([entropy, run.number]).generate_state(1)[0]) for entropy in self._entropy]

    def _end(self, run: Run, outcome: Outcome, left: int) -> None:
        self._record.end(run, outcome, None if outcome.error else self._score_of(outcome.result))
        self._record.show(left)

    def _begin_here(self, *reasons: str) -> None:
        plan = launch.preview(replace(self._options, name="local"))
        self._record.begin(replace(plan, reasons=(*self._reasons, *reasons)))

    def _run_here(self, missing: deque[Run]) -> Outcome:
        self._record.show(len(missing))
        run, record = missing.popleft(), self._record
        with one_run.logging_here(record.log_of(run)):
            call = partial(self._imports.call, self._function, run.config)
            outcome = one_run.run(call, self._seeds(run), self._threads, partial(record.take, run))
        self._end(run, outcome, len(missing))
        return outcome

    def _run_until_workers_pay(self, missing: deque[Run]) -> None:
        """Resolves "auto", unless all the runs are over first."""
        if launch.is_on_cluster(self._options):
            self._ray.enter_context(launch.ray_session(self._options))
        machine = launch.nodes()
        has_gpus = any(node.gpus for node in machine) or self._options.require_gpu
        if not machine[0].cpus or (has_gpus and not machine[0].gpus):
            self._reasons = ["This node cannot make the runs, so the first has a worker to itself."]
            asked, first = self._options, missing.popleft()
            self._options = replace(asked, name="per_gpu" if has_gpus else "cpu_workers", fraction=None)
            self._run_on_workers(deque([first]))
            self._options, why = shared_out(asked, first.outcome or Outcome(), launch.nodes(), len(missing))
            self._reasons, self._pool = [why], None
            return
        # The threads that a worker would have, so that a run's rounding does not depend on what is decided.
        self._threads = min(self._threads, max(1, machine[0].cpus // self._batch))
        self._begin_here("auto starts here, and moves to workers once the runs that are left would repay them.")
        before, imports = fingerprint(self._users_function), _IMPORT_SECONDS
        while missing:
            outcome = self._run_here(missing)
            options, why = shared_out(self._options, outcome, machine, len(missing))
            rounds = -(-len(missing) // (options.workers or 1))
            is_typical = outcome.error is None and outcome.seconds > imports
            imports = 0.0
            if is_typical and outcome.seconds * (len(missing) - rounds) > _START_SECONDS:
                if (obstacle := self._against_workers(options, before, missing)) is None:
                    self._options, self._reasons = options, [why]
                else:
                    fallbacks.report(f"The runs stay in this process, because {obstacle}.")
                    self._options = replace(self._options, name="local")
                return

    def _against_workers(self, options: Placement, before: str, missing: deque[Run]) -> str | None:
        if fingerprint(self._users_function) != before:
            return (
                "a run has changed a variable that the function uses, and on workers each would change its own copy. "
                "If that is as good, as for a cache, name a placement"
            )
        try:
            pack((self._function, [run.config for run in missing]))
            runtime.require_support()
            launch.check(options, Workload({}, runs=len(missing)))
        except Exception as error:
            return f"they cannot go to workers ({fallbacks.first_line(error)})"
        return None

    def _start_pool(self) -> None:
        self._workers.close()
        self._imports.forget()
        if torch.cuda.is_initialized():  # what a run in this process has left
            gc.collect()
            torch.cuda.empty_cache()
        packed, self._names = variables.packed(variables.of_users_modules())
        task = partial(one_run.on_worker, self._packed(self._function, "The function"), Surroundings.now(packed))
        if (session := self._ray.enter_context(launch.ray_session(self._options))).dashboard:
            say(session.link)
        self._pool = self._workers.enter_context(launch.pool(self._options, task, self._batch, say))
        self._record.begin(replace(self._pool.plan, reasons=(*self._reasons, *self._pool.plan.reasons)))

    def _run_on_workers(self, missing: deque[Run]) -> deque[Run]:
        """Returns the runs that are to be tried again, with a larger share of a GPU."""
        if self._pool is None:
            self._start_pool()
        from orchestrator.cluster.actors import Done

        pool, record, again = self._pool, self._record, deque[Run]()
        share = min(slot.fraction for slot in pool.plan.workers)
        sent: dict[int, Run] = {}
        while missing or sent:
            while missing and len(sent) < 2 * len(pool.plan.workers):  # so that a worker never waits for this thread
                run = missing.popleft()
                sent[run.number] = run
                config = self._packed(run.config, f"The config {run.name}")
                pool.submit(run.number, run.name, config, self._seeds(run), self._threads, record.log_of(run))
            record.show(len(missing) + len(sent) + len(again))
            for number, message in pool.receive():
                if not isinstance(message, Done | ActorLost):
                    record.take(sent[number], message)
                    continue
                run, outcome = sent.pop(number), _arrived(message)
                if outcome.out_of_memory and 0 < share < 1:
                    again.append(run)
                else:
                    self._end(run, outcome, len(missing) + len(sent) + len(again))
        if again:
            larger = 1 / max(1, round(1 / share) // 2)
            self._options, self._pool = replace(self._options, fraction=larger, workers=None), None
            self._reasons = [f"{len(again)} run(s) ran out of memory on {share:.3g} of a GPU, and get {larger:.3g}."]
        return again

    def _packed(self, value: Any, what: str) -> bytes:
        try:
            return pack(value, self._names)
        except Exception as error:
            remedy = 'Make that object inside the function, or use the "local" placement.'
            raise PlacementError(f"{what} cannot be sent to a worker: {error}. {remedy}") from error


def _arrived(message: Any) -> Outcome:
    if isinstance(message, ActorLost):
        return Outcome(error=f"{message} Its log may say why.\n")
    outcome: Outcome = message.result
    try:
        outcome.result = outcome.result and unpack(outcome.result, hardware.usable_device())
    except Exception as error:
        outcome.result, outcome.error = None, f"Its result cannot be unpickled here: {error!r}\n"
    return outcome


def shared_out(options: Placement, first: Outcome, machine: Sequence[Node], left: int) -> tuple[Placement, str]:
    """The workers for `left` more runs like the `first`, and why."""
    cores, memory = max(1, round(first.cores)), max(1, _HEADROOM * first.memory)
    room = {node: max(1, int(min(node.cpus / cores, node.memory / memory))) for node in machine if node.cpus}
    used = f"A run took {first.seconds:.3g} s, with {first.cores:.1f} cores, {first.memory / GB:.1f} GB of memory and"
    if not (first.gpu_memory or options.require_gpu) or not any(node.gpus for node in room):
        workers = options.workers or min(sum(room.values()), MAX_WORKERS)
        chosen = replace(options, name="cpu_workers", workers=max(1, min(workers, left)))
        return chosen, f"{used} no GPU, so {chosen.workers} run at a time."
    gpus = [(gpu, room[node] // len(node.gpus)) for node in room for gpu in node.gpus]
    needed = _HEADROOM * first.gpu_memory + CUDA_CONTEXT
    fitting = min(1 if gpu.exclusive else min(int(gpu.memory / needed), fed) for gpu, fed in gpus)
    each = (
        int(1 / options.fraction) if options.fraction else max(1, min(fitting, _MOST_ON_A_GPU, -(-left // len(gpus))))
    )
    workers = min(options.workers or each * len(gpus), MAX_WORKERS, max(1, left))
    chosen = replace(options, name="fractional", fraction=options.fraction or 1 / each, workers=workers)
    return chosen, f"{used} {first.gpu_memory / GB:.2f} GB on its GPU, so {each} share a GPU."
