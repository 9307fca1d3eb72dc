"""Training functions in a module of the user's own."""

import logging
import os
import random
import signal
import sys
import time

import numpy as np
import torch
from torch import nn

import orchestrator as orc

SETTINGS = {"width": 4}
ALIAS = SETTINGS


class Defaults:
    steps = 3


def train(config):
    torch.manual_seed(config["seed"])
    np.random.seed(config["seed"])
    random.seed(config["seed"])
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # only a main thread may
    model = nn.Sequential(nn.Linear(3, SETTINGS["width"]), nn.Dropout(0.2), nn.Linear(SETTINGS["width"], 1))
    optimizer, losses = torch.optim.Adam(model.parameters(), config.get("lr", 0.01)), []
    for _ in range(Defaults.steps):
        x = torch.tensor(np.random.randn(8, 3) * random.random(), dtype=torch.float32)
        optimizer.zero_grad()
        (loss := model(x).square().mean()).backward()
        optimizer.step()
        losses.append(loss.item())
    print("trained", config["seed"])
    return {"loss": losses[-1], "curve": losses, "weights": model.state_dict()}


def surroundings():
    return {
        "dtype": torch.get_default_dtype(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "precision": torch.get_float32_matmul_precision(),
        "modes": (torch.is_grad_enabled(), torch.is_anomaly_enabled(), torch.empty(0).device.type),
        "threads": torch.get_num_threads(),
        "folder": os.getcwd(),
        "environment": (os.environ.get("OF_A_RUN"), os.environ.get("OF_THE_DRIVER")),
        "argv": list(sys.argv),
        "numpy": np.geterr(),
    }


def untidy(folder):
    found = surroundings() | {"draws": (random.random(), np.random.rand(), torch.rand(()).item())}
    torch.set_default_dtype(torch.float64)
    torch.use_deterministic_algorithms(True)
    torch.set_float32_matmul_precision("medium")
    torch.set_grad_enabled(False)
    torch.set_anomaly_enabled(True)
    torch.set_default_device("meta")
    torch.set_num_threads(3)
    os.chdir(folder)
    os.environ["OF_A_RUN"] = "1"
    del os.environ["OF_THE_DRIVER"]
    sys.argv.append("--more")
    np.seterr(all="raise")
    logging.basicConfig(filename="own.log", force=False)
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    return found


def edits_its_module(_):
    SETTINGS["width"] += 1
    return ALIAS["width"]


def fragile(how):
    print("about to", how, flush=True)
    if how == "raise":
        return 1 / 0
    if how == "exit":
        sys.exit(3)
    if how == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "freeze":
        os.kill(os.getpid(), signal.SIGSTOP)
    return how


def tracked(config):
    with orc.track("inner", params={"batch": 8}) as run:
        for step in range(3):
            run.log(step, rows=8, reward=config["lr"] * step + config["seed"], each=[1.0, 2.0])
    return {"error": config["lr"] + config["seed"], "text": "no figure"}


def pid_after(seconds):
    time.sleep(seconds)
    return os.getpid()


def allocate(megabytes):
    try:
        held = torch.empty(megabytes << 20, dtype=torch.uint8, device="cuda")
    except RuntimeError as error:  # torch words its refusal with NVML, which the null device lacks
        raise torch.OutOfMemoryError("CUDA out of memory") if "nvml" in str(error) else error from None
    return os.environ.get("CUDA_VISIBLE_DEVICES"), held[:2].fill_(7).clone()


def threads(_):
    return torch.get_num_threads()
