"""A Hydra application of someone else's, under `hydra/launcher=orchestrator`."""

import json
import sys
from pathlib import Path

import pytest
from commands import started

from orchestrator.tracking import mlflow_store

pytestmark = pytest.mark.slow
APP = """
import json, logging, os, hydra
from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from omegaconf import OmegaConf

OmegaConf.register_new_resolver("twice", lambda x: 2 * x, replace=True)

class Note(Callback):
    def on_job_end(self, config, job_return, **kwargs):
        open(f"{config.hydra.runtime.output_dir}/ended", "w").write(job_return.status.name)

@hydra.main("conf", "config", "1.3")
def main(config):
    logging.getLogger("app").info("seed %s", config.seed)
    json.dump([os.getpid(), HydraConfig.get().job.num], open("ran.json", "w"))
    return config.doubled / config.net.width

if __name__ == "__main__":
    main()
"""
CONFIG = """
defaults: [net: small, _self_]
seed: 0
doubled: ${twice:${seed}}
hydra:
  job: {chdir: true}
  sweep: {dir: out}
  callbacks: {note: {_target_: app.Note}}
"""


@pytest.fixture
def app(work):
    Path("conf/net").mkdir(parents=True)
    files = {
        "app.py": APP,
        "conf/config.yaml": CONFIG,
        "conf/net/small.yaml": "width: 2",
        "conf/net/no.yaml": "width: 0",
    }
    for name, text in files.items():
        Path(name).write_text(text)
    return [sys.executable, "app.py", "-m", "hydra/launcher=orchestrator"]


def runs():
    return {run.info.run_name: run for run in mlflow_store.connect(mlflow_store.resolve(None)).search_runs(["1"])}


def test_batches_share_their_workers_and_hydras_own_features_work(app, child_env):
    options = ["hydra.launcher.placement=cpu_workers", "hydra.launcher.workers=2", "hydra.sweeper.max_batch_size=3"]
    with started([*app, "seed=range(6)", *options], child_env) as command:
        command.wait()
    pids, numbers = zip(*(json.loads(Path(f"out/{n}/ran.json").read_text()) for n in range(6)))
    assert numbers == tuple(range(6)) and len(set(pids)) <= 2 and command.process.pid not in pids
    assert "seed 4" in Path("out/4/app.log").read_text() and Path("out/4/ended").read_text() == "COMPLETED"
    assert "seed=4" in Path("out/4/.hydra/overrides.yaml").read_text() and Path("out/multirun.yaml").exists()
    found = runs()
    assert len(found) == 7 and found["seed=2"].data.metrics["result"] == 2
    assert found["app"].data.metrics["result_mean"] == 2.5 and found["app"].info.status == "FINISHED"


@pytest.mark.parametrize("placement", ["auto", "cpu_workers"])
def test_a_job_that_fails_lets_the_others_finish(app, child_env, placement):
    with started([*app, "net=no,small", "seed=3", f"hydra.launcher.placement={placement}"], child_env) as command:
        assert "ZeroDivisionError" in (output := command.wait(1)) and "ImportError" not in output
    assert [Path(f"out/{n}/ended").read_text() for n in (0, 1)] == ["FAILED", "COMPLETED"]
    found = runs()
    assert found["net=no"].info.status == "FAILED" and found["net=small"].data.metrics["result"] == 3
    assert found["app"].info.status == "FAILED"


def test_auto_moves_the_jobs_to_workers(app, child_env):
    patience = "import orchestrator.sweeps.sweep as sweep; sweep._START_SECONDS = sweep._IMPORT_SECONDS = 0"
    Path("app.py").write_text(APP.replace("    main()", f"    {patience}; main()"))
    with started([*app, "seed=range(5)", "hydra.launcher.workers=2"], child_env) as command:
        command.wait()
    pids = [json.loads(Path(f"out/{n}/ran.json").read_text())[0] for n in range(5)]
    assert pids[0] == command.process.pid not in pids[1:]
