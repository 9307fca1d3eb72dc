"""Checking a CUDA graph against its own operators, on the real step, before it is trusted.

The operators run from saved state, the state is restored, and the graph is launched. Whatever the verdict, the step
has then happened once, with the operators' result. Saved state is kept on the host, so the GPU needs no more memory.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from orchestrator.capture import codegen
from orchestrator.capture.codegen import Values
from orchestrator.capture.parts import Part
from orchestrator.capture.trace import Origin, Trace, View, extent, views_in

# Kernels that add with atomics round differently in each run. A graph may differ from the operators by this many
# times their difference from themselves, or by this many units of rounding, whichever is more.
_NOISE_MARGIN, _ROUNDING_MARGIN = 8, 8


class GraphDiffers(Exception):
    pass


class GraphCheck:
    """One part's check. Making it runs the operators on `values`, which gets the part's results."""

    def __init__(self, trace: Trace, part: Part, values: Values, device: torch.device) -> None:
        self._values, self._given = values, dict(values)
        self._generator = torch.cuda.default_generators[device.index]
        self._operators = codegen.in_order(trace, part.nodes, part.kept)
        spans = _edited_spans(part)
        external = [span for span in spans if trace.buffers[span.buffer].origin is Origin.EXTERNAL]
        private = [span for span in spans if span not in external]
        self._observe = codegen.tensors_at(trace, [*external, *part.exposed])
        # The graph has its own copies of the private buffers, so only the operators ever edit these.
        self._external = [(tensor, on_host(tensor)) for tensor in codegen.tensors_at(trace, external)(values)]
        self._private = [(tensor, on_host(tensor)) for tensor in codegen.tensors_at(trace, private)(values)]
        self._random_state = self._generator.get_state()
        self._operators(values)
        self._expected = self._outcome(values)

    def verify(self, make_graph: Callable[[], Callable[[], None]], graph_values: Values) -> Callable[[], None]:
        """The launch that `make_graph` gives, if it does to `graph_values` what the operators did. Else this raises."""
        launch = make_graph()  # a capture computes nothing, so after a failure the state is still the operators'
        self._restore(self._external)
        try:
            launch()
            found = self._outcome(graph_values)
        except Exception:
            self._run_operators_again()
            raise
        if all(map(same_bits, found, self._expected)):
            return launch
        self._run_operators_again()
        if not all(map(within_noise, found, self._expected, self._outcome(self._values))):
            raise GraphDiffers("its result was not that of its operators")
        return launch

    def _outcome(self, values: Values) -> list[Tensor]:
        return [*map(on_host, self._observe(values)), self._generator.get_state()]

    def _restore(self, saved: Sequence[tuple[Tensor, Tensor]]) -> None:
        for tensor, copy in saved:
            tensor.data.copy_(copy)
        self._generator.set_state(self._random_state)

    def _run_operators_again(self) -> None:
        self._restore([*self._external, *self._private])
        self._values.update(self._given)
        self._operators(self._values)


def _edited_spans(part: Part) -> list[View]:
    """For each buffer that was there before the part and that it edits, one flat view of all that it touches."""
    made = {view.buffer for node in part.nodes for view in views_in(node.result)}
    spans: dict[tuple[int, torch.dtype], View] = {}
    for node in part.nodes:
        for view in views_in((node.args, node.kwargs)):
            if view.buffer in node.writes and view.buffer not in made:
                start, end = view.offset, view.offset + extent(view)
                if known := spans.get((view.buffer, view.dtype)):
                    start, end = min(start, known.offset), max(end, known.offset + known.size[0])
                spans[view.buffer, view.dtype] = View(view.buffer, start, (end - start,), (1,), view.dtype, view.device)
    return list(spans.values())


def on_host(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)


def same_bits(one: Tensor, other: Tensor) -> bool:
    return torch.equal(one.view(-1).view(torch.uint8), other.view(-1).view(torch.uint8))


def within_noise(found: Tensor, expected: Tensor, again: Tensor, eps: float = 0.0) -> bool:
    """`expected` and `again` are from two runs of the operators. `eps` is that of a coarser dtype on the way."""
    if not (expected.is_floating_point() or expected.is_complex()):
        return int((found != expected).sum()) <= _NOISE_MARGIN * int((again != expected).sum())
    finite = expected.isfinite()
    if not torch.equal(found.isfinite(), finite):
        return False

    def size(tensor: Tensor) -> float:
        return math.sqrt(tensor[finite].abs().double().square().sum())

    rounding = max(eps, torch.finfo(expected.dtype).eps) * size(expected)
    return size(found - expected) <= max(
        _NOISE_MARGIN * size((again - expected).nan_to_num(0, 0, 0)), _ROUNDING_MARGIN * rounding
    )
