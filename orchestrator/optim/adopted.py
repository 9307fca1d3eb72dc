"""Stepping a stock optimiser's own groups and state with our Stepper, in the recorded calls of `orc.capture`.

The user's object stays what it is, and its own `step` works at any time in between. For that its `state` always has
every entry, as views of the Stepper's buffers. It cannot report that the user has read them, so they are watched.
"""

import inspect
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor, optim

from orchestrator.compat.modules import GLOBAL_STEP_HOOKS, note_stepped, step_hooks
from orchestrator.optim.formulas import FORMULAS
from orchestrator.optim.groups import OptimizerSpec
from orchestrator.optim.optimizer import Optimizer
from orchestrator.optim.stepper import Stepper, with_shared_state
from orchestrator.storage.fast_path import FastPath
from orchestrator.storage.stack import Stack, stacks_of
from orchestrator.watch import recording
from orchestrator.watch.intercept import owner_of

_ADOPTED = weakref.WeakKeyDictionary[optim.Optimizer, "Adopted"]()
SEEN = weakref.WeakSet[optim.Optimizer]()  # the stock ones that recorded calls have used
_FROM_GRAD_SCALER = {"grad_scale", "found_inf"}


def _parameters(stock: optim.Optimizer) -> list[Tensor]:
    return [parameter for group in stock.param_groups for parameter in group["params"]]


def sharing_state() -> dict[optim.Optimizer, bool]:
    """For each optimiser in SEEN. Two do after `one.load_state_dict(other.state_dict())`, as torch does not copy."""
    shared = with_shared_state([stock.state for stock in SEEN])
    return {stock: not shared.isdisjoint(map(id, stock.state)) for stock in SEEN}


def _is_torchs(step: Callable[..., Any] | None) -> bool:
    """With all that is wrapped around it, as by a scheduler."""
    while step is not None:
        if not str(getattr(step, "__globals__", {}).get("__name__")).startswith("torch.optim."):
            return False
        step = getattr(step, "__wrapped__", None)
    return True


def stock_class(optimizer: Any) -> Any:
    """Its class among those that we step, or None. A subclass counts if it overrides no method but `step`."""
    own: set[str] = set()
    for kind in type(optimizer).__mro__:
        if kind in FORMULAS:
            return None if any(hasattr(kind, name) for name in own - {"step"}) else kind
        own |= {name for name in vars(kind) if not name.startswith("__")}
    return None


def can_adopt(stock: Any, gains: bool, inner: bool) -> bool:
    """With `inner`, only for the `super().step()` inside a subclass's own step.

    On a CPU there is little to gain without a stack, and the optimiser's own `step` keeps its bits.
    """
    if (kind := stock_class(stock)) is None or any(step_hooks(stock)) or any(GLOBAL_STEP_HOOKS):
        return False
    steps = [kind.step] if inner else [type(stock).step, vars(stock).get("step")]
    if not all(map(_is_torchs, steps)) or _FROM_GRAD_SCALER & {*vars(stock)}:
        return False
    parameters = _parameters(stock)
    placed = any(not isinstance(owner_of(parameter), FastPath | None) for parameter in parameters)
    odd_state = not all(isinstance(entry, dict) for entry in stock.state.values())
    if placed or odd_state or any(group.get("differentiable") for group in stock.param_groups):
        return False
    return gains or not all(parameter.is_cpu for parameter in parameters) or bool(stacks_of(parameters))


def adopted(stock: optim.Optimizer, create: bool) -> "Adopted | None":
    """There is one for each optimiser, whichever function steps it."""
    if create and stock not in _ADOPTED:
        _ADOPTED[stock] = Adopted(stock)
    return _ADOPTED.get(stock)


class Adopted(Optimizer):
    def __init__(self, stock: optim.Optimizer) -> None:
        self._stock: Callable[[], Any] = weakref.ref(stock)
        kind = stock_class(stock)
        accepted = inspect.signature(kind).parameters
        self._holders = ()
        self._recipe = OptimizerSpec(kind, {k: v for k, v in stock.defaults.items() if k in accepted})
        vars(self)["state"] = stock.state
        self._forget()

    @property
    def param_groups(self) -> Any:  # type: ignore[override]
        return self._stock().param_groups

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        self._step()
        if "step" in vars(self._stock()):  # a scheduler has wrapped it
            note_stepped(self._stock())

    def _stacks(self) -> list[Stack]:
        return stacks_of(_parameters(self._stock()))

    def _new_stepper(self, stacks: list[Stack], given_gradients: bool = False) -> Stepper:
        vars(self)["state"] = self._stock().state
        return super()._new_stepper(stacks)

    def _follows_user(self) -> bool:
        return self._stock().state is vars(self)["state"] and super()._follows_user()

    def _watch_state(self, stepper: Stepper) -> None:
        self._state_was_read = False
        self._kept.watch(vars(self)["state"], vars(self)["state"])
        self._kept.note_counts(stepper)

    def after_steps(self) -> None:
        assert self._stepper is not None
        self._stepper.publish()
        self._watch_state(self._stepper)
        if self._stepper.steps_by_labels:  # a member's first step may come in any replay
            recording.repeat(self._stepper.publish)
