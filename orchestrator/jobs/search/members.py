"""A search's models: a trial's member, from its options, and the `Winner` that is left in the run folder.

The winner is the picked trials, each as it was trained on every fold.
"""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from orchestrator.base import trees
from orchestrator.compat.tensors import version
from orchestrator.containers.ensemble import Ensemble
from orchestrator.data.rows import Data, DatasetInfo, Rows
from orchestrator.errors import InputError
from orchestrator.jobs import build
from orchestrator.jobs.config import Config
from orchestrator.jobs.features import rescaled_features
from orchestrator.jobs.search.scoring import rescaled_output
from orchestrator.jobs.search.space import Options, configured
from orchestrator.jobs.search.state import Trial
from orchestrator.models.embedding import PiecewiseLinear
from orchestrator.tracking import hardware

_SURELY_FITS = 1024  # hidden units
_CHUNK = 4096  # rows that are embedded at a time
_COPIES = 4  # of the weights while training: themselves, their gradient and Adam's two moments


class Member(NamedTuple):
    """An embedding has no parameter, so trials with the same one share its work, and only their bodies are fused."""

    embedding: PiecewiseLinear | None
    body: nn.Module

    def whole(self) -> nn.Module:
        return self.body if self.embedding is None else nn.Sequential(self.embedding, *self.body.children())

    def reads(self, rows: Rows) -> Rows:
        """The rows as the body takes them."""
        if self.embedding is None or rows.tensors is None:
            return rows
        x, *others = rows.tensors
        return Rows(TensorDataset(torch.cat([self.embedding(part) for part in x.split(_CHUNK)]), *others))


def build_member(config: Config, options: Options, facts: DatasetInfo) -> Member:
    """With the first weights that `train` gives it. Of model=ensemble, a trial is one member."""
    own = configured(config, options)
    may_not_fit = max(own.model.hidden) > _SURELY_FITS  # checking takes longer than building a small member
    if own.built_in != "ensemble":
        return Member(None, build.model(own, facts, training=may_not_fit))
    (made,) = build.model(replace(own, model=replace(own.model, members=1)), facts, training=may_not_fit).children()
    first, *rest = made.children()
    return Member(first, nn.Sequential(*rest)) if isinstance(first, PiecewiseLinear) else Member(None, made)


def copied(values: dict[str, Any]) -> dict[str, Any]:
    """Training changes tensors in place, and a view of a pack's buffer would keep all of it alive."""
    return {name: v.detach().to("cpu", copy=True) if isinstance(v, Tensor) else v for name, v in values.items()}


def unsaved_state(model: nn.Module) -> dict[str, Any]:
    """Copies of the numbers and tensors that its state_dict leaves out, such as counters and some buffers."""
    found, saved = {}, model.state_dict()
    for path, module in model.named_modules():
        for name, value in (vars(module) | dict(module.named_buffers(recurse=False))).items():
            key = f"{path}.{name}".lstrip(".")
            if isinstance(value, int | float | Tensor) and name != "training" and key not in saved:
                found[key] = value
    return copied(found)


def load_unsaved_state(model: nn.Module, state: dict[str, Any], device: torch.device) -> None:
    for key, value in state.items():
        path, _, name = key.rpartition(".")
        module = model.get_submodule(path)
        if isinstance(value, Tensor):
            value = value.to(getattr(getattr(module, name, None), "device", device), copy=True)
        setattr(module, name, value)


def optimizer_arguments(config: Config, options: Options) -> tuple[Any, ...]:
    """The optimiser's class and keyword arguments."""
    return build.optimizer_factory(configured(config, options)).args


def measure(config: Config, options: Options, data: Data) -> tuple[int, int, list[str]]:
    """A trial's parameters, its bytes in training, and the state outside its state_dict that a forward changes.

    Raises whatever the options make the model or the optimiser raise.
    """
    parts = build_member(config, options, data.facts)
    if parts.embedding is not None and 16 * len(data.train) * parts.embedding.width > hardware.granted_memory():
        raise InputError("The embedded table would not fit in memory. Lower model.bins.")
    made = parts.whole()
    *inputs, target = data.train.take(torch.arange(min(len(data.train), config.train.batch_size)))
    saved: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided:
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    state_of = unsaved_state if "model" in config.targets else lambda _: {}
    before, versions = state_of(made), list(map(version, trees.tensors(inputs)))
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        output = made(*inputs)
    if list(map(version, trees.tensors(inputs))) != versions:
        raise InputError("The model edits its input in place, and trials share their batches. Let it work on a copy.")
    moved = [key for key, now in state_of(made).items() if key in before and not _equal(now, before[key])]
    if build.objective(config, data.facts).checked(output, len(target)).dim() == 3:
        raise InputError(
            "The model returned the outputs of an ensemble. A trial is one member: give that as the model."
        )
    kind, arguments = optimizer_arguments(config, options)
    step = inspect.signature(kind(made.parameters(), **arguments).step).parameters.get("closure")
    if step is not None and step.default is step.empty:
        raise InputError("This optimiser's step needs a closure, which a search does not give. Use another one.")
    batch = sum(tensor.nbytes for tensor in trees.tensors(inputs))
    weights = sum(parameter.nbytes for parameter in made.parameters())
    return sum(p.numel() for p in made.parameters()), _COPIES * weights + sum(saved.values()) + batch, moved


def _equal(one: Any, other: Any) -> bool:
    return torch.equal(torch.as_tensor(one).double(), torch.as_tensor(other).double())


def joined_facts(folds: Sequence[DatasetInfo]) -> DatasetInfo:
    """What the winner takes and gives. Each fold encodes a table its own way, so the encodings are put side by side."""
    first = folds[0]
    if first.table is None:
        return first
    features = [feature for fold in folds if fold.table for feature in fold.table["features"]]
    table = {name: value for name, value in first.table.items() if name != "knots"} | {"features": features}
    return replace(first, shape=[sum(fold.shape[0] for fold in folds)], table=table)


class Winner(nn.Module):
    """From B x ... to (folds * picks) x B x width, whose plain mixture is the prediction.

    `selected` has each picked trial's "options" and its number of "picks". `self.folds[k][n]` is the n-th of them, as
    it was trained on fold k. It is computed once, and its output is repeated for each pick.
    """

    picks: Tensor

    def __init__(self, config: Config, folds: Sequence[DatasetInfo], selected: Sequence[dict[str, Any]]) -> None:
        super().__init__()
        self.facts, self.loss = list(folds), build.objective(config, folds[0]).name
        self.side_by_side = folds[0].table is not None
        self._members = [[build_member(config, trial["options"], facts) for trial in selected] for facts in folds]
        self.folds = nn.ModuleList(Ensemble([member.whole() for member in own]) for own in self._members)
        picks = [n for n, trial in enumerate(selected) for _ in range(trial["picks"])]
        self.register_buffer("picks", torch.tensor(picks))

    def load_trials(self, trials: Sequence[Trial]) -> None:
        """The best weights of the selected trials, in their order."""
        for fold, own in enumerate(self._members):
            for member, trial in zip(own, trials):
                member.body.load_state_dict(trial.fits[fold].best_weights or {})

    def forward(self, x: Any, *others: Any) -> Tensor:
        inputs = x.split([facts.shape[0] for facts in self.facts], 1) if self.side_by_side else [x] * len(self.facts)
        outputs = []
        for ensemble, own, facts in zip(self.folds, inputs, self.facts):
            output = ensemble(rescaled_features(own, self.facts[0], facts), *others)
            output = output.unsqueeze(-1) if output.dim() == 2 else output
            outputs.append(rescaled_output(output, self.loss, facts, self.facts[0]).index_select(0, self.picks))
        return torch.cat(outputs)
