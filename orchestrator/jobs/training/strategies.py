"""What differs between kinds of model: which parts learn by themselves, and how each part is judged."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from orchestrator.containers.ensemble import Ensemble
from orchestrator.containers.routed import Routed
from orchestrator.data.rows import DatasetInfo
from orchestrator.jobs.training.evaluation import Evaluation

PerPart = list[float | None]  # None for a part that had no row
Measure = Callable[[Evaluation], list[float]]  # Evaluation.losses or Evaluation.scores


def own_losses(model: nn.Module) -> bool:
    """Is the model an ensemble with no shared layer?"""
    return isinstance(model, Ensemble) and (model.merge, model.merge_dim) == ("stack", 0)


class Strategy(ABC):
    """`parts` stop early, diverge and are clipped each by itself."""

    parts: list[nn.Module]
    separate = True  # are the parts the model's members?
    has_members = False  # does the output have a member on each entry of axis 0, to be reported by itself?

    def __init__(self, model: nn.Module, facts: DatasetInfo) -> None:
        self.parts = list(model.children()) if self.separate else [model]
        self._labels = facts.labels

    @property
    def labelled(self) -> bool:
        """Is a batch's second input its labels?"""
        return self._labels is not None

    @abstractmethod
    def name(self, part: int) -> str: ...

    @abstractmethod
    def by_part(self, judged: Evaluation, measure: Measure) -> PerPart: ...

    @abstractmethod
    def training_losses(self, epoch_losses: Tensor, judge_some_rows: Callable[[], Evaluation]) -> PerPart:
        """Each part's loss in training, from the mean of the steps' losses or from a sample of the rows."""

    def left_out(self, diverged: Sequence[int]) -> list[int]:
        """The entries of the output's member axis that losses and predictions leave out."""
        return []

    def validation_key(self, part: int) -> str:
        return f"validation_loss/{self.name(part)}"

    def label_states(self, states: list[dict[str, Any]]) -> list[dict[str, Any]] | None:
        """How each label's member ended, if the labels have members of their own."""
        return None


class WholeModel(Strategy):
    """A model with shared layers, which stops or diverges as one."""

    separate = False

    def name(self, part: int) -> str:
        return "the model"

    def by_part(self, judged: Evaluation, measure: Measure) -> PerPart:
        return [sum(measure(judged))]

    def training_losses(self, epoch_losses: Tensor, judge_some_rows: Callable[[], Evaluation]) -> PerPart:
        return [epoch_losses.sum().item()]

    def validation_key(self, part: int) -> str:
        return "validation/loss"


class PerMemberStrategy(Strategy):
    """A bare Ensemble: every member sees every row, and has its own loss."""

    has_members = True

    def name(self, part: int) -> str:
        return f"member {part}"

    def by_part(self, judged: Evaluation, measure: Measure) -> PerPart:
        return list(measure(judged))

    def training_losses(self, epoch_losses: Tensor, judge_some_rows: Callable[[], Evaluation]) -> PerPart:
        return epoch_losses.tolist()

    def left_out(self, diverged: Sequence[int]) -> list[int]:
        return list(diverged)


class PerLabel(Strategy):
    """A bare Routed: each member is judged on the rows with its label."""

    @property
    def labelled(self) -> bool:
        return True

    def name(self, part: int) -> str:
        return f"label {self._labels[part]}" if self._labels else f"member {part}"

    def by_part(self, judged: Evaluation, measure: Measure) -> PerPart:
        if judged.labels is None:  # rows with several labels cannot be told apart
            return [sum(measure(judged))] * len(self.parts)
        return [measure(own)[0] if (own := judged.of_label(n)) else None for n in range(len(self.parts))]

    def training_losses(self, epoch_losses: Tensor, judge_some_rows: Callable[[], Evaluation]) -> PerPart:
        return self.by_part(judge_some_rows(), Evaluation.losses)  # a step's loss mixes the labels

    def label_states(self, states: list[dict[str, Any]]) -> list[dict[str, Any]] | None:
        return states


def strategy_for(model: nn.Module, facts: DatasetInfo) -> Strategy:
    if own_losses(model):
        return PerMemberStrategy(model, facts)
    return PerLabel(model, facts) if isinstance(model, Routed) else WholeModel(model, facts)
