"""peft's adapters and transformers' experts."""

import copy
import runpy

import hub
import pytest
import torch
from commands import ROOT
from helpers import TIGHT, looped, train_both, units
from torch.testing import assert_close

import orchestrator as orc

pytestmark = pytest.mark.slow


def tiny_adapter(**options):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    rates = dict.fromkeys(("dropout", "attention_dropout", "seq_classif_dropout"), 0.0)
    config = transformers.DistilBertConfig(vocab_size=50, dim=16, hidden_dim=32, n_heads=2, n_layers=2, **rates)
    lora = peft.LoraConfig(
        task_type="SEQ_CLS", r=2, target_modules=["q_lin", "v_lin"], init_lora_weights=False, **options
    )
    return peft.get_peft_model(transformers.DistilBertForSequenceClassification(config), lora).double().train()


def different(members):
    with torch.no_grad():
        for parameter in (p for member in members for p in member.parameters() if p.requires_grad):
            parameter.add_(0.1 * torch.randn_like(parameter))
    return members


def sentences(rows=3):
    return torch.randint(50, (rows, 6)), (torch.arange(6) < torch.randint(2, 7, (rows, 1))).long()


@pytest.mark.parametrize("options", [{}, {"use_dora": True}])
def test_an_ensemble_of_adapters_is_their_loop(options):
    model = orc.Ensemble(different(orc.replicate(tiny_adapter(**options), 3)), execution="fused")
    train_both(model, looped(model), sentences)


def test_eight_adapters_take_the_memory_of_one_base():
    adapter = tiny_adapter()
    model = orc.Ensemble(orc.replicate(adapter, 8), execution="fused")
    model(*sentences()).logits.sum().backward()
    frozen, trained = (sum(p.nbytes for p in adapter.parameters() if p.requires_grad is flag) for flag in (False, True))
    (stack,) = model.stacks()
    outside = sum(p.nbytes for p in model.parameters() if id(p) not in stack.trainable_ids)
    assert outside == frozen and not stack.weights.constants
    assert stack.weights.flat.nbytes <= 8 * (trained + 16 * 8)  # a row is filled up to whole vectors


def test_each_row_can_have_its_own_adapter():
    model = orc.Routed(different(orc.replicate(tiny_adapter(), 5)), execution="fused")

    def batch():
        tokens, mask = sentences(9)
        return tokens, torch.randint(4, (9,)), mask.bool()[:, None, None].expand(-1, 1, 6, -1)

    train_both(model, looped(model), batch)
    assert all(unit.reason.endswith("own rows") for unit in units(model)), units(model)


def test_each_adapter_of_the_example_gives_our_outputs_under_peft_alone(work):
    peft, name = pytest.importorskip("peft"), hub.downloaded(hub.DISTILBERT)
    from transformers import AutoModelForSequenceClassification

    adapters, batch = runpy.run_path(str(ROOT / "examples/adapters.py"))["main"](name, "saved", steps=3)
    assert [unit.execution for unit in units(adapters)] == ["fused"]
    with torch.no_grad():
        ours = adapters.eval()(**batch).logits
        for n, expected in enumerate(ours):
            alone = peft.PeftModel.from_pretrained(
                AutoModelForSequenceClassification.from_pretrained(name), f"saved/{n}"
            )
            assert_close(alone(**batch).logits, expected, rtol=1e-4, atol=1e-5)
    assert not torch.allclose(ours[0], ours[-1], atol=1e-2)


def test_olmoes_own_experts_give_the_same_gradients():
    pytest.importorskip("transformers")
    from benchmarks import mixtures

    theirs = mixtures.olmoe_block("eager").double()
    ours, x, found = mixtures.with_our_experts(copy.deepcopy(theirs)), torch.randn(2, 9, 64).double(), []
    for block in (ours, theirs):
        (y := block(own := x.clone().requires_grad_())).square().sum().backward()
        found.append((y, own.grad, block.gate.weight.grad))
    assert_close(*found, **TIGHT)
    for expert, gate_and_up, down in zip(ours.experts, theirs.experts.gate_up_proj.grad, theirs.experts.down_proj.grad):
        if expert.up.weight.grad is None:
            assert not down.any()
        else:
            own = torch.cat([expert.gate.weight.grad, expert.up.weight.grad]), expert.down.weight.grad
            assert_close(own, (gate_and_up, down), **TIGHT)
