"""Run under torchrun by test_capture_distributed.py: recorded steps under DDP against eager ones of the plain loop."""

from contextlib import nullcontext

import torch
import torch.distributed as dist
from helpers import TIGHT, Headed, looped, mlp, rand, same_state, score
from torch import nn, optim
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import orchestrator as orc


def step_of(parallel, optimizer, accumulates):
    def step(x):
        optimizer.zero_grad()
        if accumulates:
            with parallel.no_sync():
                score(parallel(2 * x)).backward()
        loss = score(parallel(x))
        loss.backward()
        optimizer.step()
        dist.all_reduce(total := loss.detach().clone())
        return total

    return step


def case(name, recorded=True, stock=False, accumulates=False, hook=None, **options):
    torch.manual_seed(0)
    member = (lambda: nn.Sequential(mlp(4, 3), nn.BatchNorm1d(3)).double()) if name == "buffers" else mlp
    model = Headed(orc.Ensemble([member() for _ in range(4)]))
    twin, adam = looped(model), {"lr": 0.01, "eps": 1e-3}
    ours, theirs = (DistributedDataParallel(net, **options) for net in (model, twin))
    for parallel in (ours, theirs) if hook else ():
        parallel.register_comm_hook(None, hook)
    optimizer = optim.Adam(model.parameters(), **adam) if stock else orc.optimizer(model, optim.Adam, **adam)
    step = orc.capture(step_of(ours, optimizer, accumulates))
    loop = step_of(theirs, optim.Adam(twin.parameters(), **adam), accumulates)
    torch.manual_seed(1 + dist.get_rank())
    for n in range(30):
        x = rand(5, 4)
        with ours.no_sync() if n == 15 else nullcontext(), theirs.no_sync() if n == 15 else nullcontext():
            assert_close((step.eager if n % 7 == 6 and dist.get_rank() else step)(x), loop(x), **TIGHT)
    same_state(model, twin)
    assert step.recorded == recorded, (name, step.reason)
    print(name, step.reason)


dist.init_process_group("gloo")
case("plain")
case("stock", stock=True)
case("buffers")
case("accumulation", accumulates=True)
case("views", gradient_as_bucket_view=True)
case("static", static_graph=True, recorded=False)
case("unused", find_unused_parameters=True, recorded=False)
case("hook", hook=allreduce_hook, recorded=False)
dist.destroy_process_group()
