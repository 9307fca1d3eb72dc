"""`orc.predict`: a frozen model over many batches, in order and in bounded memory."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sized
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn

from orchestrator import trees
from orchestrator.analysis import equivalence
from orchestrator.cluster.host import Host
from orchestrator.cluster.links import Links
from orchestrator.cluster.shares import Shares
from orchestrator.containers.base import containers
from orchestrator.errors import InputError, one_of
from orchestrator.placement import planner, probe, survey
from orchestrator.placement.backends import BACKENDS, Backend, batch_seconds
from orchestrator.placement.options import IN_PROCESS, Placement
from orchestrator.placement.place import parse
from orchestrator.placement.settings import applied
from orchestrator.transport.frames import pack

Arguments = tuple[Any, ...]


def predict(
    model: nn.Module, batches: Iterable[Any], *, placement: str = "auto", backend: str = "auto", **options: Any
) -> "Predictions":
    """Iterate over `model(*batch)` for each batch, in eval mode and without gradients.

    A batch is a tensor, or a tuple or list of the model's arguments. `backend` is "eager", "compile", "onnx" or "auto".
    The options are those of `orc.place`. Workers end with the iteration, or when it is dropped or closed.
    """
    containers(model)
    one_of("backend", backend, BACKENDS)
    if isinstance(batches, Tensor) or not isinstance(batches, Iterable):
        raise InputError(f"predict takes an iterable of batches, not a {type(batches).__name__}. Try x.split(256).")
    return Predictions(model, batches, parse(placement, options), backend)


class Predictions:
    """An iterator of outputs. `notes` says what was chosen, and why."""

    def __init__(self, model: nn.Module, batches: Iterable[Any], options: Placement, backend: str) -> None:
        self.notes: dict[str, Any] = {}
        self._outputs = _run(model, batches, options, backend, self.notes)

    def __iter__(self) -> "Predictions":
        return self

    def __next__(self) -> Any:
        return next(self._outputs)

    def close(self) -> None:
        self._outputs.close()


def _evaluated(model: nn.Module, runner: Any, args: Arguments) -> Any:
    """Eval mode for this call only: between batches the model is the caller's."""
    training = [module for module in model.modules() if module.training]
    if training:
        model.eval()
    try:
        with torch.no_grad():
            return runner(*args)
    finally:
        for module in training:
            module.training = True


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

    if options.name == "auto":
        options = replace(options, name=_automatic(model, here(first), count, options))
    notes |= {"placement": options.name, "workers": 0}
    if options.name in IN_PROCESS:
        survey.plan_for(model, options)
        runner = Backend(model, backend, count)
        with applied(model, options):
            for args in stream:
                output = _evaluated(model, runner, here(args))
                notes |= {"backend": runner.name, "backends": runner.notes}
                yield output
        return
    with ExitStack() as stack:
        links = _replicas(model, options, stack)
        cut = count is not None and count < 2 * len(links) and _row_wise(model, here(first))
        notes |= {"workers": len(links), "division": "each batch is cut" if cut else "whole batches"}
        each = count if cut or count is None else -(-count // len(links))
        with applied(model, options):
            links.ask_all("run", _load, pack(model), backend, each, setup=True)
        for output, notes["backend"] in (_cut if cut else _whole)(links, stream):
            yield trees.map_tensors(lambda tensor: tensor.to(device), output)


def _automatic(model: nn.Module, example: Arguments, count: int | None, options: Placement) -> str:
    """Replicas pay only with more devices than one process can use, and enough work to repay their start."""
    gpus = len(survey.this_node().gpus)
    if gpus < 2 and options.address is None:
        return "local"
    seconds = batch_seconds(lambda *args: _evaluated(model, model, args), example)
    if count is not None and count * seconds / 2 < probe.START_SECONDS:
        return "local"
    return "per_gpu" if gpus else "cpu_workers"


def _replicas(model: nn.Module, options: Placement, stack: ExitStack) -> Links:
    size = sum(tensor.numel() * tensor.element_size() for tensor in (*model.parameters(), *model.buffers()))
    held = {"": planner.Load((planner.Member(1.0, size),), replicated=True)}
    if options.address is None:
        planner.plan(survey.machine(), held, options)  # refuse before Ray starts
    stack.enter_context(survey.ray_session(options))
    from orchestrator.cluster.crew import connected

    crew = stack.enter_context(
        survey.start_actors(planner.plan(survey.machine(), held, options), held, coordinator=False)
    )
    return stack.enter_context(connected(crew.workers, crew.plan, options.timeout))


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
    return all(equivalence.agree(a, b, b.dtype) for a, b in zip(joined, whole))


def _load(host: Host, packed: bytes, backend: str, count: int | None) -> None:
    host.scratch["backend"] = Backend(cloudpickle.loads(packed).to(host.device).eval(), backend, count)


def _infer(host: Host, args: Arguments) -> tuple[Any, str]:
    return host.scratch["backend"](*args), host.scratch["backend"].name


def _whole(links: Links, stream: Iterator[Arguments]) -> Iterator[tuple[Any, str]]:
    """Whole batches, one at a time on each replica."""
    waiting: deque[tuple[int, int]] = deque()
    for worker, args in zip(itertools.cycle(range(len(links))), stream):
        ready = [links.finish(*waiting.popleft())] if len(waiting) == len(links) else []
        waiting.append((worker, links.begin(worker, ("run", (_infer, args)))))
        yield from ready
    while waiting:
        yield links.finish(*waiting.popleft())


def _cut(links: Links, stream: Iterator[Arguments]) -> Iterator[tuple[Any, str]]:
    """Each batch over all replicas, for when there are too few batches to keep them all busy."""
    shares = Shares({worker: slot.speed for worker, slot in enumerate(links.plan.workers)})
    for args in stream:
        sizes = shares.divide(len(args[0]))
        pieces = zip(*(x.split(list(sizes.values())) for x in args))
        outputs, names = zip(*links.ask({w: ("run", (_infer, piece)) for w, piece in zip(sizes, pieces)}).values())
        shares.measured({worker: (links.spent[worker], links.round_trip[worker]) for worker in sizes})
        yield trees.combine(torch.cat, outputs), names[0]
