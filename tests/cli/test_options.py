"""Options as people type them, Hydra's own keys, and sweeps."""

import re
from pathlib import Path

import numpy as np
import pytest
import yaml
from commands import ROOT, refusal, result_of

from orchestrator import __version__
from orchestrator.cli import compose, sweeps
from orchestrator.cli.main import main
from orchestrator.tracking import mlflow_store

TABLE = [f"data.path={ROOT / 'tests/fixtures/table.csv'}", "data.target=price", "model=ensemble", "model.members=2"]
QUICK = [*TABLE, "train.epochs=2", "placement=local", "tracking.enabled=false"]


@pytest.mark.parametrize(
    ("typed", "names"),
    [
        ("[Größe]", ["Größe"]),
        ("[Price (USD),Row #, a=b]", ["Price (USD)", "Row #", "a=b"]),
        ("Row #", ["Row #"]),
        ("[Price (net, USD),size [m]]", ["Price (net, USD)", "size [m]"]),
        ("['a,b',\"c\",owner's age]", ["a,b", "c", "owner's age"]),
        ("[007,1.50,true,null,1e3]", ["007", "1.50", "true", "null", "1e3"]),
        ("[avg(t),${data.target}]", ["avg(t)", "y"]),
        ("[]", []),
    ],
)
def test_column_names_need_no_quotes(typed, names):
    assert compose.load(["data.target=y", f"data.ignore={typed}"]).data.ignore == names


def test_a_targets_arguments_keep_hydras_types_and_take_any_path():
    typed = [
        "data.root=/home/josé/year=2024",
        "data.ignore=[0,1]",
        "data.tags=[é,2]",
        "data.delimiter=;",
        "data.flip=h",
    ]
    config = compose.load(["data._target_=mine.load", "data.workers=2", *typed])
    assert config.targets["data"] == {
        "_target_": "mine.load",
        "root": "/home/josé/year=2024",
        "ignore": [0, 1],
        "tags": ["é", 2],
        "delimiter": ";",
        "flip": "h",
        "workers": 2,
    }
    assert (config.data.workers, config.data.flip) == (2, False)


@pytest.mark.parametrize(
    ("arguments", "folder"),
    [
        (["seed=3", "output_dir=runs/${seed}"], "runs/3"),
        (["data.target=Größe", "output_dir=${data.target}/${train.schedule}"], "Größe/constant"),
        (["model=ensemble", "hydra.run.dir=é/${hydra:runtime.choices.model}"], "é/ensemble"),
        (["hydra.job.name=a", "hydra.run.dir=${hydra.job.name}/${now:x}", "hydra/launcher=basic"], "a/x"),
        (["output_dir=a=b (1)"], "a=b (1)"),
        ([], None),
    ],
)
def test_the_run_folder(arguments, folder):
    assert compose.load(arguments).output_dir == folder


@pytest.mark.parametrize(
    ("arguments", "folders"),
    [
        (["output_dir=out"], ["out/0", "out/1"]),
        (["output_dir=out/${seed}"], ["out/4", "out/5"]),
        (["output_dir=out/${train.epochs}"], ["out/20/0", "out/20/1"]),
        (["hydra.sweep.dir=out"], ["out/0", "out/1"]),
        (["hydra.sweep.dir=out", "hydra.sweep.subdir=${hydra.job.override_dirname}"], ["out/seed=4", "out/seed=5"]),
    ],
)
def test_each_run_of_a_sweep_has_its_own_folder(arguments, folders):
    assert [run.config.output_dir for run in sweeps.runs(["seed=4,5", *arguments], None)] == folders


@pytest.mark.parametrize(
    ("argument", "values"),
    [
        ("data.path=a.csv,é (1).csv", ["a.csv", "é (1).csv"]),
        ("data.path=x,y.csv", ["x,y.csv"]),
        ("data.path='a,b.csv'", ["a,b.csv"]),
        ("data.path=glob(*.csv)", ["x,y.csv", "z.csv"]),
        ("data.target=Price, USD", ["Price, USD"]),
        ("data.target=choice(a,b)", ["a", "b"]),
        ("data.ignore=[Größe],[007,b]", [["Größe"], ["007", "b"]]),
        ("model.hidden=[32],[64,64]", [[32], [64, 64]]),
        ("optimizer=glob(*)", ["adam", "adamw", "sgd"]),
        ("optimizer=glob(*,exclude=adam*)", ["sgd"]),
        ("+seed=range(3)", [0, 1, 2]),
    ],
)
def test_what_a_sweep_runs(work, argument, values):
    for name in ("x,y.csv", "z.csv"):
        Path(name).touch()
    key = argument.lstrip("+").partition("=")[0].replace("optimizer", "optimizer.name")
    assert [run.config.flat()[key] for run in sweeps.runs([argument], None)] == values


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("model.hidden=[[32],[64]]", "'model.hidden=[32],[64]'"),
        ("model.hidden=[{a:1}]", "wrong type"),
        ("model.hidden=[32", "Could not understand model.hidden=[32"),
        ("data.root=f(x", "write \"data.root='f(x'\""),
        (f"train.batch_size={10**30}", "too large"),
        (f"train.batch_size='{10**30}'", "too large"),
        (f"optimizer.lr={10**400}", "too large"),
        ("train.batch_size=1e30", "wrong type"),
        ("train.epochs=???", "wrong type"),
        ("train.epochs=[1]", "wrong type"),
        ("data.header=maybe", "data.header"),
        ("data.encoding=klingon", "Unknown data.encoding"),
        ("data.delimiter=ab", "one character"),
        ("output_dir=${nothing}", "'nothing' not found"),
        ("model=glob(*)", "Add -m"),
        ("-m seed=glob(*)", "List seed's values"),
        ("-m model=glob(x*)", "no values"),
        ("-m seed=range(0)", "no values"),
        ("-m seed=shuffle(range(10000000000))", "more than 1000 runs"),
        ("-m optimizer.lr=interval(0,1)", "`search`"),
        ("-m data.path=a.csv,b.csv output=p.csv", "Every run would write p.csv"),
        ("hydra/launcher=joblib", "submit one command for each run"),
        ("-m hydra.launcher.n_jobs=2", "Unknown placement option 'n_jobs'"),
        ("hydra/sweeper=optuna", "use `search`"),
        ("hydra.job.chdir=true", "working directory"),
        ("hydra.run.dri=x", "not supported"),
        ("hydra.mode=both", "RUN or MULTIRUN"),
        ("hydra.sweep.dir=x", "are for -m"),
        ("-m hydra.run.dir=x", "use hydra.sweep.dir"),
        ("hydra.run.dir=x output_dir=y", "Leave out one"),
    ],
    ids=lambda value: value[:40],
)
def test_a_bad_option_is_refused_with_the_reason(work, capsys, arguments, message):
    assert message in refusal(capsys, "train", *arguments.split())
    assert not list(work.iterdir())


def test_help_has_each_choices_defaults(capsys):
    with pytest.raises(SystemExit):
        main(["train", "--help"])
    assert "model.hidden=[32,32]  (but [50] for model=ensemble, [32] for model=routed)" in capsys.readouterr().out


def ranked(output):
    """The folders in the order of the table."""
    return re.findall(r"(?m)^ +\d+ .* (\S+) *$", output.partition("Ranked by")[2])


@pytest.mark.slow
def test_a_sweep_ends_with_a_ranked_table(work, capsys):
    sweep = ["train", *QUICK, "model.hidden=50", "optimizer.lr=0.00001,0.1,0.01", "hydra.mode=MULTIRUN"]
    assert main([*sweep, "hydra.sweep.dir=out"]) == 0
    output = capsys.readouterr().out
    name = re.search(r"Ranked by test (\w+), lowest first", output)[1]
    assert ranked(output) == sorted((f"out/{n}" for n in range(3)), key=lambda run: result_of(run)["test"][name])
    assert ranked(output)[-1] == "out/0" and "picked on test rows" in output


def test_runs_are_ranked_by_what_they_share(capsys):
    def result(loss, rmse, name="loss", mode="min"):
        scores = {"validation": {"loss": loss, "rmse": rmse, "mine": rmse}, "selected_by": {"name": name, "mode": mode}}
        return scores | {"test": {"rmse": 1.0}, "train_loss": [loss]}

    runs = sweeps.runs(["seed=0,1,2", "output_dir=out"], None)
    sweeps.rank(list(zip(runs, [result(0, None), result(1, 5), result(2, 4)])))
    assert ranked(capsys.readouterr().out) == ["out/2", "out/1", "out/0"]
    sweeps.rank([(run, result(0, rmse, "mine", "max")) for run, rmse in zip(runs, (4, 5, np.nan))])
    assert ranked(capsys.readouterr().out) == ["out/1", "out/0", "out/2"]


@pytest.mark.slow
def test_a_sweep_that_fails_ranks_the_runs_before(work, capsys):
    assert main(["train", "-m", *QUICK, "data.target=price,prize"]) == 1
    output, error = capsys.readouterr()
    assert [Path(run, "result.json").exists() for run in ranked(output)] == [True] and "no column 'prize'" in error


def test_a_config_yaml_of_ones_own_goes_under_the_typed_options(work, capsys):
    Path("conf").mkdir()
    lines = ["defaults: [model: ensemble, override /optimizer: sgd, _self_]", "seed: 7", "output_dir: out/${seed}"]
    lines += ["train: {epochs: 3, batch_size: 8}", "model: {hidden: [4, 5]}", "data: {ignore: ['007', 'a, b']}"]
    Path("conf/config.yaml").write_text("\n".join(lines))
    assert main(["train", "--config-dir", "conf", "train.epochs=2", "--cfg", "job"]) == 0
    tree = yaml.safe_load(capsys.readouterr().out)
    assert (tree["seed"], tree["output_dir"], tree["optimizer"]["name"]) == (7, "out/7", "sgd")
    assert (tree["train"]["epochs"], tree["train"]["batch_size"], tree["data"]["ignore"]) == (2, 8, ["007", "a, b"])
    assert (tree["model"]["name"], tree["model"]["hidden"]) == ("ensemble", [4, 5])
    Path("conf/config.yaml").write_text("- 1")
    assert "conf/config.yaml" in refusal(capsys, "train", "--config-dir", "conf")
    assert not Path("out").exists()


def test_the_version(capsys):
    assert main(["--version"]) == 0 and capsys.readouterr().out == f"orchestrator {__version__}\n"


@pytest.mark.slow
def test_a_sweep_runs_side_by_side_with_a_name_for_each_run(work, ray_session):
    sweep = [*TABLE, "train.epochs=1", "placement=local", "tracking.model=false", "seed=1,2", "output_dir=out"]
    assert main(["train", "-m", *sweep, "hydra.launcher.placement=cpu_workers", "hydra.launcher.workers=2"]) == 0
    runs = mlflow_store.connect(mlflow_store.resolve(None)).search_runs(["1"])
    assert sorted(run.info.run_name for run in runs) == ["seed=1", "seed=2"]
    assert len({run.data.tags["comparison"] for run in runs} - {""}) == 1 and result_of("out/1")["steps"]
