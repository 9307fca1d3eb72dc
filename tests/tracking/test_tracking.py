"""MLflow, the Ray dashboard and Prometheus, for real."""

import itertools
import json
import os
import re
import shutil
import signal
import socket
import sys
import urllib.parse
import urllib.request
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from commands import OWN, QUIET_MLFLOW, ROOT, refusal, result_of, script, started, train, until

from orchestrator.cli.main import main
from orchestrator.jobs.training.command import train as train_here
from orchestrator.tracking import events, mlflow_sink, mlflow_store, plots

pytestmark = pytest.mark.slow
PANELS = json.loads((ROOT / "dashboards/grafana/dashboards/orchestrator.json").read_text())["panels"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def fetch(url):
    with suppress(OSError), urllib.request.urlopen(url, timeout=5) as response:
        return response.read()
    return None


def runs():
    client = mlflow_store.connect(mlflow_store.resolve(None))
    return client.search_runs([client.get_experiment_by_name("orchestrator").experiment_id])


def test_runs_started_together_on_a_new_store_and_their_status(work, child_env, capsys):
    endless = script("train", *OWN, "placement=local", "train.epochs=100000", "output_dir=endless")
    with (
        started(endless, child_env) as first,
        started(script("train", *OWN, "model.broken=true", "placement=local"), child_env) as second,
    ):
        with started(script("train", *OWN, "placement=local"), child_env) as third:
            third.wait()
        second.wait(1)
        until(lambda: Path("endless/checkpoints").exists())
        first.process.send_signal(signal.SIGTERM)
        first.wait(143)
    status = {run.info.status: run.info.run_id for run in runs()}
    assert set(status) == {"FINISHED", "FAILED", "KILLED"}
    reached = re.search(r"reached epoch (\d+)", refusal(capsys, "train", "resume=endless", "train.epochs=1"))
    assert main(["train", "resume=endless", f"train.epochs={reached[1]}"]) == 0
    assert result_of("endless")["mlflow_run_id"] == status["KILLED"]
    assert sorted(run.info.status for run in runs()) == ["FAILED", "FINISHED", "FINISHED"]


def test_odd_names_lose_no_metric(work):
    names = ["a=b (50%)", "a+b (50%)", "../up", "Zürich", "x/", "$y$"]
    Path("t.csv").write_text(
        "group,x,y\n" + "".join(f"{names[n % 6]},{n}.5,{n}.25\n" for n in range(60)), encoding="utf-8"
    )
    job = ["model=routed", "data=table", "data.path=t.csv", "data.target=y", "data.route_by=group", "train.epochs=1"]
    train("out", *job, "tracking.enabled=true", "data.validation_fraction=0.3")
    (run,) = runs()
    rows = [value for name, value in run.data.metrics.items() if name.startswith("label_rows/")]
    assert (len(rows), sum(rows)) == (6, 34)
    assert (run.data.params["data.route_by"], run.data.tags["placement"]) == ("group", "local")


@pytest.mark.parametrize("listening", [False, True])
def test_a_server_that_is_down_or_silent_costs_one_warning(work, capsys, monkeypatch, listening):
    monkeypatch.setattr(mlflow_sink, "_SERVER_SECONDS", 1)
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if listening:
            server.listen()
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:secret@127.0.0.1:{server.getsockname()[1]}")
        assert train("out", *OWN, "tracking.enabled=true")["mlflow_run_id"] is None
    output = capsys.readouterr().out
    assert output.count("Warning: MLflow") == 1 and "secret" not in output
    assert Path("out/metrics.jsonl").read_text().count("train/loss") == 20


@pytest.fixture
def page():
    """Set SCREENSHOTS to a folder to keep what it shows."""
    if not shutil.which("chromium"):
        pytest.skip("Chromium is missing")
    from playwright.sync_api import sync_playwright

    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    with sync_playwright() as playwright:
        only_here = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=[*quiet, only_here])
        page = browser.new_page(
            viewport={"width": 1400, "height": 2400}
        )  # MLflow draws only the charts that are in view
        page.set_default_timeout(60_000)
        yield page
        browser.close()


def keep(page, name):
    if "SCREENSHOTS" in os.environ:
        page.wait_for_timeout(2000)
        page.screenshot(
            path=Path(os.environ["SCREENSHOTS"], name), clip={"x": 0, "y": 0, "width": 1400, "height": 1400}
        )


def runs_in_progress(command):
    children = psutil.Process(command.process.pid).children()
    return [child for child in children if "--multiprocessing-fork" in child.cmdline()]


def test_the_parts_of_steps_are_drawn_on_one_scale(work, monkeypatch):
    drawn = []
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda figure, *_, **__: drawn.append(figure))
    run = {"recorded": True, "samples_per_second": 1, "peak_memory_mb": 1, "peak_gpu_memory_mb": 1}
    runs = [run | {"name": str(ms), "gpu_utilisation": 50, "step_ms": {"members": ms, "head": 1}} for ms in (8, 42)]
    plots.comparison(work / "comparison.png", runs, {"per_gpu": "It cost $5 and $6."})
    speed, steps, *others = drawn[0].axes
    assert [bar.get_width() for bar in steps.patches if bar.get_width()] == [8, 42, 1, 1]
    assert speed.get_yticklabels()[-1].get_text() == "per_gpu" and "$6" in steps.texts[-1].get_text()
    assert "GPU busy, %" in [axes.get_title() for axes in others]


def test_compare_and_its_link_to_mlflow(work, child_env, request):
    job = ["compare.placements=[local,fractional,per_gpu]", "train.epochs=4", "tracking.dashboard=false"]
    job += ["placement.workers=2", "output_dir=out"]
    with started(script("compare", *job), child_env) as command:
        until(lambda: "== per_gpu" in command.output, 400)
        until(lambda: runs_in_progress(command))
        runs_in_progress(command)[0].kill()
        output = command.wait(1)
    assert re.search(r"per_gpu +failed", output) and re.search(r"fractional +[\d,]+ .* MB +\d+%", output)
    assert "status -9" in json.loads(Path("out/comparison.json").read_text())["failed"]["per_gpu"]
    assert re.search(r"baseline +[\d,]+ +1\.00x", output) and Path("out/comparison.png").exists()
    assert re.search(r"local +[\d,]+ +[\d.]+x +yes", output) and re.search(r"local-eager +[\d,]+ +[\d.]+x +no", output)
    for own in json.loads(Path("out/comparison.json").read_text())["runs"]:
        assert own["total_seconds"] > own["startup_seconds"] + 4 * 1437 / own["samples_per_second"]
        assert re.search(rf"{own['name']} .* s +{own['total_seconds']:.1f} s", output)
    one_after_another = sorted(runs(), key=lambda run: run.info.start_time)
    names = [run.info.run_name.split(":")[0] for run in one_after_another]
    assert names == ["baseline", "local", "local eager", "fractional", "fractional eager", "FAILED per_gpu"]
    assert one_after_another.pop().info.status == "FAILED"
    assert all(a.info.end_time < b.info.start_time for a, b in itertools.pairwise(one_after_another))
    for run in one_after_another:
        parts = [value for name, value in run.data.metrics.items() if name.startswith("result/step_ms_")]
        assert len(parts) == 5 and sum(parts) == pytest.approx(1000 * run.data.metrics["result/step_seconds"])
    page, port = request.getfixturevalue("page"), free_port()
    link = re.search(r"Comparison: (\S+)", output)[1].replace(":5000", f":{port}")
    env = child_env | QUIET_MLFLOW | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with started([sys.executable, "-m", "mlflow", "ui", "--port", str(port), "--workers", "1"], env):
        until(lambda: fetch(f"http://127.0.0.1:{port}/health"))
        page.goto(link)
        cards = page.locator("[data-testid=experiment-view-compare-runs-card]")
        cards.nth(1).get_by_text("result/step_ms_transfer").last.wait_for()
        page.get_by_text("FAILED per_gpu").first.wait_for()
        for n, name in enumerate(["samples_per_second", "step_ms_members", "peak_memory_mb", "cpu_utilisation"]):
            cards.nth(n).get_by_text(f"result/{name}").first.wait_for()
        keep(page, "mlflow.png")
        page.get_by_placeholder("Search metric charts").fill("result/(samples|startup|test_acc)")
        chart = page.locator("[data-testid=experiment-view-compare-runs-card]", has_text="result/samples_per_second")
        for name in ("baseline", "local"):
            speed = result_of(f"out/{name}")["samples_per_second"]
            chart.get_by_text(str(int(round(speed, 2)))).first.wait_for()
            assert name in chart.inner_text()


@pytest.mark.parametrize("percent", [0, 90])
def test_compare_says_when_the_machine_is_busy(work, monkeypatch, capsys, percent):
    monkeypatch.setattr("psutil.cpu_percent", lambda _: percent)
    monkeypatch.setattr("orchestrator.jobs.compare._failure", lambda config: train_here(config) and None)
    job = ["compare.placements=[local]", "compare.eager=false", "train.epochs=1", "model.members=2"]
    assert main(["compare", *job, "tracking.enabled=false"]) == 0
    assert ("ranking is doubtful" in capsys.readouterr().out) == bool(percent)


def test_an_ensembles_learning_curves_are_means_beside_named_members(work, monkeypatch):
    drawn = []
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda figure, *_, **__: drawn.append(figure))
    curves = {"train": [9.0, 4.0], "validation, member 0": [3.0, 2.0], "validation, member 1": [2.0, 1.0]}
    members = [
        {"member": n, "status": status, "ended_epoch": 2, "options": {"lr": 10**n}}
        for n, status in enumerate(["trained", "stopped", "diverged"])
    ]
    plots.learning_curves(work / "curves.png", curves | {"validation, member 2": [4.0]}, members)
    means, each = ({line.get_label(): list(line.get_ydata()) for line in axes.lines} for axes in drawn[0].axes)
    assert means == {"train": [3, 2], "validation": [3, 1.5]}
    assert list(each) == ["member 1, lr 10, stopped", "member 0, lr 1", "member 2, lr 100, diverged"]


@pytest.fixture(scope="module")
def live(tmp_path_factory, child_env):
    """A placed run that goes on, with a HOME of its own."""
    if not shutil.which("chromium") and not shutil.which("prometheus"):
        pytest.skip("Chromium and Prometheus are missing")
    home = tmp_path_factory.mktemp("live")
    env = {name: value for name, value in child_env.items() if not name.startswith("RAY_")} | {"HOME": str(home)}
    job = script(
        "train", "+placement=fractional", "placement.workers=2", "train.epochs=100000", "tracking.enabled=false"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        with started(job, env) as command:
            until(lambda: "rows/s" in command.output)
            yield command, env
            command.process.terminate()
            command.wait(143)


def test_the_ray_dashboard_shows_the_actors(live, page):
    url, token = re.search(r"Ray dashboard: (\S+).*cat (\S+)\)", live[0].output).groups()
    page.goto(url)
    page.locator("input[type=password]").fill(Path(token).read_text())
    page.get_by_role("button", name="Submit").click()
    for text in ("coordinator on ", "members[0-15]", "members[16-31]"):
        page.get_by_text(text).first.wait_for()
    assert re.search(r"worker-1-\w{4}", page.inner_text("body"))
    keep(page, "ray.png")


def test_prometheus_has_data_for_every_panel(live, work):
    if not shutil.which("prometheus"):
        pytest.skip("Prometheus is missing")
    config, address = Path(live[1]["HOME"], ".ray", "orchestrator-prometheus.yml"), f"127.0.0.1:{free_port()}"
    shutil.copy(ROOT / "dashboards/prometheus.yml", config)
    with started(
        ["prometheus", f"--config.file={config}", "--storage.tsdb.path=data", f"--web.listen-address={address}"],
        live[1],
    ):
        for panel in (panel for panel in PANELS if "GPU" not in panel["title"]):
            url = f"http://{address}/api/v1/query?query={urllib.parse.quote(panel['targets'][0]['expr'])}"
            assert until(lambda url=url: (body := fetch(url)) and json.loads(body)["data"]["result"], 90), panel[
                "title"
            ]


def test_the_gpu_panels_query_series_that_a_run_exports():
    exported = events.series(events.Metrics(0, {"gpu_utilisation/gpu_0": 1, "gpu_memory_mb/gpu_0": 1}))
    queried = {panel["targets"][0]["expr"] for panel in PANELS if "GPU" in panel["title"]}
    assert queried == {f"ray_orchestrator_{name}" for name, _, _ in exported}
