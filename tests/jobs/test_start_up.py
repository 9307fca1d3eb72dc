"""What a run leaves out or does only once, so that it starts soon."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from commands import train
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from orchestrator.cli.main import main
from orchestrator.data import images, sheets
from orchestrator.data.config import DataConfig


@pytest.mark.parametrize("fraction", [0.01, 0.1, 0.2, 1 / 3, 0.5, 0.9])
def test_the_digits_are_split_as_by_scikit_learn(fraction):
    digits = load_digits()
    for seed in range(10):
        data = images.load(DataConfig(test_fraction=fraction, split_seed=seed), 0, False)
        _, tested = train_test_split(np.arange(1797), test_size=fraction, stratify=digits.target, random_state=seed)
        assert np.array_equal(data.test.tensors[0][:, 0], digits.images[tested] / 16)
        assert np.array_equal(data.test.tensors[1], digits.target[tested])
    train_rows, _ = train_test_split(np.arange(1797), test_size=fraction, stratify=digits.target, random_state=9)
    assert np.array_equal(images.stratified(digits.target, len(tested), 9)[0], train_rows)


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["data.path=t.csv", "data.target=y"]], ids=["digits", "a table"])
def test_the_default_job_imports_no_compiler_and_no_scikit_learn(options, work, child_env):
    pd.DataFrame(np.random.default_rng(0).normal(size=(150, 3)), columns=["a", "b", "y"]).to_csv("t.csv", index=False)
    program = """
import os, sys
from orchestrator.cli.main import main
assert main(["train", "train.epochs=2", "tracking.enabled=false", *sys.argv[1:]]) == 0
assert not {"torch._dynamo", "ray"} & set(sys.modules) and os.environ["GOMP_SPINCOUNT"]
assert sys.argv[1:] or "sklearn" not in sys.modules  # a table's baselines need it
"""
    subprocess.run([sys.executable, "-c", program, *options], env=child_env, check=True, timeout=200)


@pytest.mark.parametrize(
    "command", [["train", "train.batch_size=500"], ["search", "search.trials=2", "train.epochs=2"]]
)
def test_a_table_is_read_once(command, work, monkeypatch):
    values = np.random.default_rng(0).normal(size=(150, 3))
    pd.DataFrame(values, columns=["a", "b", "y"]).to_csv("t.csv", index=False)
    reads, read = [], sheets.read
    monkeypatch.setattr(sheets, "read", lambda *args: reads.append(args[0]) or read(*args))
    assert main([*command, "data.path=t.csv", "data.target=y", "placement=local", "tracking.enabled=false"]) == 0
    assert reads == ["t.csv"]


def test_the_throughput_covers_the_whole_training_phase(work, monkeypatch):
    """With a clock that only evaluation moves."""
    from orchestrator.jobs.training import evaluation, progress

    now, after_epoch = [0.0], evaluation.Evaluator.after_epoch
    clock = type("Clock", (), {"perf_counter": lambda: now[0] + 1e-9 * len(now.append(0) or now)})
    for name in ("time", "monotonic"):
        setattr(clock, name, getattr(progress.time, name))
    monkeypatch.setattr(progress, "time", clock)

    def slowly(*args):
        now[0] += 100
        after_epoch(*args)

    monkeypatch.setattr(evaluation.Evaluator, "after_epoch", slowly)
    assert train("out", "train.epochs=2")["samples_per_second"] == pytest.approx(1437 / 100)
