"""Our kernels on a GPU, and how many a step takes."""

import copy

import pytest
import torch
import triton_cases
from helpers import mlp, units
from torch.testing import assert_close

import orchestrator as orc
from benchmarks.mixtures import Expert


@pytest.mark.parametrize(("width", "routed"), triton_cases.BAD_VALUES)
def test_bad_values_stay_in_their_member(width, routed):
    triton_cases.check_bad_values(width, routed, "cuda")


def test_the_counting_sort():
    triton_cases.check_sort("cuda")


def test_adam_in_bfloat16_is_the_fused_kernels():
    model = orc.Ensemble([mlp() for _ in range(3)]).to("cuda", torch.bfloat16)
    twin = copy.deepcopy(model).float()
    optimizers = orc.optimizer(model, torch.optim.AdamW, lr=0.05), torch.optim.AdamW(twin.parameters(), lr=0.05)
    for _ in range(3):
        model.zero_grad()
        model(torch.randn(5, 4).to("cuda", torch.bfloat16)).sum().backward()
        for ours, theirs in zip(model.parameters(), twin.parameters()):
            theirs.grad = ours.grad.float()
        for optimizer in optimizers:
            optimizer.step()
    assert_close(model.state_dict(), twin.state_dict(), check_dtype=False, rtol=0.02, atol=0.004)
    (span,) = next(iter(optimizers[0]._stepper.flat.values())).spans
    assert span.update._kernel == span.update._triton


def test_more_experts_than_torchs_grouped_product_takes():
    experts = orc.Routed([Expert(torch.randn(16, 8), torch.randn(8, 8)) for _ in range(1024)]).to(
        "cuda", torch.bfloat16
    )
    x, labels = torch.randn(16, 8).to("cuda", torch.bfloat16), torch.randint(1024, (16,), device="cuda")
    expected = torch.stack([experts[i](row) for i, row in zip(labels.tolist(), x)])
    assert_close(experts(x, labels), expected, rtol=0.05, atol=0.5)
    assert units(experts)[0].execution == "fused"


@pytest.mark.null_device
@pytest.mark.parametrize("name", ["tiny", "routed-normed", "points-optimizer"])
def test_the_count_of_kernels(name):
    from benchmarks import kernels

    make, most = kernels.STEPS[name]
    assert kernels.kernels(make()) <= most
