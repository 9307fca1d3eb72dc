"""`orc.explain`: how a model's containers run, and why."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from orchestrator import fallbacks
from orchestrator.base import trees
from orchestrator.batching.function import ForEach
from orchestrator.capture.function import Captured
from orchestrator.capture.tracing.fused_loops import Loop, known_loops
from orchestrator.capture.tracing.loop_search import IN_SEQUENCE
from orchestrator.cluster.plan import Plan
from orchestrator.cluster.shares import WorkerShare
from orchestrator.compat.modules import parameters_in
from orchestrator.compat.tensors import without_interception
from orchestrator.containers.base import Container, containers
from orchestrator.containers.ensemble import Merging
from orchestrator.containers.execution import Unit
from orchestrator.containers.local import LocalExecution
from orchestrator.containers.rehearsal import rehearsal
from orchestrator.containers.sharded import Sharded
from orchestrator.errors import InputError, spans
from orchestrator.kernels import native
from orchestrator.kernels.bmm import BmmKernel
from orchestrator.watch.ledger import address

_ORDINARY_WALKS = 4  # over the members, to initialise them, build groups for an optimiser and the like
_MANY_OPERATORS = 8
_NO_CONTAINER = (
    "The model has no container, so nothing is fused or placed. "
    "A loop over a ModuleList or a ModuleDict fuses once its step has run under orc.capture."
)
_ONE_BY_ONE = (
    "The members of {} seem to be called one by one, as in `container[i](x)`. Such calls never fuse. "
    "Call the container itself: an Ensemble gives all members the same input, and a Split gives each its own."
)


@dataclass(frozen=True)
class ContainerReport:
    name: str
    kind: str
    execution: str
    groups: tuple[Unit, ...]
    shares: tuple[WorkerShare, ...] = ()  # of a placed Sharded, in its latest call
    earlier: tuple[Unit, ...] = ()  # how members ran in earlier calls, where that was not as in the latest


@dataclass(frozen=True)
class Report:
    containers: tuple[ContainerReport, ...]
    plan: Plan | None
    advice: tuple[str, ...]

    def __str__(self) -> str:
        lines = [str(self.plan)] if self.plan else []
        for entry in self.containers:
            lines.append(f'{entry.name or "model"}: {entry.kind}, execution="{entry.execution}"')
            for unit in (*entry.groups, *entry.earlier):
                who = f"member{'s' * (len(unit.members) > 1)} {spans(unit.members)}"
                where = "" if unit.worker is None else f" on worker {unit.worker}"
                when = "" if unit.latest else ", in earlier calls"
                lines.append(f"  {who}{where}{when}: {unit.execution} ({unit.reason})")
            for share in entry.shares:
                lines.append(
                    f"  worker {share.worker}: share {share.share:.0%} ({share.rows} rows), "
                    f"compute {share.compute_seconds * 1000:.1f} ms, transfer {share.transfer_seconds * 1000:.1f} ms"
                )
        return "\n".join([*lines, *self.advice])

    __repr__ = __str__


def explain(model: Any, *example: Any, **kwargs: Any) -> Report:
    """Which members fuse, which run in the loop and why, and where. Changes nothing.

    Args:
        model: any module with containers in it, a list of modules, or a step under `orc.capture` or `orc.for_each`.
        *example: arguments for one call, which is then undone. Without any, the report is of the calls so far.
        **kwargs: keyword arguments for that call.

    Examples:
        >>> report = orc.explain(orc.Ensemble([nn.Linear(8, 2) for _ in range(3)]), torch.randn(5, 8))
        >>> report.containers[0].groups[0].execution
        'fused'
    """
    if isinstance(model, Captured | ForEach):
        if example or kwargs:
            raise InputError("A step is explained as it has run. Call it a few times, and then orc.explain(step).")
        return _of_step(model)
    model = nn.ModuleList(model) if isinstance(model, list | tuple) else model
    real = tried = containers(model)
    if example or kwargs:
        args, named = trees.map_tensors(torch.clone, (example, kwargs))
        with torch.enable_grad(), rehearsal(model, args, named) as (spare, _), ExitStack() as stack:
            tried = containers(spare)
            for engine in (container.engine() for container in tried.values()):
                stack.callback(setattr, engine, "strict", getattr(engine, "strict", False))
                engine.strict = False  # type: ignore[attr-defined]
            spare(*args, **named)
    joint = [one.together for one in tried.values() if isinstance(one, Merging) and one.together is not None]
    inner: dict[Container, list[Unit]] = {
        routed: engine.inner_units() for engine in joint if engine.was_called for routed in engine.containers
    }
    entries = tuple(_entry(name, container, tried[name], inner.get(tried[name])) for name, container in real.items())
    plain = _plain_loops(model)
    advice = [] if real or plain else [_NO_CONTAINER]
    site: Any = next((container.site for container in real.values() if container.site is not None), None)
    fused = any(unit.execution == "fused" for entry in entries for unit in entry.groups)
    if any(
        unit.reason.startswith(BmmKernel.description) for entry in entries for unit in entry.groups
    ) and _lacks_compiler(model):
        advice.append("Small MLPs on the CPU run faster with a C compiler, and `cc` (or $CC) is missing or failed.")
    if (fused or site) and not any(container.has_optimizer for container in real.values()):
        cost = (
            "fetches the members from their workers at every step"
            if site
            else "steps them one by one outside orc.capture"
        )
        advice.append(
            f"A stock optimiser is correct here, but it {cost}, which costs most of the speed-up. Use orc.optimizer."
        )
    on_their_own = [name for name in real if tried[name] not in inner]
    advice += [_ONE_BY_ONE.format(name or "the model") for name in on_their_own if _is_called_one_by_one(real[name])]
    advice += fallbacks.taken() + (site.client.fallbacks() if site else [])
    return Report((*entries, *plain), site.plan if site else None, tuple(advice))


def _of_step(step: Captured | ForEach) -> Report:
    each, entries, advice = getattr(step, "__wrapped__", None) if isinstance(step, Captured) else step, [], []
    found = each.containers if isinstance(each, ForEach) else []
    batches: dict[int, str | None] = {}
    if isinstance(each, ForEach):
        advice.append("The function is batched." if each.fused else f"The function is not batched: {each.reason}.")
    if isinstance(step, Captured):
        reason = f": {step.reason}." if step.reason else "."
        advice.append(f"The step is {'replayed' if step.recorded else 'not replayed'}{reason}")
        for replayer in step.replayers()[:1]:
            found = found or list(replayer.recording.containers)
            loops = [loop for loop in replayer.recording.loops if loop.reason != IN_SEQUENCE]  # a network's own layers
            distinct = {(loop.place, loop.execution, loop.reason): loop for loop in loops}.values()
            entries = [_of_loop(loop, f"the loop{loop.place}", "list") for loop in distinct]
            if replayer.batched is not None and not isinstance(each, ForEach):
                batches = replayer.batched.reasons
                advice += _by_line(replayer.batched.counts)
    for container in (one for reference in found if (one := reference()) is not None):
        entry = _entry("a container", container, container, None)
        entries.append(replace(entry, groups=_as_replayed(entry.groups, container.member_list(), batches)))
    return Report(tuple(entries), None, tuple(advice))


def _by_line(counts: Counter[tuple[str, str | None]]) -> list[str]:
    """Of the lines that run many operators."""
    many = [(where, reason, count) for (where, reason), count in counts.most_common() if count >= _MANY_OPERATORS]
    return [f"  {n} operators{where} {f'run alone: they {why}' if why else 'are batched'}" for where, why, n in many]


def _as_replayed(units: Sequence[Unit], members: list[nn.Module], batches: dict[int, str | None]) -> tuple[Unit, ...]:
    """Members that ran in the loop when the step was recorded may be batched in its replay."""
    found = []
    for unit in units:
        if unit.execution != "loop" or not batches:
            found.append(unit)
            continue
        by_outcome = defaultdict(list)
        for i in unit.members:
            with without_interception():
                addresses = [address(parameter) for parameter in parameters_in(members[i])]
            reasons = [batches[own] for own in addresses if own in batches]
            if None in reasons:
                by_outcome["fused", f"their like operators are replayed as one, although {unit.reason}"].append(i)
            else:
                by_outcome["loop", unit.reason + "".join(f"; its operators {why}" for why in reasons[:1])].append(i)
        found += [
            replace(unit, members=tuple(own), execution=how, reason=why) for (how, why), own in by_outcome.items()
        ]
    return tuple(found)


def _of_loop(loop: Loop, name: str, kind: str) -> ContainerReport:
    latest, earlier = _by_time(loop.units())
    return ContainerReport(name, kind, "auto", _as_replayed(latest, loop.members, loop.batches), earlier=earlier)


def _by_time(units: Sequence[Unit]) -> tuple[tuple[Unit, ...], tuple[Unit, ...]]:
    return tuple(unit for unit in units if unit.latest), tuple(unit for unit in units if not unit.latest)


def _plain_loops(model: nn.Module) -> list[ContainerReport]:
    """Those that steps under orc.capture have run over the model's modules."""
    if not (loops := known_loops()):
        return []
    modules = dict(model.named_modules())
    inside = set(map(id, modules.values()))
    lists = {name: one for name, one in modules.items() if isinstance(one, nn.ModuleList | nn.ModuleDict)}
    found = []
    for loop in loops:
        if (called := set(map(id, loop.members))) <= inside:
            name = next((name for name, one in lists.items() if called <= set(map(id, one.children()))), None)
            kind = "list" if name is None else type(lists[name]).__name__
            found.append(_of_loop(loop, "a loop" if name is None else name, kind))
    return list(dict.fromkeys(found))


def _is_called_one_by_one(container: Container) -> bool:
    """A member's own call passes the container by, so there are only signs of it."""
    engine, members = container.engine(), container.member_list()
    if not isinstance(engine, LocalExecution) or isinstance(container, Sharded):
        return False
    if engine.taken_out > _ORDINARY_WALKS * len(members):
        return True
    return not engine.was_called and any(parameter.grad is not None for parameter in container.parameters())


def _lacks_compiler(model: nn.Module) -> bool:
    return native.supported() and all(p.is_cpu for p in model.parameters()) and native.kernel(torch.float32) is None


def _entry(name: str, container: Container, tried: Container, units: list[Unit] | None) -> ContainerReport:
    """`units` are given for a container whose members were run by the one around it."""
    head = name, type(container).__name__, container.execution
    stays = f"; it stays in the driver, because {container.stays}" if container.stays else ""
    if isinstance(container, Sharded):
        if container.remote is None:
            return ContainerReport(*head, (Unit((0,), "loop", f"it is not placed, so it gets all the rows{stays}"),))
        return ContainerReport(*head, (), tuple(container.remote.shares.report()))
    units = [replace(unit, reason=unit.reason + stays) for unit in units or tried.engine().units(tried.member_list())]
    if container.remote is not None and tried is not container:
        hosts = container.remote.hosts.items()
        units = [
            replace(u, members=own, worker=w)
            for w, held in hosts
            for u in units
            if (own := tuple(i for i in u.members if i in held))
        ]
    latest, earlier = _by_time(units)
    return ContainerReport(*head, latest, earlier=earlier)
