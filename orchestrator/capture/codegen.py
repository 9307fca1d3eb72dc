"""Turning some of a trace's nodes into one Python function, with nothing in it but their calls."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from orchestrator.capture.trace import Buffer, NodeKind, Origin, Trace, TraceNode, View, map_views, views_in
from orchestrator.compat.dispatch import negated_view
from orchestrator.compat.tensors import borrowed_storage
from orchestrator.errors import CaptureError

Values = dict[int, Tensor]  # by buffer: the tensor by which it is held
Function = Callable[[Values], Any]


def live_nodes(trace: Trace) -> list[TraceNode]:
    """Without those whose results nothing uses."""
    needed, kept = trace.kept(), []
    for node in reversed(trace.nodes):
        if not node.pure or node.writes & needed:
            kept.append(node)
            needed |= node.reads
    return kept[::-1]


def tensor_at(storage: torch.UntypedStorage, view: View) -> Tensor:
    tensor = torch.empty(0, dtype=view.dtype, device=view.device).set_(storage, view.offset, view.size, view.stride)
    tensor = tensor.conj() if view.conjugated else tensor
    return negated_view(tensor) if view.negated else tensor


def _reinterpreted(held: Tensor, base: View, view: View) -> Tensor:
    shift = (int(held.storage_offset()) - base.offset) * base.dtype.itemsize // view.dtype.itemsize
    return tensor_at(held.untyped_storage(), view._replace(offset=view.offset + shift))


def _as_recorded(tensor: Tensor, view: View, name: str) -> Tensor:
    """Torch's own operators give the same shapes and strides each time. Other functions are held to that."""
    if (tensor.shape, tensor.dtype, tensor.device) != (view.size, view.dtype, view.device):
        raise CaptureError(
            f"{name} returned {tuple(tensor.shape)} {tensor.dtype} in a replay, and {view.size} {view.dtype} when it "
            "was recorded. A step whose shapes depend on values cannot be replayed: call it without orc.capture."
        )
    if tensor.stride() == view.stride:
        return tensor.detach() if tensor.requires_grad else tensor
    return tensor.new_empty_strided(view.size, view.stride).copy_(tensor.detach())


class Writer:
    """Writes a function of the Values. It takes from them the buffers that it needs, and puts back those in `keep`."""

    def __init__(self, buffers: Sequence[Buffer], keep: Collection[int]) -> None:
        self._buffers, self._keep = buffers, keep
        self._scope: dict[str, Any] = {}
        self.lines: list[str] = []
        self._names: dict[View, str] = {}
        self._locals: dict[int, list[str]] = {}  # by buffer

    def constant(self, value: Any) -> str:
        name = f"c{len(self._scope)}"
        self._scope[name] = value
        return name

    def _local(self, view: View) -> str:
        name = self._names[view] = f"t{len(self._names)}"
        self._locals.setdefault(view.buffer, []).append(name)
        return name

    def take(self, views: Sequence[View]) -> None:
        """The function is given these views in place of the Values, wherever they lie."""
        self.lines.append(f"[{', '.join(map(self._local, views))}] = values")

    def spell(self, value: Any) -> str:
        if isinstance(value, View):
            return self._names.get(value) or self._view(value)
        if isinstance(value, list | tuple) and not all(map(self._is_fixed, views_in(value))):
            items = "".join(f"{self.spell(item)}, " for item in value)
            return f"[{items}]" if isinstance(value, list) else f"({items})"
        return self.constant(map_views(lambda view: self._scope[self.spell(view)], value))

    def _is_fixed(self, view: View) -> bool:
        return view.buffer < 0 or (
            self._buffers[view.buffer].origin is Origin.EXTERNAL and view.buffer not in self._locals
        )

    def _view(self, view: View) -> str:
        if view.buffer < 0:
            self._names[view] = self.constant(torch.empty(view.size, dtype=view.dtype, device=view.device))
            return self._names[view]
        buffer = self._buffers[view.buffer]
        if buffer.storage is not None:
            self._names[view] = self.constant(tensor_at(borrowed_storage(buffer.storage()), view))  # type: ignore[arg-type]
            return self._names[view]
        if view == buffer.base:
            self.lines.append(f"{self._local(view)} = values[{view.buffer}]")
            return self._names[view]
        base, held = buffer.base, self.spell(buffer.base)
        if view[4:] != base[4:]:
            made = f"{self.constant(_reinterpreted)}({held}, {self.constant(base)}, {self.constant(view)})"
        elif buffer.origin is Origin.OPERATOR:
            made = f"{held}.as_strided({view.size}, {view.stride}, {view.offset})"
        else:
            shift = view.offset - base.offset
            offset = f", {held}.storage_offset() + {shift}" if shift else ""
            made = f"{held}.as_strided({view.size}, {view.stride}{offset})"
        self.lines.append(f"{self._local(view)} = {made}")
        return self._names[view]

    def _target(self, result: Any) -> str:
        if isinstance(result, list):
            return "[" + ", ".join(map(self._target, result)) + "]"
        return "_" if result is None else self._local(result)

    def call(self, node: TraceNode) -> None:
        given = [*map(self.spell, node.args), *(f"{name}={self.spell(value)}" for name, value in node.kwargs.items())]
        made = node.made
        line = f"{self._target(node.result)} = " * bool(made) + f"{self.constant(node.function)}({', '.join(given)})"
        if node.grad_mode is not None:
            line = f"with {self.constant(torch.set_grad_enabled)}({node.grad_mode}): {line}"
        self.lines.append(line)
        for view in made:
            name = self._names[view]
            if node.kind is NodeKind.HOST or node.foreign:
                self.lines.append(
                    f"{name} = {self.constant(_as_recorded)}({name}, {self.constant(view)}, {node.name!r})"
                )
            if view.buffer in self._keep:
                self.lines.append(f"values[{view.buffer}] = {name}")

    def release(self, buffer: int) -> None:
        """The buffer is not used again in this function, so its memory can serve the next."""
        if names := self._locals.pop(buffer, None):
            self.lines.append(f"del {', '.join(names)}")

    def held(self, buffer: int) -> str:
        return self.spell(self._buffers[buffer].base)

    def function(self) -> Function:
        source = "\n    ".join(["def replay(values):", *self.lines, "pass"])
        exec(compile(source, "<recording>", "exec"), self._scope)
        return self._scope.pop("replay")


def last_uses(nodes: Sequence[TraceNode]) -> list[list[int]]:
    """For each node, the buffers that no later one touches."""
    last = {buffer: n for n, node in enumerate(nodes) for buffer in node.reads | node.writes}
    found: list[list[int]] = [[] for _ in nodes]
    for buffer, n in last.items():
        found[n].append(buffer)
    return found


def _write_calls(writer: Writer, nodes: Sequence[TraceNode], lasting: Collection[int] = ()) -> None:
    for node, finished in zip(nodes, last_uses(nodes)):
        writer.call(node)
        for buffer in finished:
            if buffer not in lasting:
                writer.release(buffer)


def in_order(trace: Trace, nodes: Sequence[TraceNode], keep: Collection[int]) -> Function:
    writer = Writer(trace.buffers, keep)
    _write_calls(writer, nodes)
    return writer.function()


def on_views(
    trace: Trace, nodes: Sequence[TraceNode], inputs: Sequence[View], outputs: Sequence[View]
) -> Callable[..., Sequence[Tensor]]:
    """The nodes as a function from tensors to tensors. `inputs` are all the views of buffers that they do not make."""
    writer = Writer(trace.buffers, ())
    writer.take(inputs)
    _write_calls(writer, nodes, {view.buffer for view in outputs})
    writer.lines.append(f"return [{', '.join(map(writer.spell, outputs))}]")
    function: Callable[..., Any] = writer.function()
    return lambda *tensors: function(tensors)


def tensors_at(trace: Trace, views: Sequence[View]) -> Function:
    """A function that returns these views, in their buffers' own memory."""
    writer = Writer(trace.buffers, ())
    writer.lines.append(f"return [{', '.join(map(writer.spell, views))}]")
    return writer.function()


def outputs(trace: Trace, lasting: bool) -> Function:
    """A function that returns the results' leaves and the new gradients, which are the caller's to keep.

    What shares memory in the eager step does so here: with an argument, with a tensor from outside, or with another
    result. If the buffers are `lasting`, as a CUDA graph's are, the step's own are copied.
    """
    writer, buffers = Writer(trace.buffers, ()), trace.buffers
    uses = Counter(view.buffer for view in trace.outputs if view.buffer >= 0)
    origins = (Origin.LITERAL, Origin.CALL, *([Origin.OPERATOR] if lasting else []))
    copied = {n for n in uses if buffers[n].origin in origins}
    if shared := [n for n in copied if uses[n] > 1]:
        copies = ", ".join(f"{n}: {writer.constant(_copy_in_place)}(values[{n}])" for n in shared)
        writer.lines.append(f"values = values | {{{copies}}}")

    def spelt(value: Any) -> str:
        if not isinstance(value, View):
            return writer.spell(value)
        if value.buffer >= 0 and (storage := buffers[value.buffer].storage) is not None:
            return writer.constant(lambda: tensor_at(storage(), value)) + "()"  # type: ignore[arg-type]
        alone = value.buffer < 0 or (value.buffer in copied and value.buffer not in shared)
        return writer.spell(value) + (".clone()" if alone else "")

    results, gradients = ", ".join(map(spelt, trace.results)), ", ".join(map(spelt, trace.gradients))
    writer.lines.append(f"return [{results}], [{gradients}]")
    return writer.function()


def _copy_in_place(tensor: Tensor) -> Tensor:
    """A copy of all its storage, with the tensor at the same place in it."""
    storage = tensor.untyped_storage().clone()
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
