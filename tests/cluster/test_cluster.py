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
