"""`orc.predict` leaves the model as it found it, and its backends say what they do."""

import pytest
import torch
from helpers import looped, mlp, rand
from torch import nn
from torch.testing import assert_close

import orchestrator as orc
from orchestrator.placement import backends


class Merging(nn.Linear):
    """Like a LoRA layer, it folds an update into its weight for eval mode, and takes it out again for training."""

    merged = False

    def train(self, mode=True):
        if self.merged == mode:
            self.weight.data += -1 if mode else 1
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.merged else x.sum(1, keepdim=True))


def test_modes_are_restored_through_train():
    model = nn.Sequential(Merging(4, 4), Merging(4, 4).eval(), nn.Dropout().eval(), nn.Dropout()).double()
    before, batches = {name: value.clone() for name, value in model.state_dict().items()}, rand(12, 3, 4).unbind()
    outputs = []
    for output in orc.predict(model, batches):
        outputs.append(output)
        assert [module.training for module in model.modules()] == [True, True, False, False, True]
        assert [model[0].merged, model[1].merged] == [False, True]
    assert_close(model.state_dict(), before)
    assert_close(outputs, [model.eval()(x) for x in batches])


@pytest.mark.parametrize("options", [{"placement": "baseline"}, {"execution": "loop"}, {}])
def test_between_batches_the_containers_have_their_own_options(options):
    model = orc.Ensemble([mlp(), mlp()], execution="fused")
    predictions = orc.predict(model, rand(3, 5, 4).unbind(), **options)
    next(predictions)
    assert model.execution == "fused"
    model.execution = "auto"
    predictions.close()
    assert model.execution == "auto"


def test_onnx_says_so_when_it_moves_a_model_to_the_cpu():
    with pytest.warns(UserWarning, match="is on cuda:1, but .* runs it on the CPU"):
        backends._warn_if_moved(torch.device("cuda", 1), ["CPUExecutionProvider"])


def test_batches_of_one_shape_are_replayed_and_follow_the_weights():
    model = nn.Sequential(orc.Ensemble([mlp() for _ in range(3)], merge="mean"), nn.Dropout())
    batches = [rand(rows, 4) for rows in [5] * 12 + [2] + [5] * 3]
    predictions, recorded, ours, loops = orc.predict(model, batches), [], [], []
    for x, output in zip(batches, predictions):
        ours.append(output)
        loops.append(looped(model).eval()(x))
        recorded.append(predictions.notes["recorded"])
        with torch.no_grad():
            model[0][1][0].weight.mul_(0.9)
    assert_close(ours, loops)
    assert recorded[-6:] == [True, True, False, True, True, True]


def test_a_hook_sees_every_batch(capsys):
    model = mlp()
    model[0].register_forward_hook(lambda *_: print("seen"))
    assert len(list(orc.predict(model, rand(20, 5, 4).unbind()))) == capsys.readouterr().out.count("seen") == 20


class Shortcut(nn.Module):
    def __init__(self, around_the_norm):
        super().__init__()
        self.conv, self.norm, self.around_the_norm = nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3), around_the_norm
        self.norm.running_mean.uniform_()

    def forward(self, x):
        y = self.conv(x)
        return self.norm(y).relu() + (y if self.around_the_norm else x)


@pytest.mark.parametrize("around_the_norm", [False, True])
def test_a_folded_copy_is_used_only_if_it_agrees(around_the_norm, monkeypatch):
    times = iter([2.0, 1.0])
    monkeypatch.setattr(backends, "_SETUP_SECONDS", {"folded": 0.0})
    monkeypatch.setattr(backends, "batch_seconds", lambda *_: next(times))
    model, batches = Shortcut(around_the_norm).eval(), torch.randn(12, 2, 3, 6, 6).unbind()
    predictions = orc.predict(model, batches, placement="local")
    assert_close(list(predictions), [model(x) for x in batches], check_stride=True)
    assert predictions.notes["backend"] == ("eager" if around_the_norm else "folded")
    assert model.conv.weight.is_contiguous() and "forward" not in vars(model.norm)
