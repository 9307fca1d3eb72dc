"""Checkpoints, resuming and faults. A disturbed run must end with the weights of an undisturbed one."""

import errno
import json
import os
import shutil
import signal
from pathlib import Path

import pandas as pd
import pytest
import safetensors.torch
from commands import OWN, ROOT, refusal, result_of, script, started, train, until, weights
from torch.testing import assert_close

from orchestrator.cli.main import main
from orchestrator.jobs.runs import checkpoints, folder

JOB = [*OWN, "train.epochs=12", "train.checkpoint_every=7", "train.schedule=cosine", "optimizer.lr=0.01"]
PLACED = ["placement=cpu_workers", "placement.workers=2", "placement.timeout=8", "model.dropout=0.2"]
QUIET = ["tracking.enabled=false", "tracking.dashboard=false"]
FAULTS = [
    {"who": "worker", "where": "forward", "step": 3, "how": "SIGKILL"},
    {"who": "worker", "where": "backward", "step": 11, "how": "SIGKILL"},
    {"who": "worker", "where": "step", "step": 20, "how": "SIGKILL"},
    {"who": "coordinator", "where": "loop", "step": 26, "how": "SIGKILL"},
    {"who": "worker", "where": "forward", "step": 33, "how": "SIGSTOP"},
    {"who": "coordinator", "where": "loop", "step": 38, "how": "SIGSTOP"},
    {"who": "driver", "where": "checkpoint", "step": 48, "how": "SIGKILL"},
]


def identical(one, other):
    assert_close(weights(one), weights(other), rtol=0, atol=0)
    assert result_of(one)["train_loss"] == result_of(other)["train_loss"]


def test_every_fault_in_one_run(work, child_env, ray_session):
    assert train("calm", *JOB, *PLACED)["recorded"]
    eager = ["train.capture=false", "train.restarts=6"]  # the faults are in Python that a replay would skip
    Path("faults.json").write_text(json.dumps(FAULTS))
    with started(script("train", *JOB, *PLACED, *QUIET, *eager, "output_dir=out"), child_env) as command:
        Path("driver").write_text(str(command.process.pid))
        output = command.wait(-signal.SIGKILL)
        until(lambda: all("agent" in " ".join(p.cmdline()).lower() for p in command.processes()), 30)
    assert len(list(work.glob("fault-*.done"))) == len(FAULTS)
    assert output.count("Restarting from the last checkpoint") == 6
    assert "Worker 1 (CPU, 1 thread; members[2-3]) did not answer within placement.timeout (8 s)" in output
    Path("faults.json").unlink()
    assert main(["train", "resume=out"]) == 0
    identical("out", "calm")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "placement"), [(signal.SIGINT, PLACED), (signal.SIGTERM, PLACED), (signal.SIGTERM, ["placement=local"])]
)
def test_a_signal_to_the_whole_group_ends_in_a_checkpoint(work, child_env, number, placement):
    with started(
        script("train", *OWN, *placement, *QUIET, "train.epochs=100000", "output_dir=out"), child_env
    ) as command:
        until(Path("out/metrics.jsonl").exists)
        os.killpg(command.process.pid, number)
        output = command.wait(128 + number)
        assert not command.processes()
    step = int(output.split("Wrote the checkpoint of step ")[1].split(".")[0])
    assert checkpoints.Checkpoints(work / "out", 2).latest(print)["step"] == step
    assert f"train.py resume={work / 'out'}" in output


@pytest.mark.slow
def test_an_exception_in_a_member_is_shown_and_not_retried(work, child_env):
    with started(script("train", *JOB, *PLACED, *QUIET, "model.broken=true"), child_env) as command:
        output = command.wait(1)
        assert not command.processes()
    assert 'users_own.py", line' in output and "ZeroDivisionError: the member's own mistake" in output
    assert "Restarting" not in output


def rewound(source, target, keep=1):
    """A copy of a finished run as it was a few checkpoints before its end."""
    shutil.copytree(source, target)
    for path in [
        *sorted(Path(target, "checkpoints").iterdir())[keep:],
        Path(target, "model.safetensors"),
        Path(target, "result.json"),
    ]:
        path.unlink()


def test_resuming_under_other_placements(work, ray_session):
    train("calm", *JOB, "train.keep_checkpoints=6")
    for name, placement in {
        "same": [],
        "loop": ["placement=baseline"],
        "three": ["placement=cpu_workers", "placement.workers=3"],
    }.items():
        rewound("calm", name)
        assert main(["train", f"resume={name}", *placement]) == 0
        assert_close(weights(name), weights("calm"))
    identical("same", "calm")


def test_early_stopping_state_is_resumed(work):
    job = [
        "model=ensemble",
        "optimizer.lr=[0.3,0.01,1e6]",
        "data.validation_fraction=0.2",
        "train.patience=1",
        "train.epochs=9",
    ]
    calm = train("calm", *job, "train.checkpoint_every=50")
    rewound("calm", "out")
    assert main(["train", "resume=out"]) == 0
    identical("out", "calm")
    assert result_of("out")["members"] == calm["members"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda raw: raw[:-9],
        lambda raw: raw[:-1] + bytes([raw[-1] ^ 1]),
        lambda raw: raw.replace(b'step\\", 56', b'step\\", 57'),
    ],
)
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(work, capsys, damage):
    train("calm", *JOB)
    rewound("calm", "out", keep=2)
    newest = Path("out/checkpoints/step-000000000056.safetensors")
    newest.write_bytes(damage(newest.read_bytes()))
    assert main(["train", "resume=out"]) == 0
    output = capsys.readouterr().out
    assert f"{newest} is damaged" in output and "checkpoint of step 49" in output
    identical("out", "calm")


def test_a_full_disk_keeps_the_last_good_checkpoint(work, capsys, monkeypatch):
    real = safetensors.torch.save_file

    def filling(tensors, path, metadata):
        real(tensors, path, metadata)
        if "21" in path.name[-16:]:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(safetensors.torch, "save_file", filling)
        assert "No space left" in refusal(capsys, "train", *JOB, *QUIET, "placement=local", "output_dir=out")
    assert [path.name[-14:-12] for path in sorted(Path("out/checkpoints").iterdir())] == ["07", "14"]
    assert main(["train", "resume=out"]) == 0


def test_a_folder_is_not_overwritten_shared_or_resumed_as_another_job(work, capsys):
    shutil.copy(ROOT / "tests/fixtures/table.csv", "t.csv")
    train("out", "model=ensemble", "data=table", "data.path=t.csv", "data.target=price", "train.epochs=1")
    assert "already holds a run" in refusal(capsys, "train", "output_dir=out")
    assert "model.hidden: was [128, 128], now [9]" in refusal(capsys, "train", "resume=out", "model.hidden=9")
    with folder.claimed(work / "out", resuming=True):
        assert "Another run is using" in refusal(capsys, "train", "resume=out")
    pd.read_csv("t.csv").iloc[1:].to_csv("t.csv", index=False)
    assert "train data: was 48 rows" in refusal(capsys, "train", "resume=out")
    Path("out/run.json").write_text('{"format": 2}')
    assert "Upgrade" in refusal(capsys, "train", "resume=out")


def test_resuming_a_finished_run_keeps_its_record(work, capsys):
    result = train("out", *JOB)
    for _ in range(2):
        assert main(["train", "resume=out"]) == 0
        assert json.loads(Path("out/result.json").read_text()) == result
    stored = Path("out/run.json").read_text()
    assert "already reached epoch" in refusal(capsys, "train", "resume=out", "train.epochs=1")
    assert Path("out/run.json").read_text() == stored


def test_a_run_folder_of_format_1_resumes_and_predicts(work):
    """The fixture is never regenerated: every later release must open it."""
    fixtures = ROOT / "tests" / "fixtures"
    shutil.copytree(fixtures / "run-format-1", "old")
    assert main(["predict", "run=old", f"data.path={fixtures / 'table.csv'}", "output=p.csv"]) == 0
    pd.testing.assert_frame_equal(pd.read_csv("p.csv"), pd.read_csv(fixtures / "predictions-format-1.csv"), rtol=1e-4)
    rewound("old", "again")
    assert main(["train", "resume=again", f"data.path={fixtures / 'table.csv'}"]) == 0
    assert_close(weights("again"), weights("old"), rtol=1e-3, atol=1e-4)
