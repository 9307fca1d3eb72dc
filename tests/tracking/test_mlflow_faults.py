"""A real MLflow store or server that fails, and what it holds afterwards."""

import getpass
import http.client
import http.server
import json
import os
import shutil
import signal
import socket
import sys
import threading
import time
from contextlib import closing, nullcontext, suppress
from pathlib import Path

import pytest
from commands import OWN, QUIET_MLFLOW, result_of, started, train, until

import orchestrator as orc
from orchestrator.cli.main import main
from orchestrator.tracking import mlflow_sink, mlflow_store
from orchestrator.tracking.events import Metrics

pytestmark = pytest.mark.slow
JOB = [*OWN, "tracking.enabled=true", "train.epochs=5"]
OUTAGE_SECONDS = float(os.environ.get("OUTAGE_SECONDS", 3))


@pytest.fixture(scope="module")
def empty_store(tmp_path_factory):
    path = tmp_path_factory.mktemp("store") / "mlflow.db"
    mlflow_store.connect(f"sqlite:///{path}")
    return path


@pytest.fixture
def client(work, empty_store):
    shutil.copy(empty_store, "mlflow.db")
    return mlflow_store.connect(mlflow_store.resolve(None))


class Gateway(http.server.BaseHTTPRequestHandler):
    """Passes requests on to the real server, but answers `status` from the run's first metrics until `down_until`."""

    def relay(self):
        body, gateway = self.rfile.read(int(self.headers.get("Content-Length", 0))), self.server
        if gateway.down_until is None and b"train/loss" in body:
            gateway.down_until = time.monotonic() + gateway.outage
        status, content = gateway.status, b"down"
        if time.monotonic() >= (gateway.down_until or 0):
            with closing(http.client.HTTPConnection("127.0.0.1", gateway.real_port, timeout=30)) as connection:
                connection.request(self.command, self.path, body, dict(self.headers))
                response = connection.getresponse()
                status, content = response.status, response.read()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = relay

    def log_message(self, *_):
        pass


@pytest.fixture
def gateway(client, child_env):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def listening():
        with suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
            return True

    env = child_env | QUIET_MLFLOW | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with (
        started([sys.executable, "-m", "mlflow", "server", "--port", str(port), "--workers", "1"], env),
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), Gateway) as server,
    ):
        until(listening)
        server.real_port, server.down_until, server.status = port, None, 503
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def require_whole(client, folder):
    run_id = result_of(folder)["mlflow_run_id"]
    events = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    for name in {name for event in events for name in event["values"]}:
        expected = sorted((event["step"], event["values"][name]) for event in events if name in event["values"])
        assert sorted((one.step, one.value) for one in client.get_metric_history(run_id, name)) == expected
    assert client.get_run(run_id).info.status == "FINISHED"
    return client.get_run(run_id)


def test_an_outage_loses_nothing_and_resume_sends_what_a_longer_one_kept_back(client, gateway, monkeypatch, capsys):
    uri = f"http://127.0.0.1:{gateway.server_port}"
    gateway.outage = OUTAGE_SECONDS
    train("short", *JOB, f"tracking.uri={uri}", "tracking.experiment=served")
    assert capsys.readouterr().out.count("Warning: MLflow") == 1
    run = require_whole(client, "short")
    assert "model/MLmodel" in [file.path for file in mlflow_store.connect(uri).list_artifacts(run.info.run_id, "model")]

    gateway.outage, gateway.down_until = 1000, None
    with monkeypatch.context() as patch:
        patch.setattr(mlflow_sink, "_OUTAGE_SECONDS", 1)
        train("long", *JOB, f"tracking.uri={uri}", "tracking.model=false")
    assert "send the rest with resume=" in capsys.readouterr().out
    until(lambda: "outbox" not in [thread.name for thread in threading.enumerate()])
    gateway.down_until = 0
    assert main(["train", "resume=long"]) == 0
    require_whole(client, "long")


@pytest.mark.parametrize("status", [401, 503])
def test_track_outlives_a_refusal_also_under_async_logging(client, gateway, monkeypatch, status):
    monkeypatch.setenv("MLFLOW_ENABLE_ASYNC_LOGGING", "true")
    gateway.outage, gateway.status = OUTAGE_SECONDS, status
    with orc.track("run", uri=f"http://127.0.0.1:{gateway.server_port}") as run:
        run.log(0, **{"train/loss": 0.5})
    found = client.get_run(run.run_id)
    assert (found.info.status, found.data.metrics["train/loss"]) == ("FINISHED", 0.5) and gateway.down_until


def test_an_unwritable_artifact_store_and_the_names_of_things(client, capsys, monkeypatch):
    monkeypatch.setattr(mlflow_sink, "_RETRY_SECONDS", 0.01)
    Path("a file").touch()
    experiment = client.create_experiment("from the environment", artifact_location=str(Path("a file/x").resolve()))
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "from the environment")
    train("out", *JOB, "tracking.model=false")
    assert capsys.readouterr().out.count("Warning: MLflow did not take the run's files") == 1
    run = require_whole(client, "out")
    assert (run.info.experiment_id, run.info.user_id) == (experiment, getpass.getuser())
    assert run.info.run_name == "local: users_own.Net on users_own.Points"
    assert (run.data.params["model.name"], run.data.params["data.name"]) == ("users_own.Net", "users_own.Points")
    assert "model.hidden" not in run.data.params


def test_a_deleted_experiment_is_left_deleted_and_tracking_goes_on(client, capsys):
    first = train("out", *JOB, "tracking.model=false")
    client.delete_experiment(first["mlflow_experiment_id"])
    assert main(["train", "resume=out", "train.epochs=6"]) == 0
    assert "is deleted, so this run is in 'orchestrator-2'" in capsys.readouterr().out
    assert require_whole(client, "out").info.run_id != first["mlflow_run_id"]
    assert client.get_experiment(first["mlflow_experiment_id"]).lifecycle_stage == "deleted"


def test_a_store_that_cannot_be_made_leaves_no_part_of_itself(work, monkeypatch):
    def full_disk(engine):
        with engine.begin() as connection:
            connection.exec_driver_sql("create table begun (x)")
        raise OSError("database or disk is full")

    monkeypatch.setattr("mlflow.store.db.utils._initialize_tables", full_disk)
    with pytest.raises(OSError, match="full"):
        mlflow_store.connect(mlflow_store.resolve(None))
    assert not [path for path in work.iterdir() if path.suffix != ".lock"]


def test_a_reopened_run_gets_no_child_twice(client):
    run_id = None
    for names in ("ab", "bc"):
        sink = mlflow_sink.MlflowSink(None, None, "parent", run_id, print, Path())
        for name in names:
            sink.child(name, {"lr": 0.1}, [Metrics(3, {"loss": 2.0})])
        assert sink.close("FINISHED")
        run_id = sink.run_id
    children = client.search_runs([sink.experiment_id], f"tags.`mlflow.parentRunId` = '{run_id}'")
    found = sorted(
        (run.info.run_name, run.info.status, run.data.params["lr"], run.data.metrics["loss"]) for run in children
    )
    assert found == [(name, "FINISHED", "0.1", 2.0) for name in "abc"]


@pytest.mark.parametrize("status", ["FINISHED", "KILLED"])
def test_after_a_signal_the_status_goes_ahead_of_the_children(client, monkeypatch, request, status):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores the signal
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    sink, seen = mlflow_sink.MlflowSink(None, None, "parent", None, print, Path()), []
    sink.wait_until_open()

    def slow_child(*_):
        seen.append(client.get_run(sink.run_id).info.status)
        if status == "FINISHED" and len(seen) == 2:
            os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.05)

    monkeypatch.setattr(sink, "_log_child", slow_child)
    for n in range(20):
        sink.child(str(n), {}, [])
    with pytest.raises(KeyboardInterrupt) if status == "FINISHED" else nullcontext():
        sink.close(status)
    assert client.get_run(sink.run_id).info.status == status
    assert seen[0] == "RUNNING" and len(seen) < 20 if status == "FINISHED" else seen == ["KILLED"] * 20
