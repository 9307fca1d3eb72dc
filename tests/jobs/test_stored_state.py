"""Whatever a module's state holds is saved, for whoever the umask lets read it."""

import os
import stat
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import ROOT, refusal, train
from torch.testing import assert_close

from orchestrator.cli.main import main
from orchestrator.jobs.runs import tensor_files
from orchestrator.jobs.serving.load import load

JOB = ["model._target_=users_own.Unusual", "data._target_=users_own.Points", "train.batch_size=16"]
pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* tensor support is in beta")


def every_kind():
    square = torch.arange(16.0).view(4, 4).tril()
    tensors = {
        "plain": square.t().bfloat16(),
        "empty": torch.zeros(0, 3),
        "flag": torch.tensor(True),
        "complex": torch.complex(square, -square).to(torch.complex128).conj(),
        "coo": square.to_sparse(),
        "csr": square.to_sparse_csr(),
        "bsc": square.to_sparse_bsc((2, 2)),
        "array": np.arange(3, dtype=np.int16),
        "keys": {1: torch.ones(1), "1": torch.zeros(1)},
    }
    return {"tensors": tensors, "others": {(1, "a"): {2, 3}, "bytes": b"\x00\xff", "none": None, "pair": (1.5, ["x"])}}


def require_every_kind(found):
    assert_close(found["tensors"], every_kind()["tensors"], rtol=0, atol=0)
    assert found["others"] == every_kind()["others"]


@pytest.mark.parametrize("header_bytes", [10**6, 100])
def test_every_kind_of_value_comes_back(work, monkeypatch, header_bytes):
    monkeypatch.setattr(tensor_files, "_HEADER_BYTES", header_bytes)
    tensor_files.save(work / "state", every_kind())
    require_every_kind(tensor_files.load(work / "state"))


@pytest.mark.parametrize("name", ["state-format-2", "state-format-2-packed"])
def test_files_of_format_2_open(name):
    """The fixtures are never regenerated: every later release must open them."""
    require_every_kind(tensor_files.load(ROOT / f"tests/fixtures/{name}.safetensors"))


@pytest.mark.slow
def test_a_state_too_large_for_a_header_is_saved(work):
    state = {f"{n}{'.member' * 3000}": torch.tensor(n) for n in range(5000)}
    tensor_files.save(work / "state", state)
    assert_close(tensor_files.load(work / "state"), state)


def test_a_run_folder_that_ray_will_delete_gets_a_warning(work, capsys):
    for name, warned in (("kept", False), ("runtime_resources/working_dir_files/out", True)):
        train(name, *JOB, "train.epochs=1", "data.test_fraction=0")
        assert ("Set output_dir" in capsys.readouterr().out) == warned


@pytest.mark.slow
def test_extra_state_and_unusual_buffers_are_saved_resumed_and_readable(work, capsys):
    before = os.umask(0o027)
    try:
        train("whole", *JOB, "train.epochs=4")
    finally:
        os.umask(before)
    assert {stat.S_IMODE(path.stat().st_mode) for path in Path("whole").rglob("*.safetensors")} == {0o640}
    train("halves", *JOB, "train.epochs=2")
    assert main(["train", "resume=halves", "train.epochs=4"]) == 0
    assert_close(load("halves").model.state_dict(), load("whole").model.state_dict(), rtol=0, atol=0)
    assert load("whole").model.calls == 20
    assert "_extra_state, a object" in refusal(capsys, "train", *JOB, "model.storable=false", "output_dir=never")
    assert not Path("never").exists()
