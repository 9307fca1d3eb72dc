"""The Execution that runs members in this process: fused where that is safe, in the loop where it is not."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules

from orchestrator import trees
from orchestrator.analysis import equivalence
from orchestrator.analysis.signature import HOOKS, Unfusable
from orchestrator.call import Call
from orchestrator.containers import reference
from orchestrator.containers.execution import Piece, Unit
from orchestrator.containers.group import COMPILED, DENSE, GENERAL, LOOP_RAISES, Group
from orchestrator.containers.grouping import Grouping, Groupings
from orchestrator.containers.rows import in_sorted_order, rows_of
from orchestrator.containers.streams import StreamPool, Streams
from orchestrator.errors import FusionError, spans
from orchestrator.kernels import routing
from orchestrator.kernels.dense import Dense

_LARGE_MEMBER = 4_000_000  # parameters; from here on a member's own kernels fill the device
_FEWEST_ALIKE = 4  # routed members with the same number of rows, below which vmap costs more than it saves
_GLOBAL_HOOKS = [getattr(torch_modules, f"_global{name}") for name in HOOKS]


class Job:
    """Members of one group that can run in one fused call."""

    def __init__(self, group: Group, rows: np.ndarray | None, call: Call) -> None:
        self.group, self.rows, self.call = group, rows, call
        self.members = group.members if rows is None else [group.members[row] for row in rows]
        self.dense = group.dense(call)


class LocalExecution:
    def __init__(self, mode: str, *, cuda_graphs: bool = False, numbers: Sequence[int] | None = None) -> None:
        """`numbers`, on a worker, are the members' indices in the whole container."""
        self.mode, self._numbers = mode, numbers
        self.groupings = Groupings(cuda_graphs, lone=numbers is not None, trusted=numbers is not None)
        self._lanes: StreamPool | None = None
        self._editor: int | None = None
        self._fused: list[tuple[Sequence[int], str]] = []
        self._looped: dict[int, str] = {}

    def units(self, members: Sequence[nn.Module]) -> list[Unit]:
        fused, looped = self._fused, self._looped
        if not fused and not looped:
            grouping = self._begin(members, strict=False)
            fused = [(group.members, "not called yet") for group in (grouping.groups if grouping else ())]
            looped, self._looped = self._looped, {}
        by_reason = defaultdict(list)
        for i, reason in looped.items():
            by_reason[reason].append(i)
        found = [Unit(tuple(map(self._number, indices)), "fused", how) for indices, how in fused]
        found += [Unit(tuple(map(self._number, sorted(i))), "loop", f"it {why}") for why, i in by_reason.items()]
        return sorted(found, key=lambda unit: unit.members)

    def _number(self, i: int) -> int:
        return i if self._numbers is None else self._numbers[i]

    def _begin(self, members: Sequence[nn.Module], strict: bool = True) -> Grouping | None:
        self._fused, self._looped = [], {}
        if self.mode == "loop":
            self._looped = dict.fromkeys(range(len(members)), 'was asked to, by execution="loop"')
        elif any(_GLOBAL_HOOKS):
            self._refuse(range(len(members)), "is watched by a global module hook", strict)
        elif self._editor is not None:
            self._refuse(range(len(members)), f"shares an input that member {self._editor} edits in place", strict)
        else:
            grouping = self.groupings.current(members)
            for i, reason in grouping.reasons.items():
                self._refuse([i], reason, strict)
            return grouping
        return None

    def _refuse(self, indices: Sequence[int], reason: str, strict: bool = True) -> None:
        if strict and self.mode == "fused" and reason != LOOP_RAISES:
            raise FusionError(
                f'execution="fused" cannot fuse member {spans(map(self._number, indices))}: it {reason}. '
                'execution="auto" runs such members in the loop and fuses the rest.'
            )
        self._looped |= dict.fromkeys(indices, reason)

    def _accepts(self, job: Job, reason: str | None) -> bool:
        if reason == equivalence.KEEPS_STATE:
            self.groupings.bar([signature.member for signature in job.group.signatures], reason)
        if reason is not None:
            self._refuse(job.members, reason)
        return reason is None

    def _worthwhile(self, job: Job) -> bool:
        if self.mode != "fused" and job.dense is None and job.group.stack.width > _LARGE_MEMBER:
            self._refuse(job.members, "is so large that batching would cost memory and save no time")
            return False
        return self._accepts(job, job.group.objection(job.call, job.rows, job.dense))

    def _run(self, tasks: Sequence[Callable[[], Any]], inputs: Any) -> list[Any]:
        if self.mode != "streams":
            return [task() for task in tasks]
        if self._lanes is None:
            self._lanes = StreamPool(Streams(next((t.device for t in trees.tensors(inputs)), torch.device("cpu"))))
        return self._lanes.run(tasks, inputs)

    def each(self, members: Sequence[nn.Module], call: Call, separately: bool) -> list[Piece]:
        grouping = self._begin(members)
        jobs = [job for group in (grouping.groups if grouping else ()) for job in self._jobs(group, call)]
        jobs = [job for job in jobs if self._worthwhile(job)]

        def alone(i: int, call: Call) -> Piece:
            return Piece([i], reference.call_member(members[i], i, call, self._number(i)), False)

        def fused(job: Job) -> list[Piece]:
            try:
                output, how = job.group.run(job.call, job.rows, job.dense, separately)
            except Unfusable as error:
                reason = str(error)
            else:
                self._fused.append((job.members, how))
                if separately:
                    return [Piece([i], one, False) for i, one in zip(job.members, output)]
                return [Piece(job.members, output, True)]
            pieces = [alone(i, call) for i in job.members]  # a mistake of the caller's raises here, as in the loop
            self._accepts(job, reason)
            return pieces

        pieces: list[Piece] = []
        if self._looped:
            # A member that edits a shared input changes what those after it see, so the loop's order matters.
            shared = (() if call.split else call.args, call.kwargs)
            watched = [tensor for tensor in trees.tensors(shared) if not tensor.is_inference()] if jobs else []
            before, versions = trees.map_tensors(Tensor.clone, shared) if watched else shared, _versions(watched)

            def in_order(i: int) -> Piece | None:
                if self._editor is not None and watched:
                    return None
                piece = alone(i, call)
                self._editor = i if _versions(watched) != versions else self._editor
                return piece

            pieces = [piece for piece in self._run([partial(in_order, i) for i in sorted(self._looped)], call) if piece]
            if watched and self._editor is not None:
                earlier = Call(call.args if call.split else before[0], before[1], call.split)
                left = sorted(set(range(len(members))) - {piece.members[0] for piece in pieces})
                return pieces + [alone(i, earlier if i < self._editor else call) for i in left]
        return pieces + [piece for some in self._run([partial(fused, job) for job in jobs], call) for piece in some]

    def _jobs(self, group: Group, call: Call) -> list[Job]:
        if not call.split or all(isinstance(a, Tensor) and len(a) == len(group.members) for a in call.args):
            return [Job(group, None, call)]
        by_shape = defaultdict(list)
        lists = [argument for argument in call.args if not isinstance(argument, Tensor)]
        for row, i in enumerate(group.members):
            if all(isinstance(argument[i], Tensor) for argument in lists):
                by_shape[tuple((a[i].shape, a[i].dtype, a[i].device) for a in lists)].append(row)
            else:
                self._refuse([i], "is given a list entry that is not a tensor")
        jobs = []
        for rows in by_shape.values():
            chosen = [group.members[row] for row in rows]
            args = tuple(a[chosen] if isinstance(a, Tensor) else torch.stack([a[i] for i in chosen]) for a in call.args)
            jobs.append(
                Job(group, None if len(rows) == len(group.members) else np.array(rows), call._replace(args=args))
            )
        return jobs

    def routed(self, members: Sequence[nn.Module], rows: Sequence[Tensor], counts: np.ndarray) -> Any:
        grouping = self._begin(members)
        tasks: list[Callable[[], Any]] = []
        order: list[np.ndarray] = []  # the members that each task serves
        for group in grouping.groups if grouping else ():
            indices = np.array(group.members)
            own = counts[indices]
            if own.any():
                for served, task in self._routed_tasks(group, indices, own, partial(rows_of, rows, counts)):
                    tasks.append(task)
                    order.append(served)
        looped = [i for i in sorted(self._looped) if counts[i]]
        if looped:
            sizes = counts[looped].tolist()
            for i, *mine in zip(looped, *(x.split(sizes) for x in rows_of(rows, counts, np.array(looped)))):
                tasks.append(partial(reference.call_on_rows, members[i], self._number(i), [x.clone() for x in mine]))
            order.append(np.array(looped))
        outputs = self._run(tasks, rows)
        output = outputs[0] if len(outputs) == 1 else trees.combine(torch.cat, outputs)
        served = np.concatenate(order)
        return output if (np.diff(served) > 0).all() else in_sorted_order(output, served, counts)

    def _routed_tasks(
        self, group: Group, indices: np.ndarray, counts: np.ndarray, pick: Callable[[np.ndarray], Sequence[Tensor]]
    ) -> list[tuple[np.ndarray, Callable[[], Any]]]:
        forced = self.mode == "fused"
        rows = pick(indices)
        sample = Job(group, None, Call(tuple(x[:2] for x in rows), {}, False))
        if sample.dense is not None and _suits(sample.dense, rows[0]):
            x = rows[0].flatten(1) if sample.dense.chain.flatten else rows[0]
            if routing.suits_compiled(sample.dense, x, counts):
                if not self._worthwhile(sample):
                    return []
                self._fused.append((group.members, f"{COMPILED}, on each member's own rows"))
                return [(indices, partial(routing.run_compiled, sample.dense, x, counts))]
            shape = routing.choose(counts, group.stack.width)
            if not forced and not routing.beats_the_loop(shape, counts, group.stack.width):
                self._refuse(group.members, "is so wide that padding its rows would cost more than batching saves")
            elif self._worthwhile(sample):
                self._fused.append((group.members, f"{DENSE} on blocks of rows"))
                return [(indices, partial(routing.run, sample.dense, x, counts, shape))]
            return []
        # Nothing says that these members treat rows independently, so no row is padded: equal counts go together.
        tasks: list[tuple[np.ndarray, Callable[[], Any]]] = []
        for count in np.unique(counts[counts > 0]).tolist():
            alike = np.flatnonzero(counts == count)
            if not forced and (len(alike) < _FEWEST_ALIKE or rows[0].dim() > 3):
                why = "takes images" if rows[0].dim() > 3 else "has too few look-alikes with as many rows"
                self._refuse(indices[alike].tolist(), f"{why}, for which batching is no faster")
                continue
            args = tuple(x.unflatten(0, (len(alike), count)) for x in pick(indices[alike]))
            job = Job(group, alike, Call(args, {}, True))
            job.dense = None
            if self._worthwhile(job):
                tasks.append((indices[alike], partial(self._run_alike, job, count)))
        return tasks

    def _run_alike(self, job: Job, count: int) -> Any:
        try:
            output, _ = job.group.run(job.call, job.rows, None)
        except Unfusable as error:
            reason = str(error)
        else:
            for leaf in trees.tensors(output):
                reference.require_rows(leaf[0], self._number(job.members[0]), count)
            self._fused.append((job.members, f"{GENERAL}, for members with {count} rows"))
            return trees.map_tensors(lambda leaf: leaf.flatten(0, 1), output)
        members = [signature.member for signature in job.group.signatures]
        assert job.rows is not None
        outputs = [
            reference.call_on_rows(members[row], self._number(i), [x[n].clone() for x in job.call.args])
            for n, (row, i) in enumerate(zip(job.rows, job.members))
        ]
        self._accepts(job, reason)
        return trees.combine(torch.cat, outputs)


def _versions(tensors: Sequence[Tensor]) -> list[int]:
    return [tensor._version for tensor in tensors]


def _suits(dense: Dense, x: Tensor) -> bool:
    """If not, the loop will say what is wrong with the input."""
    weight = next(iter(dense.layout.transposed.values()))
    features = x[0].numel() if dense.chain.flatten else x.shape[-1]
    typed = x.dtype == weight.dtype or torch.is_autocast_enabled(x.device.type)
    return x.dim() > 1 and features == weight.shape[1] and typed and x.device == weight.device
