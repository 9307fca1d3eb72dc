"""The model in the MLflow run gives the command's predictions, with no run folder."""

import base64
import json
import shutil
import socket
import subprocess
import sys
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pictures
import pytest
from commands import OWN, QUIET_MLFLOW, ROOT, started, train, until
from torch.testing import assert_close

from orchestrator.cli.main import main
from orchestrator.jobs.serving.load import load
from orchestrator.tracking import mlflow_store

pytestmark = pytest.mark.slow


def answer(url, body=None):
    request = urllib.request.Request(url, body and json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urllib.request.urlopen(request, timeout=30) as response:
        return response.read()


@contextmanager
def served(uri, child_env):
    """A function from a DataFrame to the server's predictions."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    env = child_env | QUIET_MLFLOW | {"MLFLOW_TRACKING_URI": mlflow_store.resolve(None), "PYTHONPATH": ""}
    env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
    command = ["mlflow", "models", "serve", "-m", uri, "--env-manager=local", "-h", "127.0.0.1", "-p", str(port)]
    with started([sys.executable, "-m", *command], env) as server:

        def ready():
            assert server.process.poll() is None, server.output
            with suppress(OSError):
                return answer(f"http://127.0.0.1:{port}/ping")

        def predict(frame):
            body = {"dataframe_records": json.loads(frame.to_json(orient="records"))}
            return pd.DataFrame(json.loads(answer(f"http://127.0.0.1:{port}/invocations", body))["predictions"])

        until(ready)
        yield predict


def same(found, expected):
    pd.testing.assert_frame_equal(found, expected, check_dtype=False, rtol=1e-4, atol=1e-5)


def test_the_command_orc_load_and_http_agree(work, child_env):
    table = pd.read_csv(ROOT / "tests/fixtures/table.csv")
    table["whole number"] = np.arange(len(table)) * 7 % 31
    table.iloc[3, :2] = None
    table.to_csv("t.csv", index=False)
    pictures.untidy_folder("photos")
    tracked = ["model=ensemble", "train.epochs=2", "tracking.enabled=true"]
    ids = {
        "table": train("table", *tracked, "data=table", "data.path=t.csv", "data.target=price")["mlflow_run_id"],
        "images": train("images", *tracked, "data=images", "data.path=photos")["mlflow_run_id"],
    }
    written = {}
    for name, path, given in (("table", "t.csv", table), ("images", "photos", "photos")):
        assert main(["predict", f"run={name}", f"data.path={path}", "output=out.csv"]) == 0
        written[name] = pd.read_csv("out.csv")
        same(load(name).predict(given), written[name])
        shutil.rmtree(name)

    import mlflow

    client = mlflow_store.connect(mlflow_store.resolve(None))
    client.create_registered_model("prices")
    client.create_model_version("prices", f"runs:/{ids['table']}/model", ids["table"])
    expected = written["table"].drop(columns=table.columns)
    with served("models:/prices/1", child_env) as predict:
        same(predict(table), expected)
        same(predict(table.iloc[3:4]), expected.iloc[3:4].reset_index(drop=True))
    contents = [Path("photos", file).read_bytes() for file in written["images"].file]
    with served(f"runs:/{ids['images']}/model", child_env) as predict:
        frame = pd.DataFrame({"image": [base64.b64encode(content).decode() for content in contents]})
        same(predict(frame), written["images"].drop(columns="file"))
    info = mlflow.models.Model.load(client.download_artifacts(ids["table"], "model"))
    assert info.signature.outputs.input_names() == list(expected)


def test_a_model_of_ones_own_travels_with_its_code_and_requirements(work, child_env):
    run_id = train("run", *OWN, "train.epochs=1", "tracking.enabled=true")["mlflow_run_id"]
    rows = np.random.default_rng(0).standard_normal((20, 6), np.float32)
    expected = load("run").predict(rows)
    folder = mlflow_store.connect(mlflow_store.resolve(None)).download_artifacts(run_id, "model")
    shutil.rmtree("run")
    np.save("rows.npy", rows)
    code = f"""
import sys
sys.modules.update(dict.fromkeys(["ray", "optuna", "openpyxl", "pynvml"]))
import mlflow, numpy
numpy.save("out.npy", mlflow.pyfunc.load_model({folder!r}).predict(numpy.load("rows.npy")))
assert "orchestrator-code-" in sys.modules["orchestrator"].__file__ and {folder!r} in sys.modules["users_own"].__file__
"""
    env = child_env | QUIET_MLFLOW | {"PYTHONPATH": ""}
    subprocess.run([sys.executable, "-c", code], env=env, timeout=120, check=True)
    assert_close(np.load("out.npy"), expected)
    names = {line.partition("==")[0] for line in Path(folder, "requirements.txt").read_text().split()}
    assert {"torch", "hydra-core", "mlflow"} <= names and "orchestrator" not in names


PROJECT = {
    "shop/__init__.py": "",
    "shop/sizes.py": "WIDTH = 6",
    "shop/layers.py": "from torch.nn import Linear",
    "shop/keys.py": "TOKEN = 'secret'",
    "shop_password.py": "PASSWORD = 'secret'",
    "shop/data.py": "import users_own\nfrom . import keys",
    "shop/net.py": """
from .sizes import WIDTH

def layer():
    from shop import layers
    return layers.Linear(WIDTH, 3)

def make():
    return layer()

def rows():
    import shop_password, shop.data
    return shop.data.users_own.Points()
""",
}


def test_only_the_files_that_the_model_imports_travel(work, monkeypatch):
    monkeypatch.syspath_prepend(work)
    Path("shop").mkdir()
    for name, text in PROJECT.items():
        Path(name).write_text(text)
    job = ["model._target_=shop.net.make", "data._target_=shop.net.rows", "train.epochs=1", "tracking.enabled=true"]
    run_id = train("run", *job)["mlflow_run_id"]
    code = Path(mlflow_store.connect(mlflow_store.resolve(None)).download_artifacts(run_id, "model"), "code")
    found = {file.stem for file in code.rglob("*.py")}
    assert found == {"__init__", "net", "sizes", "layers", "orchestrator_model_loader"}
