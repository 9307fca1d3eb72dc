"""Workers that hold no members and run whole tasks, one at a time: the runs of a sweep, or the packs of a search.

A task is a named Ray call, so that the dashboard shows it, and runs on its actor's main thread, where scripts install
their signal handlers. That thread can answer nothing else meanwhile. So all that a task says comes over a channel,
which also shows at once that a worker has died. In the driver each worker has a thread, which replaces it if it does.
"""

import pickle
import queue
import threading
import time
from collections.abc import Callable, Hashable
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

from orchestrator.cluster.actor_group import ActorGroup
from orchestrator.cluster.actors import Done, answer, require_own_node, silent_nodes
from orchestrator.cluster.client import SETUP_SECONDS
from orchestrator.cluster.inventory import own_node
from orchestrator.cluster.protocol import Failure
from orchestrator.errors import ActorLost
from orchestrator.fallbacks import first_line
from orchestrator.transport import control
from orchestrator.transport.packing import pack

_POLL_SECONDS = 0.2
_END_SECONDS = 2.0


class _Job(NamedTuple):
    key: Hashable
    label: str
    arguments: bytes


class Pool:
    """Runs `task(device, emit, *arguments)` on whichever worker is idle. Tensors arrive on the CPU, both ways.

    A task that neither ends nor emits anything for `timeout` seconds loses its worker.
    """

    def __init__(
        self, actors: ActorGroup, task: Callable[..., Any], timeout: float, say: Callable[[str], None]
    ) -> None:
        self.plan, self._actors, self._task, self._timeout, self._say = actors.plan, actors, pack(task), timeout, say
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._messages: queue.SimpleQueue[tuple[Hashable, Any]] = queue.SimpleQueue()
        self._closed, self._cause = threading.Event(), ""
        self._threads = [threading.Thread(target=self._tend, args=(role,), daemon=True) for role in actors.found]
        for thread in self._threads:
            thread.start()

    def submit(self, key: Hashable, label: str, *arguments: Any) -> None:
        self._jobs.put(_Job(key, label, pack(arguments)))

    def receive(self) -> list[tuple[Any, Any]]:
        """The next message with its task's key, in a list that is empty if none comes soon.

        A task's last message is `Done`, or the `ActorLost` that has ended it. What a task has raised is raised here.
        """
        try:
            key, message = self._messages.get(timeout=_POLL_SECONDS)
        except queue.Empty:
            require_own_node()
            if not any(thread.is_alive() for thread in self._threads):
                raise ActorLost(f"Every worker is lost. {self._cause}") from None
            return []
        if isinstance(message, Failure):
            raise message.as_error("A worker")
        return [(key, message)]

    def close(self) -> None:
        self._closed.set()
        self._actors.close()
        for _ in self._threads:
            self._jobs.put(None)
        deadline = time.monotonic() + _END_SECONDS
        for thread in self._threads:  # a call to Ray after its end would start another
            thread.join(max(0.0, deadline - time.monotonic()))

    def _tend(self, role: str) -> None:
        try:
            while (lost := self._serve(role)) is not None:
                job, how = lost
                node = self._actors.found[role].node
                if node != own_node() and silent_nodes({node}):
                    self._jobs.put(job)  # it is not this task's fault
                    raise ActorLost(f"Node {node[:8]} is lost.")
                self._messages.put((job.key, ActorLost(f"{role} {how}.")))
                self._actors.replace(role)
        except Exception as error:
            self._cause = first_line(error)
            if not self._closed.is_set():
                self._say(f"{self._cause} Going on without {role}.")

    def _serve(self, role: str) -> tuple[_Job, str] | None:
        """Until the pool closes, or the worker is lost. Then returns the job that it had, and how it was lost."""
        require_own_node()
        actor = self._actors.handles[role]
        address, _ = answer(actor.listen.remote(own_node()), SETUP_SECONDS, role)
        actor.attend.remote(self._task)
        with closing(control.connect(address, self._timeout)) as channel:
            for job in iter(self._jobs.get, None):
                require_own_node()
                actor.run.options(name=job.label).remote(job.arguments)
                try:
                    for message in map(pickle.loads, iter(partial(channel.receive, self._timeout), None)):
                        self._messages.put((job.key, message))
                        if isinstance(message, Done | Failure):
                            break
                except TimeoutError:
                    return job, f"did not answer within placement.timeout ({self._timeout:g} s)"
                except control.Closed:
                    return None if self._closed.is_set() else (job, "died")
        return None
