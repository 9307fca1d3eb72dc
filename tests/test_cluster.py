import sys

from commands import ROOT, started


def test_two_nodes_declared_gpus_a_busy_cluster_and_a_lost_node(work, child_env):
    with started([sys.executable, str(ROOT / "tests" / "two_nodes.py")], child_env) as command:
        output = command.wait()
    assert "is lost. Planning without it." in output and "Waiting up to" in output
