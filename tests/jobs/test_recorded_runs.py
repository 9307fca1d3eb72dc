"""`train` replays its step, and ends with the weights of a run that does not."""

import shutil
from pathlib import Path

import pytest
import torch
from commands import OWN, ROOT, refusal, result_of, train, weights
from torch.testing import assert_close

from orchestrator.cli.main import main
from orchestrator.jobs.training import progress, step

pytestmark = pytest.mark.slow
TABLE = ["data=table", f"data.path={ROOT / 'tests/fixtures/table.csv'}", "data.target=price", "train.batch_size=2"]
STOPPING = [
    "data.validation_fraction=0.2",
    "train.patience=1",
    "train.clip=1",
    "train.schedule=cosine",
    "train.epochs=8",
]
JOBS = {
    "default": ["model.members=4", "train.epochs=3"],
    "own": [*OWN, "model.dropout=0.2", "train.batch_size=12", "train.epochs=8"],
    "members": [*TABLE, *STOPPING, "model=ensemble", "optimizer.lr=[0.3,0.003,1e6]", "train.bootstrap=true"],
    "images": ["model=ensemble", "model.members=2", "data.test_fraction=0.7", "data.crop=1", "train.epochs=5"],
    "labels": [*TABLE, *STOPPING, "model=routed", "model.hidden=32", "data.route_by=city"],
}


def require_identical(one, other):
    assert_close(weights(one), weights(other), rtol=0, atol=0)
    for key in ("train_loss", "rows_per_label", "test", "members", "labels"):
        assert result_of(one).get(key) == result_of(other).get(key)


@pytest.mark.parametrize("name", JOBS)
def test_recorded_eager_and_resumed_runs_are_identical(work, capsys, monkeypatch, name):
    job = [*JOBS[name], "train.checkpoint_every=25", "train.keep_checkpoints=50"]
    assert not train("eager", *job, "train.capture=false")["recorded"]
    assert "recorded" not in capsys.readouterr().out.replace(str(work), "")
    monkeypatch.setattr(progress, "_REPORT_SECONDS", 0.1)  # so that sampled steps come between the replays
    assert train("replayed", *job)["recorded"] and "The step is recorded" in capsys.readouterr().out
    if name == "labels":  # which are routed by another kernel when they cannot be read on the host
        assert_close(weights("replayed"), weights("eager"))
        assert sum(result_of("replayed")["rows_per_label"]["model"]) == 2 * result_of("replayed")["steps"]
        assert result_of("replayed")["rows_per_label"] == result_of("eager")["rows_per_label"]
    else:
        require_identical("replayed", "eager")
    shutil.copytree("replayed" if name == "labels" else "eager", "resumed")
    for path in sorted(Path("resumed/checkpoints").iterdir())[1:]:
        path.unlink()
    assert main(["train", "resume=resumed", "train.capture=true"]) == 0
    require_identical("resumed", "replayed")


def test_a_compiled_run_repeats_and_resumes_bit_for_bit(work, monkeypatch, caplog, capsys):
    job = [*TABLE, "model=ensemble", "train.epochs=6", "train.checkpoint_every=25", "train.keep_checkpoints=50"]
    train("replayed", *job)
    assert train("compiled", *job, "train.compile=true")["recorded"]
    assert "compiling" in caplog.text
    assert_close(weights("compiled"), weights("replayed"), rtol=1e-3, atol=1e-4)
    monkeypatch.setattr(progress, "_REPORT_SECONDS", 0.01)
    shutil.copytree("compiled", "resumed")
    for path in sorted(Path("resumed/checkpoints").iterdir())[1:]:
        path.unlink()
    assert main(["train", "resume=resumed"]) == 0
    require_identical("resumed", "compiled")
    assert "Leave out train.capture" in refusal(capsys, "train", "train.compile=true", "train.capture=false")


def test_evaluation_sampling_and_a_short_batch_cost_no_new_recording(work, monkeypatch):
    replayed = []
    monkeypatch.setattr(
        progress.Replays, "count", lambda _, steps, recorded, reason: replayed.extend([recorded] * steps)
    )
    monkeypatch.setattr(progress, "_REPORT_SECONDS", 0.02)
    train("out", "model.members=4", "train.epochs=12", "train.batch_size=256")
    assert len(replayed) > 40 and all(replayed[30:])


def test_a_loss_that_is_a_function_is_recorded(work):
    assert train("own", *OWN, "loss._target_=torch.nn.functional.cross_entropy", "train.epochs=6")["recorded"]


def test_the_baseline_and_a_step_that_reads_a_value_run_eagerly(work, capsys):
    assert not train("loop", *OWN, "placement=baseline", "train.capture=true", "train.epochs=2")["recorded"]
    job = [*OWN, "loss._target_=users_own.branching", "train.epochs=6"]
    assert not train("auto", *job)["recorded"]
    assert "users_own.py" in capsys.readouterr().out.split("The step is not recorded")[1]
    train("eager", *job, "train.capture=false")
    require_identical("auto", "eager")
    assert "users_own.py" in refusal(
        capsys, "train", *job, "placement=local", "tracking.enabled=false", "train.capture=true"
    )


@pytest.mark.parametrize("failing_call", [2, 30])
def test_a_failure_inside_capture_costs_only_the_recording(work, capsys, monkeypatch, failing_call):
    job = [*JOBS["own"], "train.checkpoint_every=20"]
    train("eager", *job, "train.capture=false")
    real, calls = step.Captured, []

    class Failing:
        """Fails halfway through a step, with the weights changed."""

        def __init__(self, function, *args, **options):
            self.inner, self.model = real(function, *args, **options), function.__self__._model

        def __getattr__(self, name):
            return getattr(self.inner, name)

        def __call__(self, *args):
            calls.append(args)
            if len(calls) == failing_call:
                torch.nn.init.zeros_(self.model.head[1].weight)
                raise RuntimeError("the graph broke")
            return self.inner(*args)

    monkeypatch.setattr(step, "Captured", Failing)
    assert not train("out", *job)["recorded"] and "the graph broke" in capsys.readouterr().out
    require_identical("out", "eager")
