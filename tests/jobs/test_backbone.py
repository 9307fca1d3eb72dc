"""`model.backbone`: heads on a frozen image model."""

import shutil
from pathlib import Path

import hub
import numpy as np
import pandas as pd
import pictures
import pytest
import torch
from commands import refusal, result_of, train
from PIL import Image
from torch.testing import assert_close

import orchestrator as orc
from orchestrator.cli import compose
from orchestrator.cli.main import main
from orchestrator.jobs import build
from orchestrator.jobs.search.members import Winner

pytestmark = pytest.mark.slow
HEADS = ["model.backbone=vit", "data.path=photos", "train.epochs=30", "optimizer.lr=0.01"]


@pytest.fixture
def photos(work, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(work / "cache"))
    monkeypatch.setattr("orchestrator.kernels.native.cache_folder", lambda: Path.home() / ".cache/orchestrator")
    pictures.tiny_backbone("vit", "vit")
    pictures.untidy_folder("photos")
    return sorted(Path("photos").glob("[ad]*/0[0-3].png"))


def probabilities(frame):
    return frame.filter(like="probability_").to_numpy()


def test_a_run_predicts_loads_and_serves_without_the_backbones_folder(photos, capsys):
    assert main(["train", *HEADS, "placement=local", "output_dir=run"]) == 0
    assert result_of("run")["test"]["accuracy"] > 0.9 and " 0 from the cache" in capsys.readouterr().out
    shutil.move("vit", "elsewhere")
    expected = orc.load("run").predict(photos)
    assert list(expected["prediction"]) == [file.parent.name for file in photos]
    assert main(["predict", "run=run", "data.path=photos", "output=out.csv", "placement=local"]) == 0
    written = pd.read_csv("out.csv").set_index("file").loc[[str(file.relative_to("photos")) for file in photos]]
    assert_close(probabilities(written), probabilities(expected), rtol=0, atol=1e-5, check_dtype=False)
    arrays = np.stack([np.asarray(Image.open(file))[..., None] for file in photos])
    assert_close(orc.load("run").predict(arrays), probabilities(expected), rtol=0, atol=1e-5)

    assert main(["train", "resume=run", "train.epochs=31"]) == 0
    assert "; 0 computed" in capsys.readouterr().out
    expected, served = orc.load("run").predict(photos), pictures.logged_model("run")
    shutil.rmtree("run")
    found = served.predict(pd.DataFrame({"image": [file.read_bytes() for file in photos]}))
    assert_close(probabilities(found), probabilities(expected), rtol=0, atol=1e-5)


def test_features_are_computed_again_only_for_what_has_changed(photos, capsys):
    train("first", *HEADS)
    Image.new("RGB", (30, 20), "red").save(photos[0])
    capsys.readouterr()
    assert (
        main(["search", *HEADS[:2], "search.trials=3", "train.epochs=9", "tracking.enabled=false", "output_dir=s"]) == 0
    )
    assert len(orc.load("s").predict(photos)) == len(photos)
    Image.new("RGB", (30, 20), "blue").save(photos[0])
    train("second", *HEADS)
    assert "; 1 computed" in capsys.readouterr().out
    assert "data: was" in refusal(capsys, "train", "resume=first", "train.epochs=31")
    pictures.tiny_backbone("vit", "vit")
    train("third", *HEADS)
    assert " 0 from the cache" in capsys.readouterr().out


@pytest.mark.parametrize("model", [HEADS, [*HEADS[1:], "data=images", "train.epochs=2"]])
def test_routed_members_take_their_labels_from_folders(photos, capsys, model):
    assert "has none" in refusal(capsys, "train", *model, "model=routed")
    shutil.rmtree("photos")
    for seed, label in enumerate(("day", "night")):
        pictures.tidy_folder(label, seed=seed)
        for name in ("across", "down"):  # at night the classes are the other way round
            Path("photos", name).mkdir(parents=True, exist_ok=True)
            Path(label, name if label == "day" else {"across": "down", "down": "across"}[name]).rename(
                f"photos/{name}/{label}"
            )
    assert main(["train", *model, "model=routed", "placement=local", "output_dir=run"]) == 0
    files, run = sorted(Path("photos").glob("*/*/00.png")), orc.load("run")
    expected, labels = run.predict(files), [file.parent.name for file in files]
    if model is HEADS:
        assert list(expected["prediction"]) == [file.parts[1] for file in files]
    frame = pd.DataFrame({"image": [file.read_bytes() for file in files], "label": labels})
    for found in (run.predict((list(frame["image"]), labels)), pictures.logged_model("run").predict(frame)):
        assert_close(probabilities(found), probabilities(expected))
    with pytest.raises(orc.OrchestratorError, match="label 'dusk'"):
        run.predict((files[:1], ["dusk"]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["model=branches"], "model=ensemble or routed"),
        (["data.flip=true"], "once for each image"),
        (["data=table"], "folder of images"),
        (["data.image_size=12"], "data.image_size"),
        (["model.backbone=./photos"], "Could not load"),
    ],
)
def test_what_cannot_work_is_refused(photos, capsys, options, message):
    assert message in refusal(capsys, "train", *HEADS, *options, "output_dir=run") and not Path("run").exists()


def test_a_real_backbone_gives_transformers_own_features(work):
    from transformers import AutoImageProcessor, AutoModel

    name = hub.downloaded(hub.DINOV2)
    (photo := pictures.stripes(True, np.random.default_rng(0), (300, 180)).convert("RGB")).save("photo.png")
    options = [f"predict.pretrained={name}", "data.path=photo.png", "output=out.npy", "predict.backend=eager"]
    assert main(["predict", *options]) == 0
    with torch.no_grad():
        theirs = AutoModel.from_pretrained(name)(**AutoImageProcessor.from_pretrained(name)(photo, return_tensors="pt"))
    assert_close(np.load("out.npy"), theirs.pooler_output.numpy(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("job", ["train model.members=2", "search search.trials=2"])
def test_folds_share_one_backbone_in_the_exported_file(photos, job):
    onnx = pytest.importorskip("onnx")
    model, _ = pictures.tiny_backbone("vit", "vit")
    model.config.intermediate_size = 999  # the exporter merges equal weights by itself only if they are small
    type(model)(model.config).save_pretrained("vit")
    options = ["train.epochs=1", "data.folds=3", "placement=local", "tracking.enabled=false", "output_dir=run"]
    assert main([*job.split(), *HEADS, *options]) == 0
    assert main(["export", "run=run", "output=model.onnx"]) == 0
    assert sum(sorted(weight.dims) == [16, 999] for weight in onnx.load("model.onnx").graph.initializer) == 2


def test_each_fold_scales_the_features_by_its_own_training_rows(photos):
    config = compose.load([*HEADS, "data.folds=3"])
    folds = build.folds(config)
    winner = Winner(config, [fold.facts for fold in folds], [{"options": {}, "picks": 1}])
    together = winner(folds[0].test.tensors[0])
    for fold, members, output in zip(folds, winner.folds, together):
        assert fold.train.tensors[0].mean(0).abs().max() < 1e-4
        assert_close(output, members(fold.test.tensors[0])[0])
