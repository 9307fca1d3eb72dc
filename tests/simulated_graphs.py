"""A stand-in for CUDA graphs on the CPU, with what matters about them: a capture computes nothing, and a launch reads
and writes the addresses that the capture saw.
"""

from contextlib import nullcontext

import torch

from orchestrator.capture import faults, graphs
from orchestrator.optim import stepper


class SimulatedDevice:
    device = torch.device("cpu")
    captures = launches = 0
    fails_at = None

    def __init__(self, nodes):
        self.current, self.keep = nullcontext, lambda tensor, stream: None
        self.switch_to = self.mark = lambda stream: None
        self.wait = lambda stream, mark: None

    def run(self, function):
        function()

    def capture(self, function):
        SimulatedDevice.captures += 1
        if SimulatedDevice.captures == self.fails_at:
            raise RuntimeError("operation not permitted when stream is capturing")
        run, (values,) = function.func, function.args
        given, random = dict(values), torch.get_rng_state()
        storages = [b.storage() for b in self.trace.buffers if b.storage] + [
            t.untyped_storage() for t in given.values()
        ]
        saved = [storage.clone() for storage in storages]
        run(values)
        for storage, copy in zip(storages, saved):
            storage.copy_(copy)
        torch.set_rng_state(random)
        made = {n: tensor for n, tensor in values.items() if n not in given}
        for tensor in made.values():
            tensor.untyped_storage().fill_(255)

        def launch():
            SimulatedDevice.launches += 1
            own = dict(given)
            run(own)
            for n, tensor in made.items():
                tensor.untyped_storage().copy_(own[n].untyped_storage())

        return launch


class Replay(graphs.GraphReplay):
    def __init__(self, trace, nodes, device):
        device.trace = trace
        super().__init__(trace, nodes, device)


def install(monkeypatch):
    """Make the CPU take every path that a GPU takes under orc.capture."""
    monkeypatch.setattr(graphs, "device_for", SimulatedDevice)
    monkeypatch.setattr(graphs, "GraphReplay", Replay)
    monkeypatch.setattr(stepper, "replays_on_host", lambda device: False)
    monkeypatch.setattr(faults.Faults, "defers", lambda self, device: True)
    for name, value in (("captures", 0), ("launches", 0), ("fails_at", None)):
        monkeypatch.setattr(SimulatedDevice, name, value)
    return SimulatedDevice
