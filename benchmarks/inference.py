"""Frozen ResNet-50 features beside eager, channels-last and ONNX Runtime; and rows over unequal workers."""

import copy
import itertools
import os
import tempfile
import time
import warnings
from typing import Any

import numpy as np
import torch
from torch import nn

import orchestrator as orc
from benchmarks.timing import race
from orchestrator.models.pretrained import Backbone

_SLOWER, _ROW_SECONDS, _ROWS = 2.2, 0.002, 64


def features(iterations: int) -> dict[str, Any]:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    model, x = Backbone("microsoft/resnet-50").eval(), torch.rand(8, 3, 256, 128)
    last, x_last = copy.deepcopy(model).to(memory_format=torch.channels_last), x.to(memory_format=torch.channels_last)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(model, (x,), f"{folder}/m.onnx", input_names=["x"], verbose=False)
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(f"{folder}/m.onnx", settings, ["CPUExecutionProvider"])
    began, predictions = time.perf_counter(), orc.predict(model, [x] * (iterations + 200))
    torch.testing.assert_close(list(itertools.islice(predictions, 5))[-1], model(x), rtol=1e-2, atol=1e-3)
    warm_up = time.perf_counter() - began
    contenders = {
        "eager": lambda: model(x),
        "channels-last": lambda: last(x_last),
        "ONNX Runtime": lambda: session.run(None, {"x": x.numpy()}),
        "ours": lambda: next(predictions),
    }
    seconds, stamps = race(contenders, [torch.get_num_threads()], budget=0.6), [time.perf_counter()]
    stamps += [time.perf_counter() for _ in itertools.islice(predictions, iterations)]
    latency = np.diff(stamps) * 1000
    return {
        "speed-up": {name: seconds["eager"] / own for name, own in seconds.items()},
        "ours": {
            "backend": predictions.notes["backend"],
            "warm-up s": warm_up,
            "iterations": len(latency),
            "images/s": 8000 / latency.mean(),
            "median ms": np.median(latency),
            "p99 ms": np.percentile(latency, 99),
        },
    }


class Uneven(nn.Module):
    """Stands for work on two devices, of which worker 1's is slower: it waits a fixed time for each row."""

    def __init__(self) -> None:
        super().__init__()
        self.layer = nn.Linear(256, 256)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        import ray

        slow = ray.get_runtime_context().get_actor_name().startswith("worker-1")
        time.sleep(len(x) * _ROW_SECONDS * (_SLOWER if slow else 1))
        return self.layer(x)


def uneven() -> dict[str, Any]:
    model, x, times = orc.Sharded(Uneven()), torch.randn(_ROWS, 256), []
    with orc.place(model, "cpu_workers", workers=2):
        optimizer = orc.optimizer(model, torch.optim.Adam)
        for _ in range(50):
            began = time.perf_counter()
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
            times.append(time.perf_counter() - began)
        print(orc.explain(model))
    ideal, step = _ROWS * _ROW_SECONDS / (1 + 1 / _SLOWER), float(np.median(times[10:]))
    equal = _ROWS / 2 * _ROW_SECONDS * _SLOWER
    return {
        "step": {
            "ms": step * 1000,
            "ideal ms": ideal * 1000,
            "equal shares ms": equal * 1000,
            "over ideal": step / ideal,
        }
    }
