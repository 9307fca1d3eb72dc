"""What people do in and around a step. Each gives the eager result, and is either replayed or told why not."""

import argparse
import copy
import gc
import os
import subprocess
import sys
import threading
import types
import venv
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import as_eager, mlp, rand, score
from racing import training_step
from torch import nn, optim
from torch.nn.attention import SDPBackend, sdpa_kernel

import orchestrator as orc


def training(capture, model, extra=lambda: 0):
    optimizer = orc.optimizer(model, optim.Adam, lr=0.01)

    @capture
    def step(x):
        optimizer.zero_grad()
        (score(model(x)) + extra()).backward()
        optimizer.step()

    return step


READS = {
    "an average": lambda model, average: average.update_parameters(model),
    "a norm of the weights": lambda model, _: [p.norm() for p in model.parameters()],
    "a norm of the gradients": lambda model, _: [p.grad.norm() for p in model.parameters()],
}


@pytest.mark.parametrize("name", READS)
def test_weights_may_be_read_between_steps(name):
    def scenario(capture):
        model, seen = orc.Ensemble([mlp() for _ in range(3)]), []
        step, average = training(capture, model), optim.swa_utils.AveragedModel(model)
        for n in range(20):
            step(rand(5, 4))
            assert n < 5 or getattr(step, "recorded", True), step.reason
            seen.append(READS[name](model, average))
        return seen, average.state_dict(), model.state_dict()

    as_eager(scenario)


class Penalised(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        self.penalty, self.stats = y.square().mean(), {"mean": y.detach().mean(), "rows": len(y)}
        return y


@pytest.mark.parametrize("container", [False, True])
def test_a_loss_that_a_layer_keeps_on_itself_is_there_after_each_replay(container):
    def scenario(capture):
        layers, seen = [Penalised(4, 2).double() for _ in range(2)], []
        model = orc.Ensemble(layers) if container else layers[0]
        step = training(capture, model, lambda: layers[0].penalty)
        for _ in range(10):
            step(rand(5, 4))
            seen.append((layers[0].penalty.detach(), layers[0].stats))
        return seen, model.state_dict()

    assert as_eager(scenario).recorded


def test_a_flag_that_the_step_sets_is_set_again_after_an_evaluation():
    def scenario(capture):
        model, seen = nn.Sequential(mlp(), nn.Dropout(0.5)), []
        step = capture(torch.no_grad()(lambda x: model.train()(x)))
        for n in range(24):
            seen.append((step(rand(5, 4)), model.training))
            model.train(n < 8)
        return seen

    assert as_eager(scenario).recorded


@pytest.mark.parametrize("one_hot", [F.one_hot, torch.inference_mode()(F.one_hot)])
def test_one_hot_is_replayed_and_still_checks_its_labels(one_hot):
    step = orc.capture(lambda labels: one_hot(labels, num_classes=4) * 2, require=True)
    for _ in range(6):
        labels = torch.randint(4, (9,))
        assert torch.equal(step(labels), 2 * F.one_hot(labels, 4))
    assert step.recorded
    with pytest.raises(RuntimeError, match="smaller than num_classes"):
        step(torch.full((9,), 4))


def test_a_setting_that_has_ended_its_warm_up_is_recorded_soon():
    args, replays = argparse.Namespace(beta=0.0), []
    step = orc.capture(lambda x: x * args.beta)
    for n in range(70):
        args.beta = min(n / 50, 1.0)
        assert step(torch.ones(())) == args.beta
        assert n != 40 or "`beta` of `args`" in step.reason
        replays.append(step.recorded)
    assert all(replays[60:])


def test_torchs_settings_choose_the_recording():
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x) + torch.ones(1)

    step, x = orc.capture(attend), torch.randn(2, 2, 64, 16)
    for _ in range(5):
        step(x)
    with sdpa_kernel(SDPBackend.MATH):
        assert torch.equal(step(x), attend(x))

    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args, **kwargs or {}) * 2 if func is torch.ones else func(*args, **kwargs or {})

    with Doubling():
        assert torch.equal(step(x), attend(x)) and "mode" in step.reason
    with torch.device("cpu"):
        for _ in range(5):
            step(x)
        assert step.recorded


def test_an_empty_batch_with_weights():
    model = orc.Routed([nn.Linear(4, 2) for _ in range(3)])
    step = orc.capture(torch.no_grad()(model.forward))
    assert {step(torch.zeros(0, 4), torch.zeros(0, 3)).shape for _ in range(5)} == {(0, 2)}


class TwoSided(optim.SGD):
    """It keeps two sets of weights, as schedule-free optimisers do, and assigns state by hand, as SAM does."""

    @torch.no_grad()
    def switch(self, training):
        for group in self.param_groups:
            if group.get("training", True) != training:
                group["training"] = training
                for p in group["params"]:
                    p.mul_(2 if training else 0.5)

    @torch.no_grad()
    def remember(self):
        for p in self.param_groups[0]["params"]:
            self.state[p]["before"] = p.clone()


@pytest.mark.parametrize("habit", ["switches", "remembers", "clears", "two rates", "reads the rate afterwards"])
@pytest.mark.parametrize("kind", [TwoSided, optim.SGD])
def test_what_a_step_does_to_its_optimiser_is_never_lost(habit, kind):
    def scenario(capture):
        model = nn.Sequential(*(mlp(4, 4) for _ in range(3)))
        optimizer, seen = orc.optimizer(model, kind, lr=0.01, momentum=0.9), []
        scheduler = optim.lr_scheduler.StepLR(optimizer, 9) if "afterwards" in habit else None

        @capture
        def step(x):
            if habit == "switches":
                TwoSided.switch(optimizer, True)
            elif habit == "remembers":
                TwoSided.remember(optimizer)
            elif habit == "clears":
                optimizer.state.clear()
            for rate in (0.02, 0.01) if habit == "two rates" else [None]:
                if rate:
                    optimizer.param_groups[0]["lr"] = rate
                optimizer.zero_grad()
                score(model(x)).backward()
                optimizer.step()
            if scheduler:
                scheduler.step()
                return x * optimizer.param_groups[0]["lr"]

        for n in range(24):
            seen.append(step(rand(5, 4)))
            if habit == "switches" and n % 10 == 9:
                TwoSided.switch(optimizer, False)
        return seen, model.state_dict(), optimizer.state_dict()["state"]

    as_eager(scenario)


def test_zero_grad_still_acts_if_there_was_nothing_to_clear_when_it_was_recorded():
    model = mlp()
    clear = orc.capture(model.zero_grad)
    for _ in range(5):
        clear()
    score(model(rand(5, 4))).backward()
    clear()
    assert all(p.grad is None for p in model.parameters())


def assigns_data(x, layer=nn.Linear(2, 2)):  # noqa: B008
    layer.weight.data = layer.weight.data * 0.5
    return x


def sets_a_dtype(x):
    torch.set_default_dtype(torch.float64)
    ones = torch.ones(2)
    torch.set_default_dtype(torch.float32)
    return x + ones


REASONS = {
    "validation": (lambda x: torch.distributions.Normal(x, 1.0).log_prob(x), "validate_args=False"),
    ".data": (assigns_data, "`weight` of the Linear"),
    "one_hot": (lambda x: F.one_hot(x.long().abs()), "one_hot without num_classes"),
    "a new generator": (lambda x: x * (np.random.default_rng().random() < 2), "default_rng"),
    "a file": (lambda x: x * os.path.exists("stop"), "stat"),
    "the seed": (lambda x: x * (torch.initial_seed() > 0), "initial_seed"),
    "a setting of torch's": (sets_a_dtype, "the default dtype"),
}


@pytest.mark.parametrize("name", REASONS)
def test_a_reason_names_the_culprit_and_the_line(name):
    function, culprit = REASONS[name]
    step = orc.capture(function)
    for _ in range(6):
        step(torch.ones(2))
    assert not step.recorded and culprit in step.reason and "test_capture_habits.py:" in step.reason


def test_a_batch_index_is_told_to_become_a_bool():
    step = orc.capture(lambda x, index: x * (index % 4 == 3))
    for index in range(40):
        step(torch.ones(2), index)
    assert "(38, then 39)" in step.reason and "as a bool" in step.reason


def test_recording_leaves_classes_modules_and_the_tracer_as_they_were():
    def tracer(*_):
        return None

    def state():
        return [dict(vars(owner)) for owner in (nn.Module, argparse.Namespace, torch.Tensor)], type(torch), torch.tensor

    args, model, outer = argparse.Namespace(fail=False), mlp(), sys.gettrace()
    step, before = orc.capture(lambda x: model(torch.tanh(x)).detach() / (1 // (not args.fail))), state()
    sys.settrace(tracer)
    try:
        step(rand(5, 4))
        args.fail = True
        with pytest.raises(ZeroDivisionError):
            step(rand(5, 4))
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(outer)
    assert state() == before


def test_a_dropped_step_frees_its_model_without_the_collector():
    gc.disable()
    try:
        model = mlp()
        step, weight = orc.capture(torch.no_grad()(model.forward)), weakref.ref(model[0].weight)
        for _ in range(5):
            step(rand(5, 4))
        assert step.recorded
        del model, step
        assert weight() is None
    finally:
        gc.enable()


def test_what_another_thread_does_meanwhile_is_not_taken_for_the_steps():
    stats, asked, done = argparse.Namespace(scale=2.0, count=0), threading.Lock(), threading.Lock()

    def count():
        while asked.acquire(timeout=30) and stats.scale:
            stats.count += 1
            done.release()

    def scaled(x):
        y = x * stats.scale
        asked.release()
        done.acquire(timeout=30)
        return y

    asked.acquire(), done.acquire()
    (thread := threading.Thread(target=count)).start()
    step = orc.capture(scaled)
    for _ in range(3):
        step(torch.ones(()))
    stats.scale = 0
    asked.release()
    thread.join()
    assert stats.count == 3 and step.reason == "it is warming up"


@pytest.mark.slow
def test_torch_may_be_found_through_pythonpath(tmp_path):
    program = """if True:
        import torch, orchestrator as orc
        model = orc.Ensemble([torch.nn.Linear(4, 1) for _ in range(3)])
        optimizer = orc.optimizer(model, torch.optim.Adam)
        step = orc.capture(lambda x: (optimizer.zero_grad(), model(x).sum().backward(), optimizer.step()))
        for _ in range(5):
            step(torch.randn(8, 4))
        assert step.recorded, step.reason
    """
    venv.create(tmp_path, symlinks=True)
    paths = [os.path.dirname(orc.__path__[0]), *(path for path in sys.path if path.endswith("-packages"))]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    assert subprocess.run([tmp_path / "bin/python", "-c", program], env=environment, timeout=200).returncode == 0


@pytest.mark.parametrize("fused", [False, True])
def test_a_model_that_is_frozen_between_steps_gets_its_gradients(fused):
    def scenario(capture):
        model = (orc.Ensemble([mlp(), mlp()]) if fused else mlp()).requires_grad_(False)
        optimizer = orc.optimizer(model, optim.SGD, lr=0.01)
        step = capture(lambda x: (score(model.requires_grad_()(x)).backward(), model.requires_grad_(False))[0])
        for _ in range(12):
            step(rand(5, 4))
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict()

    assert as_eager(scenario).recorded


@pytest.mark.parametrize("fails", [lambda n: n < 5, lambda n: n > 5])
def test_an_error_that_the_step_catches_is_caught_at_every_call(fails):
    def factor(matrix):
        try:
            return torch.linalg.cholesky(matrix)
        except torch.linalg.LinAlgError:
            return torch.linalg.cholesky(matrix + 2 * torch.eye(2))

    def scenario(capture):
        step = capture(factor)
        return [step(torch.eye(2) * (-1 if fails(n) else 1)) for n in range(10)]

    assert "cholesky_ex" in as_eager(scenario).reason


def copies(model, held=argparse.Namespace()):  # noqa: B008
    return lambda x: setattr(held, "old", copy.deepcopy(model)), lambda: held.old.weight


def keeps_a_gradient(model, held=argparse.Namespace()):  # noqa: B008
    def step(x):
        held.output = model(x)
        held.output.retain_grad()
        held.output.square().sum().backward()

    return step, lambda: held.output.grad


@pytest.mark.parametrize("make", [copies, keeps_a_gradient])
def test_what_a_replay_could_not_leave_on_an_object_keeps_the_step_eager(make):
    def scenario(capture):
        model, seen = nn.Linear(2, 2).double(), []
        function, look = make(model)
        step = capture(function)
        for _ in range(8):
            step(rand(2))
            seen.append(look())
            model.weight.data.add_(1)
        return seen

    assert not as_eager(scenario).recorded


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_sizes_that_an_operator_reads_from_a_tensor_are_never_frozen(mode):
    step = orc.capture(lambda x, at: x.tensor_split(at)[0].sum())
    with mode():
        assert [step(torch.ones(9), torch.tensor([1 + n // 6])) for n in range(12)] == [1] * 6 + [2] * 6
    assert "tensor_split" in step.reason


def test_a_tensor_that_is_given_twice_is_one_tensor():
    step, x = orc.capture(lambda a, b: a + (a is b)), torch.zeros(())
    assert [step(x, x) for _ in range(5)] + [step(x, x.clone()) for _ in range(5)] == [1] * 5 + [0] * 5


def test_a_name_that_is_spelled_out_guards_only_itself():
    state = types.SimpleNamespace(beta=2.0, count=0)
    step = orc.capture(lambda x: x * getattr(state, "beta", 1.0))
    for state.count in range(6):
        step(torch.ones(()))
    assert step.recorded


@pytest.mark.slow
def test_a_compiled_part_is_recorded_as_it_was_written():
    def scenario(capture):
        step = training(capture, model := torch.compile(mlp(), backend="eager"))
        for _ in range(8):
            step(rand(5, 4))
        return model.state_dict()

    assert as_eager(scenario).recorded


def test_a_routed_step_is_recorded_again_after_its_optimiser_is_loaded():
    model = orc.Routed([mlp() for _ in range(3)])
    optimizer = orc.optimizer(model, optim.Adam)
    step = orc.capture(training_step(model, optimizer))
    for n in range(14):
        step(rand(6, 4), torch.randint(3, (6,)))
        if n == 6:
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert step.recorded, step.reason


def reuses_an_array():
    def step(x):
        weights, total = np.ones(2), 0
        for _ in range(3):
            total = total + x * torch.tensor(weights)
            weights *= 0.5
        return total

    return step, lambda step: step(rand(2))


def assigns_to_an_argument():
    delta = torch.zeros(2)
    return lambda x: setattr(x, "data", x.data + 1), lambda step: step(delta) or delta.clone()


def skips_bad_batches():
    labels = iter([0] * 6 + [9] * 6)

    def step(label):
        try:
            return F.cross_entropy(torch.ones(1, 3), label)
        except IndexError:
            return torch.zeros(())

    return step, lambda step: step(torch.tensor([next(labels)]))


def returns_a_size():
    return lambda x: x.shape, lambda step: step(rand(2, 3)).numel()


def keeps_what_it_returns():
    held = argparse.Namespace()
    return lambda x: setattr(held, "last", d := {"x": x + 1}) or d, lambda step: step(rand(2)) is held.last


@pytest.mark.parametrize(
    "make", [reuses_an_array, assigns_to_an_argument, skips_bad_batches, returns_a_size, keeps_what_it_returns]
)
def test_effects_that_no_operator_shows_keep_the_step_eager(make):
    def scenario(capture):
        function, use = make()
        step = capture(function)
        return [use(step) for _ in range(12)]

    assert not as_eager(scenario).recorded
