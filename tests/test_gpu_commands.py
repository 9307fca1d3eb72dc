"""The commands on a real GPU. Needs Hydra and the rest of the package's dependencies, and Ray for the placements."""

# ruff: noqa: E402
import shutil
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

if not torch.cuda.is_available():
    pytest.skip("no GPU was found", allow_module_level=True)
for needed in ("ray", "hydra", "pandas", "sklearn", "matplotlib"):
    pytest.importorskip(needed)

import pandas as pd
import pictures
from commands import OWN, ROOT, result_of, script, started, train, weights

from orchestrator.cli.main import main
from orchestrator.jobs.load import load
from orchestrator.jobs.training import batches
from orchestrator.jobs.training.loop import Loop

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def baseline_losses(tmp_path_factory):
    result = train(str(tmp_path_factory.mktemp("baseline") / "run"), "placement=baseline", "train.epochs=3")
    assert not result["recorded"]
    return result["train_loss"]


@pytest.mark.parametrize("placement", ["local", "fractional", "per_gpu"])
def test_the_default_job_is_recorded_on_the_gpu(work, child_env, baseline_losses, placement):
    job = [f"+placement={placement}", "tracking.enabled=false", "tracking.dashboard=false", "output_dir=out"]
    with started(script("train", *job), child_env) as command:
        assert "The step is recorded" in command.wait()
    result = result_of("out")
    assert result["recorded"] and result["device"].startswith("cuda") and result["test"]["accuracy"] >= 0.95
    assert result["train_loss"][:3] == pytest.approx(baseline_losses, rel=1e-4)


@pytest.mark.parametrize("job", [[], ["model=routed", "data=rotated_digits"], OWN])
def test_no_replayed_step_waits_for_the_gpu(work, monkeypatch, job):
    real, watched = Loop._advance, []

    def strict(loop, chunk, sampled):
        watch = not sampled and loop.state.step in (11, 12, 13)  # after warm-up, and none is an epoch's last
        watched.extend([loop.state.step] * watch)
        torch.cuda.set_sync_debug_mode("error" if watch else "default")
        try:
            return real(loop, chunk, sampled)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Loop, "_advance", strict)
    assert train("out", *job, "train.epochs=6", "train.capture=true")["recorded"] and watched


def test_rows_from_pinned_memory_give_the_weights_of_resident_ones(work, monkeypatch):
    train("resident", "train.epochs=2")
    monkeypatch.setattr(batches, "_RESIDENT_SHARE", 0)
    for workers in (0, 2):
        assert train(f"pinned-{workers}", "train.epochs=2", f"data.workers={workers}")["recorded"]
        assert_close(weights(f"pinned-{workers}"), weights("resident"), rtol=0, atol=0)


def test_resuming_a_recorded_run(work):
    train("calm", *OWN, "model.dropout=0.2", "train.epochs=12", "train.checkpoint_every=20")
    shutil.copytree("calm", "out")
    for path in sorted(Path("out/checkpoints").iterdir())[1:]:
        path.unlink()
    assert main(["train", "resume=out"]) == 0
    assert_close(weights("out"), weights("calm"), rtol=0, atol=0)


def test_routed_rows_are_counted_under_replay(work):
    job = ["model=routed", "data=rotated_digits", "train.epochs=3"]
    result = train("out", *job)
    assert (
        result["recorded"] and result["rows_per_label"] == train("loop", *job, "placement=baseline")["rows_per_label"]
    )


def test_the_gpu_predicts_what_the_cpu_does(work):
    pictures.tidy_folder("photos")
    table = ROOT / "tests/fixtures/table.csv"
    jobs = {"photos": ["data=images", "data.flip=true", "data.crop=1"], table: ["data=table", "data.target=price"]}
    for n, (path, job) in enumerate(jobs.items()):
        train(f"run-{n}", "model=ensemble", "train.batch_size=8", f"data.path={path}", *job)
        assert main(["predict", f"run=run-{n}", f"data.path={path}", "output=out.csv"]) == 0
        expected = load(f"run-{n}").predict(path).filter(regex="^(prediction|probability|std)")
        found = pd.read_csv("out.csv")[list(expected)]
        pd.testing.assert_frame_equal(found, expected, check_dtype=False, rtol=1e-2, atol=1e-2)
