"""A user's own images, Dataset and metric, from training to prediction."""

import json
import multiprocessing
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pictures
import pytest
import torch
import torch.nn.functional as F
import users_own
from commands import OWN, ROOT, refusal, result_of, train, weights
from PIL import Image
from torch.testing import assert_close

from orchestrator.cli.main import main
from orchestrator.data import class_folders, pixels, rows
from orchestrator.data.augment import Augment
from orchestrator.data.config import DataConfig
from orchestrator.errors import InputError
from orchestrator.jobs.runs import tensor_files
from orchestrator.jobs.serving.load import load
from orchestrator.jobs.training import progress

TABLE = ROOT / "tests/fixtures/table.csv"
PRICES = ["model=ensemble", "data=table", f"data.path={TABLE}", "data.target=price", "train.epochs=3"]
IMAGES = ["data=images", "model=ensemble", "model.members=2", "train.batch_size=8", "optimizer.lr=0.01"]


@pytest.mark.slow
def test_an_untidy_folder_trains_and_predicts_a_csv(work, capsys):
    pictures.untidy_folder("photos")
    result = train("run", *IMAGES, "data.path=photos", "train.epochs=4", "data.flip=true", "data.crop=1")
    output = capsys.readouterr().out
    assert "2 classes; images: 43 train, 11 test; colour, 12 x 12" in output and "2 files, such as" in output
    assert result["test"]["accuracy"] == 1 and weights("run")["0.0.weight"].shape == (16, 3, 3, 3)
    assert main(["predict", "run=run", "data.path=photos", "output=out.csv"]) == 0
    written = pd.read_csv("out.csv")
    assert list(written) == ["file", "prediction", "probability_across", "probability_down"] and len(written) == 54
    assert list(written.prediction) == [file.split("/")[0] for file in written.file]
    pd.testing.assert_frame_equal(load("run").predict("photos"), written, check_dtype=False, atol=1e-5)
    assert main(["predict", "run=run", "data.path=photos/down", "output=out.csv"]) == 0
    assert "\n'=alpha.PNG,down" in Path("out.csv").read_text()


def test_every_kind_of_file_gives_the_same_pixels(work):
    pictures.untidy_folder("photos")
    clean = pixels.read(Path("photos/down/print.tiff"), (1, 12, 12), on_white=True)
    for name in ("palette.gif", "=alpha.PNG", "deep.png", "drawing.png"):
        assert_close(pixels.read(Path("photos/down", name), (1, 12, 12), on_white=True), clean, atol=1.1 / 255, rtol=0)


def test_folders_for_the_splits_and_images_that_do_not_fit_in_memory(work, monkeypatch):
    for name, count in (("Train", 6), ("val", 3), ("test", 2)):
        pictures.tidy_folder(f"photos/{name}", count)
    Path("photos/test/down").rename("photos/test/DOWN")
    held = class_folders.load(DataConfig("images", "photos", image_size=[8, 6]), 0)
    assert [len(held.train), len(held.validation), len(held.test)] == [12, 6, 4]
    assert (held.facts.shape, held.facts.classes) == ([1, 8, 6], ["across", "down"])
    monkeypatch.setattr(class_folders, "_MEMORY_SHARE", 0)
    streamed = class_folders.load(DataConfig("images", "photos", image_size=[8, 6]), 0)
    assert streamed.train.tensors is None
    assert_close(streamed.train.take(torch.arange(12)), list(held.train.tensors), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("spoil", "options", "message"),
    [
        (lambda: Path("p/down/01.png").write_bytes(b"cut"), [], "p/down/01.png"),
        (lambda: shutil.rmtree("p/down"), [], "from 2 to 10000 class folders"),
        (lambda: None, ["data.path=p/down"], "no folder with images"),
        (lambda: None, ["data.path=nowhere"], "Cannot read nowhere"),
        (lambda: shutil.copytree("p/down", "t/dawn"), ["data.test_path=t"], "Did you mean 'down'"),
        (lambda: None, ["model=routed"], "Use model=ensemble"),
        (lambda: None, ["data.crop=12"], "lower data.crop"),
    ],
)
def test_bad_folders_are_refused(work, capsys, spoil, options, message):
    pictures.tidy_folder("p", 3)
    spoil()
    assert message in refusal(capsys, "train", "data=images", "data.path=p", *options)
    assert not Path("runs").exists()


def test_flips_and_crops_are_those_of_padding_and_slicing():
    augment, images = Augment(flip=True, crop=2), torch.randn(200, 2, 5, 7)
    moves = augment.draw(200, seed=3)
    assert [sorted(set(column.tolist())) for column in moves.t()] == [[-2, -1, 0, 1, 2]] * 2 + [[0, 1]]
    for image, made, (down, right, mirrored) in zip(images, augment.apply(images, moves), moves.tolist()):
        padded = F.pad(image.flip(2) if mirrored else image, (2, 2, 2, 2), mode="replicate")
        assert torch.equal(made, padded[:, 2 - down : 7 - down, 2 - right : 9 - right])


@pytest.mark.slow
def test_prediction_goes_through_the_users_preprocessing_or_is_refused(work, capsys):
    pictures.tidy_folder("photos")
    pictures.tidy_folder("new", 10, seed=5)
    job = ["data._target_=users_own.Photos", "data.root=photos", "model=ensemble", "optimizer.lr=0.01"]
    assert train("run", *job, "train.epochs=8")["test"]["accuracy"] == 1
    assert "predict.preprocess=" in refusal(capsys, "predict", "run=run", "data.path=new", "output=p.csv")
    files = sorted(Path("new").glob("*/*.png"))
    np.save("raw.npy", np.stack([np.array(Image.open(file).resize((8, 8)), np.float32)[None] for file in files]))
    assert "seem to lack its preprocessing" in refusal(
        capsys, "predict", "run=run", "data.path=raw.npy", "output=p.npy"
    )

    run, dataset = load("run"), users_own.Photos("new")
    inputs = torch.stack([x for x, _ in dataset])
    expected = run.model(inputs).softmax(-1).mean(0).detach().numpy()
    np.save("prepared.npy", inputs.numpy())
    for source in (
        ["data.path=new", "predict.preprocess=users_own.prepare"],
        ["data._target_=users_own.Photos", "data.root=new"],
        ["data.path=prepared.npy"],
    ):
        assert main(["predict", "run=run", "output=p.npy", *source]) == 0
        assert_close(np.load("p.npy"), expected)
    assert "taken as they are" in capsys.readouterr().out
    assert_close(run.predict(dataset), expected)
    assert list(run.predict(files, preprocess=users_own.prepare).prediction) == [file.parent.name for file in files]
    with pytest.raises(InputError, match="preprocess="):
        run.predict(files)


@pytest.mark.slow
def test_loader_processes_change_no_bit_and_slow_loading_is_named(work, capsys, monkeypatch):
    monkeypatch.setattr(progress, "_LOADING_SECONDS", 0.1)
    job = ["model._target_=users_own.Net", "model.dropout=0.2", "data._target_=users_own.Waiting", "data.seconds=0.002"]
    job += ["train.batch_size=16", "train.epochs=4", "train.checkpoint_every=7"]
    train("alone", *job)
    assert "Loading the data is the limit" in capsys.readouterr().out and len(list(work.glob("read-by-*"))) == 1
    train("helped", *job, "data.workers=3")
    assert len(list(work.glob("read-by-*"))) > 3 and not multiprocessing.active_children()
    assert_close(weights("helped"), weights("alone"), rtol=0, atol=0)
    for path in sorted(Path("helped/checkpoints").iterdir())[1:]:
        path.unlink()
    assert main(["train", "resume=helped", "data.workers=2"]) == 0
    assert_close(weights("helped"), weights("alone"), rtol=0, atol=0)


@pytest.mark.slow
def test_three_splits_and_a_metric_to_stop_by(work, capsys):
    job = ["model._target_=users_own.Net", "data._target_=users_own.three_splits", "train.batch_size=16"]
    job += ["optimizer.lr=0.05", "train.patience=2", "train.epochs=40"]
    high, low = (train(name, *job, f"metric._target_=users_own.{name}") for name in ("hits", "errors"))
    assert [high["selected_by"]["mode"], low["selected_by"]["mode"]] == ["max", "min"]
    assert_close(weights("hits"), weights("errors"), rtol=0, atol=0)
    events = [json.loads(line)["values"] for line in Path("hits/metrics.jsonl").read_text().splitlines()]
    curve = [values["validation/hits"] for values in events if "validation/hits" in values]
    assert len(curve) == curve.index(max(curve)) + 3 and high["validation"]["hits"] == max(curve)
    assert low["test"]["errors"] == round(20 * (1 - low["test"]["accuracy"]))
    assert "metric.mode=max" in refusal(capsys, "train", *job, "metric._target_=users_own.constant")
    assert "its own validation rows" in refusal(capsys, "train", *job, "data.validation_fraction=0.1")


def test_a_metric_on_a_table_is_in_the_targets_units(work):
    result = train("run", *PRICES, f"data.test_path={TABLE}", "metric._target_=users_own.mae")
    predicted = load("run").predict(pd.read_csv(TABLE))
    assert result["test"]["mae"] == pytest.approx((predicted.prediction - predicted.price).abs().mean(), rel=1e-4)


@pytest.mark.parametrize("seed", range(5))
def test_folds_are_disjoint_stratified_and_share_their_test_rows(seed):
    generator = np.random.default_rng(seed)
    count, folds = generator.integers(30, 200), int(generator.integers(2, 7))
    classes, config = generator.choice(3, count, p=[0.7, 0.2, 0.1]), DataConfig(folds=folds, split_seed=seed)
    splits = [rows.split(count, config, fold, True, classes) for fold in range(folds)]
    for parts in splits:
        assert sorted(np.concatenate(parts)) == list(range(count)) and np.array_equal(parts[2], splits[0][2])
    assert sorted(np.concatenate([splits[0][2], *(parts[1] for parts in splits)])) == list(range(count))
    assert np.ptp([np.bincount(classes[parts[1]], minlength=3) for parts in splits], axis=0).max() <= 1


@pytest.mark.slow
def test_folds_rank_the_members_and_predict_together(work, capsys):
    result = train("run", *PRICES, "data.folds=3", "optimizer.lr=[1e-6,0.02,1e6]", "train.patience=5")
    folds = [result_of(f"run/fold-{n}") for n in range(3)]
    assert result["validation"]["rmse"] == pytest.approx(np.mean([fold["validation"]["rmse"] for fold in folds]))
    assert [member["options"] for member in result["members"]] == [{"lr": lr} for lr in (1e-6, 0.02, 1e6)]
    table = capsys.readouterr().out.split("Members by validation loss:")[1].splitlines()
    assert [line.split()[0] for line in table[2:5]] == ["1", "0", "2"] and "diverged" in table[4]
    assert result["best_member"] == 1
    assert len({json.loads(Path(f"run/fold-{n}/run.json").read_text())["facts"]["center"] for n in range(3)}) == 3
    each = [load(f"run/fold-{n}").predict(TABLE).prediction for n in range(3)]
    assert np.allclose(load("run").predict(TABLE).prediction, np.mean(each, 0))
    assert main(["train", "resume=run"]) == 0 and result_of("run") == result


def test_a_target_keeps_an_argument_that_has_the_name_of_one_of_our_options(work):
    job = ["model._target_=users_own.Net", "data._target_=users_own.with_own_folds", "data.folds=5", "train.epochs=1"]
    assert "folds" not in train("run", *job)
    assert json.loads(Path("run/run.json").read_text())["identity"]["train data"].startswith("40 rows")
    assert main(["train", "resume=run", "train.epochs=2"]) == 0


@pytest.mark.parametrize(("given", "decay"), [([], 0.01), (["optimizer.weight_decay=0"], 0)])
def test_an_optimiser_of_ones_own_gets_a_zero(work, given, decay):
    train("run", *OWN, "train.epochs=1", "optimizer._target_=torch.optim.AdamW", *given)
    assert main(["train", "resume=run", "train.epochs=2"]) == 0
    assert tensor_files.load(max(Path("run/checkpoints").iterdir()))["groups"][0]["weight_decay"] == decay


def test_load_opens_a_released_run_and_leaves_the_caller_alone():
    fixtures, before = ROOT / "tests/fixtures", torch.get_rng_state()
    run, frame = load(fixtures / "run-format-1"), pd.read_csv(TABLE).iloc[::-1]
    assert torch.equal(before, torch.get_rng_state()) and not run.model.training
    expected = pd.read_csv(fixtures / "predictions-format-1.csv").iloc[::-1]
    pd.testing.assert_frame_equal(run.predict(frame), expected, rtol=1e-4, check_dtype=False)
    pd.testing.assert_frame_equal(frame, pd.read_csv(TABLE).iloc[::-1])


@pytest.mark.parametrize(
    ("model", "dtype"),
    [
        (["model=ensemble"], "float32"),
        (["model._target_=users_own.linear"], "float32"),
        (["model._target_=users_own.linear", "model.double=true"], "float64"),
    ],
)
def test_rows_in_float64_reach_the_model_in_its_own_type(work, model, dtype):
    np.save("rows.npy", x := np.random.default_rng(0).normal(size=(200, 3)))
    train("run", *model, "data._target_=users_own.FromNumpy", "optimizer.lr=0.05")
    assert json.loads(Path("run/run.json").read_text())["inputs"][0]["dtype"] == dtype
    assert np.abs(load("run").predict(users_own.FromNumpy())[:, 0] - x.sum(1)).mean() < 0.3


@pytest.mark.parametrize("part", [0, 2])
def test_resuming_compares_every_row_of_a_dataset(work, capsys, part):
    np.save("rows.npy", x := np.random.default_rng(0).normal(size=(200, 3)).astype(np.float32))
    train("run", "model=ensemble", "data._target_=users_own.FromNumpy", "train.epochs=1")
    x[rows.split(200, DataConfig(), 0, True)[part][-1]] += 1
    np.save("rows.npy", x)
    assert "every row: was" in refusal(capsys, "train", "resume=run", "train.epochs=2")
    record = json.loads(Path("run/run.json").read_text())
    record["identity"] = {key: value for key, value in record["identity"].items() if "every row" not in key}
    Path("run/run.json").write_text(json.dumps(record))
    assert main(["train", "resume=run", "train.epochs=2"]) == 0, "a stored run without that digest still resumes"
