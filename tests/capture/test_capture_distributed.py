"""A step under DDP and torchrun."""

import socket
import sys

import pytest
from commands import ROOT, started


@pytest.mark.slow
def test_a_step_under_ddp_is_recorded_with_its_collectives(work, child_env):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*torchrun, f"--master-port={port}", str(ROOT / "tests/support/two_ranks.py")]
    with started(command, child_env | {"GLOO_SOCKET_IFNAME": "lo"}) as ranks:
        assert "hook " in ranks.wait()
