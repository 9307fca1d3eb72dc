"""`orc.optimizer`: a torch Optimizer that steps stacked and placed members where they are.

Its groups and its `state` are those of the stock optimiser, parameter by parameter. Between reads, the state lives in
blocks (see stepper.py) or on the workers; reading it gathers it, and the next step spreads it again.
"""

import copy
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from orchestrator.containers.base import Container, containers
from orchestrator.containers.execution import Site
from orchestrator.errors import InputError
from orchestrator.optim.groups import expand
from orchestrator.optim.stepper import STACKABLE, Recipe, Stepper, options_of
from orchestrator.storage.stack import Stack, set_grads

# These treat each parameter by itself, so each worker can step its own.
_SEPARABLE = (*STACKABLE, optim.ASGD, optim.Rprop, optim.Adafactor, optim.Muon, optim.SparseAdam)
_GLOBAL_HOOKS = _global_optimizer_pre_hooks, _global_optimizer_post_hooks
_keys = itertools.count()


def optimizer(
    model: nn.Module, kind: type[optim.Optimizer], /, *, params: Iterable[Any] | None = None, **options: Any
) -> optim.Optimizer:
    """`kind(model.parameters(), **options)`, made fast for the containers in `model`.

    `params` are stock parameters or groups, if not all of the model's. Any option may be an `orc.per_member` value.
    """
    found = list(containers(model).values())
    if not (isinstance(kind, type) and issubclass(kind, optim.Optimizer)):
        raise InputError(f"The second argument must be an optimiser class, such as torch.optim.Adam, not {kind!r:.80}.")
    groups, options = expand(model, params, options)
    for container in found:
        container.has_optimizer = True
    if kind not in _SEPARABLE:
        # It may couple parameters or keep state of its own, so it is used as it is. That is right, placed or not.
        return kind(groups, **options)
    return Optimizer(found, Recipe(kind, options), groups)


class Optimizer(optim.Optimizer):
    def __init__(self, holders: Sequence[Any], recipe: Recipe, groups: list[dict]) -> None:
        self._holders: Sequence[Container] = holders
        self._recipe, self.key = recipe, next(_keys)
        self._stepper: Stepper | None = None
        self._sites: list[Site] | None = None
        stock = recipe.kind(groups, **recipe.options)
        super().__init__(stock.param_groups, stock.defaults)
        self.state.update(stock.state)

    @property
    def state(self) -> Any:
        self.gather_state()
        return vars(self)["state"]

    @state.setter
    def state(self, value: Any) -> None:
        self.gather_state()
        vars(self)["state"] = value

    def gather_state(self) -> None:
        stepper, sites = self._stepper, self._sites or []
        self._stepper = self._sites = None
        if stepper is not None:
            vars(self)["state"].update(stepper.release())
        for site in sites:
            vars(self)["state"].update(site.stop_optimizer(self.key))

    def _spread(self) -> list[Site]:
        """Send the workers their share of the state, if they do not have it."""
        sites = list({id(holder.site): holder.site for holder in self._holders if holder.site is not None}.values())
        sizes = [len(group["params"]) for group in self.param_groups]
        if sites != self._sites or sizes != self._sizes:
            self.gather_state()
            self._sizes: list[int] = sizes
            self._sent: list[dict] | None = None
            self._here = [[p for p in g["params"] if not any(s.holds(p) for s in sites)] for g in self.param_groups]
            self._all_here = [parameter for group in self._here for parameter in group]
            for site in sites:
                site.start_optimizer(self.key, self, self._recipe, self.param_groups, vars(self)["state"])
            self._sites = sites
        return sites

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        # Torch's wrapper for hooks and the profiler costs as much as the update of a small model.
        watched = any((self._optimizer_step_pre_hooks, self._optimizer_step_post_hooks, *_GLOBAL_HOOKS))
        if watched or torch.autograd._profiler_enabled():
            return self.profile_hook_step(Optimizer._step_with)(self, closure)
        return self._step_with(closure)

    step.hooked = True  # type: ignore[attr-defined]

    def _step_with(self, closure: Callable[[], Any] | None) -> Any:
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if torch.compiler.is_compiling():
            torch.compiler.disable(self._step)()
        else:
            self._step()
        return None if closure is None else loss

    def _step(self) -> None:
        sites = self._spread()
        if sites:
            options = [options_of(group) for group in self.param_groups]
            changed = options != self._sent
            for site in sites:
                site.step(self.key, options if changed else None)
            if changed:
                self._sent = copy.deepcopy(options)
        stacks: list[Stack] = [stack for holder in self._holders for stack in holder.stacks()]
        with torch.no_grad():
            grads = None if self._stepper is None else self._stepper.gradients(stacks)
            if self._stepper is None or grads is None:
                states = vars(self)["state"]
                if self._stepper is not None:
                    states.update(self._stepper.release())
                self._stepper = Stepper(self._recipe, self._here, stacks, states)
                grads = self._stepper.gradients(stacks)
                assert grads is not None
            self._stepper.step(self.param_groups, grads)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for site in self._spread():
            site.zero_grad(self.key, set_to_none)
        if set_to_none and self._stepper is not None:
            self._stepper.clear_grads()
        else:
            zero_grads(self._all_here, set_to_none)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.gather_state()
        super().load_state_dict(state_dict)
        for group in self.param_groups:
            for name, value in self.defaults.items():
                group.setdefault(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_holders": self._holders, "_recipe": self._recipe}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.key, self._stepper, self._sites = next(_keys), None, None
        super().__setstate__(state | {"state": defaultdict(dict, state["state"])})


def zero_grads(parameters: Sequence[Tensor], set_to_none: bool) -> None:
    if set_to_none:
        set_grads(parameters)
        return
    for parameter in parameters:
        if parameter.grad is not None:
            parameter.grad = parameter.grad.detach().zero_() if parameter.grad.requires_grad else parameter.grad.zero_()
