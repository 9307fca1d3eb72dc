"""The back end for a GPU: the recorded operators inside CUDA graphs.

What is captured is the replay of the operators, not the user's function, so autograd takes no part in a capture. Most
steps are one graph; parts.py says what divides one. The first replay makes the graphs, and checks each.
If one fails, the next replay tries a single stream, and after that the operators run one by one. Both are reported.

For the check, the operators run from saved state, the state is restored, and the graph is launched.
Whatever the verdict, the step has then happened once, with the operators' result.
Saved state is kept on the host, so the GPU needs no more memory.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from orchestrator import fallbacks
from orchestrator.base import devices
from orchestrator.capture import codegen
from orchestrator.capture.codegen import Function, Values
from orchestrator.capture.passes.parts import Part, cut, fold_constants
from orchestrator.capture.passes.schedule import on_one_stream, schedule
from orchestrator.capture.replay.cuda import GraphMaker
from orchestrator.capture.replay.operators import OperatorReplay, edited_spans, fresh_literals, literals
from orchestrator.capture.trace import Origin, Trace, TraceNode, View, generators_of
from orchestrator.compat.tensors import foreach_copy_
from orchestrator.storage import memory
from orchestrator.watch.compare import on_host, same_bits, within_noise
from orchestrator.watch.ledger import Ledger


class GraphDiffers(Exception):
    pass


class GraphCheck:
    """One part's check. Making it runs the operators on `values`, which gets the part's results."""

    def __init__(self, trace: Trace, part: Part, values: Values, device: torch.device) -> None:
        self._values, self._given = values, dict(values)
        own = generators_of(part.nodes)
        self._generators = [torch.cuda.default_generators[device.index], *own]
        self._operators = codegen.in_order(trace, part.nodes, part.kept)
        spans = edited_spans(part.nodes)
        external = [span for span in spans if trace.buffers[span.buffer].origin is Origin.EXTERNAL]
        private = [span for span in spans if span not in external]
        self._observe = codegen.tensors_at(trace, [*external, *part.exposed])
        # The graph has its own copies of the private buffers, so only the operators ever edit these.
        self._external = Ledger(codegen.tensors_at(trace, external)(values), on_host=True)
        for generator in own:
            self._external.save_generator(generator)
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
        return [*map(on_host, self._observe(values)), *(one.get_state() for one in self._generators)]

    def _run_operators_again(self) -> None:
        self._external.undo()
        self._private.undo()
        self._values.update(self._given)
        self._operators(self._values)


_MOST_GRAPHS = 32
# Each stream that runs a matrix product has a cuBLAS workspace of up to this size. An eager step has two. We allow as
# many more as fit in an eighth of the memory that the process has reserved.
_WORKSPACE_BYTES, _EAGER_WORKSPACES, _WORKSPACE_SHARE = 33 << 20, 2, 0.125


class GraphReplay:
    def __init__(self, trace: Trace, nodes: Sequence[TraceNode], device: torch.device) -> None:
        self._trace, self._device = trace, device
        self._operators: OperatorReplay | None = None  # once graphs have been given up
        self._all_nodes = nodes
        left, constants = fold_constants(trace, nodes)
        self._parts = cut(trace, left, constants, device)
        self._outputs = codegen.outputs(trace, lasting=True)
        self._edited = {buffer for node in left for buffer in node.writes & node.reads}
        self._constants = literals(trace) | constants
        self._fresh = fresh_literals(trace, self._edited)
        self._may_fork = True
        self._launches: list[Callable[[], None]] | None = None  # one for each part, once all have passed their checks
        self._values: Values = {}  # what the graphs read and write, at fixed addresses
        self._results: list[Tensor] = []  # the tensors among them, for a scan
        self._expanded = False  # does an input repeat its elements, so that it cannot be copied as it is?
        self.fallback: str | None = None

    def __call__(self, given: Values) -> tuple[list[Any], list[Tensor]]:
        if self._launches is None:
            return self._first_replay(given) if self._operators is None else self._operators(given)
        self._copy_in(given)
        for launch in self._launches:
            launch()
        for n in self._edited.intersection(given):
            memory.distinct(given[n]).copy_(memory.distinct(self._values[n]))
        return self._outputs(self._values | given)

    def launch_many(self, given: Values, columns: Sequence[Any], steps: range) -> int:
        """Replay these steps of a scan, and return how many it took: all, or none unless the step is one plain graph.

        `given` and the tensors among `columns` have an axis of steps in front. Between two launches there is one call,
        which copies the results out and the next arguments in.
        """
        slots = [(view, column) for view, column in zip(self._trace.results, columns) if isinstance(view, View)]
        touched = self._edited | {view.buffer for view, _ in slots}
        plain = [part.in_graph for part in self._parts] == [True] and not (self._fresh or self._expanded)
        if self._launches is None or not plain or not touched.isdisjoint(given):
            return 0
        (launch,), inputs = self._launches, [self._values[n] for n in given]
        self._results = self._results or codegen.tensors_at(self._trace, [view for view, _ in slots])(self._values)
        loads = [tensor[steps.start + 1 : steps.stop + 1].unbind() for tensor in given.values()]
        stores = [column.data[steps.start : steps.stop].unbind() for _, column in slots]
        targets = zip(*map(repeat, inputs), *stores)
        sources = zip(*loads, *map(repeat, self._results))
        self._copy_in({n: tensor[steps.start] for n, tensor in given.items()})
        for _ in steps:
            launch()
            if inputs or stores:
                foreach_copy_(next(targets), next(sources))
        return len(steps)

    def _copy_in(self, given: Values) -> None:
        if sources := given | self._fresh:
            pairs = [self._values[n] for n in sources], list(sources.values())
            foreach_copy_(*([list(map(memory.distinct, side)) for side in pairs] if self._expanded else pairs))

    def _first_replay(self, given: Values) -> tuple[list[Any], list[Tensor]]:
        """Runs the step as operators. Beside them it makes the graphs, on copies of the inputs, and checks them."""
        if sum(part.in_graph for part in self._parts) > _MOST_GRAPHS:
            outside = next(part.nodes[0] for part in self._parts if not part.in_graph)
            self._fall_back(f"the step needs the host too often, first for {outside.name}{outside.where}", forked=False)
            return self(given)
        values = self._constants | {n: literal.clone() for n, literal in self._fresh.items()} | given
        with torch.inference_mode(False):
            self._values = self._constants | {n: _empty_like(tensor) for n, tensor in (given | self._fresh).items()}
        self._expanded = any(0 in tensor.stride() for tensor in given.values())
        self._copy_in(given)
        maker, launches = GraphMaker(self._trace, self._device), list[Callable[[], None]]()
        failure, forked = None, False
        for part in self._parts:
            operators = codegen.in_order(self._trace, part.nodes, part.kept)
            if failure is not None:
                operators(values)
            elif not part.in_graph:
                operators(values)
                self._take_over(part, values)
                launches.append(partial(_run_between_graphs, operators, part.kept, self._values))
            else:
                placed = schedule(part.nodes, self._trace.buffers, self._workspaces())
                placed = placed if self._may_fork else on_one_stream(part.nodes)
                check = GraphCheck(self._trace, part, values, self._device)
                try:
                    with devices.made_current(self._device):
                        capture = partial(maker.capture, part.nodes, placed, part.kept, self._values)
                        launches.append(check.verify(capture, self._values))
                except Exception as error:
                    failure, forked = (
                        fallbacks.first_line(error.__context__ or error),
                        any(one.stream for one in placed),
                    )
                del check
        results = self._outputs(values)
        if failure is None:
            self._launches = launches
        else:
            self._fall_back(failure, forked)
        del values, launches
        torch.cuda.empty_cache()
        return results

    def _workspaces(self) -> int:
        return _EAGER_WORKSPACES + int(torch.cuda.memory_reserved(self._device) * _WORKSPACE_SHARE / _WORKSPACE_BYTES)

    def _take_over(self, part: Part, values: Values) -> None:
        """Give the graphs what a part between them has made or edited in `values`."""
        edited = {buffer for node in part.nodes for buffer in node.writes} & self._values.keys()
        with torch.inference_mode(False):
            self._values |= {n: _empty_like(values[n], self._trace.buffers[n].origin) for n in part.kept}
        for n in (*edited, *part.kept):
            memory.distinct(self._values[n]).copy_(memory.distinct(values[n]))

    def _fall_back(self, cause: str, forked: bool) -> None:
        self._values, self._may_fork = {}, False
        if forked:
            self.fallback = f"it is replayed on one stream, because its CUDA graph on several failed: {cause}"
        else:
            self.fallback = f"its operators are replayed one by one, without a CUDA graph: {cause}"
            self._operators = OperatorReplay(self._trace, self._all_nodes)


def _run_between_graphs(operators: Function, kept: Sequence[int], values: Values) -> None:
    """Later graphs read the results at the addresses that they had the first time."""
    fixed = {n: values[n] for n in kept}
    operators(values)
    for n, tensor in fixed.items():
        memory.distinct(tensor).copy_(memory.distinct(values[n]))
    values |= fixed


def _empty_like(tensor: Tensor, origin: Origin = Origin.ARGUMENT) -> Tensor:
    """With the same strides. Views of an operator's result are known by their offsets, so it keeps its offset too."""
    offset = int(tensor.storage_offset()) if origin is Origin.OPERATOR else 0
    return tensor.new_empty(offset + memory.extent(tensor)).as_strided(tensor.shape, tensor.stride(), offset)
