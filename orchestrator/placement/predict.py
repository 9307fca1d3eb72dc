"""`orc.predict`: a frozen model over many batches, in order and in bounded memory."""

import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator, Sized
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.base import trees
from orchestrator.cluster import runtime
from orchestrator.cluster.client import Ticket, WorkerClient
from orchestrator.cluster.protocol import request, step_request
from orchestrator.cluster.server import WorkerServer
from orchestrator.cluster.shares import Shares
from orchestrator.containers.base import containers
from orchestrator.errors import InputError, one_of
from orchestrator.placement import launch, probe, survey
from orchestrator.placement.backends import BACKENDS, Backend, batch_seconds, synchronise
from orchestrator.placement.options import IN_PROCESS, Placement, parse
from orchestrator.placement.planner import Load, MemberCost, Workload
from orchestrator.placement.settings import applied
from orchestrator.transport.packing import pack, unpack
from orchestrator.watch import compare
from orchestrator.watch.values import size_of

Arguments = tuple[Any, ...]
Answer = tuple[Any, str]  # an output, and the backend that made it


def _whole(client: WorkerClient, stream: Iterator[Arguments]) -> Iterator[Answer]:
    """Whole batches, one at a time on each replica."""
    waiting: deque[Ticket[Answer]] = deque()
    for worker, args in zip(itertools.cycle(range(len(client))), stream):
        ready = [client.finish(waiting.popleft())] if len(waiting) == len(client) else []
        waiting.append(client.begin(worker, step_request(_infer, args, False)))
        yield from ready
    yield from map(client.finish, waiting)


def _cut(client: WorkerClient, stream: Iterator[Arguments]) -> Iterator[Answer]:
    """Each batch over all replicas, for when there are too few batches to keep them all busy."""
    shares = Shares({worker: slot.speed for worker, slot in enumerate(client.plan.workers)})
    for args in stream:
        sizes = shares.divide(len(args[0]))
        pieces = zip(*(x.split(list(sizes.values())) for x in args))
        answers = client.ask({worker: step_request(_infer, piece, True) for worker, piece in zip(sizes, pieces)})
        shares.measured(client.timings)
        outputs, names = zip(*answers.values())
        yield trees.combine(torch.cat, outputs), names[0]


def _load(server: WorkerServer, packed: bytes, backend: str, batches: int | None) -> None:
    """`batches` is how many this replica will get, if that is known."""
    model = unpack(packed, server.device).to(server.device).eval()
    server.scratch["backend"] = Backend(model, backend, batches)


def _infer(server: WorkerServer, args: Arguments, timed: bool) -> Answer:
    backend = server.scratch["backend"]
    output = backend(*args)
    if timed:
        synchronise()
    return output, backend.name


def _replicas(model: nn.Module, options: Placement, device: torch.device, stack: ExitStack) -> WorkerClient:
    """Workers with room for the model, whose outputs arrive on `device`. They stay until `stack` closes."""
    size = sum(map(size_of, (*model.parameters(), *model.buffers())))
    replica = Load((MemberCost(1.0, size),), replicated=True)
    actors = stack.enter_context(launch.launch(options, Workload({"": replica})))
    return stack.enter_context(actors.workers.connected(actors.plan, options.timeout, device))


def predict(
    model: nn.Module, batches: Iterable[Any], *, placement: str = "auto", backend: str = "auto", **options: Any
) -> "Predictions":
    """Iterate over `model(*batch)` for each batch, in eval mode and without gradients.

    Args:
        model: any module. Between batches it is as you left it, in its own mode.
        batches: each is a tensor, or a tuple or list of the model's arguments.
        placement: as for `orc.place`. Each worker holds the whole model, until the iteration ends or is dropped.
        backend: "eager", "compile", "onnx" or "auto", which replays batches of one shape and measures the others.
        **options: those of `orc.place`.

    Examples:
        >>> outputs = orc.predict(nn.Linear(8, 2), torch.randn(100, 8).split(32))
        >>> torch.cat(list(outputs)).shape
        torch.Size([100, 2])
    """
    containers(model)
    one_of("backend", backend, BACKENDS)
    if isinstance(batches, Tensor) or not isinstance(batches, Iterable):
        raise InputError(f"predict takes an iterable of batches, not a {type(batches).__name__}. Try x.split(256).")
    return Predictions(model, batches, parse(placement, options), backend)


class Predictions(Iterator[Any]):
    """An iterator of outputs. `notes` says what was chosen, and why."""

    def __init__(self, model: nn.Module, batches: Iterable[Any], options: Placement, backend: str) -> None:
        self.notes: dict[str, Any] = {}
        self._outputs = _run(model, batches, options, backend, self.notes)

    def __next__(self) -> Any:
        return next(self._outputs)

    def close(self) -> None:
        self._outputs.close()


def _evaluated(model: nn.Module, runner: Any, args: Arguments) -> Any:
    """Eval mode for this call only: between batches the model is the caller's.

    The modes are restored through `train()`, since a module may override it, say to merge an adapter's weights.
    """
    modes = [(module, module.training) for module in model.modules()]
    try:
        if any(training for _, training in modes):
            model.eval()
        with torch.no_grad():
            return runner(*args)
    finally:
        for module, training in modes:  # parents first, so that a child in another mode gets the last word
            if module.training != training:
                module.train(training)


def _run(model: nn.Module, batches: Iterable[Any], options: Placement, backend: str, notes: dict[str, Any]) -> Any:
    try:
        count = len(batches) if isinstance(batches, Sized) else None
    except TypeError:  # a DataLoader over a data set with no length
        count = None
    device = next(itertools.chain(model.parameters(), model.buffers()), torch.empty(0)).device
    stream: Iterator[Arguments] = (tuple(b) if isinstance(b, tuple | list) else (b,) for b in batches)
    if (first := next(stream, None)) is None:
        return
    stream = itertools.chain([first], stream)

    def here(args: Arguments) -> Arguments:
        return trees.map_tensors(lambda tensor: tensor.to(device), args)

    with ExitStack() as stack:
        if options.name == "auto":
            options = replace(options, name=_automatic(model, here(first), count, options, stack))
        notes |= {"placement": options.name, "workers": 0}
        if options.name not in IN_PROCESS:
            with applied(model, options):
                packed = pack(model)
            client = _replicas(model, options, device, stack)
            cut = count is not None and count < 2 * len(client) and _row_wise(model, here(first))
            notes |= {"workers": len(client), "division": "each batch is cut" if cut else "whole batches"}
            each = count if cut or count is None else math.ceil(count / len(client))
            client.ask_all(request(_load, packed, backend, each), setup=True)
            for output, notes["backend"] in (_cut if cut else _whole)(client, stream):
                yield output
            return
    launch.check(options, None)
    runner = Backend(model, backend, count, replay=options.name != "baseline")
    overrides = options.name == "baseline" or options.execution is not None
    for args in stream:
        with applied(model, options) if overrides else nullcontext():  # never across a yield
            output = _evaluated(model, runner, here(args))
        notes |= {"backend": runner.name, "backends": runner.notes, "recorded": runner.recorded}
        yield output


def _automatic(model: nn.Module, example: Arguments, count: int | None, options: Placement, stack: ExitStack) -> str:
    """Replicas pay only with more devices than one process can use, and enough work to repay their start."""
    own_gpus = len(survey.this_node().gpus)

    def seconds_saved() -> float:
        each = batch_seconds(lambda *args: _evaluated(model, model, args), example)
        return math.inf if count is None else count * each / 2

    may_join = count is not None and runtime.cluster_address(options.address) is not None
    if launch.is_on_cluster(options) or (may_join and seconds_saved() > probe.START_SECONDS):
        stack.enter_context(launch.ray_session(options))
    machine = launch.nodes()
    gpus = sum(len(node.gpus) for node in machine)
    cannot_run_here = not machine[0].cpus or (options.require_gpu and not own_gpus)
    if cannot_run_here or ((gpus > 1 or len(machine) > 1) and seconds_saved() > probe.START_SECONDS):
        return "per_gpu" if gpus or options.require_gpu else "cpu_workers"
    return "local"


def _row_wise(model: nn.Module, example: Arguments) -> bool:
    """Does the model give the same for two halves of this batch as for the whole?"""
    if not all(isinstance(x, Tensor) and x.dim() and len(x) == len(example[0]) > 1 for x in example):
        return False
    whole = trees.tensors(_evaluated(model, model, example))
    try:
        halves = [_evaluated(model, model, half) for half in zip(*(x.chunk(2) for x in example))]
        joined = trees.tensors(trees.combine(torch.cat, halves))
    except Exception:
        return False
    return all(compare.agree(a, b, b.dtype) for a, b in zip(joined, whole))
