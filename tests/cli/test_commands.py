"""The commands as users run them."""

import functools
import gzip
import http.server
import json
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import OWN, ROOT, refusal, result_of, script, started, train, weights
from PIL import Image
from torch.testing import assert_close

from orchestrator.cli.main import main
from orchestrator.data import images


@pytest.mark.slow
def test_the_main_job_stays_on_this_machine_and_leaves_nothing(work, child_env):
    tracer = [
        "strace",
        "-f",
        "--seccomp-bpf",
        "-qq",
        "-e",
        "trace=connect,bind,sendto",
        "-e",
        "signal=none",
        "-o",
        "trace",
    ]
    tracer = tracer if shutil.which("strace") else []
    with started([*tracer, *script("train", "+placement=fractional", "output_dir=out")], child_env) as command:
        output = command.wait()
        assert not command.processes()
        assert not list(Path("/tmp").glob(f"orc-{command.process.pid}-*"))
    result = result_of("out")
    assert result["test"]["accuracy"] >= 0.95
    assert result["recorded"] and "The step is recorded" in output
    assert (result["placement"], len(result["train_loss"]), len(result["mlflow_run_id"])) == ("fractional", 20, 32)
    assert "http://127.0.0.1:" in output.split("Ray dashboard: ")[1] and "rows/s" in output
    assert ("No GPU was found" in output) == (not torch.cuda.is_available())
    assert "members.31.4.bias" in weights("out")
    if not tracer:
        pytest.skip("strace is missing, so the run's connections were not checked")
    addresses = set(re.findall(r'inet_(?:addr|pton)\([^"]*"([^"]+)"', Path("trace").read_text()))
    assert "127.0.0.1" in addresses
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_every_placement_has_the_baselines_losses_and_the_same_metric_names(work, ray_session):
    expected = train("baseline", "placement=baseline", "train.epochs=3")["train_loss"]
    for placement in ("local", "cpu_workers", "per_gpu", "fractional", "auto"):
        result = train(
            placement,
            f"placement={placement}",
            "train.epochs=3",
            "tracking.timeline=3",
            *["placement.workers=2"] * (placement != "per_gpu"),
        )
        assert result["train_loss"] == pytest.approx(expected, rel=1e-4)
        assert result["recorded"]
    assert (result["placement"], result["predicted_step_seconds"] > 0) == ("local", True)

    def names(run):
        return {
            name for line in Path(run, "metrics.jsonl").read_text().splitlines() for name in json.loads(line)["values"]
        }

    assert {name for name in names("fractional") if "worker" not in name} | {"cpu/coordinator"} == names("baseline") | {
        "cpu/coordinator"
    }
    assert {"busy/worker_1", "memory_mb/worker_1", "step_ms/transfer", "step_ms/head"} <= names("fractional")
    assert torch.cuda.is_available() or not any("gpu" in name for name in names("fractional"))
    spans = [(e["tid"], e["name"]) for e in json.loads(Path("fractional/timeline.json").read_text())["traceEvents"]]
    assert [spans.count(span) for span in ((0, "data"), (2, "backward"))] == [3, 3]


def test_routed_digits(work, ray_session):
    result = train("out", "placement=fractional", "placement.workers=2", "model=routed", "data=rotated_digits")
    assert result["test"]["accuracy"] >= 0.94 and result["recorded"]
    assert sum(entry["rows"] for entry in result["labels"]) == 20 * 1437


@pytest.mark.slow
def test_a_users_own_files_in_the_working_directory(work, child_env):
    shutil.copy(ROOT / "tests/support/users_own.py", "mine.py")
    Path("conf/model").mkdir(parents=True)
    Path("conf/model/net.yaml").write_text("_target_: mine.Net\nmembers: 3\n")
    arguments = [
        "--config-dir",
        "conf",
        "model=net",
        "+data._target_=mine.Points",
        "data.rows=400",
        "loss._target_=mine.smoothed",
    ]
    arguments += [
        "loss.amount=0.05",
        "optimizer._target_=torch.optim.RMSprop",
        "optimizer.alpha=0.9",
        "optimizer.lr=0.01",
    ]
    arguments += ["+placement=cpu_workers", "tracking.enabled=false", "tracking.dashboard=false", "output_dir=out"]
    with started(script("train", *arguments), child_env | {"PYTHONPATH": ""}) as command:
        command.wait()
    assert result_of("out")["test"]["accuracy"] > 0.85
    assert "members.2.0.weight" in weights("out") and "members.3.0.weight" not in weights("out")


def test_independent_training_gives_the_coupled_weights(work, ray_session, capfd):
    job = [
        "model=ensemble",
        "train.epochs=3",
        "train.bootstrap=true",
        "train.clip=0.5",
        "optimizer.lr=[0.01,0.001,0.003]",
    ]
    job += ["train.schedule=cosine", "data.validation_fraction=0.1", "train.patience=1"]
    coupled = train("coupled", *job)
    alone = train("alone", *job, "placement=cpu_workers", "placement.workers=2", "train.independent=true")
    assert alone["recorded"] and coupled["recorded"]
    assert alone["train_loss"] == pytest.approx(coupled["train_loss"], rel=1e-5)
    assert_close(weights("alone"), weights("coupled"), rtol=1e-3, atol=1e-4)
    assert "lr_scheduler" not in capfd.readouterr().err


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("+placment=fractional", "Did you mean 'placement'"),
        ("placement=gpu", "auto, baseline, cpu_workers, fractional, local, per_gpu"),
        ("+placement.fraction=1.5", "(0, 1]"),
        ("placement.fraction=0", "(0, 1]"),
        ("+train.epoch=3", "Did you mean 'epochs'"),
        ("epochs=3", "Did you mean train.epochs"),
        ("data.ignore=a,b", "'key=[a,b]'"),
        ("train.epochs=many", "train.epochs has the wrong type"),
        ("train.batch_size=0", "1 or more"),
        ("model.members=1000000", "from 1 to 10000"),
        ("placement=local,baseline", "Add -m"),
        ("train=3", "group of options"),
        ("fractional", "KEY=VALUE"),
        ("model._target_=nowhere.Net", "Could not find _target_"),
        ("data.path=mine.csv", "add data=table"),
        ("loss=mse", "does not suit"),
        ("train.independent=true", "no shared layer"),
        ("resume=nowhere", "no readable run.json"),
    ],
)
def test_bad_options_are_refused_and_leave_nothing(work, capsys, argument, message):
    assert message in refusal(capsys, "train", argument)
    assert not list(work.iterdir())


@pytest.mark.parametrize(
    ("code", "unwanted"),
    [
        (
            "import orchestrator as orc; "  # the estimators need scikit-learn, which imports pandas
            "[getattr(orc, name) for name in orc.__all__ if not name.endswith(('Regressor', 'Classifier'))]",
            "ray hydra mlflow pandas rich",
        ),
        ("from orchestrator.cli.main import main; main(['train', '+placment=x'])", "torch ray mlflow"),
        (
            "from orchestrator.cli.main import main; assert not main(['train', 'train.epochs=1', "
            "'tracking.enabled=false'])",
            "ray",
        ),
    ],
)
@pytest.mark.slow
def test_what_is_not_imported(work, child_env, code, unwanted):
    check = f"{code}; import sys; assert not set({unwanted.split()}) & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], env=child_env, timeout=120, check=False).returncode == 0


@pytest.mark.slow
def test_the_gpu_tests_and_benchmarks_need_only_torch_and_numpy(child_env):
    code = """
import sys
sys.modules.update(dict.fromkeys("psutil cloudpickle ray hydra mlflow pandas pyarrow rich safetensors pynvml".split()))
import helpers, racing, triton_cases
from benchmarks import __main__ as command, peers, training
assert float(command.hardware.description()["memory_gb"]) > 0
makers = {"loop": peers.loop, "ours": training.ours, "vmap": peers.vmap}
assert set(training.measure(command.WORKLOADS["tiny"], makers, "cpu", rounds=1)["ms"]) == set(makers)
"""
    assert (
        subprocess.run([sys.executable, "-c", code], env=child_env, cwd=ROOT, timeout=120, check=False).returncode == 0
    )


@pytest.mark.slow
def test_the_wheel_runs_outside_the_checkout(work, child_env):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", work], cwd=ROOT, check=True, timeout=120
    )
    shutil.unpack_archive(next(work.glob("*.whl")), "site", "zip")
    assert (work / "site/orchestrator/kernels/layers.c").exists()
    code = "from orchestrator.cli import compose, main; assert 'site' in compose.CONF.parts\n"
    code += "exit(main.main(['plan', '+placement=local']))"
    with started([sys.executable, "-c", code], child_env | {"PYTHONPATH": str(work / "site")}) as command:
        assert "members 0-31: fused" in command.wait()
    code = "import hydra, sys\nhydra.main(None, None, '1.3')(lambda c: print(sys.modules['orchestrator'].__file__))()"
    Path("app.py").write_text(code)
    app = [
        sys.executable,
        "app.py",
        "-m",
        "+x=1,2",
        "hydra/launcher=orchestrator",
        "hydra.launcher.tracking.enabled=false",
    ]
    with started(app, child_env | {"PYTHONPATH": str(work / "site")}) as command:
        assert command.wait().count("site/orchestrator") == 2 and (work / "site/hydra_plugins").is_dir()


def test_multirun(work):
    assert (
        main(
            [
                "train",
                "-m",
                "+placement=baseline,local",
                "train.epochs=1",
                "tracking.enabled=false",
                "output_dir=o",
                *OWN,
            ]
        )
        == 0
    )
    assert [result_of(f"o/{n}")["placement"] for n in (0, 1)] == ["baseline", "local"]


@pytest.mark.slow
def test_bf16(work):
    assert train("out", "train.precision=bf16", "train.epochs=6", "optimizer.lr=0.003")["test"]["accuracy"] > 0.85


needs_fashion = pytest.mark.skipif(
    not images.FASHION_DEBIAN.is_dir(), reason="Debian's dataset-fashion-mnist is missing"
)


@needs_fashion
@pytest.mark.parametrize("model", ["branches", "ensemble", "routed"])
@pytest.mark.slow
def test_fashion_mnist_with_every_model(work, model):
    job = ["data=fashion_mnist", f"model={model}", "train.epochs=1", "train.batch_size=128", "optimizer.lr=0.003"]
    assert train("out", *job)["test"]["accuracy"] > 0.78


@needs_fashion
@pytest.mark.slow
def test_fashion_mnist_is_downloaded_and_checked(work, monkeypatch, capsys):
    shutil.copytree(images.FASHION_DEBIAN, "served")
    server = http.server.HTTPServer(
        ("127.0.0.1", 0), functools.partial(http.server.SimpleHTTPRequestHandler, directory="served")
    )
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setattr(images, "FASHION_URL", f"http://127.0.0.1:{server.server_port}/")
    monkeypatch.setattr(images, "FASHION_DEBIAN", work / "absent")
    monkeypatch.setenv("XDG_CACHE_HOME", str(work / "cache"))
    Path("served/t10k-labels-idx1-ubyte.gz").write_bytes(gzip.compress(b"other labels"))
    assert "t10k-labels-idx1-ubyte.gz is damaged" in refusal(capsys, "plan", "data=fashion_mnist")
    server.shutdown()
    assert len(list(work.glob("cache/orchestrator/fashion-mnist/*"))) == 3


@pytest.mark.slow
def test_predict_on_images_and_arrays(work, capsys):
    from sklearn.datasets import load_digits

    train("run", "train.epochs=8", "optimizer.lr=0.003")
    digits = load_digits()
    Path("pictures").mkdir()
    for n, image in enumerate(digits.images[:30]):
        Image.fromarray((image * 255 / 16).astype(np.uint8)).save(f"pictures/{n:02}.png")
    np.save("rows.npy", digits.images[:30, None] / 16)
    for source in ("pictures", "rows.npy"):
        assert main(["predict", "run=run", f"data.path={source}", "output=out.npy", "predict.benchmark=true"]) == 0
        assert (np.load("out.npy").argmax(1) == digits.target[:30]).mean() > 0.9
    assert "over 1000 iterations" in capsys.readouterr().out
    Path("pictures/20.png").write_bytes(b"not a picture")
    assert "pictures/20.png" in refusal(capsys, "predict", "run=run", "data.path=pictures", "output=half.npy")
    assert not list(work.glob("*half*"))


@pytest.mark.parametrize(
    "example", ["branches.py", "per_label.py", "experts.py", "forces.py", "sharded_operator.py", "uneven_solve.py 32"]
)
@pytest.mark.slow
def test_examples(work, child_env, example):
    if example.startswith("sharded") and not shutil.which("c++"):
        pytest.skip("a C++ compiler is missing")
    name, *arguments = example.split()
    env = child_env | {"PATH": f"{Path(sys.executable).parent}:{child_env['PATH']}"}
    with started([sys.executable, str(ROOT / "examples" / name), *arguments], env) as command:
        assert re.search("fused|worker 1: share", command.wait())
        assert not command.processes()
