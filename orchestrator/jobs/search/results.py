"""The end of a search: the winner's weights, its one look at the test rows, and what result.json says of it."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from orchestrator.data.rows import Data
from orchestrator.jobs.runs.checkpoints import save_weights
from orchestrator.jobs.search.halving import Halving
from orchestrator.jobs.search.state import Trial
from orchestrator.jobs.search.winner import Winner
from orchestrator.jobs.training.batches import to_device
from orchestrator.jobs.training.evaluation import Evaluation


def conclude(
    halving: Halving, picked: Sequence[Trial], loss: float, path: Path, device: torch.device
) -> dict[str, Any]:
    """Write the model of the `picked` trials, whose validation loss is `loss`, and return its part of the result."""
    scorer, objective = halving.scorer, halving.scorer.objective
    counts = Counter(trial.number for trial in picked)
    trials = [halving.state.trials[number] for number in counts]
    selected = [{"trial": t.number, "options": t.options, "picks": counts[t.number]} for t in trials]
    model = Winner(halving.request.config, [fold.facts for fold in halving.folds], selected)
    model.load_trials([[fit.best_weights or {} for fit in trial.fits] for trial in trials])
    save_weights(path / "model.safetensors", model.state_dict())

    outputs = {trial.number: halving.output(trial) for trial in trials}
    validation = Evaluation(objective, torch.stack([outputs[trial.number] for trial in picked]), halving.target, None)
    best_validation = validation.of_member(0)
    noise, best_noise = validation.noise(), best_validation.noise()
    test = _test(model, halving, device)
    # The best trial is the first pick on each fold, so its test scores need no second pass.
    best_test = test and Evaluation(objective, test.output[:: len(picked)], test.target, None)
    best = {"trial": picked[0].number, "options": picked[0].options, "score": scorer.score(picked[0].loss)}
    best |= {
        "validation": best_validation.metrics(best_noise),
        "test": best_test.metrics(best_noise) if best_test else {},
    }
    return {
        "trials": dict(Counter(str(trial.status) for trial in halving.state.trials)),
        "score_name": scorer.name,
        "score": scorer.score(loss),
        "validation": validation.metrics(noise),
        "test": test.metrics(noise) if test else {},
        "best": best,
        "selected": selected,
        "noise_variance": noise,
        "set_aside": [],
        "curves": {},
        "plots": test.for_plots(noise, ()) if test else None,
    }


@torch.no_grad()
def _test(model: Winner, halving: Halving, device: torch.device) -> Evaluation | None:
    folds: Sequence[Data] = halving.folds if model.side_by_side else halving.folds[:1]
    size = 4 * halving.request.config.train.batch_size
    outputs, targets = [], []
    model.to(device).eval()
    for batches in zip(*(fold.test.batches(size) for fold in folds if fold.test is not None)):
        first, *others, target = batches[0]
        x = torch.cat([batch[0] for batch in batches], 1) if model.side_by_side else first
        outputs.append(model(*to_device([x, *others], device)).cpu())
        targets.append(target)
    return Evaluation(halving.scorer.objective, torch.cat(outputs, 1), torch.cat(targets), None) if outputs else None
