"""`orc.optimizer`: a torch Optimizer that steps stacked and placed members where they are.

Its groups and its `state` are those of the stock optimiser, parameter by parameter. The state of stacked members lives
in flat buffers (see flat.py), of which `state` has views. That of placed members lives on the workers: reading `state`
gathers it, and the next step spreads it again.
"""

import itertools
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import Tensor, nn, optim

from orchestrator.base import interrupts, trees
from orchestrator.compat.autograd import profiler_enabled
from orchestrator.compat.heap import addresses
from orchestrator.compat.modules import (
    GLOBAL_STEP_HOOKS,
    cast_state,
    parameters_in,
    step_hooks,
    undecorated,
)
from orchestrator.compat.tensors import set_grads
from orchestrator.containers.base import Container, MemberList, containers
from orchestrator.containers.execution import Site
from orchestrator.errors import InputError, PlacementError
from orchestrator.optim.flat import FlatState
from orchestrator.optim.formulas import FORMULAS
from orchestrator.optim.groups import OptimizerSpec, expand, indices_of
from orchestrator.optim.kept import UNSHARED, KeptAway, KeptHere, held
from orchestrator.optim.stepper import Stepper, with_shared_state
from orchestrator.storage.stack import Stack
from orchestrator.watch import recording

# These treat each parameter by itself, so each worker can step its own.
_SEPARABLE = (*FORMULAS, optim.ASGD, optim.Rprop, optim.Adafactor, optim.Muon, optim.SparseAdam)
_PARAMS = itemgetter("params")
_SITE = attrgetter("site")
_keys = itertools.count()


def optimizer(
    model: nn.Module, kind: type[optim.Optimizer], /, *, params: Iterable[Any] | None = None, **options: Any
) -> optim.Optimizer:
    """`kind(model.parameters(), **options)`, made fast for the containers in `model`.

    Args:
        model: the whole model, with its containers anywhere in it.
        kind: an optimiser class, such as `torch.optim.Adam`.
        params: stock parameters or groups, if not all of the model's.
        options: those of `kind`. Any may be an `orc.per_member` value.

    Examples:
        >>> ensemble = orc.Ensemble([nn.Linear(8, 2) for _ in range(3)])
        >>> optimizer = orc.optimizer(ensemble, torch.optim.AdamW, lr=1e-3)
        >>> ensemble(torch.randn(5, 8)).square().mean().backward()
        >>> optimizer.step()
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
    return Optimizer(found, OptimizerSpec(kind, options), groups)


class Optimizer(optim.Optimizer):
    def __init__(self, holders: Sequence[Any], spec: OptimizerSpec, groups: list[dict]) -> None:
        self._holders: Sequence[Container] = holders
        self._recipe = spec  # the name is part of released pickles
        self._forget()
        # The stock optimiser checks the options and makes the first state.
        entries = [entry for group in groups for entry in group["params"]]
        unique = {id(p): p for p in (entry[1] if isinstance(entry, tuple) else entry for entry in entries)}
        stock = spec.stock([{"params": list(unique.values())}])
        super().__init__(groups[:1], stock.defaults)
        # Torch compares each new group with all before it, which takes quadratic time.
        added = self.param_groups
        for group in groups[1:]:
            self.param_groups = []
            self.add_param_group(group)
            added += self.param_groups
        self.param_groups = added
        if sum(len(set(map(id, group["params"]))) for group in added) > len(unique):
            raise ValueError("some parameters appear in more than one parameter group")
        vars(self)["state"].update(stock.state)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        undecorated(optim.Optimizer.add_param_group)(self, param_group)

    def _forget(self) -> None:
        self.key = next(_keys)
        # Lightning's wrapper inherits our methods, and passes on the attributes that it lacks.
        self._itself: Callable[[], Any] = weakref.ref(self)
        self._stepper: Stepper | None = None
        self._sites: list[Site] | None = None
        self._listed: list[Tensor] = []
        self._addresses = addresses([])  # of the listed parameters themselves, group by group
        self._state_was_read = False
        self._kept = KeptHere()
        self._away: KeptAway | None = None

    @property
    def state(self) -> Any:
        self = self._itself()
        self.gather_state()
        if self._stepper is not None:
            self._stepper.publish()
        self._state_was_read = True
        return vars(self)["state"]

    @state.setter
    def state(self, value: Any) -> None:
        self.gather_state()
        self._drop_stepper()
        vars(self)["state"] = value

    @interrupts.deferred
    def gather_state(self) -> None:
        """Bring back what is on workers."""
        if sites := self._sites:
            away, self._sites, self._away = self._away, None, None
            fetched = {parameter: entry for site in sites for parameter, entry in site.stop_optimizer(self.key).items()}
            vars(self)["state"].update(fetched if away is None else away.merged(fetched))

    def gather_if_edited(self) -> None:
        if self._away is not None and self._away.edits.change() is not None:
            self.gather_state()

    def _drop_stepper(self) -> None:
        if self._stepper is not None:
            self._stepper.publish()
            self._stepper = None
            self._kept.watch({})

    def _same_parameters(self) -> bool:
        return addresses(list(map(_PARAMS, self.param_groups))) == self._addresses

    def spread(self) -> list[Site]:
        """Divide the parameters between this process and the workers, and send those their state if they lack it."""
        sites = list(dict.fromkeys(filter(None, map(_SITE, self._holders))))
        self.gather_if_edited()
        if sites == self._sites and self._same_parameters():
            return sites
        with recording.paused():
            self.gather_state()
            if sites and with_shared_state([vars(self)["state"]]):
                raise PlacementError("Two entries of the optimiser's state share a tensor. Give each a deepcopy.")
            here = [[p for p in g["params"] if not any(s.holds(p) for s in sites)] for g in self.param_groups]
            if list(map(_ids, here)) != list(map(_ids, getattr(self, "_here", ()))):
                self._drop_stepper()
            self._here: list[list[Tensor]] = here
            self._listed = [parameter for group in self.param_groups for parameter in group["params"]]
            self._addresses = addresses(list(map(_PARAMS, self.param_groups)))
            kept = held(vars(self)["state"], own=0) if sites else {}
            for site in sites:
                site.start_optimizer(self.key, self, self._recipe, self.param_groups, vars(self)["state"])
            if kept := {parameter: entry for parameter, entry in kept.items() if parameter not in vars(self)["state"]}:
                self._away = KeptAway(kept, self.gather_state)
            self._sites = sites
        return sites

    @property
    def has_unplaced_parameters(self) -> bool:
        """As of the latest `spread`."""
        return any(self._here)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        # Torch's wrapper for hooks and the profiler costs as much as the update of a small model.
        if any(step_hooks(self)) or any(GLOBAL_STEP_HOOKS) or profiler_enabled():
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

    def _stacks(self) -> list[Stack]:
        return list(dict.fromkeys([stack for holder in self._holders for stack in holder.stacks()]))

    def _follows_user(self) -> bool:
        """Bring the Stepper up to date with the options and the state. False if it cannot be."""
        if self._stepper is None or self._stepper.outdated or not self._stepper.refresh(self.param_groups):
            return False
        if self._state_was_read or self._kept.may_have_changed(self._stepper):
            self._state_was_read = True
            if not self._stepper.follows_state():
                return False
            self._watch_state(self._stepper)
        return True

    def _watch_state(self, stepper: Stepper) -> None:
        # Whoever holds the dict itself can change it without asking for `state` again.
        self._state_was_read = self._state_is_held()
        if not self._state_was_read:
            self._kept.watch({})  # so that its own references do not count
            self._kept.watch(held(vars(self)["state"], own=1))
            self._kept.note_counts(stepper)

    def _state_is_held(self) -> bool:
        return sys.getrefcount(vars(self)["state"]) > self._state_users

    @interrupts.deferred
    def _step(self) -> None:
        for site in self.spread():
            site.step(self.key)
        stacks = self._stacks()
        with torch.no_grad():
            stepper = self._stepper
            presences = stepper.presences(stacks) if stepper is not None and self._follows_user() else None
            if stepper is None or presences is None:
                del stepper
                stepper = self._new_stepper(stacks)
                presences = stepper.presences(stacks)
                assert presences is not None
            self._enter_recording(stepper)
            stepper.step(self.param_groups, presences)
        self.after_steps()

    def _enter_recording(self, stepper: Stepper) -> None:
        if recording.join(self, lambda: _InRecording(self)) is None or not stepper.tables:
            return
        if recording.scheduler_has_stepped(self.param_groups) or stepper.has_tensor_options:
            recording.host_call(partial(_refresh, stepper, self.param_groups), stepper.tables)

    def flat_stepper(self) -> Stepper:
        """For a caller that steps its FlatStates with gradients of its own, and then calls `after_steps`."""
        self.spread()
        stacks = self._stacks()
        with torch.no_grad():
            if self._stepper is None or not (self._stepper.takes_gradients_of(stacks) and self._follows_user()):
                self._new_stepper(stacks, given_gradients=True)
            assert self._stepper is not None
            self._enter_recording(self._stepper)
        return self._stepper

    def after_steps(self) -> None:
        if self._stepper is not None:
            self._kept.note_counts(self._stepper)
            if self._state_is_held() or self._kept.has_empty_entry:
                self._stepper.publish()

    def stock(self, groups: list[dict[str, Any]]) -> optim.Optimizer:
        """A new optimiser of the kind that this one stands for, with its defaults and hooks."""
        made = self._recipe.stock(groups)
        for own, theirs in zip(step_hooks(self), step_hooks(made)):
            theirs.update(own)
        return made

    def _new_stepper(self, stacks: list[Stack], given_gradients: bool = False) -> Stepper:
        with recording.paused():
            self._drop_stepper()
        with self._kept.moving(vars(self)["state"]), recording.paused():
            before = sys.getrefcount(vars(self)["state"])
            self._stepper = Stepper(
                self._recipe, self.param_groups, self._here, stacks, vars(self)["state"], given_gradients
            )
            self._state_users = UNSHARED + sys.getrefcount(vars(self)["state"]) - before
        self._watch_state(self._stepper)
        recording.setting_up()
        return self._stepper

    @interrupts.deferred
    def zero_grad(self, set_to_none: bool = True) -> None:
        self = self._itself()
        for site in self.spread():
            site.zero_grad(self.key, set_to_none)
        recording.join(self, lambda: _InRecording(self))
        if set_to_none and self._stepper is not None:
            self._stepper.clear_grads()
            return
        for stack in self._stacks() if self._stepper is None else ():
            if stack.fast_path.active:  # after a load, only this one call needs the single Parameters
                with recording.paused():
                    stack.fast_path.before_use()
                recording.setting_up()
        zero_grads([parameter for own in self._here for parameter in own], set_to_none)

    @interrupts.deferred
    def reset(self, members: Sequence[int] | Tensor | None = None) -> None:
        """Make the state as new, in place, so that a recorded step stays valid. Options stay as they are.

        Args:
            members: indices in the model's containers. With none, all state is reset, also that outside containers.
        """
        self = self._itself()
        lists = [holder for holder in self._holders if isinstance(holder, MemberList)]
        if members is not None and len({len(holder) for holder in lists}) != 1:
            raise InputError("reset(members) needs a model with a container, or with several of one length.")
        chosen = None if members is None else set(indices_of(members, len(lists[0]), "members"))
        site, owners = lists[0].site if lists else None, [*lists, self]
        if site is not None and site.shares(owners) is not None and not self.has_unplaced_parameters:
            site.on_shares(
                owners, _reset_share, lambda held: (chosen and [n for n, i in enumerate(held) if i in chosen],)
            )
            return
        stepper, groups = self._current_stepper(), [group for holder in lists for group in holder.whole_groups()]
        if stepper is not None and stepper.stacked_only and stepper.flat.keys() <= {group.stack for group in groups}:
            for group in (group for group in groups if group.stack in stepper.flat):
                rows = [row for row, i in enumerate(group.members) if chosen is None or i in chosen]
                self.reset_rows(stepper.flat[group.stack], rows)
            self.after_steps()
            return
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        if chosen is not None:
            own = {id(p) for holder in lists for i in chosen for p in parameters_in(holder.member_list()[i])}
            parameters = [parameter for parameter in parameters if id(parameter) in own]
        recording.setting_up()
        with recording.paused():
            state, new = self.state, self.stock([{"params": list(dict.fromkeys(parameters))}]).state
            for parameter in parameters:
                state.pop(parameter, None)
            state.update(new)

    def reset_rows(self, state: FlatState, rows: Sequence[int]) -> None:
        state.reset(rows, vars(self)["state"], self._starts_with_state)

    def copy_rows(self, pairs: dict[Stack, list[Tensor]]) -> bool:
        """Copy the state of rows of stacks, each given its targets and sources. False if it is not kept by rows."""
        stepper = self._current_stepper()
        if stepper is None or not stepper.all_flat or any(state.columns is None for state in stepper.flat.values()):
            return False
        for stack in pairs.keys() & stepper.flat.keys():
            targets, sources = pairs[stack]
            stepper.flat[stack].copy_rows(targets, sources, vars(self)["state"], self._starts_with_state)
        self.after_steps()
        return True

    @property
    def _starts_with_state(self) -> bool:
        return self._recipe.kind is optim.Adagrad

    def _current_stepper(self) -> Stepper | None:
        """The one that has the true state, if any has."""
        stepper = self._stepper
        if stepper is None or self.spread() or stepper is not self._stepper or stepper.stacks != self._stacks():
            return None
        recording.join(self, lambda: _InRecording(self))
        return stepper if self._follows_user() else None

    @interrupts.deferred
    def state_dict(self) -> dict[str, Any]:
        """The stock optimiser's. Of placed members' state it has copies, so that their recordings stay valid."""
        self = self._itself()
        self.gather_if_edited()
        sites, own = self._sites, vars(self)["state"]
        if not sites:
            return undecorated(optim.Optimizer.state_dict)(self)
        copies = {parameter: state for site in sites for parameter, state in site.copy_state(self.key).items()}
        self._sites = []
        own.update(copies)
        try:
            return undecorated(optim.Optimizer.state_dict)(self)
        finally:
            self._sites = sites
            for parameter in copies:
                del own[parameter]

    @interrupts.deferred
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self = self._itself()
        self.gather_state()
        self._drop_stepper()
        with self.register_load_state_dict_pre_hook(_by_parameter):
            super().load_state_dict(state_dict)
        # Each kind mends what it has loaded. AdamW decouples the decay of a checkpoint that Adam wrote, for one.
        stock: Any = object.__new__(self._recipe.kind)
        stock.__setstate__({"defaults": self.defaults, "state": vars(self)["state"], "param_groups": self.param_groups})
        for group in self.param_groups:
            for name, value in self.defaults.items():
                group.setdefault(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_holders": self._holders, "_recipe": self._recipe}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._forget()
        super().__setstate__(state | {"state": defaultdict(dict, state["state"])})


class _InRecording(recording.Participant):
    """Makes a replay follow the optimiser's options, and notices everything else."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer, self._stepper, self._groups = optimizer, optimizer._stepper, optimizer.param_groups
        self._listed, self._spans = optimizer._listed, optimizer._stepper and optimizer._stepper.span_counts

    def refresh(self) -> None:
        optimizer, stepper = self._optimizer, self._stepper
        if stepper is not None and stepper is optimizer._stepper and optimizer.param_groups is self._groups:
            stepper.outdated = len(self._groups) != len(optimizer._here) or not optimizer._follows_user()

    def check(self) -> str | None:
        optimizer, stepper = self._optimizer, self._stepper
        if optimizer._stepper is not stepper or optimizer._sites is None or optimizer.param_groups is not self._groups:
            return "the optimiser's state has been replaced"
        if optimizer._listed is not self._listed or not optimizer._same_parameters():
            return "the optimiser's parameters have changed"
        if stepper is not None and stepper.span_counts != self._spans:
            return "some of the optimiser's parameters have missed a step"
        return "the optimiser's options or state have changed" if stepper is not None and stepper.outdated else None


def _reset_share(*given: Any) -> None:
    *_, optimizer, members = given
    if members is None or members:
        optimizer.reset(members)


def _by_parameter(optimizer: optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """A copy of the state, cast for its parameters and under them. Torch would search all groups for each tensor's."""
    states = dict(saved["state"])
    for group, own in zip(saved["param_groups"], optimizer.param_groups):
        for number, parameter in zip(group["params"], own["params"]):
            if isinstance(state := states.get(number), dict):
                cast = partial(cast_state, parameter, param_id=number, param_groups=[group | {"params": [number]}])
                state = trees.map_tensors(Tensor.clone, states.pop(number))
                states[parameter] = {name: trees.map_tensors(partial(cast, key=name), v) for name, v in state.items()}
    return saved | {"state": states}


def _refresh(stepper: Stepper, groups: Sequence[dict], _: Any) -> None:
    if not stepper.refresh(groups):
        raise InputError("An option that is not a number was changed inside a captured step. Set it outside the step.")


def _ids(parameters: Sequence[Tensor]) -> list[int]:
    return list(map(id, parameters))


def zero_grads(parameters: Sequence[Tensor], set_to_none: bool) -> None:
    if set_to_none:
        set_grads(parameters)
        return
    for parameter in parameters:
        if parameter.grad is not None:
            parameter.grad = parameter.grad.detach().zero_() if parameter.grad.requires_grad else parameter.grad.zero_()
