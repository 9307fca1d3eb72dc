"""The optimiser of a pack, whose state can be taken apart by member and put together with other members'."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn, optim

from orchestrator.jobs.config import Config
from orchestrator.jobs.search.members import optimizer_arguments
from orchestrator.jobs.search.space import Options
from orchestrator.optim.optimizer import Optimizer, optimizer

# Torch's optimisers read these from each parameter group. Others, such as Adagrad's initial_accumulator_value, are
# read once from the constructor, so trials that differ in them go to different packs.
PER_MEMBER = frozenset(f"optimizer.{name}" for name in ("lr", "weight_decay", "momentum", "betas", "eps", "alpha"))


class PackOptimizer:
    """One parameter group for each member. `states` are from an earlier `states()`, or None at the start."""

    def __init__(
        self, config: Config, container: nn.Module, options: Sequence[Options], states: Sequence[dict[str, Any] | None]
    ) -> None:
        kinds, arguments = zip(*(optimizer_arguments(config, own) for own in options))
        parameters = [list(member.parameters()) for member in container.children()]
        self.optimizers: list[optim.Optimizer] = []
        if config.placement.name != "baseline":
            groups = [own | {"params": params} for own, params in zip(arguments, parameters)]
            fused = optimizer(container, kinds[0], params=groups, **arguments[0])
            self.optimizers = [fused] if isinstance(fused, Optimizer) else []
        if not self.optimizers:  # an optimiser of the user's may couple its parameters, so each trial has its own
            self.optimizers = [kinds[0](params, **own) for own, params in zip(arguments, parameters)]
        self._rates = [group["lr"] for group in self._groups()]
        if states[0] is not None:
            self._load(states)

    def _groups(self) -> list[dict[str, Any]]:
        return [group for one in self.optimizers for group in one.param_groups]

    def scale_rates(self, factor: float) -> None:
        for group, rate in zip(self._groups(), self._rates):
            group["lr"] = rate * factor

    def states(self) -> list[dict[str, Any]]:
        """For each member, its group's options and the state of each of its parameters."""
        found = []
        for one in self.optimizers:
            saved = one.state_dict()
            attributes = {} if isinstance(one, Optimizer) else vars(one)  # a user's may count its steps on itself
            counters = _copied({name: v for name, v in attributes.items() if isinstance(v, int | float)})
            for group in saved["param_groups"]:
                own = [_copied(saved["state"].get(n, {})) for n in group["params"]]
                found.append({"group": _copied(group) | {"params": []}, "parameters": own, "counters": counters})
        return found

    def _load(self, states: Sequence[Any]) -> None:
        remaining = iter(states)
        for one in self.optimizers:
            joined: dict[str, Any] = {"state": {}, "param_groups": []}
            first = 0
            for _, state in zip(one.param_groups, remaining):
                numbers = list(range(first, first + len(state["parameters"])))
                first += len(numbers)
                vars(one).update(state["counters"])
                joined["param_groups"].append(state["group"] | {"params": numbers})
                joined["state"] |= {n: _copied(own) for n, own in zip(numbers, state["parameters"]) if own}
            one.load_state_dict(joined)


def _copied(values: dict[str, Any]) -> dict[str, Any]:
    """An optimiser steps its state in place, and a view of a pack's buffer would keep all of it alive."""
    return {name: v.detach().to("cpu", copy=True) if isinstance(v, Tensor) else v for name, v in values.items()}
