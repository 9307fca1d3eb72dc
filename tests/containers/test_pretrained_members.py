"""peft's adapters and transformers' experts."""

import copy
import runpy

import hub
import pytest
import torch
from commands import ROOT
from helpers import TIGHT, grads, looped, score, train_both, units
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


def other_adapter(kind):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    sizes = {
        "vocab_size": 50,
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    own = (
        {"num_key_value_heads": 1}
        if kind == "Llama"
        else {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    )
    base = getattr(transformers, f"{kind}Model")(
        getattr(transformers, f"{kind}Config")(**sizes, **own, use_cache=False)
    )
    return peft.get_peft_model(
        base, peft.LoraConfig(task_type="FEATURE_EXTRACTION", r=4, init_lora_weights=False)
    ).train()


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("routed", [False, True])
@pytest.mark.parametrize("kind", ["Llama", "Bert"])
def test_other_bases_fuse_too(kind, routed, autocast):
    model = (orc.Routed if routed else orc.Ensemble)(
        different(orc.replicate(other_adapter(kind), 4)), execution="fused"
    )
    (tokens, _), mask, found = sentences(9), torch.ones(6, 6).tril().bool().expand(9, 1, 6, 6), []
    for net in (model, looped(model)):
        with torch.autocast("cpu", enabled=autocast):
            y = net(tokens, *[torch.tensor([0, 0, 0, 0, 1, 1, 3, 0, 3])] * routed, mask).last_hidden_state
        score(y).backward()
        found.append((y, grads(net)))
    assert_close(*found, **{"rtol": 0.1, "atol": 0.3} if autocast else {"rtol": 1e-3, "atol": 1e-4})
    assert len(units(model)) == 1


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


def test_for_each_checks_a_decoder_only_at_first(monkeypatch):
    """Its library looks at the values of the positions, to choose a mask."""
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_head=2, n_embd=8, vocab_size=20, use_cache=False)
    models = orc.Split([transformers.GPT2Model(config).eval() for _ in range(3)])
    function, x = orc.for_each(lambda model, x: model(x).last_hidden_state), torch.randint(20, (3, 2, 5))
    for _ in range(3):
        function(models, x)
    monkeypatch.setattr("orchestrator.batching.checked_call.attempt", None)
    assert_close(function(models, x), torch.stack([model(own).last_hidden_state for model, own in zip(models, x)]))
    assert function.fused
