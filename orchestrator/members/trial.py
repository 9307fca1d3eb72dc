"""Watching one member, to learn whether its Python may stand for its look-alikes', or may run in another process.

The watched call is made on a stand-in with copies of the member's tensors, forward and backward. The real members are
out of bounds for it: code that reaches one, as a dict that is keyed by layers does, can tell them apart.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from operator import is_
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from orchestrator.base import trees
from orchestrator.base.cache import BoundedCache
from orchestrator.base.devices import device_of
from orchestrator.base.randomness import RandomState
from orchestrator.compat import settings
from orchestrator.compat.autograd import graph_nodes
from orchestrator.compat.tensors import without_interception
from orchestrator.members.partition import overlapping_ids
from orchestrator.members.signature import ModuleSignature, is_torchs, watch_members
from orchestrator.members.stand_in import StandIn
from orchestrator.watch import compare, recording, trust, values
from orchestrator.watch.arguments import collection_ids
from orchestrator.watch.backoff import Backoff
from orchestrator.watch.call import Run, watched
from orchestrator.watch.doubt import ABOUT_AUTOGRAD, doubts
from orchestrator.watch.guards import Watch, first_change, subject
from orchestrator.watch.ledger import GENERATOR, address
from orchestrator.watch.sampling import without_chance
from orchestrator.watch.state import PythonState

_MERGE = 'stack the outputs, in place of merge="list"'
_ABOUT_SIZES = {"shape", "size", "numel", "len"}
_LONGEST_REST, _MOST_IN_A_ROW = 4095, 16


@dataclass
class Verdict:
    """What a trial has shown. The reasons are worded to follow 'it'."""

    effect: str | None = None  # why it has to run as the loop, in this process
    unbatchable: str | None = None  # why it cannot stand for its group, although it may run elsewhere
    linked: str | None = None  # why its outputs cannot be handed out as copies
    changes_itself: bool = False
    raised: bool = False  # if the mistake is the caller's, the real call will report it
    doubt: str | None = None  # a line that other shapes, numbers or values might lead to
    reads_values: str | None = None  # how it takes a number or a shape from a tensor's values
    varies: bool = False  # may the next call like this one take another path?
    only_once: bool = False  # does a second call have no effect, as when the first has filled a cache?
    runs_in_backward: bool = False  # does some of its Python?
    drifts: bool = False  # does its output depend on a buffer that its forward edits?
    settings: Collection[tuple[str, str]] = ()
    reads_sizes: bool = False
    growth: float = 0.0  # the bytes of its largest activation, for each element of its inputs
    guards: Watch = field(default_factory=lambda: Watch(()))
    found: dict[Hashable, Any] = field(default_factory=dict)  # what further checks have shown under these guards
    objects: Sequence[Any] = ()  # among the arguments
    outside: Sequence[Tensor] = ()  # those that it uses, other than its own and its arguments

    @property
    def unpredictable(self) -> bool:
        return self.varies and self.doubt is not None and not trust.is_library(self.doubt)

    @property
    def reason(self) -> str | None:
        return self.effect or self.unbatchable


class Verdicts:
    """By the kind of call. Each is given again for as long as it holds."""

    def __init__(self, in_process: bool = False) -> None:
        """Members that run `in_process` read the numbers that are there, so those need not stay the same."""
        self._in_process, self._trials_in_a_row = in_process, 0
        self._known = BoundedCache[Hashable, Verdict](256)
        self._rests = BoundedCache[Hashable, Backoff]()

    def of(
        self, arguments: Iterable[Any], more: Hashable, find: Callable[[Verdict | None], Verdict], patient: bool = True
    ) -> Verdict:
        """`more` is a part of the call's kind. `find` makes the trial, and is given the verdict that has run out.

        Unless the caller is `patient`, a trial at every call is a reason to take the loop.
        """
        flat = [trees.flatten(argument) for argument in arguments]
        leaves = [leaf for own, _ in flat for leaf in own]
        specs = [str(spec) for _, spec in flat if spec is not None]
        kind = *map(kind_of, leaves), *specs, trees.repeats(leaves), more, settings.modes()
        exact = kind, *(leaf.shape if isinstance(leaf, Tensor) else leaf for leaf in leaves if not _is_object(leaf))
        objects, known = list(filter(_is_object, leaves)), self._known.get(kind) or self._known.get(exact)
        if known is not None and known.reason is not None:
            # The effect may have been to fill a cache. But a recording needs each call to be like the last.
            rest = self._rests.get(kind)
            if rest is not None and (rest.length if recording.active() else rest.waits()):
                return known
        elif known is not None and all(map(is_, objects, known.objects)) and self._holds(known):
            self._trials_in_a_row = 0
            self._rests.pop(kind, None)
            return known
        with recording.paused():
            verdict = find(known)
        verdict.objects = objects
        self._trials_in_a_row += 1
        if not patient and verdict.reason is None and self._trials_in_a_row >= _MOST_IN_A_ROW:
            self._trials_in_a_row = _MOST_IN_A_ROW - 2
            verdict.unbatchable = (
                f"reads something new at every call, which may change its path{verdict.doubt or ''}; "
                "keep that in a tensor"
            )
        self._known.pop(kind, None)
        if verdict.reason is not None:
            self._known[kind], self._rests[kind] = verdict, self._rests.get(kind) or Backoff(0, _LONGEST_REST)
            self._rests[kind].fail()
        elif not (verdict.raised or verdict.unpredictable):
            self._known[exact if verdict.doubt else kind] = verdict
        return verdict

    def _holds(self, verdict: Verdict) -> bool:
        if verdict.guards.change() is None:
            return True
        if verdict.doubt is not None or not self._in_process:
            return False
        verdict.found.clear()  # a number may be an axis
        return verdict.guards.follow_numbers()  # with no doubt, none of them can choose another path


def kind_of(leaf: Any) -> Any:
    """What may send a call down another path, short of numbers and of the values and sizes of tensors."""
    if isinstance(leaf, Tensor):
        return leaf.dim(), leaf.dtype, leaf.requires_grad, leaf.numel() == 0, leaf.is_cpu, bool(vars(leaf))
    return leaf if leaf is None or isinstance(leaf, bool | str | torch.dtype) else type(leaf)


def _is_object(leaf: Any) -> bool:
    return not (isinstance(leaf, Tensor) or values.is_constant(leaf))


def real_ids(signatures: Iterable[ModuleSignature]) -> set[int]:
    return {id(part) for signature in signatures for part in (*signature.modules, *signature.tensors)}


class _Calls(TorchFunctionMode):
    """Sees each call of a function of torch's."""

    def __init__(self) -> None:
        super().__init__()
        self.floats: list[str] = []  # among their arguments. A setting such as a dropout rate may show nowhere else.
        self.largest = 0  # the bytes of the largest result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.floats += [repr(value) for value in (*args, *(kwargs or {}).values()) if type(value) is float]
        result = func(*args, **kwargs or {})
        self.largest = max([self.largest, *(made.numel() * made.itemsize for made in trees.tensors(result))])
        return result


class Trial:
    """Stand-ins for members, and one watched call with them."""

    def __init__(
        self,
        device: torch.device | None,
        others: Collection[int] = (),
        lent: Sequence[dict[str, Tensor]] = (),
        inspect: Callable[[PythonState], Iterable[Any]] = lambda state: (),
    ) -> None:
        """With a `device` all is moved there. `others` are the real members' ids.

        `lent` is that of a trial in another process, which this one repeats.
        """
        self.device, self._others, self._given, self._inspect = device, others, iter(lent), inspect
        self._stand_ins: list[StandIn] = []
        self.lent: list[dict[str, Tensor]] = []  # for each stand-in, the values that it began with
        self.tensors: dict[int, Tensor] = {}  # the stand-ins', by the id of the real one
        self.editable: list[Tensor] = []  # the arguments of a step that are the member's own
        self.inspected: list[Any] = []
        self.place = ""  # of the first function that ran
        self.calls = _Calls()
        self.outcome: compare.Outcome = {}
        self.made: list[Any] = []  # for the trial alone, so that what happens to them is no effect
        self._shared: list[Tensor] = []
        self._viewed: list[Tensor] = []  # the stand-ins' tensors, where the member has another on the same memory
        self._outputs: list[Tensor] = []
        self._inputs: list[Tensor] = []  # the leaves behind a member's arguments
        self._edited_in_backward = self._drifts = False

    def own_copy(self, tensor: Tensor) -> Tensor:
        with without_interception(), torch.inference_mode(False):
            return tensor.detach().to(self.device, copy=True)

    def stand_in(self, signature: ModuleSignature) -> torch.nn.Module:
        with without_interception():
            own = next(self._given, None) or {signature.name(real): self.own_copy(real) for real in signature.tensors}
            for real in sorted(signature.tensors, key=signature.name):  # the same order in any process
                self.tensors[id(real)] = self.own_copy(own[signature.name(real)]).requires_grad_(real.requires_grad)
            self._shared += (shared := [real.detach().to(self.device) for real in signature.shared])
            overlapping = overlapping_ids(signature.with_attributes())
            self._viewed += [self.tensors[id(real)] for real in signature.tensors if id(real) in overlapping]
            self.lent.append(own)
            self._stand_ins.append(StandIn(signature))
            return self._stand_ins[-1].take([*(self.tensors[id(real)] for real in signature.tensors), *shared])

    def of_member(self, signature: ModuleSignature, args: Sequence[Any], kwargs: dict[str, Any]) -> Verdict:
        def copy(tensor: Tensor) -> Tensor:
            with torch.inference_mode(False), torch.enable_grad():
                self._inputs.append(self.own_copy(tensor).requires_grad_(tensor.requires_grad))
                vars(twin := self._inputs[-1].clone()).update(vars(tensor))
                return twin

        args, kwargs = trees.map_once(copy, (tuple(args), kwargs))
        return self.run(self.stand_in(signature), args, kwargs, is_step=False)

    def run(self, function: Any, args: Any, kwargs: Any, is_step: bool) -> Verdict:
        call = partial(self._call, function, args, kwargs, is_step)
        roots = {"self": function, "an argument": (*args, *kwargs.values()), "made": self.made}
        own_state = watch_members(stand_in.signature for stand_in in self._stand_ins)
        with without_chance(), watched(call, roots, self._others) as run:
            verdict = self._verdict(run, own_state, (args, kwargs), is_step)
            if run.refusal or not run.change:
                return verdict
            with watched(call, roots, self._others) as again:
                second = self._verdict(again, Watch(()), (args, kwargs), is_step)
            verdict.only_once = second.effect is None
            # A cache that a library has filled is no more an effect than an import is.
            run.python_kept = (
                verdict.only_once and not verdict.changes_itself and all(map(trust.is_library, run.writers))
            )
            return second if run.python_kept else verdict

    def _call(self, function: Any, args: Any, kwargs: Any, is_step: bool) -> None:
        RandomState.seed(0)
        modes = {module: vars(module)["training"] for one in self._stand_ins for module in one.modules}
        self.calls = _Calls()
        with self.calls:
            outputs = self._outputs = trees.tensors(function(*args, **kwargs))
        own = list(self.tensors.values())
        if is_step:  # a step may switch between training and eval
            for module, mode in modes.items():
                vars(module)["training"] = mode
            outputs = [tensor.detach() for tensor in (*outputs, *(one.grad for one in own if one.grad is not None))]
        buffers = [(tensor, tensor.clone()) for tensor in own if not tensor.requires_grad]
        self.outcome = compare.outcome(outputs, {})
        try:
            self.outcome = compare.outcome(outputs, {str(n): leaf for n, leaf in enumerate((*own, *self._inputs))})
        except RuntimeError:  # a reentrant checkpoint refuses `autograd.grad`
            with suppress(RuntimeError):
                sum(map(Tensor.sum, trees.tensors(function(*args, **kwargs)))).backward()  # type: ignore[union-attr]
        with recording.paused():
            self._edited_in_backward = not all(compare.same_bits(*pair) for pair in buffers)
        if buffers and self.device is not None and not is_step:  # only workers need to know
            again = trees.tensors(function(*args, **kwargs))
            with recording.paused():
                self._drifts = compare.difference(compare.outcome(again, {}), compare.outcome(outputs, {})) is not None

    def _verdict(self, run: Run, own_state: Watch, given: Any, is_step: bool) -> Verdict:
        state, own = run.state, {key for stand_in in self._stand_ins for key in stand_in.own_ids()}
        own.update(map(id, self.tensors.values()))
        of_stand_ins = [entry for entry in state.entries() if id(subject(entry)) in own]
        own |= collection_ids(given)
        verdict = Verdict(
            run.effect, run.chance or run.edits.catches, raised=run.error is not None and run.refusal is None
        )
        if run.refusal is None and (first_change(of_stand_ins) or own_state.change()):
            verdict.changes_itself = True
            verdict.effect = run.effect and run.effect.replace("changes", "changes its own attributes:", 1)
        if self._edited_in_backward:
            verdict.unbatchable = "edits a buffer in its backward, as a BatchNorm under activation checkpointing does"
        for name in sorted(ABOUT_AUTOGRAD & state.spelled.keys()) if not is_step else ():
            verdict.unbatchable = f"uses `.{name}`{state.spelled[name]}, which would answer for its whole group"
        if (place := state.spelled.get("Parameter")) and not is_step and not trust.is_library(place):
            verdict.unbatchable = "asks for `Parameter`, which a fused weight is not" + place
        self._note_edits(verdict, run.edits.places, trees.tensors(given), is_step)
        self.place = next((f" at {code.co_filename}:{code.co_firstlineno}" for code in run.codes), "")
        verdict.linked = self._link(trees.tensors(given))
        harmless = {name for stand_in in self._stand_ins for name in stand_in.signature.plain_names()}
        layers = [module for stand_in in self._stand_ins for module in stand_in.modules if not is_torchs(module)]
        idle = any(id(layer) not in state.objects or not state.objects[id(layer)].reads for layer in layers)
        # The user's own lines first. A library's are taken to have no effect that only some values bring about.
        verdict.doubt = min(doubts(run, harmless, idle), key=trust.is_library, default=None)
        verdict.settings, verdict.drifts, verdict.runs_in_backward = state.settings, self._drifts, run.runs_in_backward
        verdict.reads_values = run.edits.reads_values
        verdict.varies = bool(verdict.reads_values or run.chance)
        verdict.reads_sizes = not _ABOUT_SIZES.isdisjoint({*state.spelled, *state.globals})
        entries = [entry for entry in state.entries(facts=False) if id(subject(entry)) not in own]
        verdict.guards = Watch(entries)
        known = set(map(id, (*self.tensors.values(), *self._shared, *self._inputs, *trees.tensors(given))))
        verdict.outside = [tensor for key, tensor in state.tensors.items() if key not in known]
        verdict.growth = self.calls.largest / max(1, sum(map(Tensor.numel, trees.tensors(given[0]))))
        self.inspected = list(self._inspect(state))
        return verdict

    def _link(self, inputs: Sequence[Tensor]) -> str | None:
        """A hook on such an output, a gradient at it, or an edit of it reaches further than one on its copy would."""
        outputs, held = self._outputs, set(map(address, (*self.tensors.values(), *inputs))) - {0}
        edges = {edge for node in graph_nodes(outputs) for edge in node.next_functions}
        if trees.repeats(outputs) or not held.isdisjoint(map(address, outputs)):
            return f"returns a weight, a buffer or an input, or one tensor twice{self.place}; {_MERGE}"
        if any(output.grad_fn and (output.grad_fn, output.output_nr) in edges for output in outputs):
            return f"has an output that is computed from another{self.place}; {_MERGE}"
        return None

    def _note_edits(self, verdict: Verdict, places: dict[int, str], inputs: Sequence[Tensor], is_step: bool) -> None:
        own = {address(tensor): tensor for tensor in (*self.tensors.values(), *self.editable)}
        effects = dict.fromkeys(map(address, inputs), "edits its input in place")
        effects |= dict.fromkeys(map(address, self._shared), "updates a layer that it shares with other members")
        effects |= dict.fromkeys(map(address, self._viewed), "edits a buffer of which it keeps a view")
        effects[GENERATOR] = "draws from a generator that is not torch's default one"
        for edited, place in places.items():
            if edited not in own or edited in map(address, self._viewed):
                verdict.effect = (
                    verdict.effect or effects.get(edited, "edits a tensor that is none of its buffers") + place
                )
            elif isinstance(own[edited], torch.nn.Parameter) and not is_step:
                verdict.unbatchable = f"edits its own weights in forward{place}"


def device_for(signatures: Sequence[ModuleSignature], arguments: Any) -> torch.device:
    """For a trial. Placed members may be on the CPU here, but what they share is too large to move."""
    shared = [tensor for signature in signatures for tensor in signature.shared]
    return device_of(*shared or [*trees.tensors(arguments), *(t for one in signatures for t in one.tensors)])
