"""The recipes of docs/recipes.md, each beside the same trainer with the plain loop and its stock ways."""

import contextlib
import copy
import io
import logging
import re
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

import orchestrator as orc
from benchmarks.timing import race

_PAGE = Path(__file__).parents[1] / "docs" / "recipes.md"


class Loop(nn.ModuleList):
    def forward(self, x: Tensor) -> Tensor:
        return torch.stack([member(x) for member in self])


def page() -> Any:
    """Run the page, and return what it defines."""
    names: dict[str, Any] = {"__name__": "recipes"}
    exec("\n".join(re.findall(r"```python\n(.*?)```", _PAGE.read_text(), re.DOTALL)), names)
    return SimpleNamespace(**names)


def under_lightning(recipes: Any, members: nn.Module, data: Any, recipe: bool) -> nn.Module:
    class Stock(recipes.Module):
        configure_gradient_clipping = recipes.lightning.LightningModule.configure_gradient_clipping

        def configure_optimizers(self) -> Any:
            return torch.optim.Adam(self.parameters(), lr=1e-3)

    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = recipes.lightning.Trainer(max_epochs=1, gradient_clip_val=1.0, enable_model_summary=False, **options)
    trainer.fit((recipes.Module if recipe else Stock)(members), torch.utils.data.DataLoader(data, batch_size=32))
    return members


def under_hugging_face(recipes: Any, members: nn.Module, data: Any, recipe: bool) -> nn.Module:
    arguments = copy.copy(recipes.arguments)
    arguments.disable_tqdm = True
    trainer = recipes.FusedTrainer if recipe else recipes.transformers.Trainer
    trainer(recipes.Model(members), args=arguments, train_dataset=data, data_collator=recipes.collate).train()
    return members


def stock_sac(recipes: Any, critics: nn.Module, actor: nn.Module) -> Callable[..., Any]:
    @torch.no_grad()
    def lerp_(target: nn.Module, source: nn.Module, weight: float) -> None:
        for p, q in zip(target.parameters(), source.parameters()):
            p.lerp_(q, weight)

    return recipes.sac(critics, actor, lambda net, kind, **options: kind(net.parameters(), **options), lerp_)


def _step_ms(train: Callable[..., Any], recipes: Any, members: nn.Module, recipe: bool) -> float:
    """The median time from one forward to the next, which leaves out the trainer's start and end."""
    stamps: list[float] = []
    members.register_forward_pre_hook(lambda *_: stamps.append(time.perf_counter()))
    train(recipes, members, torch.utils.data.TensorDataset(torch.randn(4800, 16), torch.randn(4800, 1)), recipe)
    return 1000 * statistics.median(b - a for a, b in pairwise(stamps))


def _trainers(recipes: Any) -> dict[str, Any]:
    found = {}
    for name, train in (("Lightning", under_lightning), ("Hugging Face", under_hugging_face)):
        contenders = {
            "loop": lambda: (Loop(recipes.ensemble()), False),
            "container alone": lambda: (recipes.ensemble(), False),
            "recipe": lambda: (recipes.ensemble(), True),
            "trainer's own": lambda: (Loop([nn.Linear(16, 1)]), False),
        }
        rounds = [{who: _step_ms(train, recipes, *make()) for who, make in contenders.items()} for _ in range(3)]
        ms = {who: statistics.median(one[who] for one in rounds) for who in contenders}
        found[name] = {f"{who} ms": value for who, value in ms.items()} | {"speed-up": ms["loop"] / ms["recipe"]}
    return found


def _sac(recipes: Any, rows: int) -> dict[str, float]:
    def nets(kind: Any) -> tuple[nn.Module, nn.Module]:
        return kind([recipes.mlp(23, 64, 1) for _ in range(10)]), recipes.mlp(17, 64, 12)

    batch = [torch.randn(rows, width) for width in (17, 6, 1, 17)]
    updates = {"loop": stock_sac(recipes, *nets(Loop)), "eager": recipes.sac(*nets(orc.Ensemble))}
    # What is left with one Linear for all the critics is the actor and the losses, which no container touches.
    updates["one layer"] = stock_sac(recipes, Loop([nn.Linear(23, 1)]), recipes.mlp(17, 64, 12))
    updates["recorded"] = orc.capture(recipes.sac(*nets(orc.Ensemble)), require=True)
    updates["compiled"] = orc.capture(recipes.sac(*nets(orc.Ensemble)), require=True, compile=True)
    for update in [*updates.values()] * 6:
        update(*batch)
    seconds = race({who: lambda update=update: update(*batch) for who, update in updates.items()}, [1, 2])
    loop = seconds.pop("loop")
    return {"loop ms": 1000 * loop} | {who: loop / own for who, own in seconds.items()}


def _stock_ways(recipes: Any) -> dict[str, float]:
    """A step with one stock way in it, over the step with none."""

    def stepping(way: str) -> Callable[[], None]:
        model, x = recipes.ensemble(), torch.randn(32, 16)
        optimizer, average = orc.optimizer(model, torch.optim.Adam), copy.deepcopy(model)

        def step() -> None:
            (model if way == "model.zero_grad" else optimizer).zero_grad()
            model(x).square().mean().backward()
            if way == "stock clipping":
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            elif way == "orc.clip_grad_norm_":
                orc.clip_grad_norm_(model, 1.0)
            optimizer.step()
            if way == "average by hand":
                for p, q in zip(average.parameters(), model.parameters()):
                    p.data.lerp_(q.data, 0.01)
            elif way == "orc.lerp_":
                orc.lerp_(average, model, 0.01)

        return step

    ways = ("plain", "model.zero_grad", "stock clipping", "orc.clip_grad_norm_", "average by hand", "orc.lerp_")
    seconds = race({way: stepping(way) for way in ways}, [1])
    return {way: seconds[way] / seconds["plain"] for way in ways[1:]}


def run() -> dict[str, Any]:
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), warnings.catch_warnings(action="ignore"):
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            recipes = page()
            torch.set_num_threads(1)
            found = _trainers(recipes)
        found |= {f"SAC, B {rows}": _sac(recipes, rows) for rows in (64, 256)}
        return found | {"a step with": _stock_ways(recipes)}
