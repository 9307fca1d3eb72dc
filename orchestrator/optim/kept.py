"""Following the entries and tensors of an optimiser's state that the user has kept.

A stock optimiser's are live for as long as anyone holds them. Ours are views of flat buffers, or are on workers, and a
look at each of them would cost as much as a step. So only those that something else refers to are watched.
"""

import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from torch import Tensor

from orchestrator.compat import heap
from orchestrator.compat.tensors import version, without_interception
from orchestrator.optim.flat import States
from orchestrator.optim.stepper import KIND, Stepper, state_tensors
from orchestrator.watch import guards, recording
from orchestrator.watch.intercept import Owner, Use, reporting_class

UNSHARED = 2  # references to what only one table holds: that table's, and the argument of getrefcount


def held(states: States, own: int) -> States:
    """The entries that have, or whose values have, more than our `own` references."""
    counts = list(map(sys.getrefcount, states.values()))
    return {
        parameter: entry
        for (parameter, entry), count in zip(states.items(), counts)
        if isinstance(entry, dict)
        and max([count, *map(sys.getrefcount, entry.values())]) > UNSHARED + (own if entry else 0)
    }


class KeptHere(Owner):
    """Those that are views of a Stepper's buffers."""

    def __init__(self) -> None:
        self._former = weakref.WeakValueDictionary[int, Tensor]()  # tensors that were in the state
        self._reporting = reporting_class(Tensor, self)
        self.watch({})

    def watch(self, entries: States, *tables: States) -> None:
        self.has_empty_entry = not all(entries.values())
        self._entries = guards.Watch(map(partial(guards.whole, ""), [*tables, *entries.values()]))
        self._tensors = [tensor for _, _, tensor in state_tensors(entries)]
        with without_interception():
            self._views = heap.views(self._tensors)  # an assignment to `.data` shows in nothing else
            self._then, self._versions = self._views(), list[int]()
        for count in (entry.get("step") for entry in entries.values()):
            if type(count) is Tensor and count.is_cuda:
                count.__class__ = self._reporting

    def before_use(self, use: Use) -> None:
        """Of a step count on a GPU. An edit through `.data` raises no version, and to look at every step is to wait."""
        self._versions = []

    def note_counts(self, stepper: Stepper) -> None:
        self._versions = list(map(version, stepper.counts))

    def may_have_changed(self, stepper: Stepper) -> bool:
        if self._entries.change() is not None:
            return True
        if not self._tensors:
            return False
        counts = stepper.counts
        with without_interception():
            if list(map(version, counts)) != self._versions or self._views() != self._then:
                return True
        return all(one.is_cpu for one in counts) and not stepper.has_even_history()

    @contextmanager
    def moving(self, states: States) -> Iterator[None]:
        """Around the making of a Stepper, so that whoever has kept a tensor still sees the state."""
        with recording.paused(), without_interception():
            before = state_tensors(states)
            places = {tensor.data_ptr(): (key, name) for key, name, tensor in before}
            before += [(*places[old.data_ptr()], old) for old in self._former.values() if old.data_ptr() in places]
        yield
        with recording.paused():
            for key, name, old in before:
                if old is not (new := states[key][name]) and KIND(old) == KIND(new):
                    old.data, self._former[id(old)] = new, old


class KeptAway(Owner):
    """Those whose true values have gone to workers. A use of one of their tensors calls `gather` first."""

    def __init__(self, entries: States, gather: Callable[[], None]) -> None:
        self._gather = gather
        self._sent = {parameter: guards.whole("", entry) for parameter, entry in entries.items()}
        self.edits = guards.Watch(self._sent.values())
        self._tensors = [tensor for _, _, tensor in state_tensors(entries) if type(tensor) is Tensor]
        reporting = reporting_class(Tensor, self)
        for tensor in self._tensors:
            tensor.__class__ = reporting

    def before_use(self, use: Use) -> None:
        self._gather()

    def merged(self, fetched: States) -> States:
        """What the workers had, in the user's own entries and tensors. What the user has put there since stays."""
        for tensor in self._tensors:
            tensor.__class__ = Tensor
        for parameter in self._sent.keys() & fetched.keys():
            entry, sent = self._sent[parameter].table, self._sent[parameter].then
            for name, value in fetched[parameter].items():
                if isinstance(sent.get(name), Tensor):
                    sent[name].data.copy_(value)
                elif entry.get(name) is sent.get(name):
                    entry[name] = value
            fetched[parameter] = entry
        return fetched
