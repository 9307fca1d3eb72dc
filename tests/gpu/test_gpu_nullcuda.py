"""The null device itself: it must be wrong where a GPU would be, and right elsewhere."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import ZOO, grads, score
from torch import nn
from torch.testing import assert_close

from orchestrator.base import trees

pytestmark = pytest.mark.null_device


@pytest.mark.parametrize("name", ZOO)
def test_layers_have_the_cpus_values(name):
    make, arguments = ZOO[name]
    member, batch, seen = make(), arguments(), []
    args, kwargs = batch if isinstance(batch[0], tuple) else (batch, {})
    for device in ("cpu", "cuda"):
        net = copy.deepcopy(member).to(device)
        own = trees.map_tensors(lambda tensor, device=device: tensor.detach().to(device), (args, kwargs))
        score(output := net(*own[0], **own[1])).backward()
        seen.append((output, grads(net), net.state_dict()))
    assert_close(*seen, check_device=False)


def attention(x):
    heads = x.view(1, 1, 8, 8)
    return F.scaled_dot_product_attention(heads, heads.sin(), heads.cos(), is_causal=True)


FUNCTIONS = {
    "mask": lambda x: x[x > 0],
    "unique": lambda x: x * len(x.round().unique()),
    "cholesky": lambda x: torch.linalg.cholesky(x @ x.T + torch.eye(8, device=x.device)),
    "histc": lambda x: x * x.detach().histc(8),
    "rms_norm": lambda x: F.rms_norm(x, [8], x[0]),
    "efficient attention": attention,
    "batch_norm": lambda x: F.batch_norm(x.view(4, 2, 2, 4), None, None, x[0, :2], x[1, :2], True),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_have_the_cpus_values(name):
    x, seen = torch.randn(8, 8), []
    for own in (x.clone().requires_grad_(), x.cuda().requires_grad_()):
        score(y := FUNCTIONS[name](own)).backward()
        seen.append((y, own.grad))
    assert_close(*seen, check_device=False, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("waits", [False, True])
def test_another_stream_is_late_unless_it_is_waited_for(waits):
    x, side = torch.zeros(3, device="cuda"), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        x.add_(1)
    if waits:
        torch.cuda.current_stream().wait_stream(side)
    assert x.tolist() == [waits] * 3


@pytest.mark.parametrize("pinned", [False, True])
def test_only_pinned_memory_is_read_after_the_call(pinned):
    source = torch.zeros(3, pin_memory=pinned)
    copied = source.to("cuda", non_blocking=True)
    source.fill_(1)
    assert copied.tolist() == [pinned] * 3


def test_a_graph_that_names_freed_memory_fails():
    x, graph = torch.zeros(1 << 24, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x.add_(1)
    del x
    torch.cuda.empty_cache()
    graph.replay()
    with pytest.raises(RuntimeError, match="illegal memory access"):
        torch.cuda.synchronize()


def test_batch_norm_in_eval_mode_only_reads():
    norm, x = nn.BatchNorm1d(3).cuda().eval().requires_grad_(False), torch.randn(4, 3, device="cuda")
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    expected = norm(x)
    with torch.cuda.graph(graph):
        side.wait_stream(torch.cuda.current_stream())
        one = norm(x)
        with torch.cuda.stream(side):
            other = norm(x)
        torch.cuda.current_stream().wait_stream(side)
    graph.replay()
    assert_close([one, other], [expected] * 2)  # and the `no_race` fixture finds none


def test_an_operator_without_values_fails_instead_of_giving_zeros(capfd):
    with pytest.raises(RuntimeError):
        torch._masked_scale(torch.ones(3, device="cuda"), torch.ones(3, dtype=torch.uint8, device="cuda"), 2).cpu()
    assert "_masked_scale" in capfd.readouterr().err
