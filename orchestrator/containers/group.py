"""A group: look-alike members, their stack, and the choice of kernel for each kind of call."""

import random
from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter
from torch.utils.checkpoint import _StopRecomputationError

from orchestrator import trees
from orchestrator.analysis import chain as chains
from orchestrator.analysis import equivalence
from orchestrator.analysis.signature import ModuleSignature, Unfusable
from orchestrator.analysis.watch import PythonWatch
from orchestrator.call import Call
from orchestrator.kernels import general, graphs
from orchestrator.kernels.dense import Dense
from orchestrator.kernels.products import differentiable
from orchestrator.kernels.reach import Reach, weights
from orchestrator.storage.stack import Stack

COMPILED, DENSE, GENERAL = "a compiled kernel", "batched matrix products", "vmap of its own forward"
LOOP_RAISES = "raises an exception on this input"
_MAX_KINDS = 64


class Group:
    def __init__(
        self, members: Sequence[int], signatures: Sequence[ModuleSignature], stack: Stack, cuda_graphs: bool
    ) -> None:
        self.members, self.signatures, self.stack = list(members), signatures, stack
        self._first = signatures[0]
        self._watch = PythonWatch([self._first])
        self._stock = chains.is_stock(self._first)
        self._stock_chain = chains.trace(self._first) if self._stock else None
        self._recorder = graphs.recorder_for(stack.flat.device) if cuda_graphs else None
        self._kernels: dict[chains.Chain, Dense] = {}
        self._verdicts: dict[Hashable, str | None] = {}  # by kind of call: why it cannot fuse
        trainable = len(stack.shapes)
        self._buffers = [
            k for k, t in enumerate(self._first.tensors) if k >= trainable and not isinstance(t, Parameter)
        ]
        # A trace computes nothing, so it cannot stand for a forward that may also update a buffer.
        self._never_a_chain = bool(self._buffers)

    def dense(self, call: Call) -> Dense | None:
        """The chain kernel, if the members are chains and the call suits one."""
        if len(call.args) != 1 or call.kwargs or not isinstance(x := call.args[0], Tensor):
            return None
        chain = self._stock_chain
        if not self._stock and not self._never_a_chain:
            chain = self._trace()
        if chain is None or x.layout != torch.strided or x.dim() < call.split + 1 + chain.flatten or not x.numel():
            return None
        if chain not in self._kernels:
            if len(self._kernels) >= _MAX_KINDS:
                self._kernels.clear()
            self._kernels[chain] = Dense(chain, self.stack, self._recorder)
        return self._kernels[chain]

    def _trace(self) -> chains.Chain | None:
        with nullcontext() if self._verdicts else equivalence.leaving_no_trace([self._first]):
            python_state = random.getstate()
            chain = chains.trace(self._first)
            if chain is None or self._watch.changed() or random.getstate() != python_state:
                self._watch.restore()
                random.setstate(python_state)
                self._never_a_chain = True
                return None
        return chain

    def objection(self, call: Call, rows: np.ndarray | None, dense: Dense | None) -> str | None:
        """Why this call cannot run fused. The first call of each kind is checked against the loop."""
        if dense is not None and self._stock:
            return None
        kind = _kind(call, dense)
        if kind not in self._verdicts:
            if len(self._verdicts) >= _MAX_KINDS:
                return "is called in too many different ways to check each one"
            signatures = self.signatures if rows is None else [self.signatures[row] for row in rows]

            def fused(columns: Sequence[Tensor], call: Call, size: int) -> Any:
                if dense is None:
                    return general.run(signatures[0], columns, call, size)
                x, leading = _as_blocks(call, dense, size)
                steady = dense.chain._replace(
                    steps=tuple(s for s in dense.chain.steps if type(s) is not chains.Dropout)
                )
                return differentiable(steady, columns, x).view(size, *leading, -1)

            try:
                equivalence.check(signatures, call, fused)
            except torch.OutOfMemoryError:
                raise
            except equivalence.LoopRaised:
                return LOOP_RAISES  # no verdict: the mistake is in this call, and the loop will report it
            except Exception as error:
                self._verdicts[kind] = _in_plain_words(error)
            else:
                self._verdicts[kind] = None
        return self._verdicts[kind]

    def run(
        self, call: Call, rows: np.ndarray | None, dense: Dense | None, separately: bool = False
    ) -> tuple[Any, str]:
        """The outputs of `rows` of the group (None for all), on axis 0 or as a list, and the kernel's name.

        Unfusable leaves no change.
        """
        size = self.stack.size if rows is None else len(rows)
        reach = Reach(self.stack, rows)
        index = None if rows is None else torch.as_tensor(rows, device=self.stack.flat.device)
        try:
            if dense is None:
                output, how = self._run_general(call, reach, index, size, separately), GENERAL
            else:
                x, leading = _as_blocks(call, dense, size)
                x = reach.gate(x) if separately else x
                if index is None and dense.compiled is not None and dense.compiled.suits(x, x.shape[1], x.shape[1]):
                    output, how = dense.compiled(reach, x), COMPILED
                else:
                    (output,), how = dense(reach, [x], [index]), DENSE
                output = output if len(leading) == 1 else output.view(size, *leading, -1)
        except (torch.OutOfMemoryError, _StopRecomputationError):  # the second is how checkpointing ends a forward
            raise
        except Exception as error:
            raise Unfusable(_in_plain_words(error)) from error
        return reach.separate(output, size) if separately else output, how

    def _run_general(self, call: Call, reach: Reach, index: Tensor | None, size: int, separately: bool) -> Any:
        stack = self.stack
        columns = weights(stack.port(), reach, index)
        for k in self._buffers:  # they move on copies, which count only once the whole call has worked
            columns[k] = columns[k].clone()
        python_state = random.getstate()
        try:
            output = general.run(self._first, columns, call, size, reach.gate if separately else None)
            if self._watch.changed():
                raise Unfusable(equivalence.KEEPS_STATE)
            if random.getstate() != python_state:
                raise Unfusable(equivalence.PYTHON_RANDOM)
        except Exception:
            self._watch.restore()
            random.setstate(python_state)
            raise
        with torch.no_grad():
            for k in self._buffers:
                stack.columns[k][... if index is None else index] = columns[k]
        return reach.guarded(output)


def _as_blocks(call: Call, dense: Dense, size: int) -> tuple[Tensor, Sequence[int]]:
    """The input as M x B x features, and the axes that B stands for."""
    x = call.args[0]
    if dense.chain.flatten:
        x = x.flatten(1 + call.split)
    leading = x.shape[call.split : -1]
    if len(leading) != 1:
        x = x.reshape(*x.shape[: call.split], -1, x.shape[-1])
    return (x if call.split else x.expand(size, -1, -1)), leading


def _kind(call: Call, dense: Dense | None) -> Any:
    """What may send a forward down another path, short of the values and sizes of tensors."""
    leaves = [leaf for argument in (*call.args, *call.kwargs.values()) for leaf in trees.flatten(argument)[0]]
    described = tuple(
        (leaf.dim(), leaf.dtype, leaf.requires_grad, leaf.numel() == 0)
        if isinstance(leaf, Tensor)
        else leaf
        if leaf is None or isinstance(leaf, bool | str)
        else type(leaf)
        for leaf in leaves
    )
    modes = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")
    return described, tuple(call.kwargs), call.split, modes, dense and dense.chain


def _in_plain_words(error: Exception) -> str:
    text = str(error)
    if isinstance(error, Unfusable):
        return text
    if "data-dependent" in text or ".item()" in text or "dynamic shape" in text:
        return (
            "has data-dependent control flow: it branches on, or takes a Python number or a shape from, tensor values"
        )
    if "autograd.Function" in text:
        return "uses a custom autograd.Function"
    first_line = text.partition("\n")[0][:200]
    return f"uses an operation that cannot be batched ({type(error).__name__}: {first_line})"
