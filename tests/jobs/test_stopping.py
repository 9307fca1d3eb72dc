"""A run on workers must end within 30 s of any fault, with our own message, and leave no process."""

import os
import signal
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from commands import OWN, refusal, script, started, until

from orchestrator.errors import ActorLost, Interrupted
from orchestrator.jobs.runs import checkpoints
from orchestrator.jobs.runs.signals import Signals

ENDLESS = [*OWN, "train.epochs=100000", "tracking.enabled=false", "tracking.dashboard=false", "output_dir=out"]
ONE_WORKER = ["placement=cpu_workers", "placement.workers=1"]


def titled(command, title):
    return [process for process in command.processes() if title in " ".join(process.cmdline()[:2])]


@contextmanager
def ending(command, status):
    """The block causes a fault."""
    yield
    command.wait(status, seconds=30)
    assert "Traceback" not in command.output
    assert f"train.py resume={Path('out').resolve()}" in command.output
    assert not command.processes()


@pytest.mark.slow
def test_a_killed_raylet_with_authentication_disabled(work, child_env):
    with started(script("train", *ENDLESS, *ONE_WORKER), child_env | {"RAY_AUTH_MODE": "disabled"}) as command:
        until(Path("out/metrics.jsonl").exists)
        with ending(command, 1):
            titled(command, "raylet/raylet")[0].kill()
    assert "raylet) died" in command.output


@pytest.mark.slow
def test_sigterm_with_a_frozen_worker(work, child_env):
    with started(script("train", *ENDLESS, *ONE_WORKER), child_env) as command:
        until(Path("out/metrics.jsonl").exists)
        with ending(command, 143):
            titled(command, "ray::serve")[0].suspend()
            time.sleep(0.5)
            command.process.terminate()
    assert "The last checkpoint stands" in command.output


@pytest.mark.slow
def test_sigterm_while_ray_starts(work, child_env):
    with started(script("train", *ENDLESS, *ONE_WORKER), child_env) as command:
        until(lambda: titled(command, "gcs_server"))
        with ending(command, 143):
            command.process.terminate()


@pytest.mark.slow
def test_a_closed_stdout_costs_nothing_and_a_hang_up_ends_in_a_checkpoint(work, child_env):
    arguments = script("train", *ENDLESS, "placement=local", "train.checkpoint_every=1000000")
    with subprocess.Popen(arguments, env=child_env, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            process.stdout.close()
            until(lambda: Path("out/metrics.jsonl").exists() or process.poll() is not None)
            process.send_signal(signal.SIGHUP)
            assert process.wait(30) == 129
        finally:
            process.kill()
        errors = process.stderr.read().decode()
    assert "resume=" in errors and "Traceback" not in errors and "BrokenPipe" not in errors
    assert checkpoints.Checkpoints(work / "out", 2).latest(print)["step"] > 0


@pytest.mark.slow
def test_sigterm_between_the_runs_of_a_sweep(work, child_env):
    sweep = ["-m", "seed=1,2,3,4,5,6", *OWN, "placement=local", "train.epochs=1", "tracking.enabled=false"]
    with started(script("train", *sweep, "output_dir=out"), child_env) as command:
        until(Path("out/0/result.json").exists)
        command.process.terminate()
        assert "Interrupted" in command.wait(143, seconds=30)
    assert not Path("out/5").exists()


def test_a_signal_that_comes_too_late_for_one_run_stops_the_sweep():
    with pytest.raises(Interrupted) as raised, Signals() as signals:
        signals.deferring = True
        os.kill(os.getpid(), signal.SIGTERM)
    assert raised.value.exit_code == 143


def test_ctrl_c_ends_only_the_wait_for_the_dashboard(monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda _: os.kill(os.getpid(), signal.SIGINT))
    with Signals() as signals:
        signals.wait(60)
    assert not signals()


@pytest.mark.slow
def test_a_start_up_timeout_is_our_own_message(work, capsys, monkeypatch):
    from orchestrator.cluster import runtime, startup

    def late(**_):
        raise Exception("The current node timed out during startup. This could happen because...")

    monkeypatch.setattr(runtime, "is_running", lambda: False)
    monkeypatch.setattr(runtime, "_shut_down", lambda: None)  # it would end the Ray that other tests share
    monkeypatch.setattr(startup.load_ray(), "init", late)
    message = refusal(capsys, "train", *ENDLESS, *ONE_WORKER)
    assert "Ray did not start: The current node timed out" in message and f"resume={work / 'out'}" in message


@pytest.mark.slow
def test_an_actor_that_the_memory_monitor_kills_counts_as_lost(monkeypatch):
    from orchestrator.cluster import actors

    def killed(*_, **__):
        raise actors.ray.exceptions.OutOfMemoryError("Task was killed due to the node running low on memory.")

    monkeypatch.setattr(actors.ray, "get", killed)
    with pytest.raises(ActorLost, match="The coordinator was killed by Ray's memory monitor"):
        actors.answer(None, 5, "The coordinator")
    monkeypatch.setattr(actors.ray, "wait", lambda *_, **__: None)
    assert actors.unanswered({"worker-0": None}, 1) == ["worker-0"]
