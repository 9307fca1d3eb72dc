"""A container among the rest of PyTorch."""

import copy
import io
import pickle
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from helpers import TIGHT, Headed, convnet, grads, looped, mlp, rand, same_state, score, train_both, units
from step_cases import (
    STEPS,
    ZEROS,
    run_steps,
)
from torch import nn
from torch.testing import assert_close

import orchestrator as orc


def batch():
    return (rand(5, 4),)


@pytest.fixture
def pair(kernel):
    """A fused model with enough plain steps behind it to be parked, and its twin."""
    model = Headed(orc.Ensemble([mlp() for _ in range(20)], merge="mean", execution="fused"))
    twin = looped(model)
    for optimizer in train_both(model, twin, batch, look=False, compare=False):
        optimizer.zero_grad()
    assert model.members.stacks()[0].fast_path.active
    return model, twin


def through_torch_save(model):
    buffer = io.BytesIO()
    torch.save(model, buffer)
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), through_torch_save])
def test_a_copy_trains_by_itself(pair, clone):
    model, twin = pair
    train_both(clone(model), looped(twin), batch)
    same_state(model, twin)


def test_one_pickled_member_does_not_carry_the_stack(pair):
    assert len(pickle.dumps(pair[0].members[0])) < 1.1 * len(pickle.dumps(pair[1].members[0]))


def test_changing_dtype_restacks(pair):
    train_both(*(net.float().double() for net in pair), batch)


@pytest.mark.parametrize("assign", [False, True])
def test_checkpoints_go_both_ways_with_the_plain_model(pair, assign, tmp_path):
    model, twin = pair
    plain = Headed(nn.ModuleList(mlp() for _ in range(20)))
    for net in pair:
        net.load_state_dict(copy.deepcopy(plain.state_dict()), assign=assign)
    train_both(model, twin, batch)
    safetensors.torch.save_file(model.state_dict(), tmp_path / "m")
    plain.load_state_dict(safetensors.torch.load_file(tmp_path / "m"))
    same_state(plain, twin)


def test_list_operations_regroup_and_keep_the_options(pair):
    model, twin = pair
    part = model.members[:2]
    assert (type(part), part.merge, part.execution) == (orc.Ensemble, "mean", "fused")
    x = rand(5, 4)
    assert_close(part(x), twin.members[:2](x), **TIGHT)
    extra = [mlp(), mlp()]
    for net in pair:
        net.members.append(copy.deepcopy(extra[0]))
        net.members.insert(1, copy.deepcopy(extra[1]))
        del net.members[4]
    train_both(model, twin, batch)
    assert units(model.members)[0].members == tuple(range(21))


def test_a_stack_made_in_inference_mode_trains_later():
    model = orc.Ensemble([convnet() for _ in range(3)], execution="fused").eval()
    twin = looped(model)
    with torch.inference_mode():
        model(rand(2, 2, 6, 6))
    train_both(model.train(), twin.train(), lambda: (rand(4, 2, 6, 6),))


def gradient_penalty(net, x):
    x = x.clone().requires_grad_()
    y = net(x)
    (score(torch.autograd.grad(score(y), x, create_graph=True)) + score(y)).backward()


@pytest.mark.parametrize("zero", ZEROS)
@pytest.mark.parametrize("step", [*STEPS, gradient_penalty])
def test_ways_of_writing_a_step(pair, step, zero):
    run_steps(*pair, step, zero)


def test_a_gradient_kept_from_an_earlier_step_is_not_overwritten(pair):
    model, _ = pair
    for keep in (lambda grad: grad, torch.Tensor.detach, torch.Tensor.flatten):
        score(model(*batch())).backward()
        kept = keep(model.members[3][0].weight.grad)
        value = kept.clone()
        model.zero_grad()
        score(model(*batch())).backward()
        model.zero_grad()
        assert torch.equal(kept, value)


def test_autograd_grad_is_the_loops(pair):
    x = rand(5, 4)
    assert_close(*(torch.autograd.grad(score(net(x)), list(net.parameters())) for net in pair), **TIGHT)
    assert all(p.grad is None for p in pair[0].parameters())


def test_a_loop_that_always_uses_autograd_grad_is_never_refused():
    def step(net, x):
        for p, grad in zip(net.parameters(), torch.autograd.grad(score(net(x)), list(net.parameters()))):
            p.grad = grad

    model = orc.Ensemble([mlp() for _ in range(20)])
    run_steps(model, looped(model), step, ZEROS[0], always=True)


def test_a_step_between_forward_and_backward_raises_as_in_the_loop(pair):
    y = pair[0].members(*batch())
    with torch.no_grad():
        pair[0].members[5][2].weight.add_(1)
    with pytest.raises(orc.OrchestratorError, match="modified in place"):
        y.sum().backward()


def test_functional_transforms_see_the_loop(pair):
    x = rand(5, 4)
    found = [
        torch.func.grad(lambda p, net=net: score(torch.func.functional_call(net, p, x)))(dict(net.named_parameters()))
        for net in pair
    ]
    assert_close(*found, **TIGHT)


def test_nested_containers():
    model = orc.Ensemble([orc.Ensemble([mlp(), mlp()], merge="sum") for _ in range(2)])
    train_both(model, looped(model), batch)
    assert units(model[0])[0].execution == "fused"


def test_torch_compile_around_it(pair):
    model, twin = pair
    model.compile(backend="aot_eager")
    train_both(model, twin, batch)
    assert units(model.members)[0].execution == "fused"


DDP = """
import sys, torch, orchestrator as orc
from helpers import *
rank = int(sys.argv[1])
torch.distributed.init_process_group("gloo", "file://" + sys.argv[2], rank=rank, world_size=2)
torch.manual_seed(0)
model = Headed(orc.Ensemble([mlp() for _ in range(20)], merge="mean", execution="fused"))
twin, parallel = looped(model), torch.nn.parallel.DistributedDataParallel(model)
ours, theirs = orc.optimizer(parallel, torch.optim.Adam), torch.optim.Adam(twin.parameters())
for _ in range(6):
    x = rand(2, 5, 4)
    for net, optimizer, rows in ((parallel, ours, x[rank]), (twin, theirs, x)):
        optimizer.zero_grad()
        net(rows).square().mean().backward()
        optimizer.step()
same_state(model, twin)
torch.distributed.destroy_process_group()
"""


def test_ddp_reduces_the_members_gradients(tmp_path, child_env):
    env = child_env | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    ranks = [subprocess.Popen([sys.executable, "-c", DDP, str(n), str(tmp_path / "store")], env=env) for n in (0, 1)]
    assert [rank.wait(120) for rank in ranks] == [0, 0]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: orc.Ensemble([mlp()], merge="concat"), "Did you mean 'cat'"),
        (lambda: orc.Ensemble([mlp()], execution="fast"), "auto, loop, fused"),
        (lambda: orc.Ensemble([mlp(), len]), "Member 1"),
        (lambda: orc.Ensemble(mlp()), "list of modules"),
        (lambda: orc.Ensemble([])(rand(1)), "no members"),
        (lambda: orc.Split([mlp(), mlp()])(rand(3, 5, 4)), r"2 members.*\(3, 5, 4\)"),
        (lambda: orc.Ensemble([mlp(), mlp(4, 2)])(rand(5, 4)), r"member 1 gave \(5, 2\)"),
    ],
)
def test_bad_input_names_the_cause(make, message):
    with pytest.raises(orc.OrchestratorError, match=message):
        make()


def overflow(net, x):
    """What a step that GradScaler skips leaves behind."""
    (score(net(x)) * torch.inf).backward()
    orc.clip_grad_norm_(net, 1.0)
    net.zero_grad()
    score(net(x)).backward()
    orc.clip_grad_norm_(net, 1.0)


def freeze_after_forward(net, x):
    loss = score(net(x))
    net.members[0].requires_grad_(False)
    loss.backward()
    net.members[0].requires_grad_(True)


@pytest.mark.parametrize("step", [overflow, freeze_after_forward])
def test_rare_steps(pair, step):
    run_steps(*pair, step, ZEROS[0])


def test_a_gradient_that_arrives_without_python_wakes_the_stack(pair):
    views = {net: net.members[1][0].weight[:2] for net in pair}
    optimizers = orc.optimizer(pair[0], torch.optim.SGD), torch.optim.SGD(pair[1].parameters())
    for n in range(20):
        x = rand(5, 4)
        assert n != 19 or pair[0].members.stacks()[0].fast_path.active
        for net, optimizer in zip(pair, optimizers):
            optimizer.zero_grad()
            (score(net(x)) + (views[net].sum() if n == 19 else 0)).backward()
            optimizer.step()
    same_state(*pair)


def test_regrouping_does_not_hide_a_request_for_missing_edges(pair):
    (x,) = batch()
    for net in pair:
        loss = score(net(x))
        with torch.no_grad():
            net.eval()(x)
        loss.backward(inputs=list(net.members[1].parameters()))
    assert_close(*map(grads, pair), **TIGHT)


@pytest.mark.skipif(not hasattr(torch.UntypedStorage, "_swap_data_ptr_"), reason="this torch cannot move a storage")
def test_tensors_taken_before_the_first_call_stay_live():
    model = orc.Ensemble([mlp(), mlp()])
    twin, live = looped(model), model.state_dict()
    train_both(model, twin, batch)
    assert_close(live, twin.state_dict(), **TIGHT)


@pytest.mark.parametrize("kind", [orc.Ensemble, orc.Routed])
@pytest.mark.parametrize("last", [nn.Tanh, nn.Softsign])
def test_many_gradients_at_once(kind, last, kernel):
    def jacobians(net, x, *labels):
        y = net(x, *labels)
        seeds = torch.eye(y.numel(), dtype=y.dtype).view(-1, *y.shape)
        return torch.autograd.grad(y, [x, *net.parameters()], seeds, is_grads_batched=True)

    model = kind([nn.Sequential(mlp(), last()) for _ in range(4)], execution="fused")
    args = (rand(8, 4, grad=True), torch.arange(8) % 4)[: 1 + (kind is orc.Routed)]
    assert_close(jacobians(model, *args), jacobians(looped(model), *args), **TIGHT)
