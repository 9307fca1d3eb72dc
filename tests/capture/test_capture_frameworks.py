"""Captured steps inside Lightning's and Accelerate's real loops, and around transformers' models."""

import accelerate
import lightning
import pytest
import torch
import transformers
from helpers import TIGHT, mlp, rand, score
from torch import optim
from torch.testing import assert_close

import orchestrator as orc

pytestmark = pytest.mark.slow


def unchanged(function):
    return function


@pytest.mark.parametrize("stock", [False, True])
def test_lightning_ends_with_the_same_weights_counters_and_checkpoints(stock, tmp_path):
    def fit(capture, folder):
        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.members, self.automatic_optimization, self.replays = orc.Ensemble([mlp(), mlp()]), False, 0

            def configure_optimizers(self):
                own = optim.Adam(self.parameters()) if stock else orc.optimizer(self, optim.Adam)
                return [own], [optim.lr_scheduler.StepLR(own, 7, 0.5)]

            @capture
            def update(self, x):
                optimizer = self.optimizers()
                optimizer.zero_grad()
                self.manual_backward(loss := score(self.members(x)))
                optimizer.step()
                self.lr_schedulers().step()
                return loss.detach()

            def training_step(self, batch):
                self.log("loss", self.update(batch))
                self.replays += getattr(self.update, "recorded", False)

        torch.manual_seed(0)
        module, saver = (
            Module(),
            lightning.pytorch.callbacks.ModelCheckpoint(folder, every_n_train_steps=15, save_top_k=-1),
        )
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
        trainer = lightning.Trainer(max_steps=50, max_epochs=5, callbacks=[saver], **quiet)
        trainer.fit(module, torch.utils.data.DataLoader(rand(160, 4), batch_size=8))
        saved = {path.name: torch.load(path, weights_only=False) for path in folder.iterdir()}
        kept = {
            name: (c["global_step"], c["state_dict"], c["optimizer_states"][0]["state"]) for name, c in saved.items()
        }
        return module, (trainer.global_step, trainer.current_epoch, module.state_dict(), kept)

    (module, ours), (_, plain) = fit(orc.capture, tmp_path / "captured"), fit(unchanged, tmp_path / "plain")
    assert_close(ours, plain, **TIGHT)
    assert ours[0] == 50 and len(ours[3]) == 3
    assert module.replays > 40, module.update.reason


@pytest.mark.parametrize("stock", [False, True])
@pytest.mark.parametrize("accumulation", [1, 4])
def test_accelerate_ends_with_the_same_weights_counters_and_checkpoints(accumulation, stock, tmp_path):
    def fit(capture, folder):
        torch.manual_seed(0)
        accelerator = accelerate.Accelerator(gradient_accumulation_steps=accumulation, cpu=True)
        model = orc.Ensemble([mlp() for _ in range(3)])
        optimizer = optim.Adam(model.parameters()) if stock else orc.optimizer(model, optim.Adam)
        scheduler = optim.lr_scheduler.StepLR(optimizer, 7, 0.5)
        model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)

        @capture
        def step(x):
            accelerator.backward(score(model(x)))
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()

        replays = 0
        for _ in range(80):
            with accelerator.accumulate(model):
                step(rand(5, 4))
            replays += getattr(step, "recorded", False)
        accelerator.save_state(folder, safe_serialization=False)
        saved = [torch.load(folder / f"{name}.bin") for name in ("pytorch_model", "optimizer", "scheduler")]
        counters = accelerator.step, saved[2]["last_epoch"], saved[2]["_step_count"], scheduler.get_last_lr()
        return (replays, step), (saved[0], saved[1]["state"], counters)

    ((replays, step), ours), (_, plain) = fit(orc.capture, tmp_path / "captured"), fit(unchanged, tmp_path / "plain")
    assert_close(ours, plain, **TIGHT)
    assert replays > 60, step.reason


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, use_cache=False, **sizes))


def test_a_read_inside_transformers_is_named_and_its_remedy_works():
    def train(capture, full_mask):
        model = llama()
        optimizer = orc.optimizer(model, optim.SGD, lr=0.1)

        @capture
        def step(tokens, padding):
            causal = torch.ones(8, 8, dtype=torch.bool).tril()
            mask = causal & padding.bool()[:, None, None, :] if full_mask else padding
            optimizer.zero_grad()
            model(input_ids=tokens, attention_mask=mask, labels=tokens).loss.backward()
            optimizer.step()

        for n in range(8):
            step(torch.randint(32, (2, 8)), (torch.arange(8) < torch.tensor([[8], [n + 1]])).long())
        return step, model.state_dict()

    _, plain = train(unchanged, False)
    refused, _ = train(orc.capture, False)
    assert all(part in refused.reason for part in ("test_capture_frameworks.py:", "masking_utils.py:", "4D"))
    step, weights = train(orc.capture, True)
    assert step.recorded, step.reason
    assert_close(weights, plain)
