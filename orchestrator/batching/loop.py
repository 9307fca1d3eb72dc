"""What `orc.for_each` means: the function called once for each member. It runs so whenever it cannot be batched."""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from orchestrator.base import trees
from orchestrator.batching.active import zeros_like
from orchestrator.batching.arguments import Arguments, Part
from orchestrator.batching.streams import Streams
from orchestrator.compat.modules import note_stepped
from orchestrator.errors import InputError
from orchestrator.members.signature import ModuleSignature
from orchestrator.members.trial import Trial, Verdict
from orchestrator.optim.groups import PerMember, options_of
from orchestrator.optim.optimizer import Optimizer
from orchestrator.watch import values
from orchestrator.watch.arguments import flatten, leaf_by_leaf
from orchestrator.watch.guards import Watch, whole


class _Shares:
    """Lends each member in turn a stock optimiser with its part of the groups and of the state."""

    def __init__(self, optimizer: Optimizer, name: str, around: list[Any]) -> None:
        """`around` are the objects that the function is given or names, among which may be schedulers."""
        self._schedulers = [one for one in around if isinstance(one, LRScheduler) and one.optimizer is optimizer]
        self._at_first = [copy.deepcopy(one.state_dict()) for one in self._schedulers]
        self._first_options = list(map(options_of, optimizer.param_groups))
        self._scheduled: list[Any] = []  # the schedulers' states, as each member has left them
        self._optimizer, self._name, self._state = optimizer, name, optimizer.state
        self._group_of = {id(p): n for n, group in enumerate(optimizer.param_groups) for p in group["params"]}
        self._options: dict[int, list[dict[str, Any]]] = {}  # by group: as each member has left them

    def lend(self, members: list[nn.Module]) -> Any:
        self._own: dict[int, list[Tensor]] = {}
        for scheduler, state in zip(self._schedulers, self._at_first):  # each member has its own turn with it
            scheduler.load_state_dict(copy.deepcopy(state))
        for group, options in zip(self._optimizer.param_groups, self._first_options) if self._schedulers else ():
            group.update(options)
        for parameter in dict.fromkeys(p for member in members for p in member.parameters()):
            if id(parameter) in self._group_of:
                self._own.setdefault(self._group_of[id(parameter)], []).append(parameter)
        groups = [options_of(self._optimizer.param_groups[n]) | {"params": own} for n, own in sorted(self._own.items())]
        self._stock = self._optimizer.stock(groups or [{"params": []}])
        self._stock.state.update({p: self._state[p] for own in self._own.values() for p in own if p in self._state})
        vars(self._stock)["reset"] = self._reset
        self._stock.register_step_pre_hook(self._follow_schedulers)
        note_stepped(self._optimizer)
        return self._stock

    def _follow_schedulers(self, *_: Any) -> None:
        for n, own in zip(sorted(self._own), self._stock.param_groups):
            now, first = options_of(self._optimizer.param_groups[n]), self._first_options[n]
            if changed := {key: value for key, value in now.items() if value is not first.get(key)}:
                if not self._schedulers:
                    raise InputError(
                        f"The function under orc.for_each changes {next(iter(changed))} of the whole optimiser "
                        f"`{self._name}` for each member. If a scheduler does that, pass it as an argument."
                    )
                own.update(changed)

    def _reset(self) -> None:
        self._stock.state = self._optimizer.stock([dict(group) for group in self._stock.param_groups]).state

    def take_back(self) -> None:
        self._follow_schedulers()
        self._scheduled.append(repr([one.state_dict() for one in self._schedulers]))
        for (n, own), group in zip(sorted(self._own.items()), self._stock.param_groups):
            self._options.setdefault(n, []).append(options_of(group))
            for parameter in own:
                if parameter in self._stock.state:
                    self._state[parameter] = self._stock.state[parameter]
                else:
                    self._state.pop(parameter, None)

    def finish(self) -> None:
        if len(set(self._scheduled)) > 1:
            raise InputError("The members have left their one scheduler in different states. Step it outside.")
        for n, (first, *others) in self._options.items():
            if differing := [key for key, value in first.items() if any(not _same(value, o.get(key)) for o in others)]:
                raise InputError(
                    f"The members gave `{self._name}` different values of {differing[0]}, but they are in one group. "
                    f"Step schedulers outside the function, or make it with {differing[0]}=orc.per_member([...])."
                )
            self._optimizer.param_groups[n].update(first)


def _same(one: Any, other: Any) -> bool:
    return one is other or bool(one == other)


def _named_by(function: Any) -> list[Any]:
    """Its globals and variables, and for a method its object's attributes."""
    if not hasattr(function, "__code__"):
        return []
    found = [function.__globals__.get(name) for name in function.__code__.co_names]
    found += [entry.then for entry in values.variables(function).values()]
    return [*found, *getattr(getattr(function, "__self__", None), "__dict__", {}).values()]


def _own_part(part: Part, i: int, stand_ins: dict[int, Any]) -> Any:
    """`stand_ins` has member i's module for each container, and its optimiser for each optimiser, by their ids."""
    if isinstance(part.value, Tensor):
        return part.value.select(part.dim, i)
    return part.value.values[i] if isinstance(part.value, PerMember) else stand_ins[id(part.value)]


def try_out(trial: Trial, function: Any, arguments: Arguments, i: int, signatures: list[ModuleSignature]) -> Verdict:
    """The call for member i, whose `signatures` are by container, with new optimisers."""
    stand_ins: dict[int, Any] = {id(one): trial.stand_in(own) for one, own in zip(arguments.containers, signatures)}
    for optimizer in arguments.optimizers:
        groups = [
            options_of(group) | {"params": [trial.tensors[id(p)] for p in group["params"] if id(p) in trial.tensors]}
            for group in optimizer.param_groups
        ]
        stock = stand_ins[id(optimizer)] = optimizer.stock([own for own in groups if own["params"]] or groups[:1])
        vars(stock)["reset"] = stock.state.clear
        trial.made.append(stock)
    options = Watch(
        whole("an optimiser", group) for one in arguments.optimizers for group in stand_ins[id(one)].param_groups
    )

    def own_part(part: Part) -> Any:
        if isinstance(own := _own_part(part, i, stand_ins), Tensor):
            trial.editable.append(own := trial.own_copy(own))
        return own

    args, kwargs = arguments.replaced(own_part)
    verdict = trial.run(function, args, kwargs, is_step=True)
    given = [leaf for leaf in arguments.signature()[1] if isinstance(leaf, Tensor) and leaf.requires_grad]
    verdict.outside = [*verdict.outside, *given]
    change = options.change()
    verdict.effect = verdict.effect or verdict.unbatchable or (change and f"changes {change.what}")
    return verdict


def run(function: Callable[..., Any], arguments: Arguments, streams: Streams | None) -> Any:
    arguments.check_optimizers()
    members = {id(container): container.member_list() for container in arguments.containers}
    around = [*flatten(arguments.whole())[0], *_named_by(function)]
    shares = {id(one): _Shares(one, arguments.name_of(one), around) for one in arguments.optimizers}

    def call(i: int) -> Any:
        modules = [own[i] for own in members.values()]
        stand_ins = dict(zip(members, modules)) | {key: share.lend(modules) for key, share in shares.items()}
        args, keywords = arguments.replaced(lambda part: _own_part(part, i, stand_ins))
        try:
            with nullcontext() if streams is None else streams.as_default(i):
                return function(*args, **keywords)
        except Exception as error:
            error.add_note(f"This was raised for member {i} under orc.for_each.")
            raise
        finally:
            for share in shares.values():
                share.take_back()

    active = [True] * arguments.size if arguments.active is None else arguments.active.tolist()
    outputs = {i: call(i) for i in range(arguments.size) if active[i]}
    for share in shares.values():
        share.finish()
    if len(outputs) < arguments.size:
        idle = leaf_by_leaf([next(iter(outputs.values()), None)], lambda leaves: zeros_like(leaves[0]))
        outputs = {i: outputs.get(i, idle) for i in range(arguments.size)}
    return leaf_by_leaf(list(outputs.values()), trees.stacked)
