"""Stepping the parameters that are in no stack, with the stock optimiser or its kernel."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, optim

from orchestrator.compat.tensors import foreach_add_, fused_adam_, fused_adamw_, set_grads
from orchestrator.optim.groups import OptimizerSpec, options_of

_ONE = torch.tensor(1.0, device="cpu")


@contextmanager
def lent_gradients(parameters: Sequence[Tensor], grads: Sequence[Tensor | None]) -> Iterator[None]:
    """In a replay no autograd has set `.grad`, and a stock optimiser looks nowhere else."""
    before = [parameter.grad for parameter in parameters]
    set_grads(parameters, grads)
    try:
        yield
    finally:
        set_grads(parameters, before)


class Singles:
    def __init__(self, spec: OptimizerSpec, groups: dict[int, list[Tensor]], states: Any) -> None:
        """`groups` has the parameters by the number of their group. Their state stays in `states`."""
        self._groups, self._states = groups, states
        self.parameters = [parameter for own in groups.values() for parameter in own]
        self._adam = (
            spec.kind in (optim.Adam, optim.AdamW)
            and len(set(map(id, self.parameters))) == len(self.parameters)
            and all(p.is_contiguous() and p.is_floating_point() for p in self.parameters)
            and all(p.device.type in ("cpu", "cuda") for p in self.parameters)
        )
        self._stock = spec.kind([{"params": self.parameters[:1]}], **spec.options)
        self._stock.state = states
        self._moments: dict[int, tuple[Tensor, Tensor, Tensor]] = {}
        batches = defaultdict(list)  # parameters that one call of the kernel can take
        owners = [number for number, own in groups.items() for _ in own]
        for n, (number, parameter) in enumerate(zip(owners, self.parameters)):
            batches[number, parameter.dtype, parameter.device].append(n)
        self._batches = [(key[0], places) for key, places in batches.items()]

    def forget_state(self) -> None:
        """Call when the user may have changed `states`."""
        self._moments = {}

    def step(self, groups: Sequence[dict], grads: Sequence[Tensor | None], attached: bool) -> None:
        """Step with the options now in `groups`. If not `attached`, `grads` are not yet the parameters' own."""
        if self._adam and self._fused_adam(groups, grads):
            return
        self._stock.param_groups = [options_of(groups[n]) | {"params": own} for n, own in self._groups.items()]
        with nullcontext() if attached else lent_gradients(self.parameters, grads):
            self._stock.step()
        self._moments = {}

    def _fused_adam(self, groups: Sequence[dict], grads: Sequence[Tensor | None]) -> bool:
        """False if torch's fused kernel does not apply."""
        for number in self._groups:
            if groups[number]["amsgrad"] or groups[number]["differentiable"] or groups[number]["capturable"]:
                return False
        for grad in grads:
            if grad is not None and (grad.is_sparse or not grad.is_contiguous()):  # the kernel ignores strides
                return False
        for number, places in self._batches:
            group, present = groups[number], [n for n in places if grads[n] is not None]
            if not present:
                continue
            steps, first, second = zip(*[self._moments.get(n) or self._start(n) for n in present])
            parameters = [self.parameters[n] for n in present]
            if steps[0].is_cpu:  # a Python 1 would be made into a tensor once for each step count
                foreach_add_(steps, _ONE, alpha=1.0)
            else:
                foreach_add_(steps, 1)
            (fused_adamw_ if group["decoupled_weight_decay"] else fused_adam_)(
                *(parameters, [grads[n] for n in present], first, second, [], steps),
                lr=float(group["lr"]),
                beta1=float(group["betas"][0]),
                beta2=float(group["betas"][1]),
                weight_decay=group["weight_decay"],
                eps=group["eps"],
                amsgrad=False,
                maximize=group["maximize"],
            )
            torch.autograd.graph.increment_version(parameters)
        return True

    def _start(self, n: int) -> tuple[Tensor, Tensor, Tensor]:
        parameter = self.parameters[n]
        state: dict[str, Any] = self._states[parameter]
        state["step"] = torch.as_tensor(state.get("step", 0.0), dtype=torch.float32, device=parameter.device)
        for name in ("exp_avg", "exp_avg_sq"):
            state[name] = state[name].to(parameter).contiguous() if name in state else torch.zeros_like(parameter)
            if state[name].shape != parameter.shape:  # the kernel would write past its end
                raise RuntimeError(
                    f"The size of a parameter, {tuple(parameter.shape)}, must match the size of its optimiser state, "
                    f"{tuple(state[name].shape)}. After resizing a layer, delete its entries from optimizer.state."
                )
        self._moments[n] = state["step"], state["exp_avg"], state["exp_avg_sq"]
        return self._moments[n]
