"""One recorded call: its trace, the guards under which that may be replayed, and the replay."""

import copy
import pickle
import random
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from operator import call
from typing import Any

import numpy as np
import torch
from torch import Tensor, optim

from orchestrator import fallbacks, trees
from orchestrator.capture import graphs, parts, replay
from orchestrator.capture.codegen import Values
from orchestrator.capture.faults import Faults
from orchestrator.capture.gradients import LeafGradients
from orchestrator.capture.guards import OptionsWatch, ReachableWatch
from orchestrator.capture.interception import intercepted
from orchestrator.capture.recorder import Recorder
from orchestrator.capture.sparsity import most_nonzeros
from orchestrator.capture.surroundings import Reachable
from orchestrator.capture.trace import Origin, View
from orchestrator.compat.tensors import without_interception
from orchestrator.optim.optimizer import OPTIONS_MAY_HAVE_CHANGED
from orchestrator.storage import memory as storage_memory

_DATA_PTR = torch.UntypedStorage.data_ptr


@dataclass
class Memory:
    """What a captured function carries from one recorded call to the next."""

    faults: Faults = field(default_factory=Faults)
    bounds: dict[View, int] = field(default_factory=dict)
    unseen: list[Any] = field(default_factory=list)  # modules, optimisers and leaves that only running it showed


def call_under_recorder(function: Callable[[], Any]) -> Any:
    """The search for the user's line stops at this frame."""
    return function()


class RecordedCall:
    def __init__(self, function: Callable[..., Any], others: Sequence[Any], memory: Memory) -> None:
        """`others` are the arguments that are not tensors."""
        self._memory, self._found = memory, Reachable(function, [*others, *memory.unseen])
        self._watch = ReachableWatch(self._found)
        self._backend: replay.ReplayBackend | None = None
        self.refusal: str | None = None
        self._edited: list[int] = []  # the arguments that the call edits in place
        self.agreements = 0  # earlier calls in a row that ran the same operators
        self.replays = self.next_check = 0
        self.fallback: str | None = None

    def twin(self) -> "RecordedCall":
        """For recording the function once more, right after the guards have passed."""
        return copy.copy(self)

    def record(self, run: Callable[[Sequence[Tensor]], Any], tensors: Sequence[Tensor]) -> Any:
        """Make the real call, `run(tensors)`, and return its result."""
        recorder, found = Recorder(self._memory.faults, self._memory.bounds), self._found
        # Each argument gets a storage of its own, so that it cannot be taken for the tensor that it is a slice of.
        own = [storage_memory.alias(tensor.detach()) for tensor in tensors]
        for position, tensor in enumerate(own):
            if tensor.numel():
                recorder.add_argument(tensor, position)
        leaves = [t for t in self._watch.tensors if t.is_leaf and (t.requires_grad or t.grad is not None)]
        self._gradients, python_random = LeafGradients(leaves, recorder), _python_random_state(found)
        with intercepted(found, recorder), recorder:
            result = call_under_recorder(partial(run, own))
        recorder.finish(result)
        stepped = [value for value in recorder.modules.values() if isinstance(value, optim.Optimizer)]
        self._gradients.finish(recorder, bool(stepped))
        for callback in recorder.at_end:
            callback()
        self._take_over(recorder, stepped)
        if self.refusal is None and python_random != _python_random_state(found):
            self.refusal = "draws random numbers from Python or NumPy"
        self.refusal = self.refusal or found.unwatchable()
        if self.refusal is None and self.settled and (what := self._watch.changed()):
            self.refusal = f"changes {what}, and a replay runs no Python; do that outside the step"
        torch.autograd.graph.increment_version([tensors[n] for n in self._edited if not tensors[n].is_inference()])
        return result

    def _take_over(self, recorder: Recorder, stepped: Sequence[optim.Optimizer]) -> None:
        found, self.trace = self._found, recorder.trace
        self.refusal, self._sites = recorder.refusal, recorder.sites
        self._guards, self._before, self._after = recorder.guards, recorder.before, recorder.after
        self._bounds = recorder.sparsity.argument_bounds
        new = [value for value in (*recorder.modules.values(), *recorder.leaves.values()) if not found.has(value)]
        self._memory.unseen = [value for value in (*self._memory.unseen, *new) if recorder.saw(value)]
        self.settled = recorder.settled and not new
        # A step follows its options by itself. Any other use of them has left numbers in the operators.
        reads_options = not found.attributes.isdisjoint({"param_groups", "get_last_lr"})
        fixed = [optimizer for optimizer in found.optimizers if reads_options or _acts_alone(optimizer, stepped)]
        self._options = OptionsWatch(fixed) if fixed else None
        if reads_options and recorder.notes.get(OPTIONS_MAY_HAVE_CHANGED):
            self.refusal = self.refusal or "reads an optimiser's options, which its scheduler changes"

        buffers, written = self.trace.buffers, self.trace.written()
        self._arguments = [(n, b.position) for n, b in enumerate(buffers) if b.origin is Origin.ARGUMENT]
        self._gradient_buffers = [n for n, b in enumerate(buffers) if b.origin is Origin.GRADIENT]
        self._edited = [position for n, position in self._arguments if n in written]
        self._storages = [buffer.storage for buffer in buffers if buffer.storage is not None]
        self._addresses = [buffer.address for buffer in buffers if buffer.storage is not None]
        edited = {buffers[n].address for n in written if buffers[n].storage is not None}
        self._edited_memory = edited
        with without_interception():
            tensors = [tensor for tensor in self._watch.tensors if not tensor.is_inference()]
            self._owners = [tensor for tensor in tensors if tensor.untyped_storage().data_ptr() in edited]

    @property
    def expired(self) -> bool:
        return None in map(call, self._storages)

    def objection(self, tensors: Sequence[Tensor]) -> str | None:
        """Why a replay would not be the call, if it would not."""
        if what := self._watch.changed():
            return f"{what} has changed"
        for guard in self._guards:
            if reason := guard():
                return reason
        if self._options is not None and self._options.changed():
            return "an optimiser's options have changed"
        storages = list(map(call, self._storages))
        if None in storages or list(map(_DATA_PTR, storages)) != self._addresses:  # type: ignore[arg-type]
            return "a tensor that it uses has been replaced"
        places = [tensor.untyped_storage().data_ptr() for tensor in tensors]
        shared = self._edited and any((places + self._addresses).count(places[n]) > 1 for n in self._edited)
        if shared or not self._edited_memory.isdisjoint(places):
            return "an argument shares memory with a tensor that it edits"
        if any(most_nonzeros(tensors[position]) > bound for position, bound in self._bounds.items()):
            return "a row has more labels than any before"
        gradients = self._gradients.inputs()
        if gradients is None:
            return "other parameters have gradients than when it was recorded"
        self._ready = storages, gradients  # the first keeps the memory alive through the replay
        return None

    def forget_inputs(self) -> None:
        """Call after `objection`, if no replay follows."""
        self._ready = [], []

    def prepare(self) -> None:
        before_host = partial(self._memory.faults.look, keep_open=True) if self._sites else None
        nodes = replay.live_nodes(self.trace, before_host)
        self.operators = len(nodes)
        with torch.inference_mode(False):
            device = parts.main_gpu(nodes)
            if device is None:
                self._backend = replay.OperatorReplay(self.trace, nodes)
            else:
                self._backend = graphs.GraphReplay(self.trace, nodes, device)

    def replay(self, tensors: Sequence[Tensor], autocasting: bool) -> Any:
        """Call right after `objection` has found none."""
        assert self._backend is not None
        (_alive, gradients), self._ready = self._ready, ([], [])
        given: Values = {buffer: tensors[position] for buffer, position in self._arguments}
        given.update(zip(self._gradient_buffers, gradients))
        if self._sites:
            self._memory.faults.replaying(self._sites)
        for callback in self._before:
            callback()
        if autocasting:  # the casts are among the recorded operators
            with ExitStack() as stack:
                for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
                    stack.enter_context(torch.autocast(device, enabled=False))
                leaves, computed = self._backend(given)
        else:
            leaves, computed = self._backend(given)
        self._gradients.leave(computed)
        if self._owners:
            torch.autograd.graph.increment_version(self._owners)
        for callback in self._after:
            callback()
        self.replays += 1
        if self._backend.fallback is not self.fallback:
            self.fallback = self._backend.fallback
            fallbacks.report(f"A step under orc.capture is slower than it could be: {self.fallback}.")
        return trees.unflatten(leaves, self.trace.result_spec)


def _acts_alone(optimizer: optim.Optimizer, stepped: Sequence[optim.Optimizer]) -> bool:
    """Might it have changed weights other than through `step`, as SAM's two half steps do?"""
    own_class = not type(optimizer).__module__.startswith(("torch.", "orchestrator."))
    return own_class and not any(optimizer is other for other in stepped)


def _python_random_state(found: Reachable) -> tuple[Any, ...]:
    _, keys, *rest = np.random.get_state()
    # SystemRandom has no state, and draws anew every time.
    own = [object() if isinstance(one, random.SystemRandom) else pickle.dumps(one) for one in found.generators]
    return random.getstate(), np.asarray(keys).tobytes(), rest, own
