"""`orc.track`, on a real MLflow store."""

import json
import math
import shutil
import sqlite3
import sys
from contextlib import closing

import numpy as np
import pytest
import torch
from commands import started
from helpers import mlp

import orchestrator as orc
from orchestrator.tracking import mlflow_sink, mlflow_store


@pytest.fixture(scope="module")
def uri(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('track')}/mlflow.db"


def read(uri, run):
    """The client, the run, and its children by name."""
    client = mlflow_store.connect(uri)
    parent = client.get_run(run.run_id)
    found = client.search_runs([parent.info.experiment_id], f"tags.`mlflow.parentRunId` = '{run.run_id}'")
    return client, parent, {child.info.run_name: child for child in found}


@pytest.mark.slow
def test_each_member_gets_a_curve_and_the_run_its_throughput(uri):
    with orc.track(
        "mine", [{"lr": 0.1}, {"lr": torch.tensor(0.25)}], uri=uri, experiment="own", params={"gamma": 0.9}
    ) as run:
        losses = torch.zeros(2, requires_grad=True) + 0
        for step in range(3):
            losses += torch.tensor([1.0, 3.0])
            run.log(np.int64(10 * step), rows=64, loss=losses, score=[math.nan, step], rate=torch.tensor([0.5]))
    client, parent, children = read(uri, run)

    def curve(own, name):
        return [(point.step, point.value) for point in client.get_metric_history(own.info.run_id, name)]

    assert parent.info.run_name == "mine" and parent.data.params == {"gamma": "0.9"}
    assert {own.info.status for own in (parent, *children.values())} == {"FINISHED"}
    assert {name: child.data.params for name, child in children.items()} == {
        "member 0": {"lr": "0.1"},
        "member 1": {"lr": "0.25"},
    }
    assert curve(children["member 1"], "loss") == [(0, 3), (10, 6), (20, 9)]
    assert [math.isnan(value) for _, value in curve(children["member 0"], "score")] == [True] * 3
    assert math.isnan(parent.data.metrics["score_mean"]) and "system/cpu_coordinator" in parent.data.metrics
    assert curve(parent, "loss_mean") == [(0, 2), (10, 4), (20, 6)]
    assert parent.data.metrics["rate"] == 0.5 and parent.data.metrics["throughput/samples_per_second"] > 0
    assert parent.data.metrics["memory_mb/coordinator"] > 0 and "cpu/coordinator" in parent.data.metrics


@pytest.mark.slow
@pytest.mark.parametrize(
    ("members", "names", "error", "status"),
    [
        (None, {"member 0", "member 1"}, ZeroDivisionError, "FAILED"),
        (orc.Split({"it's": mlp(), "b": mlp()}), {"it's", "b"}, KeyboardInterrupt, "KILLED"),
        (torch.tensor([0.1, 5]), {"member 0.1", "member 5"}, SystemExit, "FINISHED"),
    ],
)
def test_names_and_the_status_after_an_error(uri, members, names, error, status):
    with pytest.raises(error), orc.track("broken", members, uri=uri) as run:
        run.log(0, loss=np.ones(2))
        raise error
    _, parent, children = read(uri, run)
    assert set(children) == names and all(child.data.metrics == {"loss": 1} for child in children.values())
    assert {own.info.status for own in (parent, *children.values())} == {status}


@pytest.mark.parametrize(
    ("options", "logged", "words"),
    [
        ({"url": "x"}, {}, "Did you mean 'uri'"),
        ({"members": ["a", "a"]}, {}, "the same name"),
        ({"members": 10**9}, {}, "from 1 to 10,000"),
        ({"members": 3}, {"loss": [1, 2]}, "`loss` has 2 values, for 3 members"),
        ({}, {"loss": torch.ones(2, 2)}, r"`loss` must be a number.*shape \(2, 2\)"),
        ({}, {"loss": "1.5"}, "`loss` must be a number"),
        ({}, {"rows": 0.5}, "whole numbers"),
    ],
)
def test_bad_input(options, logged, words):
    with pytest.raises(orc.OrchestratorError, match=words), orc.track("run", enabled=False, **options) as run:
        run.log(0, **logged)


@pytest.mark.slow
def test_many_points_arrive_whole_under_their_own_names(uri, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with orc.track("dense", 2, uri=f"{uri}?timeout=30") as run:
        for step in range(1500):
            run.log(step, **{"γ": [step, math.nan if step % 2 else math.inf]})  # noqa: RUF001
    client, _, children = read(uri, run)
    first, second = (client.get_metric_history(children[f"member {n}"].info.run_id, "γ") for n in (0, 1))  # noqa: RUF001
    assert sorted((point.step, point.value) for point in first) == [(n, n) for n in range(1500)]
    assert all(math.isnan(point.value) if point.step % 2 else point.value > 1e300 for point in second)
    assert children["member 0"].data.metrics["γ"] == 1499 and not list(tmp_path.rglob("*.jsonl"))  # noqa: RUF001


@pytest.mark.slow
def test_what_mlflow_does_not_take_is_in_a_file(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(mlflow_sink, "_SERVER_SECONDS", 0.1)
    (tmp_path / "file").touch()
    with orc.track("unsent", uri=f"sqlite:///{tmp_path}/file/mlflow.db") as run:
        run.log(3, loss=[1.0, 2.0])
    (kept,) = tmp_path.rglob("metrics.jsonl")
    assert json.loads(kept.read_text())["values"] == {"loss": [1, 2]} and str(kept.parent) in capsys.readouterr().out


BESIDE_THE_USERS_OWN = """
import logging, os, orchestrator as orc
before = dict(os.environ)
with orc.track("first") as run:
    run.log(0, loss=1.0)
assert {name: value for name, value in os.environ.items() if "MLFLOW" in name}.items() <= before.items()
import mlflow
from mlflow.environment_variables import MLFLOW_HTTP_REQUEST_TIMEOUT
assert MLFLOW_HTTP_REQUEST_TIMEOUT.get() == MLFLOW_HTTP_REQUEST_TIMEOUT.default
assert logging.getLogger("mlflow").isEnabledFor(logging.INFO)
with mlflow.start_run() as outer, orc.track("inner") as run:
    run.log(0, loss=1.0)
inner = mlflow.get_run(run.run_id)
assert inner.data.tags["mlflow.parentRunId"] == outer.info.run_id
assert inner.info.experiment_id == outer.info.experiment_id
"""


@pytest.mark.slow
def test_it_nests_under_the_users_run_and_leaves_their_settings(work, child_env):
    with started([sys.executable, "-c", BESIDE_THE_USERS_OWN], child_env) as command:
        assert command.wait().count("MLflow: ") == 2


@pytest.mark.slow
def test_a_store_is_copied_before_mlflow_migrates_it(uri, tmp_path, monkeypatch):
    mlflow_store.connect(uri)
    old = shutil.copy(mlflow_store.file_of(uri), tmp_path / "old.db")
    with closing(sqlite3.connect(old)) as database:
        database.execute("drop table webhooks")
    monkeypatch.setattr("mlflow.MlflowClient", str)
    with pytest.warns(UserWarning, match="An older one can still open"):
        mlflow_store.connect(f"sqlite:///{old}")
    assert next(tmp_path.glob("old.db.before-*")).read_bytes() == old.read_bytes()
