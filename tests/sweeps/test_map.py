"""`orc.map` against the plain loop, in this process and on real workers."""

import importlib
import json
import logging
import multiprocessing
import os
import random
import runpy
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import sweep_cases
import torch
from commands import ROOT, started, until
from machines import machine
from torch.testing import assert_close

import orchestrator as orc
from orchestrator.cluster.plan import GB, Gpu, Node
from orchestrator.errors import SweepError
from orchestrator.fallbacks import FallbackWarning
from orchestrator.placement import planner
from orchestrator.placement.options import Placement
from orchestrator.sweeps import summary, sweep
from orchestrator.sweeps.fingerprint import fingerprint
from orchestrator.sweeps.run import Outcome
from orchestrator.tracking import mlflow_store

pytestmark = pytest.mark.usefixtures("work")


@pytest.fixture(params=["local", pytest.param("cpu_workers", marks=pytest.mark.slow)])
def placed_by(request):
    """The options of `orc.map`. One worker takes all the runs, so each comes after another."""
    if request.param == "local":
        return {"placement": "local", "tracking": False}
    request.getfixturevalue("ray_session")
    return {"placement": "cpu_workers", "workers": 1, "tracking": False}


def test_each_run_gives_its_solo_result_with_the_drivers_variables(placed_by, monkeypatch):
    monkeypatch.setitem(sweep_cases.SETTINGS, "width", 6)
    monkeypatch.setattr(sweep_cases.Defaults, "steps", 5)
    configs = [{"seed": seed} for seed in (3, 1, 2, 1)]
    results = orc.map(sweep_cases.train, iter(configs), output_dir="out", **placed_by)
    assert_close(results, list(map(sweep_cases.train, configs)), rtol=0, atol=0)
    logs = {path.name: path.read_text() for path in Path("out/logs").iterdir()}
    assert logs["0-seed=3.log"] == "trained 3\n" and logs["3-seed=1_3.log"] == "trained 1\n" and len(logs) == 4


def test_nothing_leaks_from_the_run_before(placed_by, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("OF_THE_DRIVER", "set")
    before, state = sweep_cases.surroundings(), (random.getstate(), torch.get_rng_state().tolist())
    configs = [str(tmp_path_factory.mktemp("elsewhere"))] * 3
    found = orc.map(sweep_cases.untidy, configs, **placed_by)
    draws = [one.pop("draws") for one in found]
    assert found == [before] * 3 and sweep_cases.surroundings() == before
    assert (random.getstate(), torch.get_rng_state().tolist()) == state
    assert len({number for own in draws for number in own}) == 9, "runs that seed nothing must differ"
    assert [one["draws"] for one in orc.map(sweep_cases.untidy, configs, "local", tracking=False)] == draws


def test_on_a_worker_each_run_has_the_drivers_module(ray_session):
    assert orc.map(sweep_cases.edits_its_module, range(3), "cpu_workers", workers=1, tracking=False) == [5, 5, 5]


def test_a_failure_costs_only_its_own_run(placed_by):
    fatal = ["die", "freeze"] if "workers" in placed_by else []
    configs = ["a", "raise", "exit", *fatal, "b"]
    with pytest.raises(SweepError, match=f"{2 + len(fatal)} of {len(configs)} runs failed") as raised:
        orc.map(sweep_cases.fragile, configs, output_dir="out", timeout=6, **placed_by)
    error = raised.value
    assert error.results == ["a", *[None] * (2 + len(fatal)), "b"]
    assert "config=raise\nTraceback" in str(error) and "1 / 0" in error.failures[1] and "3" in error.failures[2]
    assert "ZeroDivisionError" in Path("out/logs/1-config=raise.log").read_text()
    if fatal:
        assert "died" in error.failures[3] and "did not answer" in error.failures[4]
        assert Path("out/logs/3-config=die.log").read_text().startswith("about to die")


SCRIPT = """
import dataclasses, os, sys, time, torch, orchestrator as orc, helper
KINDS, TABLE = {"a", "b", "c"}, torch.arange(3.0)

@dataclasses.dataclass
class Result:
    value: float

    def scaled(self):
        return self.value * UNIT

def train(config):
    import lazy
    open(f"ran-{config}", "w").close()
    while os.path.exists(f"hold-{config}"):
        time.sleep(0.05)
    return Result(helper.twice(config) + lazy.OFFSET + len(KINDS) + TABLE.sum().item())

UNIT = 1
results = orc.map(train, range(4), sys.argv[1], "out", tracking=False)
UNIT = 10
print([result.scaled() for result in results])
"""


@pytest.fixture
def script(child_env):
    Path("helper.py").write_text("def twice(x):\n    return 2 * x\n")
    Path("lazy.py").write_text("OFFSET = 0\n")
    Path("job.py").write_text(SCRIPT)

    def run():
        """What it has printed last, and the configs that it has run."""
        for path in Path().glob("ran-*"):
            path.unlink()
        env = child_env | {"PYTHONDONTWRITEBYTECODE": "1"}
        done = subprocess.run([sys.executable, "job.py", "local"], env=env, capture_output=True, text=True, timeout=120)
        assert not done.returncode, done.stderr
        return json.loads(done.stdout.splitlines()[-1]), sorted(int(path.name[4:]) for path in Path().glob("ran-*"))

    return run


@pytest.mark.slow
def test_only_what_is_missing_or_has_changed_runs_again(script):
    assert script() == ([60, 80, 100, 120], [0, 1, 2, 3])
    Path("job.py").write_text("# moved down\n" + SCRIPT.replace("range(4)", "[3, 4]"))
    assert script() == ([120, 140], [4])
    Path("helper.py").write_text("def twice(x):\n    return 3 * x\n")
    assert script() == ([150, 180], [3, 4])
    Path("lazy.py").write_text("OFFSET = 1\n")
    assert script() == ([160, 190], [3, 4])


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_ended_driver_loses_no_stored_result(script, child_env, number):
    Path("hold-2").touch()
    Path("job.py").write_text("import signal; signal.signal(2, signal.default_int_handler)" + SCRIPT)
    with started([sys.executable, "job.py", "cpu_workers"], child_env) as command:
        until(lambda: len(list(Path("out/results").glob("[!.]*.pkl"))) == 3 or command.process.poll() is not None)
        command.process.send_signal(number)
        command.wait(-number, 60)
        until(lambda: not any("Runner" in " ".join(process.cmdline()) for process in command.processes()), 60)
    Path("hold-2").unlink()
    assert script() == ([60, 80, 100, 120], [2])


def test_a_stored_sweep_of_format_1_opens():
    stored = ROOT / "tests/fixtures/sweep-v1"
    shutil.copytree(stored, "out")
    (key,) = sweep._keys(abs, [-3])
    next(Path("out/results").iterdir()).rename(f"out/results/{key}.pkl")
    assert_close(orc.map(abs, [-3], output_dir="out", tracking=False), [{"loss": 0.5, "weight": torch.ones(2)}])


def test_a_damaged_result_is_made_again(capsys):
    orc.map(abs, [-1], output_dir="out", tracking=False)
    next(Path("out/results").iterdir()).write_bytes(b"half")
    assert orc.map(abs, [-1], output_dir="out", tracking=False) == [1] and "runs again" in capsys.readouterr().out


def random_value(rng, depth=3):
    leaves = [None, True, 1, 1.0, "1", b"1", 2, "", torch.ones(2), torch.ones(2).double(), torch.zeros(2), abs, max]
    kind = rng.choice(["leaf", list, tuple, dict, "closure"] if depth else ["leaf"])
    if kind == "leaf":
        return leaves[n := rng.randrange(len(leaves))], str(n)
    items, texts = zip(*[random_value(rng, depth - 1) for _ in range(rng.randrange(1, 3))])
    made = (lambda: items) if kind == "closure" else dict(enumerate(items)) if kind is dict else kind(items)
    return made, f"{kind}{texts}"


def test_values_have_one_fingerprint_exactly_if_they_are_alike():
    rng = random.Random(0)
    pairs = {(text, fingerprint(value)) for value, text in (random_value(rng) for _ in range(600))}
    assert len(pairs) == len(dict(pairs)) == len({digest for _, digest in pairs}) > 200


def test_a_short_sweep_stays_in_this_process():
    assert orc.map(sweep_cases.pid_after, [0] * 50, tracking=False) == [os.getpid()] * 50


@pytest.fixture
def workers_pay(monkeypatch):
    monkeypatch.setattr(sweep, "_START_SECONDS", 0)
    monkeypatch.setattr(sweep, "_IMPORT_SECONDS", 0)
    monkeypatch.setattr("orchestrator.tracking.hardware.granted_cpus", lambda: 2)


def test_auto_moves_to_workers_and_says_why(ray_session, workers_pay, capsys):
    first, *others = orc.map(sweep_cases.pid_after, [0.3] * 7, tracking=False)
    assert first == os.getpid() not in others and len(set(others)) == 2
    assert "no GPU, so 2 run at a time" in capsys.readouterr().out


def test_auto_keeps_what_workers_would_get_wrong(workers_pay):
    seen, lock = [], threading.Lock()
    with pytest.warns(FallbackWarning, match="changed a variable"):
        assert orc.map(lambda n: seen.append(n) or len(seen), range(5), tracking=False) == [1, 2, 3, 4, 5]
    with pytest.warns(FallbackWarning, match="cannot pickle"):
        assert orc.map(lambda n: lock.locked() or n, range(5), tracking=False) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("nodes", "gpu_gb", "cores", "left", "fraction", "workers"),
    [
        (machine(16, cpus=32), 2, 1, 100, 1 / 5, 5),
        (machine(16, 16, cpus=8), 0.1, 1, 100, 1 / 4, 8),
        (machine(16, 16, cpus=8), 0.1, 2, 100, 1 / 2, 4),
        (machine(16, 16, cpus=32), 0.1, 1, 3, 1 / 2, 3),
        (machine(16, cpus=32), 15, 1, 100, 1, 1),
        (machine(Gpu(16 * GB, exclusive=True), cpus=32), 1, 1, 100, 1, 1),
        (machine(16, cpus=12), 0, 1, 100, None, 12),
        ([Node("a", 16, 5 * GB)], 0, 1, 100, None, 4),
    ],
)
def test_the_first_run_decides_how_many_share_a_gpu(nodes, gpu_gb, cores, left, fraction, workers):
    first = Outcome(seconds=10, cores=cores, memory=GB, gpu_memory=int(gpu_gb * GB))
    options, _ = sweep.shared_out(Placement(), first, nodes, left)
    made = planner.plan(nodes, planner.Workload({}, runs=left), options)
    assert [slot.fraction for slot in made.workers] == [fraction or 0] * workers and made.coordinator is None


@pytest.mark.slow
def test_mlflow_has_a_child_for_each_config_and_the_spread_over_seeds(placed_by, capsys):
    configs = [{"lr": lr, "seed": seed, "note": "<b>|"} for lr in (0.5, 0.25) for seed in (1, 3)]
    for _ in range(2):  # the second call finds everything stored
        orc.map(sweep_cases.tracked, configs, output_dir="out", name="mine", **placed_by | {"tracking": True})
    client = mlflow_store.connect(mlflow_store.resolve(None))
    runs = {run.info.run_name: run for run in client.search_runs(["1"])}
    assert len(client.search_runs(["1"])) == 5 and {run.info.status for run in runs.values()} == {"FINISHED"}
    parent, child = runs["mine"], runs["lr=0.25 seed=3"]
    assert child.data.tags["mlflow.parentRunId"] == parent.info.run_id
    assert child.data.params == {"lr": "0.25", "seed": "3", "note": "<b>|", "batch": "8"}
    assert [point.value for point in client.get_metric_history(child.info.run_id, "reward")] == [3, 3.25, 3.5]
    assert child.data.metrics["error"] == 3.25 and child.data.metrics["each/member 1"] == 2
    assert {"throughput/samples_per_second", "run/seconds", "memory_mb/run"} <= child.data.metrics.keys()
    assert parent.data.metrics["error_mean/lr 0.5"] == 2.5
    assert parent.data.metrics["error_std/lr 0.25"] == pytest.approx(2**0.5)
    assert parent.data.tags["mlflow.note.content"].splitlines()[1].split()[:5] == ["lr=0.25", "2", "2.25", "±", "1.4"]
    assert "#/experiments/1/runs?" in capsys.readouterr().out.partition("4 of 4 results are stored already")[2]


def test_a_config_stays_text_in_the_table():
    assert summary.markdown([["config"], ["[a](b)\n<i>_"]]) == "    config\n    [a](b) <i>_"


def test_a_config_with_failed_seeds_comes_last_and_says_so():
    params = [{"lr": lr, "seed": seed, "folder": lr + seed} for lr in "ab" for seed in "12"]
    groups = summary.groups(params, [{"loss": 0.0}, None, {"loss": 1.0}, {"loss": 1.0}])
    assert summary.table(groups, ["loss"])[1:] == [["lr=b", "2", "1 ± 0"], ["lr=a", "1, 1 failed", "0"]]


LOADERS = {
    "run_path": lambda _: runpy.run_path("loaded.py")["score"],
    "run_module": lambda _: runpy.run_module("loaded")["score"],
    "import_module": lambda _: importlib.import_module("loaded").score,
}


@pytest.mark.parametrize("name", LOADERS)
def test_an_edited_script_runs_again_however_it_is_loaded(name, monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path.cwd())
    for score in (1, 1, 22):
        Path("loaded.py").write_text(f"score = {score}")
        assert orc.map(LOADERS[name], [0], output_dir="out", tracking=False) == [score]
        sys.modules.pop("loaded", None)
    assert capsys.readouterr().out.count("stored already") == 1


def test_what_a_script_does_once_in_a_process_works_in_each_run(placed_by):
    def script(n):
        sys.path.insert(0, folder)
        multiprocessing.set_start_method("spawn")
        torch.set_num_interop_threads(1)
        (log := logging.getLogger("own")).addHandler(logging.FileHandler(f"{folder}/own{n}.log"))
        log.warning("run %s", n)
        import seeds_itself  # noqa: F401

        return torch.rand(1)

    folder = str(Path.cwd())
    Path("seeds_itself.py").write_text("import torch; torch.manual_seed(3); torch.set_default_dtype(torch.float64)")
    multiprocessing.set_start_method(None, force=True)
    expected = torch.rand(1, dtype=torch.float64, generator=torch.Generator().manual_seed(3))
    assert_close(orc.map(script, range(3), **placed_by), [expected] * 3)
    sys.modules.pop("seeds_itself", None)
    assert Path("own0.log").read_text() == "run 0\n"


def test_a_resumed_run_has_the_threads_of_the_whole_sweep(monkeypatch):
    monkeypatch.setattr("orchestrator.tracking.hardware.granted_cpus", lambda: 2)
    torch.set_num_threads(2)
    try:
        for count in (3, 4):
            threads = orc.map(sweep_cases.threads, range(count), output_dir="out", tracking=False)
    finally:
        torch.set_num_threads(1)
    assert threads == [1] * 4


def test_a_traceback_from_a_worker_has_the_users_line(ray_session):
    with pytest.raises(SweepError, match="lambda zero: 7 / zero"):
        orc.map(lambda zero: 7 / zero, [0], "cpu_workers", workers=1, tracking=False)


@pytest.mark.parametrize(
    ("arguments", "options", "words"),
    [
        ((3, [1]), {}, "takes a function"),
        ((abs, {"lr": [1, 2]}), {}, "a config for each run"),
        ((abs, range(10**12)), {}, "up to 100,000"),
        ((abs, [1]), {"fractoin": 0.5}, "Did you mean 'fraction'"),
        ((abs, [1]), {"tracking": {"url": "x"}}, "Did you mean 'uri'"),
        ((abs, [1], "fractional"), {"require_gpu": True, "tracking": False}, "require_gpu"),
    ],
)
def test_bad_input(arguments, options, words):
    with pytest.raises(orc.OrchestratorError, match=words):
        orc.map(*arguments, **options)
