"""docs/recipes.md runs, and each recipe gives what its trainer gives with the plain loop."""

import contextlib
import copy

import pytest
import torch
from helpers import same_state
from torch.testing import assert_close

import orchestrator as orc
from benchmarks import recipes as runs


@pytest.fixture(scope="module")
def recipes(tmp_path_factory):
    for package in ("lightning", "transformers", "accelerate"):
        pytest.importorskip(package)
    with contextlib.chdir(tmp_path_factory.mktemp("recipes")):
        return runs.page()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("train", [runs.under_lightning, runs.under_hugging_face])
def test_trainers(train, recipes, work):
    members, fast = recipes.ensemble().double(), []
    loop = runs.Loop(copy.deepcopy(list(members)))
    members.register_forward_hook(lambda module, *_: fast.append(module.stacks()[0].fast_path.active))
    data = torch.utils.data.TensorDataset(torch.randn(320, 16).double(), 50 * torch.randn(320, 1).double())
    same_state(train(recipes, members, data, True), train(recipes, loop, data, False))
    assert fast[-1]


@pytest.mark.slow
def test_sac(recipes):
    critics, actor = (
        orc.Ensemble([recipes.mlp(23, 64, 1) for _ in range(10)]).double(),
        recipes.mlp(17, 64, 12).double(),
    )
    loop, found = runs.Loop(copy.deepcopy(list(critics))), []
    for update in (runs.stock_sac(recipes, loop, copy.deepcopy(actor)), orc.capture(recipes.sac(critics, actor))):
        torch.manual_seed(1)
        found.append([update(*(torch.randn(8, width).double() for width in (17, 6, 1, 17))) for _ in range(10)])
    assert update.recorded
    assert_close(*found)
    same_state(critics, loop)
