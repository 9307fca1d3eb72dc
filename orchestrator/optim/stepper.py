"""Stepping the parameters that are in this process.

`Stepper` gives each stack a `FlatState` (flat.py), and leaves the other parameters to `Singles`, which uses the stock
optimiser. Every parameter of the optimiser is stepped by exactly one of them. A Stepper is built for one arrangement of
parameters, stacks and switches, and optimizer.py replaces it when that changes.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, optim

from orchestrator.compat.tensors import foreach_add_, fused_adam_, fused_adamw_, set_grads
from orchestrator.kernels import native
from orchestrator.optim import flat, formulas
from orchestrator.optim.flat import FlatState, States
from orchestrator.optim.groups import OptimizerSpec, options_of
from orchestrator.storage.gradients import ALL, GRAD, Presence
from orchestrator.storage.stack import Stack
from orchestrator.watch import recording

Recipe = OptimizerSpec  # the name in pickles of released optimisers
_KIND = attrgetter("dtype", "device", "shape")
_FEW_ALONE = 8  # parameters outside stacks, for which a call of our Adam each is faster than one of torch's for all
_LEAST_SHARE = 0.25  # of a stack's parameters, for state of the whole stack's size to be worth keeping
_ONE = torch.tensor(1.0, device="cpu")


def replays_on_host(device: torch.device) -> bool:
    """On a CPU a replay can simply call the stock optimiser. On a GPU that would split the graph."""
    return device.type == "cpu"


class Stepper:
    """Lasts as long as the parameters, the stacks and the options that are not numbers stay as they are."""

    def __init__(
        self,
        spec: OptimizerSpec,
        groups: Sequence[dict],
        parameters: Sequence[Sequence[Tensor]],
        stacks: Sequence[Stack],
        states: States,
        of_members: set[int],
        given_gradients: bool = False,
    ) -> None:
        """`parameters` are those of each group that are in this process. `of_members` has ids of containers' ones.

        With `given_gradients`, every stack that can be is stepped flat, as orc.for_each has no single Parameters.
        """
        self._given_gradients = given_gradients
        self._formula, self.stacks, self._states = formulas.FORMULAS.get(spec.kind), list(stacks), states
        self._capturing = recording.capturing()
        self._first = {"sum": spec.options.get("initial_accumulator_value", 0.0)}  # state that does not start at zero
        self.steps_by_labels = False  # in the latest step, did only the device know which members had a gradient?
        self.outdated = False  # has the user changed something that it cannot follow?
        group_of = {id(parameter): n for n, own in enumerate(parameters) for parameter in own}
        # The stock optimiser steps a parameter as often as it is listed.
        twice = {key for key, count in Counter(id(p) for own in parameters for p in own).items() if count > 1}
        self._options: list[Any] = []
        self._plain = True  # is no option a tensor or a list?
        self._switches = self._switches_of(groups)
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
        self._alone: list[tuple[Tensor, FlatState]] = []
        left: dict[int, list[Tensor]] = defaultdict(list)
        unstacked = [(n, p) for n, own in enumerate(parameters) for p in own if id(p) not in stacked]
        plain_adam = self._formula is formulas.ADAM and not any(group["amsgrad"] for group in groups)
        # Our Adam keeps a view of each weight, which would stop a member from being moved into a stack later.
        members = any(id(parameter) in of_members for _, parameter in unstacked)
        self._few_for_adam = plain_adam and len(unstacked) <= _FEW_ALONE and not members
        for n, parameter in unstacked:
            if id(parameter) not in twice and self._steps_on_device(parameter, n):
                self._alone.append((parameter, self._flat_state(flat.of_one(parameter), np.array([[n]]))))
            else:
                left[n].append(parameter)
        self._singles = Singles(spec, left, states)
        self._unstacked = [parameter for parameter, _ in self._alone] + self._singles.parameters
        trained = {key for stack in stacks for key in stack.trainable_ids}
        self.all_flat = not any(id(parameter) in trained for parameter in self._unstacked)
        self.stacked_only = not self._unstacked
        self._places = self._places_now()
        self._flat_states = [*self.flat.values(), *(state for _, state in self._alone)]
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
        return FlatState(self._formula, self._switches[groups.max()] or {}, buffer, groups, self._states, self._first)

    def _add_stack(self, stack: Stack, groups: np.ndarray) -> None:
        weights, used = stack.weights, np.unique(groups[groups >= 0]).tolist()
        too_few = (groups >= 0).mean() < _LEAST_SHARE and not self._given_gradients if used else True
        if too_few or weights.flat.is_complex() or stack.detached():
            return
        if any(self._switches[n] is None or self._switches[n] != self._switches[used[0]] for n in used):
            return
        if stack.grads.presence() is None and not self._given_gradients:
            self._elsewhere.append(stack)
            return
        offsets = [*weights.offsets[:-1], weights.width]
        self.flat[stack] = self._flat_state(
            flat.FlatWeights(weights.flat, offsets, weights.parameters, weights.cells), groups
        )

    def _steps_on_device(self, parameter: Tensor, group: int) -> bool:
        if self._formula is None or self._switches[group] is None:
            return False
        dense = parameter.grad is None or not parameter.grad.is_sparse
        usable = parameter.is_contiguous() and parameter.is_floating_point() and parameter.numel() > 0
        # Recorded or not, so that both round alike.
        compiled = self._few_for_adam and parameter.is_cpu and native.kernel(parameter.dtype) is not None
        return dense and usable and (compiled or (self._capturing and not replays_on_host(parameter.device)))

    def _places_now(self) -> list[Any]:
        return [list(map(read, self._unstacked)) for read in (_KIND, Tensor.is_contiguous, Tensor.data_ptr)]

    def takes_gradients_of(self, stacks: Sequence[Stack]) -> bool:
        return self._given_gradients and stacks == self.stacks

    def presences(self, stacks: Sequence[Stack]) -> list[Presence] | None:
        """Which of each stack's parameters have a gradient, or None if a new Stepper is needed."""
        if stacks != self.stacks or self._places_now() != self._places:
            return None
        if recording.capturing() and not self._capturing:
            if not all(replays_on_host(parameter.device) for parameter in self._unstacked):
                return None
            self._capturing = True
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
        if self._switches_of(groups) != self._switches:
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
        """The step counts of each stack."""
        return [state.steps for state in self.flat.values()]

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
        for parameter, state in self._alone:
            if parameter.grad is not None:
                state.step(parameter.grad.contiguous().view(1, -1), ALL)
                torch.autograd.graph.increment_version(parameter)
        if self._singles.parameters:
            grads = list(map(GRAD, self._singles.parameters))
            if recording.active() is None:
                self._singles.step(groups, grads, attached=True)
            else:
                recording.host_call(_RecordedSingles(self._singles, groups), grads)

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
        self._singles.forget_state()
        return all(state.still_published(self._states) for state in self._flat_states) and self.has_even_history()

    def has_even_history(self) -> bool:
        return all(state.has_even_history() for state in self.flat.values())


def _is_mutable(value: Any) -> bool:
    return isinstance(value, Tensor | list) or (isinstance(value, tuple) and any(map(_is_mutable, value)))


def _equal(options: list[Any], known: list[Any]) -> bool:
    try:
        return options == known
    except RuntimeError:  # one has become a tensor with several elements
        return False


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
        self._stock = spec.stock([{"params": self.parameters[:1]}])
        self._stock.state = states
        self._moments: dict[int, tuple[Tensor, Tensor, Tensor]] = {}
        self._batches = defaultdict(list)  # parameters that one call of the kernel can take
        owners = [number for number, own in groups.items() for _ in own]
        for n, (number, parameter) in enumerate(zip(owners, self.parameters)):
            self._batches[number, parameter.dtype, parameter.device].append(n)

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
        for (number, _, _), places in self._batches.items():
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


class _RecordedSingles:
    """The first call is the recorded step's own, whose gradients are the parameters'. A replay's are not."""

    def __init__(self, singles: Singles, groups: Sequence[dict]) -> None:
        self._singles, self._groups, self._attached = singles, groups, True

    def __call__(self, grads: Sequence[Tensor | None]) -> None:
        with torch.no_grad():
            self._singles.step(self._groups, grads, self._attached)
        self._attached = False
