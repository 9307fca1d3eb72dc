"""A group: look-alike members, their stack, and whether each kind of call may run fused."""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter

from orchestrator.base import trees
from orchestrator.base.randomness import RandomState
from orchestrator.compat import settings
from orchestrator.compat.autograd import StopRecomputation
from orchestrator.errors import InputError
from orchestrator.fallbacks import first_line
from orchestrator.kernels import grouped, native, products, vmap
from orchestrator.kernels.choice import Kernels
from orchestrator.kernels.interface import Compute, KernelContext, Layout
from orchestrator.kernels.mask import GradMask
from orchestrator.members import chain as chains
from orchestrator.members import equivalence, trial
from orchestrator.members import rows as row_analysis
from orchestrator.members.call import Call
from orchestrator.members.chain import Chain
from orchestrator.members.signature import KeepsState, LoopRaised, ModuleSignature, Unfusable
from orchestrator.members.stand_in import Rates, StandIn
from orchestrator.storage import memory
from orchestrator.storage.stack import Stack
from orchestrator.watch import recording, trust

_MAX_KINDS = 64
WORTH_A_TRIAL = 128  # members, from which a watched call and a fused one together beat the loop
_PLAIN_WORDS = {
    ("data-dependent", ".item()", "dynamic shape"): (
        "has data-dependent control flow: it branches on, or takes a Python number or a shape from, tensor values"
    ),
    ("autograd.Function",): equivalence.UNSEEN_FUNCTION,
    ("Rates", "rates differ"): "reads the rate of a dropout layer, which differs between the members",
}


class Group:
    def __init__(
        self,
        members: Sequence[int],
        signatures: Sequence[ModuleSignature],
        stack: Stack,
        others: Callable[[], set[int]],
    ) -> None:
        """`others` gives the ids of the layers and tensors of all the container's members."""
        self.members, self.signatures, self.stack = list(members), signatures, stack
        self.template = template = signatures[0]
        native.use_one_thread_after_fork()
        rows = [stack.row_of[id(s.tensors[0])] if s.tensors else n for n, s in enumerate(signatures)]
        # The members' rows of the stack; None if they are all its rows, in order.
        self.stack_rows = None if rows == list(range(stack.weights.size)) else np.array(rows)
        self.rates = _rates(signatures, rows, stack.weights.size)
        self._context = KernelContext(template, StandIn(template, self.rates), stack, self.rates)
        self.kernels = Kernels(self._context)
        self.stock = chains.is_stock(template)
        self._stock_chain = chains.trace(template, self._context.stand_in.module) if self.stock else None
        self._others, self._trials = others, trial.Verdicts(in_process=True)
        self.verdict = trial.Verdict()  # on the latest call
        # A trace computes nothing, so it cannot stand for a forward that may also update a buffer or what is shared.
        self._never_a_chain = bool(template.shared) or not all(isinstance(t, Parameter) for t in template.constant)
        self._refusals: dict[Hashable, Unfusable] = {}  # by kind of call

    @cached_property
    def owns_all_parameters(self) -> bool:
        """Are the members' parameters exactly those of the stack's buffer?"""
        others = (*self.template.constant, *self.template.shared)
        return self.stack_rows is None and not any(isinstance(tensor, Parameter) for tensor in others)

    @cached_property
    def parameter_columns(self) -> dict[str, Tensor]:
        """The stack's columns that hold parameters, by their names in a member."""
        pairs = zip(self.template.tensors, self.stack.weights.columns)
        return {self.template.name(tensor): column for tensor, column in pairs if isinstance(tensor, Parameter)}

    @cached_property
    def grouped_products(self) -> grouped.GroupedProducts:
        return grouped.GroupedProducts(self._context)

    def effect(self, call: Call, forced: bool) -> Unfusable | None:
        """Why one member's Python may not stand for all in this call. Ask before anything else that runs it."""
        if self.stock:
            return None
        if self._refusals and (
            refusal := self._refusals.get((_kind(call, None), False))
        ):  # then there is nothing more to learn
            return refusal

        def find(_: Any) -> trial.Verdict:
            args = trees.map_once(lambda tensor: tensor[0], call.args) if call.split else call.args
            return trial.Trial(None, self._others()).of_member(self.template, args, call.kwargs)

        arguments, patient = (*call.args, *call.kwargs.values()), forced or len(self.members) >= WORTH_A_TRIAL
        verdict = self.verdict = self._trials.of(arguments, (*call.kwargs, call.split), find, patient)
        if verdict.reason is None:
            return LoopRaised("raises an exception on this input") if verdict.raised else None
        return (KeepsState if verdict.changes_itself else Unfusable)(verdict.reason)

    def chain_for(self, call: Call) -> Chain | None:
        """The members' forward as a chain, if it is one and the call suits that."""
        if len(call.args) != 1 or call.kwargs or not isinstance(x := call.args[0], Tensor):
            return None
        chain = self._stock_chain
        if not self.stock and not self._never_a_chain:
            chain = self._trace()
        if chain is None or x.layout != torch.strided or x.dim() < call.split + 1 + chain.flatten or not x.numel():
            return None
        return chain

    def _trace(self) -> Chain | None:
        random = None if self.verdict.found else RandomState()
        with recording.paused(python=False):
            chain = chains.trace(self.template, self._context.stand_in.module)
        if random is not None:
            random.restore()
        self._never_a_chain = chain is None
        return chain

    def row_facts(self, inputs: Sequence[Tensor]) -> row_analysis.RowFacts | str:
        """The facts if the members treat rows independently, or else why they do not."""
        kind = tuple((x.shape[1:], x.dtype) for x in inputs), torch.is_grad_enabled()
        if kind not in self.verdict.found:
            with recording.paused():
                self.verdict.found[kind] = row_analysis.analyse(self.template, inputs)
        return self.verdict.found[kind]

    def largest_activation(self, call: Call) -> float:
        """One member's, in bytes. It is taken to grow with the input."""
        return self.verdict.growth * sum(tensor.shape[call.split :].numel() for tensor in trees.tensors(call.args))

    def why_not_fused(
        self, call: Call, rows: np.ndarray | None, chain: Chain | None, by_products: bool = False
    ) -> Unfusable | None:
        """Why this call cannot run fused. The first call of each kind is checked against the loop.

        `by_products` says that the call is a sample of routed rows, which will go through `grouped_products`.
        """
        if chain is not None and self.stock:
            return None
        if self.stack.weights.ragged:
            return Unfusable("differs in width from the others, which fuse only when they are called on one tensor")
        kind = _kind(call, chain), by_products
        if kind not in self._refusals and kind not in self.verdict.found:
            if len(self._refusals) + len(self.verdict.found) >= _MAX_KINDS:
                return Unfusable("is called in too many different ways to check each one")
            try:
                with recording.paused():
                    self._check(call, rows, chain, by_products)
                self.verdict.found[kind] = "agrees with the loop"
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                self._refusals[kind] = as_refusal(error)
        return self._refusals.get(kind)

    def _check(self, call: Call, rows: np.ndarray | None, chain: Chain | None, by_products: bool) -> None:
        signatures = self.signatures if rows is None else [self.signatures[row] for row in rows]

        def fused(tensors: list[Tensor], call: Call, size: int) -> Any:
            # The check is made without dropout, but a forward that reads a rate must still be found out.
            stand_in = StandIn(self.template, {n: Rates([0.0] * size) for n in self.rates})
            stand_in.take(tensors)
            columns = tensors[: len(self.template.tensors)]
            if by_products:
                return grouped.on_equal_rows(stand_in, columns, call.args, size)
            if chain is None:
                return vmap.run(stand_in, columns, call, Layout(size), self._context.own_memory, checking=True)
            x, leading = as_blocks(call, chain, size)
            steps = tuple(step for step in chain.steps if not isinstance(step, chains.Dropout))
            return products.evaluate(chain._replace(steps=steps), columns, x).view(size, *leading, -1)

        try:
            return equivalence.check(signatures, call, fused)
        except RuntimeError:
            if self._context.own_memory or not self.template.shared:
                raise
        self._context.own_memory = True  # for `y = base(x); y += adapter(x)`
        try:
            equivalence.check(signatures, call, fused)
        except Exception:
            self._context.own_memory = False
            raise

    def on_device(self, numbers: np.ndarray) -> Tensor:
        return memory.index(tuple(numbers.tolist()), self.stack.weights.flat.device)

    def run(
        self, call: Call, rows: np.ndarray | None, chain: Chain | None, separately: bool = False
    ) -> tuple[Any, str]:
        """The outputs of `rows` of the group (None for all), on axis 0 or as a list, and the kernel's description.

        Unfusable leaves no change.
        """
        if self.stack_rows is not None:
            rows = self.stack_rows if rows is None else self.stack_rows[rows]
        layout = Layout(len(self.members)) if rows is None else Layout(len(rows), self.on_device(rows))
        mask, given = GradMask(self.stack, rows), call
        mask.gated = separately
        if chain is not None:
            x, leading = as_blocks(call, chain, layout.size)
            call = Call((mask.gate(x) if separately else x,), {}, True)
        kernel = self.kernels.choose(chain, call, layout)
        assert kernel is not None
        output = compute(kernel, call, layout, mask)
        if chain is not None and len(leading) != 1:
            output = output.view(layout.size, *leading, -1)
        if separately:
            output = mask.separate(output, layout.size, any(t.requires_grad for t in trees.tensors(given)))
        return output, kernel.description


def compute(kernel: Compute, call: Call, layout: Layout, mask: GradMask) -> Any:
    """Raises Unfusable where the kernel fails, so that the loop can run and raise what it would."""
    try:
        return kernel(call, layout, mask)
    except (torch.OutOfMemoryError, StopRecomputation, InputError):
        raise
    except Exception as error:
        raise as_refusal(error) from error


def _rates(signatures: Sequence[ModuleSignature], rows: Sequence[int], size: int) -> dict[int, Rates]:
    """For each dropout layer whose rate differs between the members."""
    found = {}
    for n, layers in enumerate(zip(*(signature.dropouts for signature in signatures))):
        if any(layer.p != layers[0].p for layer in layers):
            by_row = {row: layer.p for row, layer in zip(rows, layers)}
            found[n] = Rates([by_row.get(row, 0.0) for row in range(size)])
    return found


def as_blocks(call: Call, chain: Chain, size: int) -> tuple[Tensor, Sequence[int]]:
    """The input as M x B x features, and the axes that B stands for."""
    x = call.args[0]
    if chain.flatten:
        x = x.flatten(1 + call.split)
    leading = x.shape[call.split : -1]
    if len(leading) != 1:
        x = x.reshape(*x.shape[: call.split], -1, x.shape[-1])
    return (x if call.split else x.expand(size, -1, -1)), leading


def _kind(call: Call, chain: Chain | None) -> Any:
    """What may send a forward down another path, short of the values and sizes of tensors."""
    leaves = [leaf for argument in (*call.args, *call.kwargs.values()) for leaf in trees.flatten(argument)[0]]
    return (
        tuple(map(trial.kind_of, leaves)),
        trees.repeats(leaves),
        tuple(call.kwargs),
        call.split,
        settings.modes(),
        chain,
    )


def as_refusal(error: Exception) -> Unfusable:
    """A new exception, which can be kept without the first one's frames. Torch's text only chooses the wording."""
    if isinstance(error, Unfusable):
        return type(error)(str(error))
    place = trust.place_of(error)
    for signs, reason in _PLAIN_WORDS.items():
        if any(sign in str(error) for sign in signs):
            return Unfusable(reason + place)
    return Unfusable(f"uses an operation that cannot be batched{place} ({type(error).__name__}: {first_line(error)})")
