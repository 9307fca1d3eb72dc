import csv
import json
import math
import os
import re
import signal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import search_own
import torch
import torch.nn.functional as F
from commands import refusal, result_of, script, started, train, until, weights
from torch import nn

import orchestrator as orc
from orchestrator.cli import ranges
from orchestrator.cli.main import main
from orchestrator.cluster.pool import Pool
from orchestrator.data.rows import DatasetInfo
from orchestrator.jobs import build
from orchestrator.jobs.objective import Objective
from orchestrator.jobs.runs.checkpoints import Checkpoints
from orchestrator.jobs.search import command, pack, preparation, sampling
from orchestrator.jobs.search.halving import CANDIDATES, Halving
from orchestrator.jobs.search.scoring import Scorer, rescaled_output
from orchestrator.jobs.search.space import SearchConfig
from orchestrator.jobs.search.state import State, Trial
from orchestrator.models.embedding import PiecewiseLinear, learn_knots

pytestmark = pytest.mark.usefixtures("work")
QUIET = ["placement=local", "tracking.enabled=false"]
POINTS = ["data._target_=search_own.points", "train.batch_size=16", "data.validation_fraction=0.25"]
NET = ["model._target_=search_own.Net", *POINTS]
FLATS = ["data.path=flats.csv", "data.target=price"]
RATES = "optimizer.lr=tag(log,interval(1e-3,0.1))"


@pytest.fixture(autouse=True)
def _no_pictures(request, monkeypatch):
    """Drawing takes longer than these searches do."""
    if "pictures" not in request.node.name:
        monkeypatch.setattr("orchestrator.jobs.search.leaderboard._draw", lambda *_: None)
        for name in ("calibration", "predicted_against_true"):
            monkeypatch.setattr(f"orchestrator.tracking.plots.{name}", lambda *_: None)


def flats(path="flats.csv", rows=150, seed=0):
    """With gaps, a skewed column and rare categories, so that each fold has other centres and other columns."""
    generator = np.random.default_rng(seed)
    area, floor = generator.lognormal(4, 0.5, rows), generator.integers(0, 8, rows).astype(float)
    city = generator.choice(list("abcdefgh"), rows, p=[0.5, 0.38, 0.02, 0.02, 0.02, 0.02, 0.02, 0.02])
    price = 1000 + 3 * area + 80 * (floor > 3) + 50 * (city == "a") + generator.normal(0, 5, rows)
    floor[::9] = np.nan
    frame = pd.DataFrame({"area": area, "floor": floor, "city": city, "price": price})
    frame.to_csv(path, index=False)
    return frame


def search(name, *overrides):
    assert main(["search", *QUIET, f"output_dir={name}", *overrides]) == 0
    return result_of(name)


def leaderboard(name):
    with Path(name, "leaderboard.csv").open() as file:
        return list(csv.DictReader(file))


def trials_of(name):
    return State.load(Checkpoints(Path(name), 2).latest(print)).trials


def plain_loop(make, optimizer_for, data, seed, epochs, of, clip):
    torch.manual_seed(seed)
    model = make()
    optimizer = optimizer_for(model.parameters())
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, of)
    x, y = data.train.tensors
    for epoch in range(epochs):
        for rows in torch.from_numpy(np.random.default_rng([seed, epoch]).permutation(len(x))).split(16):
            optimizer.zero_grad()
            F.cross_entropy(model(x[rows]), y[rows]).backward()
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
        schedule.step()
    return model


def mlp(options):
    width = options["model.hidden"]
    return nn.Sequential(nn.Linear(4, width), nn.ReLU(), nn.Linear(width, 3))


CASES = {
    "built-in, with diverging rivals": (
        [*POINTS, "optimizer=sgd", "optimizer.lr=0.01,0.1,1e30", "optimizer.momentum=0,0.9", "model.hidden=8,12"],
        mlp,
        lambda p, o: torch.optim.SGD(p, o["optimizer.lr"], o["optimizer.momentum"]),
    ),
    "seeds, clipped": (
        [*POINTS, RATES, "optimizer.weight_decay=0,0.1", "model.hidden=8,9", "seed=range(3,9)", "train.clip=0.3"],
        mlp,
        lambda p, o: torch.optim.Adam(p, o["optimizer.lr"], weight_decay=o["optimizer.weight_decay"]),
    ),
    "own model and options": (
        [
            *(*NET, "model.width=6,8", "model.gain=interval(0.5,2)", "seed=0,1", "optimizer.lr=0.01"),
            *("optimizer._target_=torch.optim.AdamW", "optimizer.betas=[0.5,0.9],[0.9,0.99]"),
            *("optimizer.weight_decay=0,0.5", "optimizer.amsgrad=true,false"),
        ],
        lambda o: search_own.Net(o["model.width"], o["model.gain"]),
        lambda p, o: torch.optim.AdamW(
            p, 0.01, o["optimizer.betas"], weight_decay=o["optimizer.weight_decay"], amsgrad=o["optimizer.amsgrad"]
        ),
    ),
    "an optimiser that couples its parameters": (
        [*NET, RATES, "optimizer._target_=search_own.Normalised"],
        lambda _: search_own.Net(),
        lambda p, o: search_own.Normalised(p, o["optimizer.lr"]),
    ),
    "state outside the state_dicts": (
        [*POINTS, "model._target_=search_own.Stateful", RATES, "optimizer._target_=search_own.WarmingUp"],
        lambda _: search_own.Stateful(),
        lambda p, o: search_own.WarmingUp(p, o["optimizer.lr"]),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_each_trial_has_the_weights_of_a_plain_loop(case, monkeypatch):
    monkeypatch.setattr("orchestrator.jobs.search.pack._WORTH_RECORDING", 5)
    arguments, make, optimizer_for = CASES[case]
    result = search("run", *arguments, "train.epochs=8", "search.trials=12", "search.halving=2")
    config, trials = ranges.load(arguments).config, trials_of("run")
    data, healthy = build.data(config), [trial for trial in trials if trial.status != "diverged"]
    assert {trial.epochs for trial in healthy} == {2, 4, 8}
    assert [t.number for t in trials if t not in healthy] == [t.number for t in trials if 1e30 in t.options.values()]
    assert result["recorded"] != ("model._target_=search_own.Stateful" in arguments)
    # A trial that has ended takes no further step.
    assert result["steps"] == sum(trial.epochs for trial in trials) * math.ceil(len(data.train) / 16)
    for trial in healthy:
        (fit,), options = trial.fits, trial.options
        model = plain_loop(
            lambda options=options: make(options),
            lambda parameters, options=options: optimizer_for(parameters, options),
            *(data, options.get("seed", 0), fit.best_epoch, 8, config.train.clip),
        )
        torch.testing.assert_close(fit.best_weights, dict(model.state_dict()), atol=2e-5, rtol=1e-4)
        x, y = data.validation.tensors
        assert trial.loss == pytest.approx(F.cross_entropy(model.eval()(x), y).item(), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("data", ["table", "made on demand", "augmented"])
def test_train_repeats_the_best_trial(data):
    flats()
    shared = ["model=ensemble", "train.epochs=3", "train.schedule=constant", "data.validation_fraction=0.2"]
    shared += ["train.batch_size=16", "model.hidden=[8,8]", "model.activation=silu"]
    table = [*FLATS, "model.bins=6", "data.scaling=robust", "loss=mse"]
    lazy = ["data._target_=search_own.Jittered", "data.workers=2"]
    images = ["data._target_=search_own.pictures", "data.flip=true", "data.crop=1"]
    shared += {"table": table, "made on demand": lazy, "augmented": images}[data]
    best = search("found", *shared, "optimizer.lr=0.002,0.004", "seed=4,5", "search.ensemble=1")["best"]
    assert leaderboard("found")[0]["best_epoch"] == "3"
    train("alone", *shared, "model.members=1", *(f"{key}={value}" for key, value in best["options"].items()))
    found = {name.removeprefix("folds.0."): value for name, value in weights("found").items() if name != "picks"}
    torch.testing.assert_close(found, weights("alone"), atol=1e-5, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["mse", "gaussian_nll"])
def test_the_winner_of_folds_predicts_what_was_scored(loss):
    frame, unseen = flats(), flats("unseen.csv", 40, seed=1)
    arguments = [
        *FLATS,
        "data.test_path=unseen.csv",
        "data.folds=3",
        "train.epochs=9",
        "model.hidden=16",
        f"loss={loss}",
    ]
    result = search("run", *arguments, "search.trials=9")
    assert result["score"] <= result["best"]["score"]
    assert result["validation"][result["score_name"]] == pytest.approx(result["score"], rel=1e-4)
    assert main(["predict", "run=run", "data.path=unseen.csv", "output=out.csv", "placement=local"]) == 0
    predicted = pd.read_csv("out.csv").prediction
    assert np.sqrt(((predicted - unseen.price) ** 2).mean()) == pytest.approx(result["test"]["rmse"], rel=1e-4)
    run = orc.load("run")
    np.testing.assert_allclose(run.predict(unseen).prediction, predicted, rtol=1e-5)

    # Each fold's part of the stored model gives, for the rows it did not train on, what the trial was ranked by.
    _, folds = preparation.prepared(ranges.load(["resume=run"]))
    assert len({fold.facts.center for fold in folds}) == 3
    errors = []
    for ensemble, fold in zip(run.model.folds, folds):
        x, y = fold.validation.tensors
        errors.append((ensemble[0].eval()(x)[:, 0] - y) * fold.facts.scale)
    assert sum(map(len, errors)) == len(frame)
    assert torch.cat(errors).square().mean().sqrt().item() == pytest.approx(result["best"]["validation"]["rmse"], 1e-4)

    assert main(["search", "resume=run", "search.ensemble=1"]) == 0
    assert result_of("run")["test"] == pytest.approx(result["best"]["test"], rel=1e-5)


def test_test_rows_decide_nothing():
    flats()
    scores = []
    for seed in (1, 2):
        flats("test.csv", 30, seed)
        arguments = ["data.test_path=test.csv", "data.folds=2", "train.epochs=3", "search.trials=6", "model.hidden=8"]
        scores.append(search(f"run{seed}", *FLATS, *arguments)["test"])
    assert scores[0] != scores[1]
    assert leaderboard("run1") == leaderboard("run2")
    torch.testing.assert_close(weights("run1"), weights("run2"), atol=0, rtol=0)


RESUMED = [
    *FLATS,
    "train.batch_size=8",
    "data.folds=2",
    "train.epochs=6",
    "model.dropout=0.1,0.2",
    "model.hidden=8",
    "model.bins=4",
]
RESUMED += ["optimizer.lr=tag(log,interval(1e-3,1e3))", "search.trials=12", "search.wave=6", "search.sampler=tpe"]


@pytest.mark.slow
def test_an_interrupted_search_resumes_to_the_same_leaderboard(monkeypatch, capsys):
    flats()
    whole = search("whole", *RESUMED, "train.capture=true")
    assert whole["recorded"]
    monkeypatch.setattr(pack, "SLICE_SECONDS", 0)
    take, taken = Halving.take, []

    def take_then_signal(self, *arguments):
        take(self, *arguments)
        taken.append(1)
        if len(taken) % 5 == 0:
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(Halving, "take", take_then_signal)
    codes = [main(["search", *QUIET, "output_dir=cut", *RESUMED])]
    assert "resume=" in capsys.readouterr().err
    while codes[-1] and len(codes) < 20:
        codes.append(main(["search", "resume=cut", *RESUMED] if len(codes) % 2 else ["train", "resume=cut"]))
    assert codes[:3] == [143] * 3 and codes[-1] == 0
    assert leaderboard("cut") == leaderboard("whole")
    assert result_of("cut")["test"] == whole["test"]
    torch.testing.assert_close(weights("cut"), weights("whole"), atol=0, rtol=0)
    for change in ("train.epochs=7", "search.trials=13", "model.dropout=0.1,0.3"):
        assert change.partition("=")[0] in refusal(capsys, "search", "resume=cut", change)


STALLING = """
import sys, time
from orchestrator.cli.main import main
from orchestrator.jobs.search import halving, progress

def start_wave(self, start=halving.Halving.start_wave):
    if len(self.state.trials) == 12:
        print("third wave", flush=True)
        time.sleep(300)
    return start(self)

halving.Halving.start_wave = start_wave
progress.SearchProgress._save_if_due = progress.SearchProgress._save
main(sys.argv[1:])
"""


@pytest.mark.slow
def test_a_killed_search_resumes_with_its_children_in_mlflow_and_its_pictures(child_env):
    from mlflow import MlflowClient

    flats()
    arguments = [*RESUMED, "search.trials=18", "tracking.model=false"]
    search("whole", *arguments)
    python = script("search")[0]
    with started(
        [python, "-c", STALLING, "search", "placement=local", "output_dir=cut", *arguments], child_env
    ) as first:
        until(lambda: "third wave" in first.output)
    assert len(leaderboard("cut")) == 12
    with started(script("search", "resume=cut"), child_env) as second:
        assert "Continuing from the checkpoint" in second.wait()
    assert leaderboard("cut") == leaderboard("whole")
    assert Path("cut/search.png").read_bytes().startswith(b"\x89PNG")

    result, client = result_of("cut"), MlflowClient(f"sqlite:///{Path('mlflow.db').resolve()}")
    assert client.get_run(result["mlflow_run_id"]).info.status == "FINISHED"
    children = client.search_runs(
        [result["mlflow_experiment_id"]], f"tags.mlflow.parentRunId='{result['mlflow_run_id']}'"
    )
    assert sorted(child.info.run_name for child in children) == sorted(f"trial {n}" for n in range(18))
    (best,) = (child for child in children if child.info.run_name == f"trial {result['best']['trial']}")
    assert best.data.metrics["validation/rmse"] == pytest.approx(result["best"]["score"])
    assert float(best.data.params["optimizer.lr"]) == result["best"]["options"]["optimizer.lr"]


def test_workers_find_the_same_and_survive_the_loss_of_one(ray_session, monkeypatch, capsys):
    flats()
    arguments = [*FLATS, "data.folds=2", RATES, "model.hidden=8", "train.epochs=6", "search.trials=9"]
    search("here", *arguments)
    submit, used = Pool.submit, []

    class Fatal:
        def __reduce__(self):
            return os._exit, (1,)

    def submit_and_lose_one(self, key, label, pack):
        used.append(key)
        submit(self, key, label, Fatal() if len(used) == 3 else pack)

    monkeypatch.setattr(Pool, "submit", submit_and_lose_one)
    result = search("there", *arguments, "placement=cpu_workers", "placement.workers=2")
    assert "died. Starting it again (1 of 3)" in capsys.readouterr().out
    assert result["workers"] == 2
    for here, there in zip(trials_of("here"), trials_of("there"), strict=True):
        assert (here.status, here.best_epochs) == (there.status, there.best_epochs)
        torch.testing.assert_close([fit.best_weights for fit in here.fits], [fit.best_weights for fit in there.fits])


@pytest.mark.slow
def test_waves_fit_memory_and_few_trials_keep_their_weights(monkeypatch):
    monkeypatch.setattr(command.hardware, "granted_memory", lambda: 8 * 30_000)
    sizes, start = [], Halving.start_wave
    monkeypatch.setattr(Halving, "start_wave", lambda self: start(self) and not sizes.append(len(self.state.running())))
    search("run", *POINTS, RATES, "model.hidden=8", "train.epochs=2", "search.trials=100")
    assert sum(sizes) == 100 and 10 < max(sizes) < 25
    holding = {trial.number for trial in trials_of("run") if trial.fits}
    assert holding == {int(row["trial"]) for row in leaderboard("run")[:CANDIDATES]}


def test_a_trial_that_cannot_be_built_is_listed_and_patience_ends_others(capsys):
    search(
        "run", *NET, "model.groups=2,3", "optimizer.lr=0.3", "train.patience=1", "train.epochs=40", "search.halving=1"
    )
    good, bad = leaderboard("run")
    assert (good["status"], int(good["epochs"])) == ("finished", int(good["best_epoch"]) + 1)
    assert (bad["status"], bad["error"]) == ("failed", "ValueError: groups must divide width")
    assert "model.groups=3" in capsys.readouterr().out


def test_a_terminal_shows_the_leaderboard_while_trials_train_and_text_stays_text(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.setattr("orchestrator.jobs.search.leaderboard._REDRAW_SECONDS", 0)
    search("run", *NET, "model.bins='=1+1','[/bold]'", "train.epochs=2", "search.halving=2")
    shown = capsys.readouterr().out
    assert "1 are training to epoch 2 of 2" in shown and re.search(r"running +1 +(=1\+1|\[/bold\])", shown)
    assert {row["model.bins"] for row in leaderboard("run")} == {"'=1+1", "[/bold]"}


def test_a_metric_of_ones_own_ranks_the_trials():
    search(
        "run", *NET, "optimizer.lr=[1e-5,0.03]", "train.epochs=3", "metric._target_=search_own.hits", "metric.mode=max"
    )
    first, second = leaderboard("run")
    assert float(first["validation_hits"]) == pytest.approx(float(first["validation_accuracy"]))
    assert float(first["validation_hits"]) > float(second["validation_hits"])


@pytest.mark.parametrize(
    "argument",
    [
        "optimizer.lr=interval(0.1,0.001)",
        "optimizer.lr=interval(0.1)",
        "optimizer.lr=tag(log,interval(0,1))",
        "optimizer.lr=tag(lg,interval(0.1,1))",
        "optimizer.lr=tag(log,interval(1e-4,0.1)",
        "optimizer.lr=interval(-1,1)",
        "optimizer.lr=interval(0,inf)",
        "optimizer.lr=0.1,fast",
        "optimizer.lr=0.1,",
        "optimizer.lr=",
        "optimizer.lr=choice()",
        "optimizer.lr=range(0,1,1e-12)",
        "optimizer.lr=1e-4..0.1",
        "model.dropout=0,1.5",
        "model.hidden=[8],[0]",
        "model.hidden=[8],[]",
        "model.activation=interval(0,1)",
        "seed=range(5,5)",
        "seed=range(0,9,0)",
        "seed=0.5,1",
        "seed=glob(*)",
        "train.batch_size=16,32",
        "data.test_fraction=interval(0.1,0.3)",
        "model.members=1,2",
        "optimizer=adam,sgd",
        "search.trials=4,8",
    ],
)
def test_a_bad_range_is_refused_with_its_key_and_an_example_that_works(argument, capsys):
    message = refusal(capsys, "search", argument)
    assert argument.partition("=")[0] in message
    assert ranges.load([re.findall(r"'([\w.]+=[^']+)'", message)[-1]]).space
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([*NET, "model.width=interval(4,9)"], "range(16,65)"),
        ([*NET, "model.depth=1,2"], "depth"),
        ([*NET, "model.width=8..16"], "'model.width=range(16,65)'"),
        ([*NET, "model.width="], "'model.width=range(16,65)'"),
        ([*NET, "model.width=8,16", "model.gain=${model.width}"], "model.gain refers to model.width"),
        ([*POINTS, RATES, "optimizer.weight_decay=${optimizer.lr}"], "weight_decay refers to optimizer.lr"),
        ([*NET, "optimizer._target_=torch.optim.LBFGS"], "closure"),
        ([*POINTS, "model._target_=search_own.Fragile", "model.gain=9"], "edits its input"),
        (["data.path=a.csv,b.csv", "data.target=y"], "data.path cannot vary"),
        ([*POINTS, "model.bins=0,4"], "no table"),
        ([*POINTS, "data.repeats=2"], "data.repeats"),
        ([*POINTS, "train.compile=true"], "train.compile"),
        ([*POINTS, "search.trials=0"], "search.trials"),
        ([*POINTS, "search.trails=9"], "'trials'"),
        ([*POINTS, "data.validation_fraction=0", "data.folds=1"], "validation rows"),
    ],
)
def test_what_cannot_be_searched_leaves_no_folder(arguments, words, capsys):
    assert words in refusal(capsys, "search", *arguments)
    assert not Path("runs").exists()


def test_an_interpolation_of_a_fixed_key_is_searched_with():
    request = ranges.load([*NET, "model.width=8,16", RATES, "model.groups=2", "model.gain=${model.groups}"])
    assert request.config.targets["model"]["gain"] == 2


def test_data_that_shuffles_itself_keeps_its_test_rows_out_of_every_fold():
    _, folds = preparation.prepared(ranges.load(["data._target_=search_own.shuffled", "data.folds=3", RATES]))
    tested = set(folds[0].test.tensors[0][:, 0].tolist())
    assert tested and all(tested.isdisjoint(fold.train.tensors[0][:, 0].tolist()) for fold in folds)


def test_a_trial_that_raises_later_fails_alone(capsys):
    fragile = [*POINTS, "model._target_=search_own.Fragile", "train.epochs=2", "search.halving=1"]
    search("run", *fragile, "model.gain=1,2,3,4,5")
    ends = {row["model.gain"]: (row["status"], row["error"]) for row in leaderboard("run")}
    assert ends == dict.fromkeys("1345", ("finished", "")) | {"2": ("failed", "ValueError: not in eval mode")}
    assert "not in eval mode" in refusal(capsys, "search", *QUIET, *fragile, "model.gain=2", "seed=0,1")


def test_a_metric_that_is_nan_at_first_ends_no_trial(capsys):
    arguments = [*NET, "metric._target_=search_own.hits_when_sure", "metric.mode=max", "search.halving=1"]
    search("run", *arguments, "model.gain=0.1", "optimizer.lr=1e-6,0.05", "train.epochs=20")
    rows = [(row["optimizer.lr"], row["status"], bool(row["validation_hits_when_sure"])) for row in leaderboard("run")]
    assert rows == [("0.05", "finished", True), ("1e-06", "finished", False)]
    message = refusal(capsys, "search", *QUIET, *arguments, "model.gain=0.1,0.2", "optimizer.lr=1e-6", "train.epochs=2")
    assert "hits_when_sure is not a number" in message


def test_unsaved_state_is_warned_of(capsys):
    search("run", *POINTS, "model._target_=search_own.Stateful", "seed=0,1", "train.epochs=1")
    assert re.findall(r"changes `(\w+)` as it trains", capsys.readouterr().out) == ["calls", "mean"]


def test_a_search_in_which_all_diverge_says_so(capsys):
    arguments = [*QUIET, *POINTS, "optimizer=sgd", "optimizer.lr=1e30,1e31", "output_dir=run"]
    assert "Every trial diverged" in refusal(capsys, "search", *arguments)
    assert [row["status"] for row in leaderboard("run")] == ["diverged"] * 2


@pytest.mark.parametrize("sampler", ["random", "tpe"])
def test_samples_stay_in_their_ranges_and_never_repeat(sampler):
    request = ranges.load(
        ["seed=range(2,7)", "model.hidden=[4],[4,4],5", "search.trials=14", f"search.sampler={sampler}"]
    )
    trials = []
    for _ in range(2):
        drawn = sampling.proposals(request, list(trials))
        trials += [Trial(len(trials) + n, next(drawn), loss=n) for n in range(7)]
    found = {json.dumps(list(trial.options.values())) for trial in trials}
    assert len(found) == 14
    assert found < {json.dumps([hidden, seed]) for hidden in ([4], [4, 4], 5) for seed in range(2, 7)}


def test_rungs():
    assert SearchConfig().rungs(27) == [3, 9, 27]
    assert SearchConfig(min_epochs=1).rungs(20) == [1, 3, 9, 20]
    assert SearchConfig().rungs(1) == [1]
    assert SearchConfig(halving=1).rungs(20) == [20]


def test_the_greedy_ensemble_weights_errors_that_cancel():
    target, error = torch.randn(50), torch.randn(50, 1)
    outputs = [target.unsqueeze(1) + scale * error for scale in (1, 1.5, -2)]
    scorer = Scorer(Objective("mse", DatasetInfo("regression", 1, [1])))
    picks, loss = scorer.greedy(outputs, target, 10)
    assert sorted(picks) == [0, 0, 2] and loss < 1e-10


def test_rescaling_keeps_a_prediction_in_the_targets_units():
    own, common = (DatasetInfo("regression", 1, [1], center=c, scale=s) for c, s in ((3.0, 2.0), (-1.0, 0.5)))
    output = 3 * torch.randn(1, 20, 2, dtype=torch.float64)
    before = Objective("gaussian_nll", own).predict(output, 1)
    after = Objective("gaussian_nll", common).predict(rescaled_output(output, "gaussian_nll", own, common), 1)
    torch.testing.assert_close((after.mean, after.noise), (before.mean, before.noise), atol=1e-5, rtol=1e-6)


def test_the_embedding_resolves_the_rare_values_of_a_mostly_constant_column():
    rare = torch.cat([torch.zeros(900), torch.arange(1.0, 101)])
    x = torch.stack([rare, (rare > 0).float(), torch.ones(1000), rare % 3], 1)
    embedding = PiecewiseLinear(learn_knots(x), 8)
    assert embedding.columns.tolist() == [0] * 8 + [3] * 2
    assert (embedding.starts[:8] > 0).sum() == 7
    ramps = embedding(x)[:, 4:12]
    assert torch.equal(embedding(x)[:, :4], x) and (ramps.diff(dim=0) >= 0).all() and len(ramps.unique(dim=0)) == 101
    assert torch.equal(embedding(x[-1:] * 1e30)[:, 4:12], ramps[-1:])


@pytest.mark.parametrize("model", ["branches", "ensemble"])
def test_dropout_acts_in_training_alone(model):
    made = build.model(ranges.load([f"model={model}", "model.dropout=0.5"]).config, DatasetInfo("regression", 1, [4]))
    x = torch.randn(8, 4)
    assert not torch.equal(made(x), made(x))
    assert torch.equal(made.eval()(x), made(x))
