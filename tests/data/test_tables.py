"""From a table to predictions."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
import torch
from commands import ROOT, refusal, result_of, script, started, train, weights
from torch.testing import assert_close

from orchestrator import OrchestratorError
from orchestrator.cli.main import main
from orchestrator.data import table
from orchestrator.data.config import DataConfig
from orchestrator.data.rows import DatasetInfo
from orchestrator.jobs.objective import Objective

CLEAN = (ROOT / "tests/fixtures/table.csv").read_text(encoding="utf-8")
HEADER, *ROWS = CLEAN.splitlines()
JOB = ["data=table", "data.path=t.csv", "data.target=price", "model=ensemble", "optimizer.lr=0.01"]


def load(content, name="t.csv", **options):
    if content is not None:
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return table.load(DataConfig("table", name, **{"target": "price"} | options), 0, None)


def edited(row, column, value):
    cells = [line.split(",") for line in CLEAN.splitlines()]
    cells[row - 1][HEADER.split(",").index(column)] = value
    return "\n".join(map(",".join, cells))


SAVED = {
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "old mac": CLEAN.replace("\n", "\r"),
    "title": f"Flats, sold in 2024\n\n{CLEAN}",
    "padded title": f"Flats,,,,\n,,,,\n{CLEAN}",
    "fenced": f"```csv\n{CLEAN}```\n",
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "empty rows": CLEAN.replace("\n", "\n\n,,,,\n"),
    "names": "\n".join([HEADER.upper().replace(",", " , "), *ROWS]),
    "padded cells": CLEAN.replace(",", " , "),
    "trailing delimiter": "\n".join([HEADER, *(row + "," for row in ROWS)]),
    "index column": "\n".join([f",{HEADER}", *(f"{n},{row}" for n, row in enumerate(ROWS))]),
    "joined files": "\n".join([HEADER, *ROWS[:9], HEADER, *ROWS[9:]]),
    **{
        f"missing as {word}": CLEAN.replace(",,", f",{word},")
        for word in ("NA", "n/a", "NULL", "?", "-", "#N/A", "nan")
    },
}


@pytest.mark.parametrize("form", [*SAVED, "xlsx", "parquet"])
def test_a_table_as_people_save_it(work, form):
    clean = load(CLEAN)
    if form in SAVED:
        other = load(SAVED[form])
    else:
        getattr(pd.read_csv("t.csv"), "to_excel" if form == "xlsx" else "to_parquet")(f"t.{form}", index=False)
        other = load(None, f"t.{form}")
    assert_close(other.train.tensors, clean.train.tensors)


def test_everything_is_learnt_from_the_training_rows(work):
    data = load("x,colour,price\n1,red,10.5\n3,Red ,20.5\n,blue,30.5\n2,blue,20.5\n", test_fraction=0)
    x, y = data.train.tensors
    spread = math.sqrt(2 / 3)
    assert_close(
        torch.tensor(sorted(x.tolist())), torch.tensor([[-1 / spread, 0, 1], [0, 1, 0], [0, 1, 0], [1 / spread, 0, 1]])
    )
    assert_close(sorted((y * data.facts.scale + data.facts.center).tolist()), [10.5, 20.5, 20.5, 30.5])
    assert_close(load(CLEAN).train.tensors[0][:, 0].mean(), torch.tensor(0.0))


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "is empty"),
        (HEADER, {}, "no rows"),
        (CLEAN + "Total,4800.5,,,46000.1", {}, "Row 62.*a total"),
        ("x,price\n" + "".join(f"{n},{n}.5\n" for n in range(8)) + "28,32.0", {}, "Row 10.*a total"),
        (edited(3, "city", "Be\0rn"), {}, "Row 3.*NUL"),
        (
            "\n".join(ROWS).replace("Zürich", "1").replace("Bern", "2").replace("Genève", "3").replace("flat-", ""),
            {},
            "header should be",
        ),
        (CLEAN, {"target": "prize"}, "no column 'prize'.*Did you mean 'price'"),
        (CLEAN, {"route_by": "PRICE"}, "both column 'price'"),
        (edited(8, "area", "inf"), {}, "Row 8, column 'area'.*infinity"),
        (edited(9, "area", "about 50"), {}, "Row 9, column 'area'.*'about 50'"),
        (edited(5, "price", "1,5"), {}, "Row 5.*no name"),
        (CLEAN.replace("area", "age"), {}, "several columns named 'age'"),
        ("x,price\n" + "$1.50,2\n$2.50,3\n" * 3, {}, r"Row 2, column 'x'.*'\$1.50'"),
        ("x;price\n" + "1,234;2\n2,500;3\n" * 3, {}, "data.decimal"),
        ("x;price\n" + "1;395.037\n2;206.166\n" * 3, {}, "Row 2, column 'price'.*data.decimal"),
        ("x\tprice\n" + "999\t2\n1.200\t3\n" * 3, {}, "Row 3, column 'x'.*data.decimal"),
        *(
            ("x,price\n" + "".join(f"{n % 7}.5{unit},{n}\n" for n in range(30)), {}, "Row 2, column 'x'.*30 of 30")
            for unit in (" m²", "m2", "kg", "°C", " km/h", " sq ft", " Stück")
        ),
        ("x,price\n" + "1,1\n2,2\n3,3\n4,5+\n" * 3, {}, "'5\\+'.*data.task=classification"),
        ("x,price\n" + "".join(f"{n},about {n}\n" for n in range(30)), {}, "hardly repeats"),
        ("x,price\n" + "1,none\n2,severe\n" * 3, {}, "'none' counts as missing"),
        ("x,at,price\n" + "1,EU,1\n2,NA,2\n" * 9, {"route_by": "at"}, "'NA' counts as missing"),
    ],
)
def test_bad_tables_name_the_column_and_row(work, content, options, message):
    with pytest.raises(OrchestratorError, match=message):
        load(content, **options)


@pytest.mark.parametrize(
    ("first", "options", "mean"),
    [("1", {"decimal": "comma"}, 2000), ("1", {"decimal": "point"}, 2), ("0,5", {}, 2000), ("0.5", {}, 2)],
)
def test_a_point_before_three_digits(work, first, options, mean):
    data = load(f"x;price\n{first};1.500\n2;2.500\n", test_fraction=0, task="regression", **options)
    assert data.facts.center == mean


def test_rows_with_no_target_are_skipped_and_counted(work):
    gap = load(edited(7, "price", "NA"))
    assert any("Skipped 1 of 60 rows" in note and "row 7" in note for note in gap.notes)
    assert_close(gap.train.tensors, load("\n".join([HEADER, *ROWS[:5], *ROWS[6:]])).train.tensors)


def test_ordinals_and_bands_are_categories(work):
    data = load("class,age,price\n" + "1st,18-24,1.5\n2nd,25-34,2.5\n3rd,35-44,3.5\n" * 4)
    assert data.facts.shape == [6]


def test_unique_ids_are_left_out(work):
    data = load(CLEAN)
    assert data.facts.shape == [5] and any("'id' is left out" in note for note in data.notes)


def test_the_loss_is_each_members_own_and_the_prediction_their_mixture():
    objective = Objective("gaussian_nll", DatasetInfo("regression", 1, [1], center=10.0, scale=2.0))
    unit = math.log(math.e - 1)  # a variance of 1
    output = torch.tensor([[[-1.0, unit]], [[1.0, unit]]])
    assert_close(objective.losses(output, torch.zeros(1)), torch.full((2,), 0.5 * math.log(2 * math.pi) + 0.5))
    prediction = objective.predict(output, 0.0)
    assert [t.item() for t in (prediction.mean, prediction.noise, prediction.disagreement)] == pytest.approx(
        [10, 4, 4], rel=1e-5
    )
    classes = Objective("cross_entropy", DatasetInfo("classification", 2, [1]))
    metrics = classes.metrics(torch.tensor([[[0.9, 0.1]], [[0.5, 0.5]]]).log(), torch.tensor([0]), 0.0)
    assert metrics == pytest.approx({"accuracy": 1, "nll": -math.log(0.7), "calibration_error": 0.3})


@pytest.fixture
def flats(work):
    Path("t.csv").write_text(CLEAN, encoding="utf-8")
    return pd.read_csv("t.csv")


def test_regression_end_to_end(flats, capsys):
    result = train("run", *JOB, "train.epochs=60", "train.bootstrap=true")
    assert result["test"]["rmse"] < flats.price.std() / 3 and len(result["members"]) == 5
    assert {path.name for path in Path("run").glob("*.png")} == {
        "learning_curves.png",
        "calibration.png",
        "predicted_against_true.png",
    }
    new = flats.drop(columns="price").iloc[::-1, ::-1].assign(**{"=note": ["=1+1", "@x", "-3.5"] * 20})
    new.to_csv("new.csv", index=False, sep=";", decimal=",")
    for output in ("p.csv", "p.xlsx"):
        assert main(["predict", "run=run", "data.path=new.csv", f"output={output}"]) == 0
    found = pd.read_csv("p.csv", sep=";", decimal=",")
    assert list(found.id) == list(new.id) and list(found["'=note"][:3]) == ["'=1+1", "'@x", "-3.5"]
    assert np.abs(found.prediction.to_numpy()[::-1] - flats.price).mean() < flats.price.std() / 4
    assert np.allclose(found["std"] ** 2, found.std_noise**2 + found.std_disagreement**2)
    assert not any(cell.data_type == "f" for row in openpyxl.load_workbook("p.xlsx").active for cell in row)
    assert "rare or absent" not in capsys.readouterr().out
    Path("new.csv").write_text(edited(4, "city", "Basel"), encoding="utf-8")
    assert main(["predict", "run=run", "data.path=new.csv", "output=q.csv"]) == 0
    assert "'city': 1 of 60 rows have a value that was rare or absent" in capsys.readouterr().out
    assert "already has the columns" in refusal(capsys, "predict", "run=run", "data.path=q.csv", "output=r.csv")
    new.drop(columns="area").to_csv("new.csv", index=False)
    assert "no column 'area'" in refusal(capsys, "predict", "run=run", "data.path=new.csv", "output=q.csv")


def test_one_net_per_group_and_class_names(flats, capsys, ray_session):
    flats.assign(price=np.where(flats.area > 80, "Dear", "cheap")).to_csv("t.csv", index=False)
    job = [*JOB, "model=routed", "data.route_by=city", "train.epochs=40"]
    result = train("run", *job)
    assert [entry["label"] for entry in result["labels"]] == ["Bern", "Genève", "Zürich"]
    assert train("placed", *job, "placement=cpu_workers", "placement.workers=2")["train_loss"] == pytest.approx(
        result["train_loss"], rel=1e-3
    )
    assert main(["predict", "run=run", "data.path=t.csv", "output=p.csv"]) == 0
    found = pd.read_csv("p.csv")
    assert (found.prediction == found.price).mean() > 0.85 and np.allclose(
        found.probability_Dear + found.probability_cheap, 1
    )
    Path("new.csv").write_text(edited(4, "city", "Basel"), encoding="utf-8")
    assert "Row 4, column 'city' of new.csv, has the label 'Basel'" in refusal(
        capsys, "predict", "run=run", "data.path=new.csv", "output=q.csv"
    )


@pytest.mark.parametrize("placement", ["local", "cpu_workers"])
def test_a_stopped_member_stays_at_its_best_and_a_diverged_one_is_set_aside(flats, capsys, ray_session, placement):
    job = [*JOB, "model.hidden=50", "loss=mse", "optimizer=adamw", "data.validation_fraction=0.25", "train.patience=2"]
    result = train("run", *job, "optimizer.lr=[0.1,0.0001,1e9]", "train.epochs=25", f"placement={placement}")
    assert [member["status"] for member in result["members"]] == ["stopped", "trained", "diverged"]
    assert "member 2 diverged and is set aside" in capsys.readouterr().out
    assert (
        all(tensor.isfinite().all() for tensor in weights("run").values())
        and result["test"]["rmse"] < 2 * flats.price.std()
    )
    for member, epochs in ((0, result["members"][0]["best_epoch"]), (1, 25)):
        train(f"alone{member}", *job, "train.patience=null", "optimizer.lr=[0.1,0.0001,0]", f"train.epochs={epochs}")
        assert_close(weights("run")[f"{member}.0.weight"], weights(f"alone{member}")[f"{member}.0.weight"])


def test_repeats_and_a_test_file(flats):
    result = train("run", *JOB, "data.repeats=3", "train.epochs=2")
    values = [result_of(f"run/repeat-{n}")["test"]["rmse"] for n in range(3)]
    assert len(set(values)) == 3
    assert (result["test"]["rmse"], result["test_standard_error"]["rmse"]) == pytest.approx(
        (np.mean(values), np.std(values, ddof=1) / 3**0.5)
    )
    shutil.copy("t.csv", "test.csv")
    train("other", *JOB, "data.test_path=test.csv", "train.epochs=1")
    assert json.loads(Path("other/run.json").read_text())["identity"]["train data"].startswith("60 rows")


def test_the_deep_ensembles_example(flats, child_env):
    with started(
        [script("train")[0], str(ROOT / "examples/deep_ensembles.py"), "t.csv:price", "data.repeats=2"], child_env
    ) as command:
        assert float(command.wait().split("rmse ")[1].split()[0]) < flats.price.std() / 2
