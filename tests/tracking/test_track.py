"""`orc.track`, on a real MLflow store."""

import math

import numpy as np
import pytest
import torch
from helpers import mlp

import orchestrator as orc
from orchestrator.tracking import mlflow_store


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
    assert curve(children["member 0"], "score") == [] and curve(parent, "loss_mean") == [(0, 2), (10, 4), (20, 6)]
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
