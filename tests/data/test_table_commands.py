"""Tables through the commands."""

import shutil

import numpy as np
import pandas as pd
import pytest
from commands import ROOT, result_of, train

from orchestrator.cli.main import main

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("work")]


def test_a_trend_in_dates_is_learnt_through_the_commands(capsys):
    frame = pd.DataFrame({"day": pd.date_range("2021-01-01", periods=120, freq="3D"), "y": np.arange(120) % 6 + 3})
    frame.assign(y=100 + 5 * np.arange(120)).to_csv("t.csv", index=False)
    job = ["data.path=t.csv", "data.target=y", "model=ensemble", "optimizer.lr=0.01"]
    assert train("run", *job, "train.epochs=40")["test"]["rmse"] < 173 / 5
    assert "Read t.csv as utf-8 text, divided by commas, header in row 1" in capsys.readouterr().out
    frame.to_csv("t.csv", index=False)
    assert "rmse" in train("scores", *job, "train.epochs=1", "loss=mse")["test"]


def test_a_released_run_with_dates_predicts_as_it_did_and_resumes(work):
    """That release left `day` out as an id, and made categories of `month`."""
    shutil.copytree(ROOT / "tests/fixtures/dated-format-1", work, dirs_exist_ok=True)
    then = pd.read_csv("predictions.csv", sep=";", decimal=",")
    pd.read_csv("shops.csv", sep=";", decimal=",", parse_dates=["day", "month"]).to_excel("shops.xlsx", index=False)
    for source, form in (("shops.csv", {"sep": ";", "decimal": ","}), ("shops.xlsx", {})):
        assert main(["predict", "run=run", f"data.path={source}", "output=now.csv", "placement=local"]) == 0
        now = pd.read_csv("now.csv", **form)
        assert list(now.columns) == list(then.columns)
        np.testing.assert_allclose(now[["prediction", "std"]], then[["prediction", "std"]], rtol=1e-6)
    assert main(["train", "resume=run", "train.epochs=3"]) == 0
    assert len(result_of("run")["train_loss"]) == 3
