"""Checking a CUDA graph against its own operators, on the real step, before it is trusted.

The operators run from saved state, the state is restored, and the graph is launched. Whatever the verdict, the step
has then happened once, with the operators' result. Saved state is kept on the host, so the GPU needs no more memory.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from orchestrator.capture import codegen
from orchestrator.capture.codegen import Values
from orchestrator.capture.passes.parts import Part
from orchestrator.capture.trace import Origin, Trace, View, extent, views_in
from orchestrator.watch.compare import on_host, same_bits, within_noise
from orchestrator.watch.ledger import Ledger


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
        self._external = Ledger(codegen.tensors_at(trace, external)(values), on_host=True)
        self._private = Ledger(codegen.tensors_at(trace, private)(values), on_host=True)
        self._operators(values)
        self._expected = self._outcome(values)

    def verify(self, make_graph: Callable[[], Callable[[], None]], graph_values: Values) -> Callable[[], None]:
        """The launch that `make_graph` gives, if it does to `graph_values` what the operators did. Else this raises."""
        launch = make_graph()  # a capture computes nothing, so after a failure the state is still the operators'
        self._external.undo()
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

    def _run_operators_again(self) -> None:
        self._external.undo()
        self._private.undo()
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
