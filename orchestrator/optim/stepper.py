"""Stepping the parameters that are in this process.

`Stepper` gives each stack a `FlatState` (flat.py), and puts the other parameters in rows that get one too (loose.py).
What has no formula is left to `Singles`, which uses the stock optimiser. Every parameter is stepped by exactly one of
them. A Stepper is built for one arrangement of parameters, stacks and switches, and is replaced when that changes.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from orchestrator.compat.tensors import set_grads, without_interception
from orchestrator.members.partition import overlapping_ids
from orchestrator.optim import flat, formulas
from orchestrator.optim.flat import FlatState, States
from orchestrator.optim.groups import OptimizerSpec, options_of
from orchestrator.optim.loose import Row, can_be_in_a_row, in_rows
from orchestrator.storage.gradients import GRAD, Presence
from orchestrator.storage.stack import Stack
from orchestrator.watch import recording

Recipe = OptimizerSpec  # the name in pickles of released optimisers
KIND = attrgetter("dtype", "device", "shape")
_LEAST_SHARE = 0.25  # of a stack's parameters, for state of the whole stack's size to be worth keeping


def state_tensors(states: States) -> list[tuple[Tensor, str, Tensor]]:
    """Each after its parameter and its name."""
    entries = [(key, entry) for key, entry in list(states.items()) if isinstance(entry, dict)]
    found = [(key, name, value) for key, entry in entries for name, value in list(entry.items())]
    return [one for one in found if isinstance(one[2], Tensor) and one[2].layout == torch.strided]


def with_shared_state(tables: Sequence[States]) -> set[int]:
    """The ids of the parameters that have a tensor of state which is also another entry. Flat state would part them."""
    with without_interception():
        uses = {(tensor.data_ptr(), id(key), name) for one in tables for key, name, tensor in state_tensors(one)}
    counts = Counter(place for place, _, _ in uses if place)
    return {key for place, key, _ in uses if counts[place] > 1}


class Stepper:
    """Lasts as long as the parameters, the stacks and the options that are not numbers stay as they are."""

    def __init__(
        self,
        spec: OptimizerSpec,
        groups: Sequence[dict],
        parameters: Sequence[Sequence[Tensor]],
        stacks: Sequence[Stack],
        states: States,
        given_gradients: bool = False,
    ) -> None:
        """`parameters` are those of each group that are in this process.

        With `given_gradients`, every stack that can be is stepped flat, as orc.for_each has no single Parameters.
        """
        self._given_gradients = given_gradients
        self._formula, self.stacks, self._states = formulas.FORMULAS.get(spec.kind), list(stacks), states
        self._first = {"sum": spec.options.get("initial_accumulator_value", 0.0)}  # state that does not start at zero
        self.steps_by_labels = False  # in the latest step, did only the device know which members had a gradient?
        self.outdated = False  # has the user changed something that it cannot follow?
        group_of = {id(parameter): n for n, own in enumerate(parameters) for parameter in own}
        # The stock optimiser steps memory as often as it is listed.
        twice = {key for key, count in Counter(id(p) for own in parameters for p in own).items() if count > 1}
        twice |= with_shared_state([states])
        self._options: list[Any] = []
        self._plain = True  # is no option a tensor or a list?
        self.switches = self._switches_of(groups)
        self.flat: dict[Stack, FlatState] = {}
        self._elsewhere: list[Stack] = []  # whose gradients are not in their buffers
        for stack in stacks if self._formula is not None else ():
            own = [-1 if id(p) in twice else group_of.get(id(p), -1) for p in stack.weights.parameters]
            self._add_stack(stack, np.array(own, dtype=int).reshape(stack.grads.shape))
        self._partly = {
            stack: [p for p in stack.weights.parameters if id(p) in group_of and id(p) not in twice]
            for stack, state in self.flat.items()
            if not state.complete
        }
        stacked = {id(p) for stack in self.flat for p in stack.weights.parameters} - twice
        loose: list[tuple[int, Tensor]] = []
        left: dict[int, list[Tensor]] = defaultdict(list)
        others = [(n, p) for n, own in enumerate(parameters) for p in own if id(p) not in stacked]
        twice |= overlapping_ids([parameter for _, parameter in others if can_be_in_a_row(parameter)])
        for n, parameter in others:
            has_formula = self._formula is not None and self.switches[n] is not None
            if has_formula and id(parameter) not in twice and can_be_in_a_row(parameter):
                loose.append((n, parameter))
            else:
                left[n].append(parameter)
        self._rows = [Row(entries, self._flat_state) for entries in in_rows(loose, lambda n: repr(self.switches[n]))]
        self._loose, self._singles = [parameter for _, parameter in loose], Singles(spec, left, states)
        self._unstacked = self._loose + self._singles.parameters
        trained = {key for stack in stacks for key in stack.trainable_ids}
        self.all_flat = not any(id(parameter) in trained for parameter in self._unstacked)
        self.stacked_only = not self._unstacked
        self._places = self._places_now()
        self._flat_states = [*self.flat.values(), *(row.state for row in self._rows)]
        self.refresh(groups)

    def _switches_of(self, groups: Sequence[dict]) -> list[dict[str, Any] | None]:
        """For each group, or None if its rows cannot be stepped flat."""
        if (formula := self._formula) is None:
            return []
        decays = any(group["weight_decay"] != 0 for group in groups)
        return [
            None if g.get("differentiable") else formulas.switches_of(formula, g) | {"decays": decays} for g in groups
        ]

    def _flat_state(self, buffer: flat.FlatWeights, groups: np.ndarray) -> FlatState:
        assert self._formula is not None
        return FlatState(self._formula, self.switches[groups.max()] or {}, buffer, groups, self._states, self._first)

    def _add_stack(self, stack: Stack, groups: np.ndarray) -> None:
        weights, used = stack.weights, np.unique(groups[groups >= 0]).tolist()
        too_few = (groups >= 0).mean() < _LEAST_SHARE and not self._given_gradients if used else True
        if too_few or weights.flat.is_complex() or stack.detached():
            return
        if any(self.switches[n] is None or self.switches[n] != self.switches[used[0]] for n in used):
            return
        if stack.grads.presence() is None and not self._given_gradients:
            self._elsewhere.append(stack)
            return
        offsets = [*weights.offsets[:-1], weights.width]
        self.flat[stack] = self._flat_state(
            flat.FlatWeights(weights.flat, offsets, weights.parameters, weights.cells), groups
        )

    def _places_now(self) -> list[Any]:
        return [list(map(read, self._unstacked)) for read in (KIND, Tensor.is_contiguous, Tensor.data_ptr)]

    def takes_gradients_of(self, stacks: Sequence[Stack]) -> bool:
        return self._given_gradients and stacks == self.stacks

    def presences(self, stacks: Sequence[Stack]) -> list[Presence] | None:
        """Which of each stack's parameters have a gradient, or None if a new Stepper is needed."""
        if stacks != self.stacks or self._places_now() != self._places:
            return None
        if any(grad is not None and grad.is_sparse for grad in map(GRAD, self._loose)):
            return None
        if any(stack.grads.presence() is not None for stack in self._elsewhere):
            return None
        found = []
        for stack in self.flat:
            presence = None if not stack.fast_path.active and stack.detached() else stack.grads.presence()
            if presence is None:
                return None
            found.append(presence)
        return found

    def refresh(self, groups: Sequence[dict]) -> bool:
        """Put the options that have changed on the device. False if one has that needs a new Stepper."""
        if self._formula is None or not self._flat_states:
            return True
        if not self._options:
            self._read_options = itemgetter(*(name for name in options_of(groups[0]) if all(name in g for g in groups)))
        options = list(map(self._read_options, groups))
        if self._options and self._plain and _equal(options, self._options):
            return True
        if self._switches_of(groups) != self.switches:
            return False
        # A tensor or a list can change in place, so with one of those nothing is taken as known.
        self._plain = not any(_is_mutable(value) for own in options for value in own)
        self._options = options
        with recording.paused():
            numbers = np.array([formulas.numbers_of(self._formula, group) for group in groups])
            for state in self._flat_states:
                state.set_numbers(numbers)
        return True

    @property
    def has_tensor_options(self) -> bool:
        return bool(self._options) and not self._plain

    @property
    def span_counts(self) -> list[int]:
        """They only grow. A recording that was made with fewer would step columns together that now differ."""
        return [len(state.spans) for state in self._flat_states]

    @property
    def tables(self) -> list[Tensor]:
        return [span.table for state in self._flat_states for span in state.spans]

    @property
    def counts(self) -> list[Tensor]:
        return [state.steps for state in self._flat_states]

    def step(self, groups: Sequence[dict], presences: Sequence[Presence]) -> None:
        self.steps_by_labels = any(presence.rows is not None for presence in presences)
        for (stack, state), presence in zip(self.flat.items(), presences):
            stack.enter_recording()
            if stack.grads.flat is None or (presence.cells is not None and not presence.cells.any()):
                continue
            state.step(stack.grads.flat, presence)
            if state.complete:
                stack.edited()
                recording.repeat(stack.edited)
                stack.fast_path.stepped()
            else:
                torch.autograd.graph.increment_version(self._partly[stack])
        for row in self._rows:
            row.step()
        if self._singles.parameters:
            recording.host_call(partial(self._singles.step, groups), list(map(GRAD, self._singles.parameters)))

    def clear_grads(self) -> None:
        for stack, state in self.flat.items():
            stack.enter_recording(clearing=state.complete)
            if state.complete:
                stack.grads.clear()
            else:
                set_grads(self._partly[stack])
        set_grads(self._unstacked)

    def publish(self) -> None:
        """Make `states` complete, for the user to read."""
        for state in self._flat_states:
            state.publish(self._states)

    def follows_state(self) -> bool:
        """After the user has had `states`: False if they changed it so that a new Stepper is needed."""
        return all(state.still_published(self._states) for state in self._flat_states) and self.has_even_history()

    def has_even_history(self) -> bool:
        return all(state.has_even_history() for state in self._flat_states)


def _is_mutable(value: Any) -> bool:
    return isinstance(value, Tensor | list) or (isinstance(value, tuple) and any(map(_is_mutable, value)))


def _equal(options: list[Any], known: list[Any]) -> bool:
    try:
        return options == known
    except RuntimeError:  # one has become a tensor with several elements
        return False


class Singles:
    def __init__(self, spec: OptimizerSpec, groups: dict[int, list[Tensor]], states: Any) -> None:
        """`groups` has the parameters by the number of their group. Their state stays in `states`."""
        self._groups = groups
        self.parameters = [parameter for own in groups.values() for parameter in own]
        self._stock = spec.stock([{"params": self.parameters[:1]}])
        self._stock.state = states

    def step(self, groups: Sequence[dict], grads: Sequence[Tensor | None]) -> None:
        """With the options now in `groups`. In a replay no autograd has set `.grad`, so it is lent the `grads`."""
        self._stock.param_groups = [options_of(groups[n]) | {"params": own} for n, own in self._groups.items()]
        before = list(map(GRAD, self.parameters))
        set_grads(self.parameters, grads)
        try:
            self._stock.step()
        finally:
            set_grads(self.parameters, before)
