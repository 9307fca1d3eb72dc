"""Stepping parameters in this process with a stock optimiser, in blocks where they are stacked."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, optim

from orchestrator.optim import blocks as blocking
from orchestrator.storage.stack import GRAD, Stack, set_grads

# Exact types: a subclass may look at a whole parameter.
STACKABLE = (optim.SGD, optim.Adam, optim.AdamW, optim.RMSprop, optim.Adagrad, optim.NAdam, optim.RAdam)
STACKABLE += (optim.Adamax, optim.Adadelta)  # type: ignore[assignment]
_ONE = torch.tensor(1.0, device="cpu")
_NOT_OPTIONS = ("params", "param_names")


class Recipe(NamedTuple):
    kind: Callable[..., optim.Optimizer]
    options: dict[str, Any]


def options_of(group: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in group.items() if name not in _NOT_OPTIONS}


class Stepper:
    """Owns the state of `groups`' parameters until `release`. It lasts as long as its blocks fit the gradients."""

    def __init__(
        self, recipe: Recipe, groups: Sequence[Sequence[Tensor]], stacks: Sequence[Stack], states: dict
    ) -> None:
        self._stacks = list(stacks)
        group_of = {parameter: n for n, group in enumerate(groups) for parameter in group}
        self._stepped = [stack for stack in stacks if any(parameter in group_of for parameter in stack.parameters)]
        usable = [s for s in self._stepped if recipe.kind in STACKABLE and not s.detached() and not s.flat.is_complex()]
        attached = [stack.attached() for stack in usable]
        self._elsewhere = [stack for stack, where in zip(usable, attached) if where is False]
        found = [blocking.coarsest(stack, where, group_of, states) for stack, where in zip(usable, attached)]
        self._blocks = [blocks for blocks in found if blocks is not None]
        stacked = {parameter for blocks in self._blocks for parameter in blocks.stack.parameters}
        self._single = [parameter for parameter in group_of if parameter not in stacked]
        self._all = [block for blocks in self._blocks for block in blocks.blocks]

        # Everything that is stepped, and for each group where its tensors are in that list.
        self._tensors = [block.weights for block in self._all] + self._single
        owners = [group_of[block.parameters[0]] for block in self._all] + [group_of[p] for p in self._single]
        self._places: dict[int, list[int]] = {}
        for place, owner in enumerate(owners):
            self._places.setdefault(owner, []).append(place)
        self._stock = None
        if self._tensors:
            own_groups = [{"params": [self._tensors[place] for place in places]} for places in self._places.values()]
            self._stock = recipe.kind(own_groups, **recipe.options)
            own = [blocking.join(block, states) for block in self._all] + [states.pop(p, {}) for p in self._single]
            self._stock.state.update({tensor: state for tensor, state in zip(self._tensors, own) if state})
        self._adam = recipe.kind in (optim.Adam, optim.AdamW) and all(
            t.is_contiguous() and t.is_floating_point() and t.device.type in ("cpu", "cuda") for t in self._tensors
        )
        self._kinds = self._single_kinds()
        self._adam = self._adam and len({(t.dtype, t.device) for t in self._tensors}) == 1
        self._moments: list[tuple[Tensor, Tensor, Tensor] | None] = [None] * len(self._tensors)

    def _single_kinds(self) -> list[Any]:
        return [(p.dtype, p.device, p.is_contiguous()) for p in self._single]

    def gradients(self, stacks: Sequence[Stack]) -> list[Tensor | None] | None:
        """The blocks' gradients, or None if a new Stepper is needed."""
        if stacks != self._stacks or self._single_kinds() != self._kinds:
            return None
        if any(stack.attached() is not False for stack in self._elsewhere):
            return None
        grads: list[Tensor | None] = []
        for blocks in self._blocks:
            moved = not blocks.stack.parked and blocks.stack.detached()
            own = None if moved else blocks.gradients(blocks.stack.attached())
            if own is None:
                return None
            grads += own
        return grads

    def step(self, groups: Sequence[dict], block_grads: list[Tensor | None]) -> None:
        """Step with the options now in `groups`."""
        if self._stock is None:
            return
        for stack in self._stepped:
            stack.updates += 1
        grads = block_grads + list(map(GRAD, self._single))
        if not (self._adam and self._fused_adam(groups, grads)):
            self._stock_step(groups, block_grads)
        for blocks in self._blocks:
            blocks.stack.stepped()

    def clear_grads(self) -> None:
        for blocks in self._blocks:
            blocks.stack.clear_grads()
        set_grads(self._single)

    def _stock_step(self, groups: Sequence[dict], block_grads: list[Tensor | None]) -> None:
        assert self._stock is not None
        self._moments = [None] * len(self._tensors)
        weights = self._tensors[: len(block_grads)]
        for owner, own in zip(self._places, self._stock.param_groups):
            own.update(options_of(groups[owner]))
            if own.get("fused") and weights:
                own["fused"] = None  # it ignores strides, and a column is not contiguous
        set_grads(weights, block_grads)
        self._stock.step()
        set_grads(weights)

    def _fused_adam(self, groups: Sequence[dict], grads: list[Tensor | None]) -> bool:
        """Torch's own fused kernel, without the Python around it. False if it does not apply."""
        assert self._stock is not None
        for owner in self._places:
            if groups[owner]["amsgrad"] or groups[owner]["differentiable"] or groups[owner]["capturable"]:
                return False
        if not all(grad is None or (not grad.is_sparse and grad.is_contiguous()) for grad in grads[len(self._all) :]):
            return False
        for owner, places in self._places.items():
            group, present = groups[owner], [place for place in places if grads[place] is not None]
            if not present:
                continue
            steps, first, second = zip(*[self._moments[place] or self._start(place) for place in present])
            tensors: Any = [self._tensors[place] for place in present]
            if steps[0].is_cpu:  # a Python 1 would be made into a tensor once for each step count
                torch._foreach_add_(steps, _ONE, alpha=1.0)
            else:
                torch._foreach_add_(steps, 1)
            kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
            kernel(
                tensors,
                [grads[place] for place in present],  # type: ignore[misc]
                first,
                second,
                [],
                steps,
                lr=float(group["lr"]),
                beta1=float(group["betas"][0]),
                beta2=float(group["betas"][1]),
                weight_decay=group["weight_decay"],
                eps=group["eps"],
                amsgrad=False,
                maximize=group["maximize"],
            )
        torch.autograd.graph.increment_version(
            [p for p, g in zip(self._single, grads[len(self._all) :]) if g is not None]
        )
        return True

    def _start(self, place: int) -> tuple[Tensor, Tensor, Tensor]:
        assert self._stock is not None
        tensor = self._tensors[place]
        state = self._stock.state[tensor]
        state["step"] = torch.as_tensor(state.get("step", 0.0), dtype=torch.float32, device=tensor.device)
        for name in ("exp_avg", "exp_avg_sq"):
            state[name] = state[name].to(tensor).contiguous() if name in state else torch.zeros_like(tensor)
        moments = self._moments[place] = state["step"], state["exp_avg"], state["exp_avg_sq"]
        return moments

    def release(self) -> dict[Tensor, dict[str, Any]]:
        """The state of each parameter that has one."""
        if self._stock is None:
            return {}
        states = self._stock.state
        released = {parameter: states[parameter] for parameter in self._single if states.get(parameter)}
        for block in self._all:
            released |= blocking.divide(block, states.pop(block.weights, {}))
        return released
