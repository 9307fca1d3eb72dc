"""Checking a group against the loop, once for each kind of call, on copies and without a trace."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from orchestrator import trees
from orchestrator.analysis.sampling import DeterministicMode
from orchestrator.analysis.shared import left_unchanged
from orchestrator.analysis.signature import KeepsState, LoopRaised, ModuleSignature, Unfusable, watch_members
from orchestrator.analysis.substitution import standing_in
from orchestrator.analysis.values import bytes_of
from orchestrator.analysis.watch import Watch
from orchestrator.call import Call
from orchestrator.compat.autograd import graph_nodes, is_custom_function
from orchestrator.compat.tensors import version
from orchestrator.randomness import RandomState

EDITS_INPUT = "edits its input in place"
PYTHON_RANDOM = "draws random numbers from Python or NumPy in forward"
UNSEEN_FUNCTION = "calls a custom autograd.Function under another name; write `YourFunction.apply(...)`"
# Relative to the largest value compared.
_TOLERANCES = {torch.float64: 1e-7, torch.float32: 1e-4, torch.bfloat16: 0.25, torch.float16: 0.1}


@contextmanager
def leaving_no_trace(signatures: Sequence[ModuleSignature]) -> Iterator[RandomState]:
    watch, state = watch_members(signatures), RandomState()
    try:
        yield state
    finally:
        watch.restore()
        state.restore()


@contextmanager
def unchanged_python(watch: Watch) -> Iterator[None]:
    """Around a forward that stands for a whole group. If it fails, or has an effect in Python, that is undone."""
    python_state = random.getstate()
    try:
        yield
        if watch.change():
            raise KeepsState
        if random.getstate() != python_state:
            raise Unfusable(PYTHON_RANDOM)
    except Exception:
        watch.restore()
        random.setstate(python_state)
        raise


def agree(ours: Tensor | None, loops: Tensor | None, dtype: torch.dtype, scale: float | None = None) -> bool:
    if ours is None or loops is None:
        return ours is loops
    if ours.shape != loops.shape or ours.dtype != loops.dtype:
        return False
    if not (ours.is_floating_point() or ours.is_complex()):
        return torch.equal(ours, loops)
    slack = _TOLERANCES.get(dtype, 1e-2) * (largest([loops]) if scale is None else scale)
    return torch.allclose(ours, loops, rtol=0, atol=slack + 1e-12, equal_nan=True)


def largest(tensors: Sequence[Tensor | None]) -> float:
    sizes = [t.detach().abs().nan_to_num(0, 0, 0).max().item() for t in tensors if t is not None and t.numel()]
    return max(sizes, default=0.0)


def coarsest(tensors: Sequence[Tensor]) -> torch.dtype:
    """The least precise dtype in a computation on `tensors`."""
    floats = [tensor for tensor in tensors if tensor.is_floating_point()]
    dtypes = [tensor.dtype for tensor in floats]
    dtypes += [torch.get_autocast_dtype(t.device.type) for t in floats if torch.is_autocast_enabled(t.device.type)]
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float32)


def cotangents(outputs: Sequence[Tensor]) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(output.shape, generator=generator).to(output) for output in outputs]


def gradients(outputs: Sequence[Tensor], seeds: Sequence[Tensor], leaves: Sequence[Tensor]) -> list[Tensor | None]:
    pairs = [(output, seed) for output, seed in zip(outputs, seeds) if output.requires_grad]
    wanted = [leaf for leaf in leaves if leaf.requires_grad]
    if not pairs or not wanted:
        return [None] * len(leaves)
    used, used_seeds = zip(*pairs)
    # Given edges and no tensors, a mode is not asked. So it stays on for the Python that the backward runs.
    ends = [[get_gradient_edge(tensor) for tensor in side] for side in (used, wanted)]
    found = iter(torch.autograd.grad(ends[0], ends[1], used_seeds, allow_unused=True))
    return [next(found) if leaf.requires_grad else None for leaf in leaves]


def copies(tree: Any) -> tuple[Any, list[Tensor]]:
    """A copy that may be edited in place, and the leaves that its gradients reach."""
    leaves: list[Tensor] = []

    def copy(tensor: Tensor) -> Tensor:
        leaves.append(
            (tensor.clone() if tensor.is_inference() else tensor.detach()).requires_grad_(tensor.requires_grad)
        )
        return leaves[-1].clone()

    return trees.map_tensors(copy, tree), leaves


def _own(tensors: Sequence[Tensor], trainable: int) -> list[Tensor]:
    return [t.detach().clone().requires_grad_(k < trainable) for k, t in enumerate(tensors)]


class Differs(Unfusable):
    """The numbers do not agree."""


def check(
    signatures: Sequence[ModuleSignature], call: Call, fused: Callable[[Sequence[Tensor], Call, int], Any]
) -> None:
    """Raise Unfusable unless `fused(columns, call, members)` gives the loop's outputs, gradients and buffers."""
    try:
        return _compare(signatures, call, fused, _itself)
    except Differs as error:
        difference = str(error)  # not the error, whose traceback holds the tensors
    # Among a million activations, one rounds to the other side of a ReLU or a maximum. In float64 none does.
    size = max(2, len(signatures) // 4)  # members at a time, to need no more memory than the step itself
    try:
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            for some in (slice(first, first + size) for first in range(0, len(signatures), size)):
                args = trees.map_tensors(itemgetter(some), call.args) if call.split else call.args
                _compare(signatures[some], call._replace(args=args), fused, _in_float64)
    except Exception:
        raise Differs(difference) from None


def _in_float64(tensor: Tensor) -> Tensor:
    return tensor.double() if tensor.is_floating_point() else tensor


def _compare(
    signatures: Sequence[ModuleSignature], call: Call, fused: Callable[..., Any], cast: Callable[[Tensor], Tensor]
) -> None:
    call = trees.map_tensors(cast, call)
    differentiate = torch.is_grad_enabled()
    with (
        leaving_no_trace(signatures) as state,
        torch.inference_mode(False),
        torch.set_grad_enabled(differentiate),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, _itself),  # out of an enclosing checkpoint's sight
        DeterministicMode(),
        left_unchanged(signatures[0], cast),
    ):
        trainable = len(signatures[0].trainable)
        _run_member(signatures[0], call, 0, state, cast)
        with torch.no_grad():
            columns = [cast(torch.stack(column)) for column in zip(*(signature.tensors for signature in signatures))]
        for column in columns[:trainable]:
            column.requires_grad_()
        copied, inputs = copies(call)
        try:
            output = fused(columns, copied, len(signatures))
        except Exception:
            for n, signature in enumerate(signatures):
                _run_member(signature, call, n, state, cast)
            raise
        outputs = trees.tensors(output)
        seeds, functions = cotangents(outputs), sum(hasattr(node, "stands_for") for node in graph_nodes(outputs))
        ours = gradients(outputs, seeds, [*columns, *inputs])
        dtype = coarsest([*columns, *inputs, *outputs])
        totals: list[Any] = [None] * len(inputs)
        for n, signature in enumerate(signatures):
            expected, own, own_inputs = _run_member(signature, call, n, state, cast)
            if trees.flatten(expected)[1] != trees.flatten(output)[1]:
                raise Unfusable("gives an output of another structure when fused")
            results = trees.tensors(expected)
            _require("an output", [o[n] for o in outputs], results, dtype)
            buffers = list(map(bytes_of, own[trainable:]))
            if sum(map(is_custom_function, graph_nodes(results))) != functions:
                raise Unfusable(UNSEEN_FUNCTION)
            with standing_in(signature, own):  # a checkpoint runs the member again
                loops = gradients(results, [seed[n] for seed in seeds], [*own, *own_inputs])
            if buffers != list(map(bytes_of, own[trainable:])):
                raise Unfusable("edits a buffer in its backward, as a BatchNorm under activation checkpointing does")
            _require("a buffer", [column[n] for column in columns], own, dtype)
            mine = [None if grad is None else grad[n] for grad in ours[: len(own)]]
            _require("a gradient", mine, loops[: len(own)], dtype, largest(loops[: len(own)]))
            for k, grad in enumerate(loops[len(own) :]):
                if grad is not None:
                    totals[k] = torch.zeros_like(inputs[k]) if totals[k] is None else totals[k]
                    (totals[k][n] if grad.dim() < inputs[k].dim() else totals[k]).add_(grad)
        _require("an input gradient", ours[len(columns) :], totals, dtype, largest([*totals, *ours]))


def _itself(tensor: Tensor) -> Tensor:
    return tensor


def _require(
    what: str, ours: Sequence[Any], loops: Sequence[Any], dtype: torch.dtype, scale: float | None = None
) -> None:
    if not all(agree(one, other, dtype, scale) for one, other in zip(ours, loops)):
        raise Differs(f"gave {what} that differs from the loop's when fused")


def _run_member(
    signature: ModuleSignature, call: Call, n: int, state: RandomState, cast: Callable[[Tensor], Tensor]
) -> tuple[Any, list[Tensor], list[Tensor]]:
    args = trees.map_tensors(lambda tensor: tensor[n], call.args) if call.split else call.args
    (args, kwargs), inputs = copies((args, call.kwargs))
    own = _own(list(map(cast, signature.tensors)), len(signature.trainable))
    alone = watch_members([signature])
    with standing_in(signature, own):
        try:
            output = signature.member(*args, **kwargs)
        except Exception as error:
            raise LoopRaised from error
    if any(version(tensor) for tensor in trees.tensors((args, kwargs))):
        raise Unfusable(EDITS_INPUT)
    if alone.change():
        raise KeepsState
    if any(
        not torch.equal(a.nan_to_num(0, 0, 0), cast(b).nan_to_num(0, 0, 0)) for a, b in zip(own, signature.trainable)
    ):
        raise Unfusable("edits its own weights in forward")
    if state.python_moved():
        raise Unfusable(PYTHON_RANDOM)
    if state.torch_moved():
        raise Unfusable("draws random numbers inside a function whose fusing cannot be checked")
    return output, own, inputs
