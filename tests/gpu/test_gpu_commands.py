"""The commands on a GPU. Needs Hydra and the rest of the package's dependencies, and Ray for the placements."""

# ruff: noqa: E402
import functools
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

if not torch.cuda.is_available():
    pytest.skip("no GPU was found", allow_module_level=True)
for needed in ("ray", "hydra", "pandas", "sklearn", "matplotlib"):
    pytest.importorskip(needed)

import numpy as np
import pandas as pd
import pictures
from commands import OWN, ROOT, result_of, script, started, train, until, weights

from orchestrator.capture.function import Captured
from orchestrator.cli.main import main
from orchestrator.jobs.serving.load import load
from orchestrator.jobs.training import batches
from orchestrator.jobs.training.step import InProcess

pytestmark = pytest.mark.slow


QUIET = ["tracking.enabled=false", "tracking.dashboard=false"]
ROUTED = ["model=routed", "data=rotated_digits"]


@pytest.fixture(scope="module")
def cpu_losses(tmp_path_factory, child_env):
    """Of a job's first three epochs in the plain loop, in a process that sees no GPU."""

    @functools.cache
    def losses(*job):
        folder = tmp_path_factory.mktemp("cpu") / "run"
        command = script("train", *job, "placement=baseline", "train.epochs=3", *QUIET, f"output_dir={folder}")
        subprocess.run(command, env=child_env | {"CUDA_VISIBLE_DEVICES": ""}, check=True, timeout=400)
        assert result_of(folder)["device"] == "cpu"
        return pytest.approx(result_of(folder)["train_loss"], rel=1e-4)

    return losses


def run(child_env, *job):
    with started(script("train", *job, *QUIET, "output_dir=out"), child_env) as command:
        output = command.wait()
    result = result_of("out")
    assert result["device"] == "cuda" and not result["fallbacks"], output
    return result


@pytest.mark.parametrize("placement", ["local", "auto", "fractional", "per_gpu"])
def test_the_default_job_is_recorded_on_the_gpu(work, child_env, cpu_losses, placement):
    one_gpu = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
    result = run(child_env | (one_gpu if placement == "fractional" else {}), f"+placement={placement}")
    assert result["recorded"] and result["test"]["accuracy"] >= 0.95
    assert result["train_loss"][:3] == cpu_losses()
    transports = {"fractional": {"cuda_ipc"}, "per_gpu": {"cuda_ipc", "nccl"}}.get(placement, set())
    if torch.cuda.device_count() > 1:
        assert set(json.loads(Path("out/plan.json").read_text())["transports"]) == transports


def test_the_baseline_runs_on_the_gpu(work, cpu_losses):
    result = train("out", "placement=baseline", "train.epochs=3")
    assert (result["recorded"], result["device"], result["train_loss"]) == (False, "cuda", cpu_losses())


@pytest.mark.parametrize("placement", ["local", "fractional"])
def test_a_routed_job(work, child_env, placement):
    """Against the loop on the same device, whose convolutions round otherwise than a CPU's."""
    expected = train("loop", *ROUTED, "placement=baseline", "train.epochs=3")["train_loss"]
    result = run(child_env, *ROUTED, f"+placement={placement}")
    assert result["train_loss"][:3] == pytest.approx(expected, rel=1e-4) and result["recorded"]
    assert result["test"]["accuracy"] >= 0.94


def test_a_table_with_an_embedding_class_weights_and_members_that_stop(work, child_env):
    rng = np.random.default_rng(0)
    town, size = rng.integers(150, size=3000), rng.normal(size=3000)
    kind = np.where(town % 7 + size + rng.normal(size=3000) > 5, "rare", "usual")
    pd.DataFrame({"town": [f"t{n}" for n in town], "size": size, "kind": kind}).to_csv("table.csv", index=False)
    job = ["data.path=table.csv", "data.target=kind", "model=ensemble", "model.hidden=16", "model.bins=4"]
    job += ["train.class_weights=balanced", "train.epochs=6", "train.patience=1", "data.validation_fraction=0.1"]
    job += ["optimizer.lr=[0.01,1e6,0.003]", "train.clip=1", "placement=local"]
    on_gpu = run(child_env, *job)
    with started(script("train", *job, *QUIET, "output_dir=cpu"), child_env | {"CUDA_VISIBLE_DEVICES": ""}) as command:
        assert "embedding" in command.wait()
    assert on_gpu["recorded"] and on_gpu["set_aside"] == [1]
    assert on_gpu["test"] == pytest.approx(result_of("cpu")["test"], abs=0.01)
    assert on_gpu["train_loss"] == pytest.approx(result_of("cpu")["train_loss"], rel=1e-3)


def test_a_search_finds_what_it_finds_on_the_cpu(work, child_env):
    job = ["model._target_=search_own.Net", "data._target_=search_own.points", "data.validation_fraction=0.25"]
    job += ["optimizer.lr=choice(0.001,0.003,0.01,0.03)", "train.epochs=6", "train.batch_size=16", "train.capture=true"]
    for name, devices in (("cpu", {"CUDA_VISIBLE_DEVICES": ""}), ("cuda", {})):
        arguments = script("search", *job, "placement=local", *QUIET, f"output_dir={name}")
        with started(arguments, child_env | devices) as command:
            command.wait()
        assert result_of(name)["device"] == name and result_of(name)["recorded"] and not result_of(name)["fallbacks"]
    assert result_of("cuda")["validation"] == pytest.approx(result_of("cpu")["validation"], rel=1e-4, abs=1e-6)


def test_a_killed_worker_and_a_resume_end_with_the_undisturbed_weights(work, child_env):
    job = ["placement=fractional", "placement.workers=2", "model.dropout=0.1", "train.checkpoint_every=20"]
    job += ["train.epochs=16"]
    assert run(child_env, *job)["recorded"]
    Path("out").rename("calm")
    with started(script("train", *job, *QUIET, "output_dir=out"), child_env) as command:
        until(lambda: list(Path("out/checkpoints").glob("step-*")), 300)
        next(process for process in command.processes() if "ray::serve" in " ".join(process.cmdline())).kill()
        assert "Restarting from the last checkpoint" in command.wait()
    assert_close(weights("out"), weights("calm"), rtol=0, atol=0)
    for path in [*sorted(Path("out/checkpoints").iterdir())[1:], Path("out/model.safetensors")]:
        path.unlink()
    with started(script("train", "resume=out"), child_env) as command:
        assert "Continuing from the checkpoint" in command.wait()
    assert_close(weights("out"), weights("calm"), rtol=0, atol=0)


def test_doctor(child_env, work):
    with started([sys.executable, "-m", "orchestrator", "doctor"], child_env) as command:
        output = command.wait()
    for check in ("cuda:0: Triton kernels", "cuda:0: graph on streams", "cuda:0: routed graph", "transport: cuda_ipc"):
        assert re.search(f"{check} +ok", output), output
    assert "slower" not in output


@pytest.mark.parametrize("job", [[], ROUTED, OWN])
def test_no_replayed_step_waits_for_the_gpu(work, monkeypatch, job):
    """Only at its end does a scan wait, and only for the check of a Routed container's labels."""
    scan, flush, watched = InProcess.scan, Captured.flush, []

    def strict(steps, first, count, mark=None):
        watch = mark is None and count > 1 and first > 15  # after warm-up
        watched.extend([count] * watch)
        torch.cuda.set_sync_debug_mode("error" if watch else "default")
        try:
            return scan(steps, first, count, mark)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(InProcess, "scan", strict)
    if job == ROUTED:
        monkeypatch.setattr(Captured, "flush", lambda step: (torch.cuda.set_sync_debug_mode("default"), flush(step)))
    assert train("out", *job, "train.epochs=6", "train.capture=true")["recorded"]
    assert max(watched) > (1 if job == OWN else 8)  # whose rows come one batch at a time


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
    job = [*ROUTED, "train.epochs=3"]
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
