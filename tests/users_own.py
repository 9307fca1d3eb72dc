"""A user's own model, data and loss, as the command finds them by `_target_`. Some of them cause faults."""

import json
import os
import signal
from pathlib import Path

import psutil
import torch
from torch import nn

import orchestrator as orc
from orchestrator.cluster.server import WorkerServer
from orchestrator.jobs import checkpoints
from orchestrator.jobs.training.loop import Loop


class Member(nn.Sequential):
    def __setstate__(self, state):
        super().__setstate__(state)
        arm_faults()


class Net(nn.Module):
    def __init__(self, members=4, dropout=0.0, broken=False):
        super().__init__()
        last = Broken if broken else nn.Identity
        self.members = orc.Ensemble(
            [Member(nn.Linear(6, 8), nn.Tanh(), nn.Dropout(dropout), last()) for _ in range(members)], merge="mean"
        )
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Linear(8, 3))
        arm_faults()

    def forward(self, x):
        return self.head(self.members(x))


class Broken(nn.Module):
    def forward(self, x):
        if self.training:
            raise ZeroDivisionError("the member's own mistake")
        return x


class Points(torch.utils.data.Dataset):
    """Not tensors in memory, and with random augmentation."""

    def __init__(self, rows=100, seed=0):
        self.x = torch.randn(rows, 6, generator=torch.Generator().manual_seed(seed))

    def __len__(self):
        return len(self.x)

    def __getitem__(self, i):
        return self.x[i] + torch.randn(6) / 100, int(self.x[i, :3].argmax())


def smoothed(output, target, amount=0.1):
    return nn.functional.cross_entropy(output, target, label_smoothing=amount)


def strike(who, where):
    """Carry out, once, each fault in faults.json that is due: {"who", "where", "step", "how"}."""
    for n, fault in enumerate(json.loads(Path("faults.json").read_text())):
        done = Path(f"fault-{n}.done")
        if (fault["who"], fault["where"], str(fault["step"])) == (
            who,
            where,
            Path("step").read_text(),
        ) and not done.exists():
            done.touch()
            pid = int(Path("driver").read_text()) if who == "driver" else os.getpid()
            psutil.Process(pid).send_signal(getattr(signal, fault["how"]))


def before(owner, name, action):
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: (action(*args), original(*args, **kwargs))[1])


def arm_faults():
    if not Path("faults.json").exists() or hasattr(WorkerServer, "armed"):
        return
    WorkerServer.armed = True
    for where in ("forward", "backward", "step"):
        before(
            WorkerServer,
            where,
            lambda host, *_, where=where: 0 not in host.hosted["members"].numbers and strike("worker", where),
        )

    def at_step(loop, *_):
        if loop.setup.site is not None:
            loop.setup.site.client.usage()  # the workers have finished the step before
        Path("step").write_text(str(loop.state.step))
        strike("coordinator", "loop")
        strike("driver", "loop")

    def half_written(tensors, path, metadata):
        Path(path).write_bytes(b"half of a checkpoint")
        strike("driver", "checkpoint")

    Path("step").touch()
    before(Loop, "_advance", at_step)
    before(checkpoints.safetensors.torch, "save_file", half_written)
