"""Files that are small on disk, deep or oddly written, and requests in other forms."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from commands import result_of, train
from PIL import Image
from torch.testing import assert_close

import orchestrator as orc
from orchestrator.cli import compose
from orchestrator.cli.main import main
from orchestrator.data import class_folders, limits, pixels, table
from orchestrator.data.config import DataConfig
from orchestrator.errors import InputError


def read(path="t.csv"):
    return table.read(DataConfig("table", path, target="y"), False)


def test_full_width_digits_are_digits_and_other_scripts_are_refused_by_row(work):
    rows = "".join(f"{n},{n / 3}\n" for n in range(30))
    Path("t.csv").write_text(f"x,y\n\uff11\uff19\uff0e\uff15,1\n{rows}", encoding="utf-8")
    assert read().values["x"][0] == 19.5
    Path("t.csv").write_text(f"x,y\n\u0663\u0664,1\n{rows}", encoding="utf-8")
    with pytest.raises(InputError, match="Row 2"):
        read()


def test_rs_header_has_no_cell_above_the_row_names(work):
    Path("t.csv").write_text('"x","y"\n' + "".join(f'"{n + 1}",{n % 7},{n / 4}\n' for n in range(30)))
    found = read()
    assert list(found.kinds) == ["x"] and (found.values["x"][8], found.values["y"][8]) == (1, 2)


@pytest.mark.parametrize("name", ["t.parquet", "t.xlsx"])
def test_a_long_text_that_is_stored_once_is_counted_for_each_cell(work, monkeypatch, name):
    frame = pd.DataFrame({"x": range(500), "note": "a" * 30_000, "y": np.arange(500) / 3})
    frame.to_parquet(name) if name.endswith("parquet") else frame.to_excel(name, index=False)
    assert len(read(name)) == 500
    monkeypatch.setattr(limits, "MAX_REPEATED_TEXT", 1 << 20)
    monkeypatch.setattr(limits, "_TEXT_PER_BYTE", 0.5)
    with pytest.raises(InputError, match="repeats long texts"):
        read(name)


@pytest.mark.parametrize(
    ("suffix", "dtype", "scale", "gap"),
    [("png", np.uint16, 1, 0), ("tif", np.float32, 0.00101, np.nan), ("tif", np.float32, 1, -3.4e38)],
)
def test_deep_images_keep_their_levels_in_training_and_prediction(work, suffix, dtype, scale, gap):
    values = np.random.default_rng(0).permutation(np.linspace(0, 1000, 8 * 36).round()).reshape(8, 6, 6)
    files = [Path("images", "ab"[n // 4], f"{n}.{suffix}") for n in range(8)]
    for file, own in zip(files, values):
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.where(own == values[0, 0, 0], gap, own * scale).astype(dtype)).save(file)
    expected = torch.from_numpy(np.where(values == values[0, 0, 0], 0, values) / 1000).float().unsqueeze(1)
    found = class_folders.load(DataConfig("images", "images", test_fraction=0), 0).train.tensors[0]
    assert_close(found.flatten().sort().values, expected.flatten().sort().values)
    train("run", "data=images", "data.path=images", "model=ensemble", "train.epochs=1")
    from_files = orc.load("run").predict(files).filter(like="probability")
    np.testing.assert_allclose(from_files, orc.load("run").predict(expected), atol=1e-5)


def test_a_float_image_a_little_over_one_is_not_black():
    image = Image.fromarray(np.array([[0.5, 1.01, np.nan]], np.float32))
    assert np.asarray(pixels.viewable(image).convert("L")).tolist() == [[127, 255, 0]]


def test_hydras_output_dir_is_the_runs_folder_or_is_refused(work):
    job = ["data._target_=mine.load", "data.cache=${hydra:runtime.output_dir}/cache"]
    assert compose.load([*job, "output_dir=run"]).targets["data"]["cache"] == f"{work}/run/cache"
    with pytest.raises(InputError, match="Set output_dir"):
        compose.load(job)


def test_tpe_gets_waves_to_learn_from_or_says_that_it_has_none(work, capsys):
    job = ["search", "optimizer.lr=tag(log,interval(1e-4,0.1))", "search.trials=18", "search.sampler=tpe"]
    job += [
        "train.epochs=1",
        "model.hidden=[4]",
        "data.validation_fraction=0.2",
        "placement=local",
        "tracking.enabled=false",
    ]
    assert main([*job, "output_dir=waves"]) == 0 and "nothing to learn" not in capsys.readouterr().out
    assert json.loads(Path("waves/run.json").read_text())["search"]["options"]["wave"] == 9
    assert main([*job, "search.wave=18", "output_dir=one"]) == 0 and "nothing to learn" in capsys.readouterr().out


REQUESTS = """
import json, sys, mlflow
from mlflow.pyfunc import scoring_server
mlflow.set_tracking_uri("sqlite:///mlflow.db")
model, record = mlflow.pyfunc.load_model(f"runs:/{sys.argv[1]}/model"), {"x": 12, "code": "007"}
forms = {"dataframe_records": [record], "instances": [record], "inputs": {"x": [12], "code": ["007"]}}
requests = [(json.dumps({form: body}), "application/json") for form, body in forms.items()]
for body, kind in [(b"x,code\\n12,007\\n", "text/csv"), *requests]:
    reply = scoring_server.invocations(body, kind, model, model.metadata.get_input_schema())
    print(json.loads(reply.response)["predictions"][0]["prediction"])
"""


@pytest.mark.slow
def test_a_served_table_answers_csv_as_it_does_json(work, child_env):
    Path("t.csv").write_text("x,code,y\n" + "".join(f"{n},00{n % 9},{n + n % 9 * 20}\n" for n in range(60)))
    train("run", "data.path=t.csv", "data.target=y", "data.categorical=code", "train.epochs=3", "tracking.enabled=true")
    command = [sys.executable, "-c", REQUESTS, result_of("run")["mlflow_run_id"]]
    done = subprocess.run(command, env=child_env, capture_output=True, text=True, timeout=200)
    expected = orc.load("run").predict(pd.DataFrame({"x": [12], "code": ["007"]}))["prediction"][0]
    assert list(map(float, done.stdout.split())) == pytest.approx([expected] * 4), done.stderr


def test_a_run_on_8_bits_says_how_it_reads_deeper_images(work, capsys):
    for n in range(8):
        Path("images", "ab"[n % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.full((6, 6), 30 * n, np.uint8)).save(Path("images", "ab"[n % 2], f"{n}.png"))
    train("run", "data=images", "data.path=images", "model=ensemble", "train.epochs=1")
    Image.fromarray(np.full((6, 6), 4000, np.uint16)).save("scan.png")
    for path, said in (("images", False), ("scan.png", True)):
        assert main(["predict", "run=run", f"data.path={path}", "output=out.csv", "placement=local"]) == 0
        assert ("has more than 8 bits" in capsys.readouterr().out) == said
