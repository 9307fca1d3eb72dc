"""The scikit-learn estimators."""

import pickle
import random

import numpy as np
import pandas as pd
import pytest
import torch
from commands import ROOT, train
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.utils.estimator_checks import parametrize_with_checks

import orchestrator as orc

SMALL = {"members": 2, "hidden": (16,), "epochs": 12, "lr": 0.02}


def flats(rows=300):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"area": rng.uniform(20, 120, rows), "city": rng.choice(["Bern", "Genf", "Chur"], rows)})
    price = frame.area + 40 * (frame.city == "Genf") + rng.normal(0, 3, rows)
    frame.loc[::17, "city"], frame["floor"] = None, np.where(rng.random(rows) < 0.1, np.nan, rng.integers(9, size=rows))
    return frame.set_axis(pd.Index(rng.permutation(rows), name="id")), price.to_numpy()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@parametrize_with_checks([orc.EnsembleRegressor(**SMALL), orc.EnsembleClassifier(**SMALL)])
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


def test_a_frame_with_text_and_gaps_leaves_no_trace(work, capsys):
    (frame, price), before = flats(), (torch.get_rng_state(), random.getstate())
    fitted = orc.EnsembleRegressor().fit(frame, price)
    mean, std = fitted.predict(frame, return_std=True)
    assert fitted.score(frame, price) > 0.9 and 0.85 < (abs(mean - price) < 1.96 * std).mean() < 1
    assert "city" in "".join(fitted.notes_) and "id" not in fitted.feature_names_in_
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(fitted)).predict(frame), mean)
    assert torch.equal(before[0], torch.get_rng_state()) and before[1] == random.getstate()
    assert not list(work.iterdir()) and capsys.readouterr().out == ""


def test_it_predicts_as_the_command_does(work):
    frame, price = flats()
    frame = frame.reset_index(drop=True)
    frame.assign(price=price).to_parquet("flats.parquet")
    train("run", "data.path=flats.parquet", "data.target=price", "data.test_fraction=0", "placement=local")
    expected, (mean, std) = (
        orc.load("run").predict(frame),
        orc.EnsembleRegressor().fit(frame, price).predict(frame, True),
    )
    np.testing.assert_allclose(np.stack([mean, std], 1), expected[["prediction", "std"]], rtol=1e-6)


@pytest.mark.parametrize("classes", [[False, True], [10, 2], ["none", "NA"], list(range(12))])
def test_classes_come_back_as_they_were_given(classes):
    y = np.array(classes * 20)
    x = np.unique(y, return_inverse=True)[1][:, None]
    fitted = orc.EnsembleClassifier(categorical=[0], **SMALL | {"lr": 0.1}).fit(x, y)
    np.testing.assert_array_equal(fitted.predict(x), y, strict=True)


@pytest.mark.slow
def test_model_selection_in_two_processes():
    frame, price = flats()
    assert cross_val_score(orc.EnsembleClassifier(**SMALL), frame, price > 80, cv=2, n_jobs=2).min() > 0.8
    search = GridSearchCV(orc.EnsembleRegressor(**SMALL), {"lr": np.array([1e-7, 0.02])}, cv=2, n_jobs=2)
    assert search.fit(frame, price).best_params_ == {"lr": 0.02}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_trains_where_gradients_are_off(mode):
    x = np.random.default_rng(0).normal(size=(100, 2))
    expected = orc.EnsembleRegressor(epochs=3).fit(x, x[:, 0]).predict(x)
    with mode():
        assert (orc.EnsembleRegressor(epochs=3).fit(x, x[:, 0]).predict(x) == expected).all()


def test_columns_that_are_named_by_numbers_and_arrows_durations():
    codes = np.random.default_rng(0).integers(5, size=(100, 2))
    frame = pd.DataFrame({1: codes[:, 0], 2: pd.to_timedelta(codes[:, 1], "min")})
    fitted = orc.EnsembleRegressor(epochs=1, categorical=[1]).fit(frame, codes.sum(1))
    assert fitted.notes_[1:3] == ["  categories: '1' (5)", "  numbers: '2'"]
    assert (fitted.predict(frame.astype({2: "duration[s][pyarrow]"})) == fitted.predict(frame)).all()


def test_numbers_of_the_category_dtype_are_codes():
    frame = pd.DataFrame(np.random.default_rng(0).integers(5, size=(100, 3)), columns=["shop", "till", "size"])
    y, typed = frame.sum(axis=1), frame.astype({"shop": "category"})
    listed = orc.EnsembleRegressor(epochs=1, categorical=["shop", "till"]).fit(frame, y)
    for also in (["till"], ["shop", "till"]):
        fitted = orc.EnsembleRegressor(epochs=1, categorical=also).fit(typed, y)
        np.testing.assert_array_equal(fitted.predict(typed), listed.predict(frame))


def test_a_bad_parameter_is_named():
    with pytest.raises(orc.OrchestratorError, match="epochs must be 1 or more"):
        orc.EnsembleRegressor(epochs=0).fit(*flats())


@pytest.mark.filterwarnings("ignore:Trying to unpickle")
def test_a_stored_estimator_opens():
    fitted, expected = pickle.loads((ROOT / "tests/fixtures/estimator-format-1.pkl").read_bytes())
    np.testing.assert_allclose(fitted.predict(flats()[0][:5]), expected, rtol=1e-5)
