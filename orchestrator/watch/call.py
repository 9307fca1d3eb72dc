"""One watched call: what some Python read, what it did, and taking that back.

Every shortcut in this package lets one run of the user's Python stand for many: for the other members of a group, for
later calls, or for a call in another process. Comparing results cannot show that to be safe. A member that appends a
penalty to a list returns the right tensor, and one that reads a flag is right until the flag changes. Nor can reading
the code, as nobody can tell from its text what a name will hold.

So the Python is run once, under the observer. That gives *guards* on all that it read, and its *effects*: whatever is
not as it was afterwards. With no effect, and while the guards hold, another run would do the same.

The call is a trial, and leaves no trace. The ledger and the guards put back what it has changed, and it is stopped
before anything that they could not put back, such as a print or a step of an iterator. So a caller may watch any member
at any time, and still run the loop afterwards in its own order, with each effect happening once.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from torch import Tensor

from orchestrator.compat.tensors import hook_tables, without_interception
from orchestrator.errors import OrchestratorError
from orchestrator.watch import recording, trust
from orchestrator.watch.guards import Change, TensorFacts, Watch, first_change, tensor_facts, whole
from orchestrator.watch.ledger import Edits
from orchestrator.watch.observer import Observer
from orchestrator.watch.patches import turn_to_watch
from orchestrator.watch.recording import Phase

_LONGEST_WAIT = 60.0  # seconds, for another thread's watched call to end


class Refusal(BaseException):
    """Ends a call that was to stand for many. It is no Exception, so that the call's own `except` cannot swallow it."""

    def __init__(self, reason: str, with_place: bool = True) -> None:
        """`reason` is worded to follow 'it'."""
        self.reason = trust.with_place(reason) if with_place else reason
        self.callee = trust.callee() if with_place else None
        super().__init__(self.reason)


class Leaf(NamedTuple):
    """A tensor apart from its values, as it was."""

    facts: TensorFacts
    data: Tensor
    grad: Tensor | None
    hooks: Watch

    def restore(self) -> bool:
        """False if it had not changed."""
        tensor = self.facts.tensor
        with without_interception():
            if self.facts.change() is None and tensor.grad is self.grad:
                return False
            tensor.data, tensor.grad, tensor.requires_grad = self.data, self.grad, self.facts.requires_grad
            for table in hook_tables(tensor):
                table.clear()
        self.hooks.restore()
        return True


class Run(Observer):
    """What a watched call has shown. Its reasons are worded to follow 'it', and name the user's line."""

    def __init__(self, edits: Edits, others: Collection[int], stops: bool) -> None:
        super().__init__(edits, self._follow)
        self.edits, self._stops, self.state.others = edits, stops, others
        self.result: Any = None
        self.error: Exception | None = None  # what it raised
        self.refusal: Refusal | None = None  # of what it was about to do
        self.chance: str | None = None  # how it draws from Python's or NumPy's global generator, or reads a clock
        self.change: Change | None = None  # the first piece of Python state that it left changed
        self.guards = Watch(())
        self.kept = self.python_kept = False  # set these to let all of it stand, or only its changes to Python state
        self.writers: list[str] = []  # the lines that may have changed something
        self._changed_by: dict[str, str] = {}
        self.leaves: list[Leaf] = []

    @property
    def effect(self) -> str | None:
        """What it did outside itself, apart from editing tensors."""
        if self.refusal is not None:
            return self.refusal.reason
        if self.change is None:
            return None
        what, line = self.change.what, self._changed_by.get(self.change.what, "".join(self.writers[-1:]))
        return f"changes {what.partition(' (')[0] + line if line else what}"

    def outcome(self) -> Any:
        """What the call returned, or raised."""
        if self.error is not None:
            raise self.error
        return self.result

    def refuse(self, reason: str, by_chance: bool = False) -> None:
        refusal = Refusal(reason.replace("the step", "the call"))
        if by_chance:
            self.chance = self.chance or refusal.reason
            return
        self.refusal = self.refusal or refusal
        if self._stops:
            raise refusal

    def before_write(self, place: str) -> None:
        if self.writers and (change := self.state.change()) is not None:
            self._changed_by.setdefault(change.what, self.writers[-1])
        self.writers.append(place)

    @recording.paused()
    def _follow(self, tensor: Tensor) -> None:
        hooks = Watch(whole("", table) for table in hook_tables(tensor))
        self.leaves.append(Leaf(tensor_facts("", tensor), tensor.data, tensor.grad, hooks))

    def finish(self) -> None:
        for watched in self.state.objects.values():  # it must leave each attribute as it found it
            watched.reads = watched.stores | watched.reads
        self.change, self.guards = first_change(self.state.entries()), Watch(self.state.entries(facts=False))

    def undo(self) -> None:
        if self.kept:
            return
        # With no line that could have changed anything, a change is another thread's.
        if self.writers and not self.python_kept:
            self.guards.restore()
        self.leaves[:] = [leaf for leaf in self.leaves if leaf.restore()]
        with without_interception():
            self.edits.ledger.undo()


@contextmanager
def watched(
    function: Callable[[], Any],
    roots: Mapping[str, Any],
    others: Collection[int] = (),
    edits: Edits | None = None,
    stops: bool = True,
) -> Iterator[Run]:
    """Call `function`, and undo that when the block ends.

    Args:
        roots: by name, all that the function can get hold of other than through its globals and its closure. Under
            "stand-ins" are modules that will be lent other tensors during the call, and under "made" objects
            that exist only for it.
        others: the ids of the members, layers and tensors for which the function is given a stand-in.
        edits: what sees its operators, if not a plain `Edits`.
        stops: False to let it go on with what cannot be followed or undone.
    """
    with ExitStack() as stack:
        if not stack.enter_context(turn_to_watch(_LONGEST_WAIT)):
            raise OrchestratorError(
                f"Another thread has been recording a step for {_LONGEST_WAIT:g} s, and a first call has to wait for "
                "that. Call the model once before starting the threads."
            )
        stack.enter_context(recording.paused())
        run = stack.enter_context(Run(edits or Edits(), others, stops))
        run.state.stand_ins = set(map(id, roots.get("stand-ins", ())))
        run.state.ignore(roots.get("made", ()))
        stack.callback(run.undo)
        try:
            with run.watching(roots, Phase.RECORDED if edits is None else Phase.UNSEEN):
                run.result = trust.call_under_observer(function)
        except Refusal as refusal:
            run.refusal = run.refusal or refusal.with_traceback(None)
        except Exception as error:
            run.error = error
        finally:
            run.finish()
        yield run
