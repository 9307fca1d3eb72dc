"""Running the commands in this process or in one of their own."""

import json
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from safetensors.torch import load_file

from orchestrator.cli.main import main
from orchestrator.tracking import mlflow_store

ROOT = Path(__file__).parents[2]
QUIET_MLFLOW = {name: str(value) for name, value in mlflow_store.SETTINGS.items()}  # for a server of its own
OWN = ["model._target_=users_own.Net", "data._target_=users_own.Points", "train.batch_size=16"]


def train(name, *overrides):
    assert main(["train", "placement=local", "tracking.enabled=false", f"output_dir={name}", *overrides]) == 0
    return result_of(name)


def result_of(name):
    return json.loads(Path(name, "result.json").read_text())


def weights(name):
    return load_file(Path(name, "model.safetensors"))


def refusal(capsys, *arguments):
    capsys.readouterr()
    assert main(list(arguments)) == 1
    return capsys.readouterr().err


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "the wait ran out"
        time.sleep(0.2)
    return found


class Command:
    """A command in a process group of its own, with a mark by which all that it starts can be found."""

    def __init__(self, arguments, env):
        self.mark = uuid.uuid4().hex
        self.log = Path(f"log-{self.mark}").resolve()
        env = {
            name: value
            for name, value in env.items()
            if not name.startswith("RAY_") or name in ("RAY_AUTH_MODE", "RAY_AUTH_TOKEN_PATH")
        }
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                arguments,
                env=env | {"TEST_MARK": self.mark, "SPT_NOENV": "1"},
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    @property
    def output(self):
        return self.log.read_text()

    def wait(self, expected=0, seconds=400):
        assert self.process.wait(seconds) == expected, self.output
        return self.output

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                found += [process] if process.environ().get("TEST_MARK") == self.mark else []
        return found


@contextmanager
def started(arguments, env):
    command = Command(arguments, env)
    try:
        yield command
    finally:
        for process in command.processes():
            with suppress(psutil.Error):
                process.kill()
        command.process.wait(30)


def script(name, *arguments):
    return [sys.executable, str(ROOT / "scripts" / f"{name}.py"), *arguments]
