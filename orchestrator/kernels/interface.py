"""What a kernel is. To add one, write a file with a subclass and list it in choice.py."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from orchestrator.kernels.blocks import Blocks
from orchestrator.kernels.mask import GradMask
from orchestrator.members.call import Call
from orchestrator.members.chain import Chain
from orchestrator.members.signature import ModuleSignature
from orchestrator.members.stand_in import Rates, StandIn
from orchestrator.storage.stack import Stack


@dataclass
class KernelContext:
    """What the kernels of one group share."""

    template: ModuleSignature
    stand_in: StandIn  # for the template, whose Python stands for all
    stack: Stack
    rates: dict[int, Rates]  # for the dropout layers whose rate differs between members
    second_order_calls: int = 0  # how many more forwards are expected to be differentiated twice
    own_memory: bool = False  # do the members edit a shared layer's output in place? See OperatorRules.


@dataclass(slots=True)
class Layout:
    """Which part of the input goes to which row of the stack.

    Without `starts`, axis 0 has `size` equal blocks, and block n goes to `index[n]` (or to n, if there is no index).
    With `starts`, axis 0 has single rows, and member m gets those from `starts[m]` up to `starts[m + 1]`.
    """

    size: int
    index: Tensor | None = None
    starts: Tensor | None = None
    most: int = 0  # with `starts`: a bound on one member's rows
    spare: bool = False  # with `starts`: may there be rows after the last member's?
    blocks: Blocks | None = None  # if the blocks have padding
    active: Tensor | None = None  # a bool for each member. A backward may give the others zeros.
    joined: bool = False  # has an operator been given the members' weights side by side, as a copy?


Compute = Callable[[Call, Layout, GradMask], Any]


class Kernel(ABC):
    """One way to compute a group."""

    description: str  # as orc.explain shows it

    @classmethod
    @abstractmethod
    def build(cls, members: KernelContext, chain: Chain | None) -> Self | None:
        """The kernel, or None if it can never serve these members. `chain` is their forward, if that is one."""

    @abstractmethod
    def suits(self, call: Call, layout: Layout) -> bool:
        """Can it serve this call, and better than the kernels after it?"""

    @abstractmethod
    def __call__(self, call: Call, layout: Layout, mask: GradMask) -> Any:
        """The outputs, laid out like the input, and differentiable with respect to `mask.handle`.

        A chain's only argument is blocks x rows x features, or with `starts` rows x features.
        """
