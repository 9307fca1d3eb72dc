"""Real clusters of several nodes, each made by a script in a process group of its own."""

import shutil
import subprocess
import sys

import pytest
from commands import ROOT, started

pytestmark = pytest.mark.slow


def test_two_nodes_declared_gpus_a_busy_cluster_a_task_and_a_lost_node(work, child_env):
    with started([sys.executable, str(ROOT / "tests/support/two_nodes.py")], child_env) as command:
        output = command.wait(seconds=900)
    assert "is lost. Planning without it." in output and "Waiting up to" in output


def test_submitted_jobs_use_their_cluster_and_a_node_that_joins_later(work, child_env):
    isolated = ["unshare", "--net"]
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))) or subprocess.run([*isolated, "true"]).returncode:
        pytest.skip("network namespaces need Linux, iproute2 and root")
    with started([*isolated, sys.executable, str(ROOT / "tests/support/namespaces.py")], child_env) as command:
        command.wait(seconds=900)


LATE_ONCE = """
import os, pathlib, psutil, time
from orchestrator.cluster import runtime, startup
ray = startup.load_ray()
init, runtime._SILENT_SECONDS, folders = ray.init, 0.5, []

def late_once(**options):
    folders.append(pathlib.Path(options["_temp_dir"]))
    context = init(**options)
    if len(folders) == 1:
        raise Exception("The current node timed out during startup.")
    return context

ray.init = late_once
with runtime.session("local", cpus=1, dashboard=False):
    assert ray.get(ray.remote(lambda: 42).remote()) == 42 and len(folders) == 2
    assert sum(p.name() == "raylet" and p.status() != "zombie" for p in psutil.Process().children()) == 1
    assert folders[1].parent.stat().st_mode & 0o777 == 0o700
runtime.release()
assert not folders[1].parent.exists()
"""


def test_a_failed_start_is_tried_again_in_a_private_folder(work, child_env):
    with started([sys.executable, "-c", LATE_ONCE], child_env) as command:
        output = command.wait()
    assert "Trying again" in output and "Waiting for Ray to start" in output
