"""A user's own model, data and loss, as the command finds them by `_target_`. Some of them cause faults."""

import json
import os
import signal
import time
from pathlib import Path

import numpy as np
import psutil
import safetensors.torch
import torch
from PIL import Image
from torch import nn

import orchestrator as orc
from orchestrator.cluster.server import WorkerServer
from orchestrator.jobs.training.loop import Loop
from orchestrator.jobs.training.step import Steps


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


def branching(output, target):
    loss = nn.functional.cross_entropy(output, target)
    return loss if loss.item() < 1 else loss / 2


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
    take = Steps.take
    pauses = [int(fault["step"]) + n for fault in json.loads(Path("faults.json").read_text()) for n in (0, 1)]

    def up_to_the_next_fault(steps, first, last, *mark):
        return take(steps, first, min([last, *(pause for pause in pauses if pause > first)]), *mark)

    Steps.take = up_to_the_next_fault
    before(safetensors.torch, "save_file", half_written)


def prepare(image):
    """Unlike the built-in reading, this turns an image into its negative."""
    return 1 - 2 * torch.from_numpy(np.array(image.convert("L").resize((8, 8)))).unsqueeze(0) / 255


class Photos(torch.utils.data.Dataset):
    def __init__(self, root):
        self.files = sorted(Path(root).glob("*/*.png"))
        self.classes = sorted({file.parent.name for file in self.files})

    def __len__(self):
        return len(self.files)

    def __getitem__(self, i):
        return prepare(Image.open(self.files[i])), self.classes.index(self.files[i].parent.name)


class Waiting(Points):
    """Each item takes a while, and notes which process made it."""

    def __init__(self, rows=100, seconds=0.0):
        super().__init__(rows)
        self.seconds = seconds

    def __getitem__(self, i):
        time.sleep(self.seconds)
        Path(f"read-by-{os.getpid()}").touch()
        return super().__getitem__(i)


def three_splits():
    return Points(64, seed=0), Points(30, seed=1), Points(20, seed=2)


def with_own_folds(folds):
    return Points(10 * folds)


def errors(output, target):
    return (output.argmax(1) != target).sum()


def hits(output, target):
    return (output.argmax(1) == target).float().mean().item()


def mae(output, target):
    return (output - target).abs().mean()


def constant(output, target):
    return 1.0


class Unusual(nn.Module):
    """State that is not a plain tensor. The count of steps scales the output, so it must be resumed."""

    def __init__(self, storable=True):
        super().__init__()
        self.linear, self.calls, self.storable = nn.Linear(6, 3), 0, storable
        self.register_buffer("phase", torch.randn(6, dtype=torch.complex128))
        self.register_buffer("mixing", torch.eye(6).to_sparse())

    def forward(self, x):
        self.calls += self.training
        return self.linear((self.mixing @ x.t()).t() * self.phase.abs().float()) * (1 + self.calls / 100)

    def get_extra_state(self):
        return {"calls": self.calls, "seen": np.arange(self.calls)} if self.storable else object()

    def set_extra_state(self, state):
        self.calls = state["calls"]


class FromNumpy(torch.utils.data.Dataset):
    """The rows of rows.npy, in float64, with their sums as the targets."""

    def __init__(self):
        self.x = np.load("rows.npy")

    def __len__(self):
        return len(self.x)

    def __getitem__(self, i):
        return self.x[i], self.x[i].sum()


def linear(double=False):
    return nn.Linear(3, 1, dtype=torch.float64 if double else torch.float32)
