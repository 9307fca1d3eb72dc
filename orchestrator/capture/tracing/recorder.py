"""Recording the operators of one real call. The call computes as it always does, whatever is found."""

import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from orchestrator.base import trees
from orchestrator.base.randomness import RandomState
from orchestrator.capture.replay.redo import Redo
from orchestrator.capture.trace import Buffer, NodeKind, Origin, Trace, TraceNode, View, describe, views_in
from orchestrator.capture.tracing import collectives
from orchestrator.capture.tracing.faults import Faults, Site
from orchestrator.capture.tracing.sparsity import Sparsity, as_matrix
from orchestrator.compat import settings
from orchestrator.compat.autograd import backward_id, graph_nodes, spending_node, under_transform
from orchestrator.compat.cuda import run_watching_for_waits
from orchestrator.compat.dispatch import DispatchMode, Schema, decomposed, direct, pytree, schema_of
from orchestrator.compat.tensors import is_symbolic_zero, without_interception, without_modes
from orchestrator.watch import host_reads, recording, trust
from orchestrator.watch.intercept import Reporting
from orchestrator.watch.ledger import edited_arguments
from orchestrator.watch.recording import Phase
from orchestrator.watch.values import bytes_of

_UNINITIALISED = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "empty_permuted")
_SETTING = "changes a setting of torch's ({}); set that outside the step"
_UNSEEN_KERNEL = (
    "uses memory from torch.empty that no operator has filled; "
    "a kernel of your own has to be registered with torch.library to be recorded"
)


class _Unrecordable(Exception):
    pass


class Recorder(DispatchMode, recording.Listener):
    def __init__(self, faults: Faults, bounds: dict[View, int], redo: Redo | None, will_batch: bool) -> None:
        super().__init__()
        self.will_batch = will_batch  # is the step known to have a loop, whose like operators a replay may run as one?
        self.trace, self.sparsity = Trace(), Sparsity(bounds)
        self.settled = True
        self.refusal: str | None = None
        self.foreign_host_calls = 0  # of functions that are not torch's, inside optimisers' and schedulers' steps
        self.depends_on_host = False  # does the step go on to use something that those could have changed?
        self.drew_in_backward = False
        self.participants: dict[Hashable, Any] = {}
        self.repeated: list[Callable[[], Any]] = []
        self.edits_freely = False  # does the user's own code edit memory from outside, whatever a check has found?
        self.sites: list[Site] = []  # the checks that replays defer
        self.add_leaf: Callable[[Tensor], None] = lambda leaf: None  # set by whoever follows the gradients
        self._faults, self._redo = faults, redo
        self._arrays: dict[int, bytes] = {}  # by buffer: the contents of NumPy's memory, until an operator edits it
        self._spent: set[Any] = set()  # the autograd nodes whose saved tensors a backward has freed
        # By storage: the buffer's number, or for a gradient that no operator has used yet, its position.
        self._known: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
        self._gradients: weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[int, View]] = weakref.WeakKeyDictionary()
        self._random, self._settings = RandomState.torch_states(), settings.mark()
        self._against_more: str | None = None  # why no further operator could be replayed

    def refuse(self, reason: str) -> None:
        if self.refusal is None:
            self.refusal = trust.with_place(reason)

    def setting_up(self) -> None:
        self.settled = False

    def repeat(self, callback: Callable[[], Any]) -> None:
        self.repeated.append(callback)

    def join(self, key: Hashable, make: Callable[[], recording.P]) -> recording.P:
        if key not in self.participants:
            self.participants[key] = make()
        return self.participants[key]

    def follow_gradients(self, leaves: Sequence[Tensor]) -> None:
        with recording.paused(), without_interception():
            for leaf in leaves:
                self.add_leaf(leaf)

    def end_here(self, reason: str) -> None:
        """Refuse with `reason` if any operator follows."""
        self._against_more = reason

    def at_step_level(self) -> bool:
        """Is this the step's own Python, and not that of another thread, a host call, a backward or a transform?"""
        inside = self.phase is not Phase.RECORDED or backward_id() != -1 or under_transform()
        return recording.active() is self and not inside and not settings.runs_python_around_operators()

    def buffer_of(self, tensor: Tensor) -> int | None:
        """None unless an operator has used it."""
        return self._known.get(tensor.untyped_storage()) if tensor.layout == torch.strided else None

    def memory(self) -> dict[int, torch.UntypedStorage]:
        """Of the buffers that are still there."""
        return {number: storage for storage, number in self._known.items()}

    def add_argument(self, tensor: Tensor, position: int) -> None:
        self._add(tensor, Origin.ARGUMENT).position = position

    def add_gradient(self, tensor: Tensor, position: int) -> None:
        self._gradients[tensor.untyped_storage()] = position, describe(tensor, -1)

    def _add(self, tensor: Tensor, origin: Origin) -> Buffer:
        number = self._known[tensor.untyped_storage()] = len(self.trace.buffers)
        self.trace.buffers.append(Buffer(origin, describe(tensor, number)))
        if self._redo is not None and origin in (Origin.ARGUMENT, Origin.GRADIENT):
            self._redo.given(number, tensor)
        return self.trace.buffers[-1]

    def view(self, tensor: Tensor) -> View:
        """Where the tensor lies. Memory that is not known yet is from outside the call."""
        ordinary = type(tensor) is Tensor or isinstance(tensor, torch.nn.Parameter | Reporting)
        dense = tensor.layout == torch.strided and not (
            tensor.is_nested or tensor.is_quantized or torch.nn.parameter.is_lazy(tensor)
        )
        if not (ordinary and dense and tensor.device.type in ("cpu", "cuda")) or is_symbolic_zero(tensor):
            raise _Unrecordable("uses a tensor that is not an ordinary dense one on a CPU or a CUDA device")
        if not tensor.numel():
            return describe(tensor, -1)
        storage = tensor.untyped_storage()
        if storage not in self._known and storage in self._gradients:
            buffer = self._add(tensor, Origin.GRADIENT)
            buffer.position, base = self._gradients[storage]
            buffer.base = base._replace(buffer=buffer.base.buffer)
        elif storage not in self._known:
            buffer = self._add(tensor, Origin.EXTERNAL)
            buffer.storage, buffer.address, buffer.size = weakref.ref(storage), storage.data_ptr(), storage.nbytes()
        return describe(tensor, self._known[storage])

    def _views(self, tree: Any) -> Any:
        if isinstance(tree, Tensor):
            return self.view(tree)
        if isinstance(tree, list | tuple):
            return (list if isinstance(tree, list) else tuple)(map(self._views, tree))
        if isinstance(tree, torch.ScriptObject | torch.UntypedStorage):
            raise _Unrecordable("passes an operator an object that is not a tensor or a number")
        return {key: self._views(item) for key, item in tree.items()} if type(tree) is dict else tree

    def _new_buffers(self, result: Any, origin: Origin) -> Any:
        if isinstance(result, list | tuple):
            return [self._new_buffers(item, origin) for item in result]
        if not isinstance(result, Tensor):
            return None
        if result.layout != torch.strided or result.is_nested or is_symbolic_zero(result):
            self.view(result)
        if not result.numel() or (origin is Origin.OPERATOR and result.untyped_storage() in self._known):
            return None
        return self._add(result, origin).base

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.unseen(self._dispatch, func, args, kwargs or {})  # a replay runs an operator's own Python again

    def _dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.refusal:
            return func(*args, **kwargs)
        schema = schema_of(func)
        if schema.namespace == "profiler":
            return func(*args, **kwargs)
        if collectives.is_collective(schema):
            return self._collective(collectives.Collective(func, args, kwargs), trees.tensors((args, kwargs)))
        if func in host_reads.READS_UNSEEN:
            self.refuse(host_reads.reads_argument(func))
        # In inference mode, operators that are made of others arrive whole.
        if schema.composite and not host_reads.is_kept_whole(schema, args):
            with self:
                return decomposed(func, *args, **kwargs)
        self._note_backward()
        try:
            with without_modes():
                node = self._node(func, schema, args, kwargs)
        except _Unrecordable as error:
            self.refuse(str(error))
            node = None
        if node is None:
            return func(*args, **kwargs)
        try:
            result = _watching_for_waits(node, func, args, kwargs)
        except Exception:
            if not func.is_view:  # those fail for shapes alone. Otherwise the step's way on has depended on values.
                self.refuse(host_reads.CATCHES.format(schema.name))
            raise
        try:
            with without_modes():
                self._finish(node, func, schema, (args, kwargs), result)
        except _Unrecordable as error:
            self.refuse(str(error))
        return result

    def _collective(self, call: collectives.Collective, tensors: list[Tensor]) -> Any:
        result = call.run(tensors)
        self.add_call(call, [tensors], None, None)
        if not self.refusal:
            node = self.trace.nodes[-1]
            node.foreign = True  # so that no check repeats the step in this process alone
        return result

    def _node(self, func: Any, schema: Schema, args: Any, kwargs: dict[str, Any]) -> TraceNode | None:
        if reason := host_reads.why_not_replayable(func, schema, args, kwargs):
            raise _Unrecordable(reason)
        for setting in settings.changed_since(self._settings):
            if setting.in_operators:
                raise _Unrecordable(_SETTING.format(setting.name))
        if schema.name == "lift_fresh" and args[0].numel():
            shares_memory = not args[0].untyped_storage().resizable()  # as the result of from_numpy does
            literal = self._add(args[0], Origin.LITERAL)
            literal.value = args[0].data if shares_memory else args[0].clone()
            literal.address, literal.size = literal.value.data_ptr(), literal.value.nbytes * shares_memory
            if shares_memory:
                self._arrays[literal.base.buffer] = bytes_of(literal.value)
            return None
        if torch.Tag.inplace_view in func.tags or schema.name == "set_":
            return None
        seeded = torch.Tag.nondeterministic_seeded in func.tags
        if seeded:
            self.check_random_state()
            for generator in (value for value in (*args, *kwargs.values()) if isinstance(value, torch.Generator)):
                self._note_draw(generator)
        own_args, own_kwargs = self._views(args), self._views(kwargs)
        named = dict(zip(schema.arguments, own_args)) | own_kwargs
        reads = {view.buffer for view in views_in(named)} - {-1}
        writes = {view.buffer for view in views_in(edited_arguments(schema, named))} - {-1}
        self._require_same_arrays(reads)
        for buffer in writes:
            self._arrays.pop(buffer, None)
        if self._redo is not None:
            self._redo.before_edit(self.trace, writes)
        node = TraceNode(NodeKind.OPERATOR, schema.name, direct(func), own_args, own_kwargs, None, reads, writes, "")
        node.operator, node.foreign = func, schema.namespace != "aten"
        node.pure = not (seeded or writes or node.foreign)
        node.grad_mode = torch.is_grad_enabled() if "rnn" in schema.name or node.foreign else None
        return node

    def _finish(self, node: TraceNode, func: Any, schema: Schema, given: Any, result: Any) -> None:
        if schema.written and self._views(given) != (node.args, node.kwargs):
            raise _Unrecordable(f"lets {schema.name} resize its `out` tensor")
        node.result = self._new_buffers(result, Origin.OPERATOR)
        made = {view.buffer for view in node.made}
        if node.pure and not made:
            if result is not None:  # a view, or a question about shapes
                return
            node.pure = False  # a check, which may raise
        if not (schema.name.endswith(("_like", "bernoulli")) or schema.name.startswith("new_")):  # only shapes matter
            self.require_written(node.reads - node.writes)
        if torch.Tag.nondeterministic_seeded in func.tags:
            before, self._random = self._random, RandomState.torch_states()
            own_generator = any(isinstance(value, torch.Generator) for value in (*node.args, *node.kwargs.values()))
            node.drew = own_generator or not all(map(torch.equal, before, self._random))
            self.drew_in_backward |= node.drew and backward_id() != -1
        node.writes |= made
        self._append(node, unwritten=schema.name in _UNINITIALISED)

    def _require_same_arrays(self, buffers: Iterable[int]) -> None:
        """A replay reads an array as the step has left it, so the step must not edit one that it has used."""
        for buffer in self._arrays.keys() & buffers:
            if bytes_of(self.trace.buffers[buffer].value) != self._arrays[buffer]:  # type: ignore[arg-type]
                raise _Unrecordable("edits a NumPy array after making a tensor from it; make the tensor from a copy")

    def require_written(self, buffers: set[int]) -> None:
        if any(self.trace.buffers[number].unwritten for number in buffers):
            raise _Unrecordable(_UNSEEN_KERNEL)

    def _append(self, node: TraceNode, unwritten: bool = False) -> None:
        for number in node.writes:
            self.trace.buffers[number].unwritten = unwritten
        if node.kind is not NodeKind.HOST:
            self.depends_on_host |= self.foreign_host_calls > 0
            if self._against_more:
                self.refuse(self._against_more)
        node.where = trust.place()
        if any(self.trace.buffers[n].origin is Origin.EXTERNAL for n in node.writes) and node.kind is NodeKind.OPERATOR:
            self.edits_freely |= not trust.is_engines_operator()
        self.sparsity.follow(node)
        self.trace.nodes.append(node)

    def rewinds(self) -> None:
        self.trace.draws.clear()

    def _note_draw(self, generator: torch.Generator) -> None:
        """Torch wraps a generator anew for each operator, so one that is set back is known by a state that recurs."""
        state = generator.get_state().numpy().tobytes()
        if state in self.trace.draws:
            raise _Unrecordable("sets the state of a random generator of your own")
        self.trace.draws.add(state)
        if self._redo is not None:
            self._redo.ledger.save_generator(generator)

    def _note_backward(self) -> None:
        if backward_id() != -1 and (node := spending_node()) is not None:
            self._spent.add(node)

    def _has_live_graph(self, tensor: Tensor) -> bool:
        """Could the caller go backward through it? Not if a backward has freed a part, as it has of a loss."""
        return tensor.requires_grad and self._spent.isdisjoint(graph_nodes([tensor]))

    def check_random_state(self) -> None:
        """Setting a generator's state is no operator, so it shows only as a jump between two draws."""
        if not all(map(torch.equal, RandomState.torch_states(), self._random)):
            self.refuse(
                "sets the state of a random generator, as manual_seed and activation checkpointing do; seed outside"
            )

    def call(self, function: Callable[..., Any], args: Sequence[Any], writes: Sequence[Tensor] | None) -> Any:
        with self.during(Phase.UNSEEN):
            with recording.paused():
                if self._redo is not None and writes and not self.refusal:
                    with without_modes(), suppress(_Unrecordable):  # add_call refuses
                        self._redo.before_edit(self.trace, {view.buffer for view in self._views(list(writes))} - {-1})
                result = function(*args)
            self.add_call(function, args, result, writes)
        return result

    def add_call(
        self, function: Callable[..., Any], args: Sequence[Any], result: Any, writes: Sequence[Tensor] | None
    ) -> None:
        """Note a call that has been made: on the host if `writes` is None, else of a kernel."""
        if self.refusal:
            return
        on_host = writes is None
        self._note_backward()
        try:
            with recording.paused(), without_modes():
                own_args = self._views(tuple(args))
                reads = {view.buffer for view in views_in(own_args)} - {-1}
                written = set(reads) if writes is None else {self.view(tensor).buffer for tensor in writes} - {-1}
                outputs = self._new_buffers(result, Origin.CALL)
                self._random = RandomState.torch_states() if on_host else self._random
        except _Unrecordable as error:
            self.refuse(str(error))
            return
        inner = getattr(function, "func", function)
        name = getattr(inner, "__qualname__", type(inner).__qualname__)
        written |= {view.buffer for view in views_in(outputs)}
        node = TraceNode(
            NodeKind.HOST if on_host else NodeKind.KERNEL, name, function, own_args, {}, outputs, reads, written, ""
        )
        node.grad_mode = torch.is_grad_enabled() if on_host else None
        self._append(node)

    def finish(self, result: Any, stored: Sequence[tuple[str, Any]]) -> None:
        """The function has returned `result`, and has assigned the values in `stored` to the attributes named there."""
        self.check_random_state()
        for setting in settings.changed_since(self._settings):
            self.refuse(_SETTING.format(setting.name))
        trace = self.trace
        trace.stored = tuple(what for what, _ in stored)
        leaves, trace.result_spec = trees.flatten((result, *(value for _, value in stored)) if stored else result)
        try:
            with recording.paused():
                self._require_same_arrays(range(len(trace.buffers)))
            _require_rebuildable([result, *(value for _, value in stored)])
            self._require_plain(result, "returns", "")
            for what, value in stored:
                self._require_plain(value, "keeps", f" in {what}")
            with without_modes():
                trace.results = self._views(leaves)
            self.require_written({view.buffer for view in views_in(trace.results)} - {-1})
        except _Unrecordable as error:
            self.refuse(str(error))
        self._spent.clear()

    def _require_plain(self, tree: Any, verb: str, where: str) -> None:
        for leaf in trees.flatten(tree)[0]:
            if not (leaf is None or isinstance(leaf, Tensor | bool | int | float | str)):
                raise _Unrecordable(f"{verb} a {type(leaf).__name__}{where}; use tensors, or tuples and dicts of them")
            if isinstance(leaf, Tensor) and vars(leaf):
                raise _Unrecordable(f"{verb} a tensor that has attributes{where}; put those beside it")
            if isinstance(leaf, Tensor) and (leaf.retains_grad or self._has_live_graph(leaf)):
                raise _Unrecordable(
                    f"{verb} a tensor with an autograd graph{where}; call backward inside, or detach it"
                )

    def validate(self, values: Tensor, is_bad: Callable[[Tensor], Tensor], report: Callable[[Tensor], None]) -> None:
        if not self._faults.defers(values.device):
            self.add_call(report, [values], None, None)
            if not self.refusal:
                self.trace.nodes[-1].only_checks = True
            return
        with recording.paused():
            self.healthy, evidence = self._faults.place_for(len(self.sites), values)
        torch.where(self.healthy, values, evidence, out=evidence)
        self.healthy.masked_fill_(is_bad(values), False)
        self.sites.append((report, evidence))
        self.trace.checked_at = len(self.trace.nodes)

    def nonzeros_per_row(self, matrix: Tensor) -> int | None:
        if self.refusal:
            return None
        if not matrix.numel():
            return 0
        view = self.view(matrix)
        buffer = self.trace.buffers[view.buffer]
        whole = as_matrix(view) == as_matrix(buffer.base)
        if buffer.origin is Origin.ARGUMENT and whole and view.buffer not in self.trace.written():
            with recording.paused():
                return self.sparsity.of_argument(view, buffer.position, matrix)
        return self.sparsity.of(view)


def _require_rebuildable(outputs: list[Any]) -> None:
    """A replay builds the containers around its results anew, each by itself."""
    seen: set[int] = set()

    def visit(node: Any) -> bool:
        if isinstance(node, torch.Size):
            raise _Unrecordable("returns a torch.Size; make it a tuple")
        if isinstance(node, dict | list) and id(node) in seen:
            raise _Unrecordable(f"returns or keeps one {type(node).__name__} in two places; copy it")
        seen.add(id(node))
        return False

    pytree.tree_leaves(outputs, is_leaf=visit)


def _watching_for_waits(node: TraceNode, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run the operator. One that waits for the GPU inside would end a CUDA capture, so it is kept out of the graph."""
    targets = [view.device for view in views_in(node.args)] + [kwargs.get("device")]
    if not any(device is not None and device.type == "cuda" for device in targets):
        return func(*args, **kwargs)
    result, node.waits = run_watching_for_waits(lambda: func(*args, **kwargs))
    return result
