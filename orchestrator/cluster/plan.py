"""A machine and a plan for it, as plain data."""

from dataclasses import dataclass, field

from orchestrator.errors import spans

GB = 1 << 30
CUDA_CONTEXT = GB // 2  # of each process on a GPU


@dataclass(frozen=True)
class Gpu:
    memory: int
    speed: float = 1.0  # relative to the others
    name: str = "GPU"
    exclusive: bool = False  # it admits one process at a time
    taken: bool = False  # it is exclusive, and the caller is that process


@dataclass(frozen=True)
class Node:
    """The first node of a machine is the one that the caller runs on."""

    id: str
    cpus: int
    memory: int
    gpus: tuple[Gpu, ...] = ()


UNSEEN_GPU = Gpu(1024 * GB)  # on another node; members are assigned again once its worker has looked at it


@dataclass(frozen=True)
class Slot:
    """Where one actor runs."""

    node: str
    gpu: int | None = None
    fraction: float = 0.0  # of that GPU, and of its memory
    cpus: float = 0.0
    threads: int = 1
    core: int | None = None  # which of the granted cores it keeps to, if the workers fill them all
    speed: float = 1.0
    memory: int = 0  # bytes for members

    def __str__(self) -> str:
        if self.gpu is None:
            return f"CPU, {self.threads} thread{'s' * (self.threads > 1)}"
        return f"{self.fraction:.3g} of GPU {self.gpu}"


@dataclass(frozen=True, repr=False)
class Plan:
    placement: str
    device: str  # "cpu" or "cuda"
    reasons: tuple[str, ...] = ()
    coordinator: Slot | None = None
    workers: tuple[Slot, ...] = ()
    members: dict[str, tuple[tuple[int, ...], ...]] = field(default_factory=dict)  # container, worker: its members
    predicted_step_seconds: float | None = None
    transports: tuple[str, ...] = ()  # by worker: how a step's tensors get there

    def hosted(self, worker: int) -> str:
        shares = [f"{name or 'model'}[{spans(held[worker])}]" for name, held in self.members.items() if held[worker]]
        return ", ".join(shares)

    def __str__(self) -> str:
        count = len(self.workers)
        lines = [
            f"Plan: {self.placement} on {self.device}, "
            + (f"{count} worker{'s' * (count > 1)}" if count else "one process")
        ]
        several = len({slot.node for slot in self.workers}) > 1
        if self.coordinator is not None:
            lines.append(f"  coordinator  {self.coordinator}")
        for n, slot in enumerate(self.workers):
            node = f" on node {slot.node[:8]}" if several else ""
            transport = f", by {self.transports[n]}" if self.transports else ""
            lines.append(f"  worker {n:<5} {slot}{node}: {self.hosted(n) or 'whole tasks'}{transport}")
        return "\n".join([*lines, *(f"  - {reason}" for reason in self.reasons)])

    __repr__ = __str__
