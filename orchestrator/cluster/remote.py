"""The Execution of a placed container: a call to all its workers at once, as one node in autograd."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from orchestrator.base import interrupts, trees
from orchestrator.base.devices import autocast_on
from orchestrator.cluster.members import RemoteMembers
from orchestrator.cluster.placed import PlacedContainer
from orchestrator.cluster.programs import Labels
from orchestrator.cluster.protocol import KEYS, WorkerRequest, request, step_request
from orchestrator.cluster.screening import ForwardScreen
from orchestrator.cluster.server import CallKind, WorkerServer
from orchestrator.cluster.shares import Shares
from orchestrator.compat.autograd import accumulating, backward_id, keeps_graph
from orchestrator.compat.tensors import without_interception
from orchestrator.containers.execution import Piece, Unit
from orchestrator.containers.host_routing import in_sorted_order, rows_of
from orchestrator.errors import InputError, PlacementError
from orchestrator.members.call import Call
from orchestrator.watch import recording

_SAMPLE_ROWS = 8


class RemoteExecution:
    def __init__(self, members: RemoteMembers, placed: PlacedContainer) -> None:
        self.members, self.client, self.placed, self.hosts = members, members.client, placed, placed.hosts
        speeds = {worker: self.client.plan.workers[worker].speed for worker in self.hosts}
        self.shares = Shares(speeds) if placed.replica else None
        self._tables: dict[torch.device, Tensor] = {}
        # Without an input that needs a gradient, autograd would never call the backward.
        self._anchor = torch.zeros((), requires_grad=True)

    @interrupts.deferred
    def each(self, members: Sequence[nn.Module], call: Call, separately: bool) -> list[Piece]:
        self._prepare(call)
        payloads = {}
        for worker, held in self.hosts.items():
            args = call.args
            if call.split:
                args = tuple(
                    a[self.placed.picks[worker]] if isinstance(a, Tensor) else [a[i] for i in held] for a in args
                )
            payloads[worker] = (args, call.kwargs, call.split, separately)
        return [
            Piece([self.hosts[worker][n] for n in own], output, stacked)
            for worker, pieces in self._exchange("each", payloads).items()
            for own, output, stacked in pieces
        ]

    @interrupts.deferred
    def routed(self, members: Sequence[nn.Module], rows: Sequence[Tensor], counts: np.ndarray) -> Any:
        self._prepare(Call(tuple(x[:_SAMPLE_ROWS] for x in rows), {}, False), tuple)
        called = {w: np.array(held) for w, held in self.hosts.items() if counts[self.placed.picks[w]].any()}
        payloads = {w: (list(rows_of(rows, counts, held)), counts[held].tolist()) for w, held in called.items()}
        output = trees.combine(torch.cat, list(self._exchange("routed", payloads).values()))
        return in_sorted_order(output, np.concatenate(list(called.values())), counts)

    def routed_slots(self, rows: Sequence[Tensor], labels: Tensor) -> Any:
        """With fixed shapes. `labels` has one for each row, and M stands for no member."""
        size = len(self.placed.members)
        self._prepare(Call(tuple(rows), {}, False), lambda args: [x[labels < size][:_SAMPLE_ROWS] for x in args])
        own = self._table(labels.device).index_select(1, labels)
        if (healthy := recording.healthy()) is not None:  # then no member gets a row, so none is stepped
            own = own * healthy
        payloads = {w: (list(rows), own[n], len(held) / size) for n, (w, held) in enumerate(self.hosts.items())}
        outputs = self._exchange("slots", payloads, {w: payload[1] for w, payload in payloads.items() if own.is_cpu})
        return trees.combine(lambda leaves: sum(leaves[1:], leaves[0]), list(outputs.values()))

    def _table(self, device: torch.device) -> Tensor:
        """Workers x (M + 1): each member's place on each worker, counting from 1, or 0 if it is not there."""
        if device not in self._tables:
            table = np.zeros((len(self.hosts), len(self.placed.members) + 1), np.int64)
            for row, held in zip(table, self.hosts.values()):
                row[list(held)] = np.arange(1, len(held) + 1)
            with recording.paused(), torch.inference_mode(False):
                self._tables[device] = torch.from_numpy(table).to(device, copy=True)
        return self._tables[device]

    @interrupts.deferred
    def sharded(self, args: Sequence[Any], kwargs: dict, dims: Sequence[int | None], rows: int, out_dim: int) -> Any:
        assert self.shares is not None
        self._prepare(Call(tuple(args), kwargs, False), tuple)
        sizes = self.shares.divide(rows, fixed=recording.capturing())
        parts = [[a] * len(sizes) if dim is None else a.split(list(sizes.values()), dim) for a, dim in zip(args, dims)]
        payloads = {worker: (tuple(part[n] for part in parts), kwargs) for n, worker in enumerate(sizes)}
        outputs = self._exchange("sharded", payloads)
        for worker, output in outputs.items():
            for leaf in trees.tensors(output):
                if not -leaf.dim() <= out_dim < leaf.dim() or leaf.shape[out_dim] != sizes[worker]:
                    raise InputError(
                        f"Given {sizes[worker]} rows, the module returned shape {tuple(leaf.shape)}, which does not "
                        f"have them on axis out_dim={out_dim}. Set out_dim, and reduce over rows outside Sharded."
                    )
        return trees.combine(lambda leaves: torch.cat(leaves, out_dim), list(outputs.values()))

    def units(self, members: Sequence[nn.Module]) -> list[Unit]:
        answers = self.client.ask(dict.fromkeys(self.hosts, request(WorkerServer.units, self.placed.name)))
        return [dataclasses.replace(unit, worker=worker) for worker, units in answers.items() for unit in units]

    def _prepare(self, call: Call, sample: Callable[[Any], Any] | None = None) -> None:
        for tensor in trees.tensors((call.args, call.kwargs)):
            if tensor in self.members.mirror.keys:
                tensor.detach()  # a member's own weight, passed as an input, must be current
        self.members.before_computing(self.placed)
        screen = ForwardScreen(self.members, self.placed, call, sample)
        given, more = (*call.args, *call.kwargs.values()), (*call.kwargs, call.split)
        self.placed.verdict = screen.require_fit(self.placed, given, more)

    def _exchange(self, kind: CallKind, payloads: dict[int, Any], labels: Labels | None = None) -> dict[int, Any]:
        """Where there are `labels`, only the rows with one that is not zero travel, both ways."""
        inputs = {worker: trees.tensors(payload) for worker, payload in payloads.items()}
        device = next((own[0].device for own in inputs.values() if own), torch.device("cpu"))
        autocast = autocast_on(device)
        pending = _Pending(self, list(payloads), labels) if torch.is_grad_enabled() else None
        recomputing = backward_id() != -1
        if recomputing and self.placed.verdict.drifts:
            raise PlacementError(
                "Activation checkpointing cannot repeat placed members whose output depends on a buffer that their "
                "forward edits. Call the container outside the checkpointed function."
            )
        call = None if pending is None else pending.id
        requests = {
            worker: step_request(WorkerServer.forward, self.placed.name, call, kind, payload, autocast, recomputing)
            for worker, payload in payloads.items()
        }
        with without_interception():
            outputs = self._ask_forward(kind, requests, call, labels)
            self.measure()
            self.members.mirror.after_computing()
            if pending is None:
                return trees.map_tensors(lambda tensor: tensor.detach().to(device), outputs)
            recording.follow_gradients(replica := self.placed.replica_parameters())
            wanted = [[tensor for tensor in (*own, *replica) if tensor.requires_grad] for own in inputs.values()]
            results = [trees.tensors(output) for output in outputs.values()]
            pending.devices = [[tensor.device for tensor in own] for own in wanted]
            pending.sizes = list(map(len, results))
            flat = list(itertools.chain(*results))
            attached = iter(
                _Remote.apply(pending, flat, device, self._anchor, *itertools.chain(*wanted)) if flat else ()
            )
        return trees.map_tensors(lambda _: next(attached), outputs)

    def _ask_forward(
        self, kind: CallKind, requests: dict[int, WorkerRequest[Any]], call: int | None, labels: Labels | None
    ) -> dict[int, Any]:
        if (program := self.members.steps.program()) is not None:
            program.forwards.add(call)
            program.kinds.append(kind)
        # A recording fixes the outputs' shapes. Slots give a row for each row, whatever the members do.
        if kind != "slots" and (place := self.placed.verdict.reads_values):
            recording.refuse(f"has a placed member that {place}")
        return self.members.steps.ask(requests, labels)

    def measure(self) -> None:
        if self.shares is not None:
            self.shares.measured(self.client.timings)


class _Pending:
    """A call whose graph the workers keep until its backward, or until nothing here can ask for one."""

    def __init__(self, execution: RemoteExecution, workers: list[int], labels: Labels | None) -> None:
        self._verdict = execution.placed.verdict
        self.execution, self.workers, self.id, self._labels = execution, workers, next(KEYS), labels
        self.kept = set(workers)
        self.devices: list[list[torch.device]] = []  # by worker, of the inputs that need a gradient
        self.sizes: list[int] = []  # by worker, the number of outputs

    def __del__(self) -> None:
        self.execution.client.forget(self.kept, self.id)

    @interrupts.deferred
    def backward(self, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        if torch.is_grad_enabled():
            raise PlacementError('Second derivatives cannot pass through placed members. Use the "local" placement.')
        if self._verdict.runs_in_backward and (change := self._verdict.guards.change()) is not None:
            raise PlacementError(
                f"{change.what} has changed since the forward, and the backward of placed members would see the old "
                "value. Change it before the forward, or after the backward."
            )
        execution, keep = self.execution, keeps_graph()
        accumulate, remaining = accumulating() and execution.shares is None, iter(grads)
        if (program := execution.members.steps.program()) is not None and self.id not in program.forwards:
            recording.refuse("goes backward through a call of placed members that was made outside it")
        requests = {}
        for worker, size in zip(self.workers, self.sizes):
            own = list(itertools.islice(remaining, size))
            if any(grad is not None for grad in own):
                # Copies: the request may be sent later, and the caller may reuse what it passed to backward.
                own = [None if g is None else g.clone(memory_format=torch.contiguous_format) for g in own]
                requests[worker] = step_request(WorkerServer.backward, self.id, own, accumulate, keep)
        self.kept -= set() if keep else set(requests)
        if accumulate:
            execution.members.mirror.grads_there = True
        if not any(self.devices):
            execution.members.steps.tell_soon(requests, self._labels)
            return []
        answers = execution.members.steps.ask(requests, self._labels)
        execution.measure()
        return [
            None if grad is None else grad.to(device)
            for worker, devices in zip(self.workers, self.devices)
            for grad, device in zip(answers.get(worker) or itertools.repeat(None), devices)
        ]


class _Remote(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pending: _Pending, outputs: list[Tensor], device: torch.device, *inputs: Tensor) -> Any:
        ctx.pending = pending
        ctx.save_for_backward(inputs[0])  # the anchor, by which a recording knows when this graph has been used up
        ctx.set_materialize_grads(False)
        here = [output.detach() if device.type == "cpu" else output.detach().to(device) for output in outputs]
        if fixed := [mine for mine, output in zip(here, outputs) if not output.requires_grad]:
            ctx.mark_non_differentiable(*fixed)
        return tuple(here)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        with ctx.pending.execution.members.turn:
            return None, None, None, None, *ctx.pending.backward(grads)
