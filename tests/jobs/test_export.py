"""`export`: the file, under ONNX Runtime in a process that cannot import this package, against `predict`."""

import errno
import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from commands import OWN, ROOT, refusal, train
from PIL import Image

import orchestrator as orc
from orchestrator.cli.main import main

pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.slow
ELSEWHERE = """
import os, pickle, sys
sys.modules.update(orchestrator=None, torch=None)
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime
session, feed = onnxruntime.InferenceSession("model.onnx"), pickle.load(sys.stdin.buffer)
found = session.run(None, {entry.name: feed[entry.name] for entry in session.get_inputs()})
pickle.dump({entry.name: own for entry, own in zip(session.get_outputs(), found)}, sys.stdout.buffer)
"""
TOWNS = ["Zürich", "Ростов-на-Дону", "McAllen", "São  Paulo", "7"]


def exported(run, feed):
    assert main(["export", f"run={run}", "output=model.onnx"]) == 0
    assert str(ROOT).encode() not in Path("model.onnx").read_bytes()
    return run_file(feed)


def run_file(feed):
    done = subprocess.run([sys.executable, "-c", ELSEWHERE], input=pickle.dumps(feed), capture_output=True, timeout=120)
    assert not done.returncode, done.stderr
    return pickle.loads(done.stdout)


def require_same(found, expected):
    if "probabilities" in found:
        np.testing.assert_allclose(found["probabilities"], expected.filter(like="probability_"), atol=1e-4)
        assert list(found["prediction"]) == list(expected["prediction"].fillna(""))
        return
    names = [name for name in expected if name.startswith(("prediction", "std"))]
    assert names == [name for name in found if name != "unknown_categories"]
    for name in names:
        np.testing.assert_allclose(found[name], expected[name], atol=1e-4)


def sales(rows, seed):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame({"area, m²": 1e7 + random.normal(size=rows), "town": random.choice(TOWNS, rows)})
    frame["shop"] = [f"Shop {n}" for n in random.integers(120, size=rows)]
    frame["day"] = pd.Timestamp("2021-01-01") + pd.to_timedelta(random.integers(24 * 800, size=rows), "h")
    frame["wait"] = [f"{n // 60}h {n % 60}m" for n in random.integers(600, size=rows)]
    frame["y"] = frame["area, m²"] - 1e7 + frame["day"].dt.dayofweek + frame["town"].str.len()
    frame["z"], frame["kind"] = 3 * frame["y"] + 10, np.where(frame["y"] > 9, "high", "low")
    return frame.mask((random.random(frame.shape) < 0.1) & frame.columns.isin(["area, m²", "shop", "day", "wait"]))


def raw(frame):
    feed = {name: frame[name].fillna("").to_numpy(object) for name in ("town", "shop")}
    feed["day"] = ((frame["day"] - pd.Timestamp(0)) / pd.Timedelta(days=1)).to_numpy(float)
    return feed | {
        "area, m²": frame["area, m²"].to_numpy(),
        "wait": pd.to_timedelta(frame["wait"]).dt.total_seconds().to_numpy(),
    }


@pytest.mark.parametrize(
    "job",
    [
        "train data.target=y data.ignore=[z,kind] model=ensemble",
        "train data.target=[y,z] data.ignore=kind model=ensemble loss=gaussian_nll data.folds=2 model.members=2",
        "train data.target=kind data.ignore=[y,z] model=routed data.route_by=town",
        "train data.target=y data.ignore=[z,kind] model=branches model.members=3",
        "search data.target=[y,z] data.ignore=kind search.trials=3 data.folds=2",
    ],
)
def test_a_table(work, capsys, job):
    sales(900, 0).to_csv("sales.csv", index=False)
    quick = [
        "train.epochs=3",
        "model.hidden=[16]",
        *["model.bins=8", "data.scaling=robust"] * ("branches" not in job),
        "placement=local",
        "tracking.enabled=false",
        "output_dir=run",
    ]
    assert main([*job.split(), "data.path=sales.csv", *quick]) == 0
    new = sales(50, 1)
    new.loc[:3, "town"], new.loc[:3, "shop"] = ["Atlantis", " ZÜRICH", "7.0", None], "n/a"
    found = exported("run", raw(new))
    require_same(found, orc.load("run").predict(new, unseen_labels="missing"))
    assert list(found["unknown_categories"][:4]) == [1, 0, 0, 0]
    assert not any(map(len, run_file(raw(new[:0])).values()))
    assert "Not in the file: reading dates. Give ['day'] as days" in capsys.readouterr().out


def test_a_large_target_keeps_its_small_differences(work):
    x = np.random.default_rng(0).normal(size=100)
    pd.DataFrame({"x": x, "y": 1.7e9 + 2 * x}).to_csv("t.csv", index=False)
    train("run", "data.path=t.csv", "data.target=y", "train.epochs=1")
    found, expected = exported("run", {"x": x}), orc.load("run").predict(pd.DataFrame({"x": x}))
    assert np.abs(found["prediction"] - expected["prediction"]).max() < 1e-4


def test_a_run_of_the_first_release(work):
    run, frame = ROOT / "tests/fixtures/run-format-1", pd.read_csv(ROOT / "tests/fixtures/table.csv")
    text = frame.select_dtypes(exclude="number")
    feed = {
        name: own.fillna("").to_numpy(object) if name in text else own.to_numpy(float) for name, own in frame.items()
    }
    require_same(exported(run, feed), orc.load(run).predict(frame))


def test_images(work):
    pixels = np.random.default_rng(0).integers(256, size=(24, 10, 12, 3), dtype=np.uint8)
    for n, own in enumerate(pixels):
        Path(f"images/{'ab'[n % 2]}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(own).save(f"images/{'ab'[n % 2]}/{n}.png")
    train("run", "data=images", "data.path=images", "model=ensemble", "model.members=2", "train.epochs=5")
    require_same(exported("run", {"pixels": pixels}), orc.load("run").predict(list(map(Image.fromarray, pixels))))


def test_a_model_of_ones_own(work):
    train("run", *OWN, "train.epochs=1")
    (entry,) = orc.load("run")._splits[0].inputs
    x = np.random.default_rng(0).normal(size=(1, *entry["shape"])).astype(np.float32)
    found = exported("run", {"input_0": x})
    np.testing.assert_allclose(
        found.get("probabilities", found["prediction"]).ravel(), orc.load("run").predict(x).ravel(), atol=1e-4
    )


def test_a_file_that_would_differ_is_not_written(work, capsys, monkeypatch):
    monkeypatch.setattr("orchestrator.data.features._number", lambda feature, x: x * torch.compiler.is_exporting())
    assert "differs" in refusal(capsys, "export", f"run={ROOT / 'tests/fixtures/run-format-1'}", "output=model.onnx")
    assert "must end in .onnx" in refusal(capsys, "export", "run=run", "output=model.csv")
    assert not list(work.iterdir())


def test_every_spelling_in_the_training_file_matches_with_any_spaces_around_it(work):
    units = ["Press    ", "   Press", "Paint\tshop", "Paint  shop\xa0", "B\xdcRO", "\uff22\xfcro", "7.00", "NA   "]
    sides = ["Left\t", "left", "  RIGHT  ", "Right\xa0", "left"]
    frame = pd.DataFrame({"unit": units * 10, "side": sides * 16, "y": [3, 3, 5, 5, 8, 8, 3, 5] * 10})
    frame.to_csv("t.csv", index=False)
    train("run", "data.path=t.csv", "data.target=y", "model=routed", "data.route_by=side", "train.epochs=2")
    frame.loc[0, "unit"], frame.loc[1, "side"] = "  press          ", "middle"
    found = exported("run", {name: frame[name].to_numpy(object) for name in ("unit", "side")})
    expected = orc.load("run").predict(frame, unseen_labels="missing")
    np.testing.assert_allclose(found["probabilities"], expected.filter(like="probability_"), atol=1e-6)
    assert found["unknown_categories"].nonzero()[0].tolist() == [1]
    assert found["prediction"].tolist() == expected["prediction"].fillna(2).tolist()


def test_a_full_temporary_folder_is_named(work, capsys, monkeypatch):
    def write(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("orchestrator.placement.backends.write_onnx", write)
    said = refusal(capsys, "export", f"run={ROOT / 'tests/fixtures/run-format-1'}", "output=model.onnx")
    assert "No space left" in said and "TMPDIR" in said


def test_a_label_whose_member_diverged_is_refused_or_left_without_a_prediction(work):
    frame = pd.DataFrame({"x": np.arange(40.0), "side": ["a", "b"] * 20, "y": np.arange(40) / 3})
    frame.to_csv("t.csv", index=False)
    result = train("run", "data.path=t.csv", "data.target=y", "model=routed", "data.route_by=side", "train.epochs=1")
    Path("run/result.json").write_text(json.dumps(result | {"set_aside": [1]}))
    with pytest.raises(orc.OrchestratorError, match="Row 2 has the label 'b', whose member diverged"):
        orc.load("run").predict(frame)
    expected = orc.load("run").predict(frame, unseen_labels="missing")
    assert expected["prediction"].isna().tolist() == [False, True] * 20
    require_same(exported("run", {"x": frame["x"].to_numpy(), "side": frame["side"].to_numpy(object)}), expected)
