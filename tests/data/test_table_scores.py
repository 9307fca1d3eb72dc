"""What a table's run chooses, how it splits its rows, and what it says of its model."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from commands import refusal, result_of, train, weights
from sklearn import metrics
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.utils.class_weight import compute_sample_weight
from torch.testing import assert_close

import orchestrator as orc
from orchestrator.cli import compose
from orchestrator.cli.main import main
from orchestrator.data import splits, table
from orchestrator.data.config import DataConfig
from orchestrator.data.rows import DatasetInfo
from orchestrator.errors import InputError
from orchestrator.jobs import build, table_defaults
from orchestrator.jobs.objective import Objective

JOB = ["data.path=t.csv", "data.target=y"]
QUIET = ["placement=local", "tracking.enabled=false"]


def saved(rows=400, **columns):
    """t.csv, with a column x. Each other one is a function of the generator and of the frame so far."""
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"x": random.normal(size=rows).round(4)})
    for name, make in columns.items():
        frame[name] = make(random, frame)
    frame.to_csv("t.csv", index=False)
    return frame


def steps(random, frame):
    return (frame["x"] * 2).round() % 2 * 10 + random.normal(size=len(frame))


def stored(run):
    return json.loads(Path(run, "run.json").read_text())["config"]


def loaded(**options):
    return table.load(DataConfig("table", "t.csv", target="y", **options), 0, False)


def test_the_defaults_come_near_the_trees_and_the_intervals_hold(work, capsys):
    saved(1000, y=steps)
    result = train("run", *JOB)
    assert result["test"]["rmse"] < 1.2 * result["baselines"]["boosted_trees"]["rmse"] < 3
    assert 0.88 < result["test"]["coverage_95"] <= 1 and "Warning" not in capsys.readouterr().out


def test_what_is_set_is_kept_and_a_resumed_run_keeps_what_was_chosen(work):
    saved(y=steps)
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/base.yaml").write_text(
        "# @package _global_\ntrain: {batch_size: 64, schedule: constant, patience: 50}\n"
    )
    Path("conf/experiment/mine.yaml").write_text("# @package _global_\ndefaults: [base, override /optimizer: sgd]\n")
    job = [*JOB, "--config-dir=conf", "+experiment=mine", "model=ensemble", "model.bins=3"]
    train("part", *job)
    config = stored("part")
    assert (config["train"]["batch_size"], config["model"]["bins"], config["optimizer"]["name"]) == (64, 3, "sgd")
    assert config["optimizer"]["lr"] == [0.01] and config["data"]["scaling"] == "robust"
    assert (config["train"]["epochs"], config["train"]["patience"], config["train"]["schedule"]) == (
        198,
        50,
        "constant",
    )
    before = weights("part")
    assert main(["train", "resume=part"]) == 0 and stored("part") == config
    assert_close(weights("part"), before, rtol=0, atol=0)


def test_a_whole_recipe_is_left_as_it_is(work, capsys):
    saved(y=steps)
    train("run", *JOB, "model=ensemble", "model.hidden=50", "optimizer.lr=0.01", "train.epochs=1")
    assert "Chosen" not in capsys.readouterr().out and weights("run")["0.0.weight"].shape == (50, 1)


def test_the_baselines_are_scikit_learns_and_a_loss_to_them_is_said(work, capsys):
    saved(y=steps)
    result = train("run", *JOB, "train.epochs=1", "optimizer.lr=0", "data.validation_fraction=0")
    data = loaded(scaling="robust")
    (x, y), (new, truth) = data.train.tensors, data.test.tensors
    guesses = {
        "constant": y.mean().expand(len(new)),
        "boosted_trees": HistGradientBoostingRegressor().fit(x, y).predict(new),
    }
    expected = {name: metrics.root_mean_squared_error(truth, own) * data.facts.scale for name, own in guesses.items()}
    assert {name: own["rmse"] for name, own in result["baselines"].items()} == pytest.approx(expected, rel=1e-4)
    assert "loses to them on rmse" in capsys.readouterr().out


@pytest.mark.parametrize("classes", [2, 5])
def test_scores_and_weights_of_classes_are_scikit_learns(classes):
    torch.manual_seed(0)
    logits, truth = torch.randn(300, classes).round(), torch.randint(classes, (300, 2)).amax(1)
    logits[:, 0] = 0 if classes == 2 else logits[:, 0]  # so that equal probabilities are equal to the last bit
    logits += (classes > 2) * 1e-3 * torch.randn_like(logits)
    by_row = compute_sample_weight("balanced", truth)
    by_class = torch.zeros(classes).index_put((truth,), torch.tensor(by_row).float())
    objective = Objective("cross_entropy", DatasetInfo("classification", classes, [1]), class_weights=by_class)
    found, chances = objective.metrics(logits, truth, 1.0), logits.double().softmax(1)
    assert found["balanced_accuracy"] == pytest.approx(metrics.balanced_accuracy_score(truth, chances.argmax(1)))
    area = metrics.roc_auc_score(truth, chances[:, 1] if classes == 2 else chances, multi_class="ovr")
    assert found["auc"] == pytest.approx(area)
    loss = metrics.log_loss(truth, chances, sample_weight=by_row)
    assert objective.losses(logits, truth).item() == pytest.approx(loss, rel=1e-5)
    assert objective.losses(logits.expand(3, -1, -1), truth).tolist() == pytest.approx([loss] * 3, rel=1e-5)


def test_a_rare_class_is_not_hidden_and_weights_find_it(work, capsys):
    saved(2000, y=lambda random, frame: frame["x"] + 1.5 * random.normal(size=len(frame)) > 3)
    job = [*JOB, "train.epochs=8", "model.bins=0"]
    plain = train("plain", *job)["test"]
    assert plain["accuracy"] > 0.9 and plain["balanced_accuracy"] < 0.6
    assert "train.class_weights=balanced" in capsys.readouterr().out
    weighted = train("weighted", *job, "train.class_weights=balanced")
    assert weighted["test"]["balanced_accuracy"] > 0.7 and weighted["recorded"]
    assert main(["search", *job, *QUIET, "train.class_weights=balanced", "search.trials=2", "output_dir=best"]) == 0
    assert result_of("best")["test"]["balanced_accuracy"] > 0.7 and result_of("best")["baselines"]["boosted_trees"]


@pytest.mark.parametrize("seed", range(30))
def test_no_group_is_on_two_sides_and_no_training_row_is_later(seed):
    random = np.random.default_rng(seed)
    keys = np.unique(random.zipf(1.2, 500) % 60, return_inverse=True)[1]
    options = {"folds": 3} if seed % 2 else {"validation_fraction": 0.2}
    config = DataConfig(test_fraction=random.uniform(0.05, 0.4), split_seed=seed, **options)
    tests = set()
    for fold in range(config.folds):
        parts = splits.by_group(keys, config, fold, True)
        assert sorted(np.concatenate(parts)) == list(range(500)) and all(map(len, parts))
        assert sum(len(set(keys[part])) for part in parts) == len(set(keys))
        training, validation, test = (keys[part] for part in splits.by_time(keys, config, fold, True))
        assert training.max() < validation.min() and validation.max() < test.min()
        tests.add((tuple(parts[2]), tuple(test)))
    assert len(tests) == 1 and len(training) + len(validation) + len(test) == 500


@pytest.mark.parametrize("command", ["train", "search"])
@pytest.mark.parametrize("option", ["data.split_by_time=day", "data.split_by_group=day"])
def test_the_commands_hold_out_days_that_a_random_split_would_give_away(work, command, option):
    days = pd.date_range("2024-01-01", periods=40).strftime("%d.%m.%Y")
    saved(
        day=lambda random, _: random.choice(days, 400),
        y=lambda _, frame: frame["day"].map(days.get_loc) * 7 % 11 + frame["x"] / 99,
    )
    job = [command, *JOB, *QUIET, "train.epochs=2", option, *["search.trials=2"] * (command == "search")]
    assert main([*job, "output_dir=run"]) == 0
    first = result_of("run")
    assert first["baselines"]["boosted_trees"]["rmse"] > 2
    assert main([command, "resume=run"]) == 0
    assert result_of("run")["test"] == pytest.approx(first["test"])


def test_three_groups_are_enough_for_the_defaults(work):
    saved(150, y=steps, group=lambda random, _: random.integers(3, size=150))
    assert train("run", *JOB, "data.split_by_group=group", "train.batch_size=200", "model.hidden=4")["test"]
    assert not stored("run")["data"]["validation_fraction"]


def test_splits_that_cannot_be_made_are_refused(work, capsys):
    frame = saved(y=steps, town=lambda random, _: random.choice(["a", "b"], 400), year=lambda *_: [None, *range(399)])
    frame.to_csv("test.csv", index=False)
    cases = {
        "holds text": ["data.split_by_time=town"],
        "too few to divide": ["data.split_by_group=town"],
        "Row 2, column 'year'": ["data.split_by_time=year"],
        "shares the group": ["data.split_by_group=town", "data.test_path=test.csv"],
        "begins before the end": ["data.split_by_time=x", "data.test_path=test.csv"],
        "no test class": ["data.target=town", "data.split_by_group=town"],
        "needs classes": ["train.class_weights=balanced"],
    }
    for message, options in cases.items():
        assert message in refusal(capsys, "train", *JOB, *options)
    assert "data=table" in refusal(capsys, "train", "data.split_by_time=x")


@pytest.mark.parametrize("model", ["model=ensemble", "model=routed data.route_by=side"])
def test_many_categories_are_used_whole(work, capsys, model):
    saved(
        9000,
        shop=lambda random, _: [f"s{n}" for n in random.integers(150, size=9000)],
        side=lambda random, _: random.integers(8, size=9000),
        y=lambda _, frame: frame["shop"].str[1:].astype(int) * 37 % 20 + frame["x"] / 99,
    )
    job = [*JOB, *model.split(), "train.epochs=8", "model.bins=2", "train.batch_size=64"]
    result = train("run", *job)
    assert result["test"]["rmse"] < 1.5 and result["recorded"] and not result["fallbacks"]
    assert "embedded categories: 'shop' (150)" in capsys.readouterr().out
    short = [*job, "train.epochs=1", "optimizer=sgd", "optimizer.lr=0.1"]
    train("fused", *short), train("loop", *short, "placement=baseline")
    assert_close(weights("fused"), weights("loop"), rtol=1e-3, atol=1e-5)


def test_branches_and_a_model_of_ones_own_see_every_category(work, capsys):
    frame = saved(3000, shop=lambda *_: [f"s{n % 150}" for n in range(3000)], y=steps)
    shops = frame[:150].assign(x=0)
    own = ["model._target_=torch.nn.Linear", "model.out_features=1"]
    for name, options, distinct in (
        ("branches", ["model=branches"], 150),
        ("own", [*own, "model.in_features=151"], 150),
        ("fewer", [*own, "model.in_features=101", "data.max_categories=100"], 101),
    ):
        train(name, *JOB, *options, "train.epochs=1")
        assert orc.load(name).predict(shops)["prediction"].nunique() == distinct
        assert ("the 100 commonest values" in capsys.readouterr().out) == (distinct < 150)


def test_whole_numbers_that_are_no_quantities_get_a_note(work):
    saved(
        1000,
        row=lambda *_: range(1000),
        store=lambda random, _: random.integers(30, size=1000),
        age=lambda random, _: random.integers(30, size=1000),
        y=lambda _, frame: frame["store"] * 7 % 11 + frame["age"] / 3 + frame["x"],
    )
    notes = [note for note in loaded().notes if "read as numbers" in note]
    assert len(notes) == 2 and "'row'" in notes[0] and "row id" in notes[0] and "'store'" in notes[1]


@pytest.mark.parametrize(
    ("cells", "minutes"),
    [
        (["22:20", "7:05", "00:00"], [1340, 425, 0]),
        (["10:20 PM", "12:05 am", "12:30pm"], [1340, 5, 750]),
        (["2h 50m", "19h", "5m"], [170, 1140, 5]),
        (["1 day, 2:00:00", "0 days 00:00:30", "2 hrs 3 mins"], [1560, 0.5, 123]),
        (["36:00:30", "0:01:00", "1d 1s"], [2160.5, 1, 1440 + 1 / 60]),
    ],
)
def test_times_of_day_and_durations_are_seconds(work, cells, minutes):
    saved(30, when=lambda *_: cells * 10, y=steps)
    assert table.read(DataConfig("table", "t.csv", target="y"), False).values["when"][:3] / 60 == pytest.approx(minutes)
    with pytest.raises(InputError, match=r"Row 1, column 'when'.*no time of day"):
        table.encode(pd.DataFrame({"x": [0], "when": ["soon"]}), loaded().facts)


@pytest.mark.parametrize("cells", [["59:30", "1:02:10", "45:00"], ["5m", "12m", "7m"]])
def test_what_may_be_something_else_is_not_taken_for_a_duration(work, cells):
    saved(30, when=lambda *_: cells * 10, y=steps)
    assert "categories" in loaded().facts.table["features"][1]


def test_a_list_of_targets_each_in_its_own_units(work):
    frame = saved(y=lambda _, frame: frame["x"] / 100, **{"cost, €": lambda _, frame: 5e4 - 1e3 * frame["x"]})
    result = train("run", "data.path=t.csv", "data.target=[y,'cost, €']", "train.epochs=30", "model.bins=0")
    assert result["test"]["rmse_y"] < 0.002 and result["test"]["rmse_cost, €"] < 200
    found = orc.load("run").predict(frame[["x"]])
    assert (found["prediction_y"] - frame["y"]).abs().mean() < 0.002
    assert (found["prediction_cost, €"] - frame["cost, €"]).abs().mean() < 200


def test_rows_with_an_unseen_label_can_be_left_without_a_prediction(work, capsys):
    frame = saved(y=steps, town=lambda random, _: random.choice(["a", "b"], 400))
    train("run", *JOB, "model=routed", "data.route_by=town", "train.epochs=1")
    frame.assign(town=["c", None, *frame["town"][2:]]).to_csv("new.csv", index=False)
    job = ["predict", "run=run", "data.path=new.csv", "output=out.csv"]
    frame.assign(town=["c", *frame["town"][1:]]).to_csv("one.csv", index=False)
    assert "predict.unseen_labels=missing" in refusal(capsys, *job, "data.path=one.csv")
    assert main([*job, "predict.unseen_labels=missing"]) == 0 and "2 of 400 rows" in capsys.readouterr().out
    expected = orc.load("run").predict(frame)["prediction"].mask(frame.index < 2)
    np.testing.assert_allclose(pd.read_csv("out.csv")["prediction"], expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "classes"),
    [("t.csv", [-1, 10]), ("t.csv", [False, True]), ("t.parquet", [0.5, 2.0]), ("t.parquet", ["0", "1"])],
)
def test_a_predicted_class_has_the_targets_type(work, name, classes):
    frame = saved(y=lambda _, frame: np.where(frame["x"] > 0, *classes))
    frame.to_parquet("t.parquet")
    train("run", *JOB, f"data.path={name}", "data.task=classification", "train.epochs=3")
    found = orc.load("run").predict(frame)["prediction"]
    assert found.dtype == frame["y"].dtype and (found == frame["y"]).mean() > 0.9


@pytest.mark.parametrize("option", ["model.members=3", "model.hidden=8", "model.dropout=0.1"])
def test_an_option_of_the_model_leaves_it_an_ensemble(work, option):
    frame = saved(50, y=steps)
    train("run", *JOB, option, "train.epochs=1")
    assert "std" in orc.load("run").predict(frame)


def test_the_intervals_of_a_squared_error_rest_on_held_out_rows_or_a_warning_says_so(work, capsys):
    frame = saved(150, **{name: lambda random, _: random.normal(size=150) for name in "abcdy"})
    job = [*JOB, "loss=mse", "train.epochs=60"]
    train("held", *job)
    assert orc.load("held").predict(frame)["std"].min() > 0.7 and "too narrow" not in capsys.readouterr().out
    train("none", *job, "data.validation_fraction=0")
    assert "too narrow" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "answers"),
    [
        ("r2_score", "prediction"),
        ("mean_absolute_percentage_error", "prediction"),
        ("recall_score", "prediction"),
        ("log_loss", "probability_1"),
        ("average_precision_score", "probability_1"),
    ],
)
def test_a_metric_of_scikit_learn_gets_the_truth_first(work, name, answers):
    frame = saved(y=lambda random, frame: frame["x"] + random.normal(size=400))
    if not name.startswith(("r2", "mean")):
        frame = saved(y=lambda *_: (frame["y"] > 0.5).astype(int))
    result = train("run", *JOB, "data.test_path=t.csv", "train.epochs=2", f"metric._target_=sklearn.metrics.{name}")
    expected = getattr(metrics, name)(frame["y"], orc.load("run").predict(frame)[answers])
    assert result["test"][name] == pytest.approx(expected, rel=1e-4)


def test_a_dataframe_stands_in_for_the_file(work):
    frame = saved(y=steps, town=lambda random, _: random.choice(["a", "b"], 400))
    config = table_defaults.completed(compose.load(["data.target=y"]), {"data.target"}, frame)
    from_file = replace(config, data=replace(config.data, path="t.csv"))
    assert build.digests(build.data(config, source=frame), 0) == build.digests(build.data(from_file), 0)
