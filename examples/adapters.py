"""Four LoRAs on one frozen DistilBERT, each with its own learning rate. Needs transformers and peft.

Usage: python examples/adapters.py [MODEL [FOLDER]]
"""

import sys

import peft
import torch
import torch.nn.functional as F
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import orchestrator as orc

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
RATES = [3e-5, 1e-4, 3e-4, 1e-3]
GOOD, BAD = ["great", "lovely", "superb", "moving"], ["dull", "awful", "boring", "weak"]
TEXTS = [f"a {word} film" for word in GOOD] + [f"the story was {word}" for word in BAD]
TARGETS = torch.tensor([1] * len(GOOD) + [0] * len(BAD), device=DEVICE)


def main(name="distilbert/distilbert-base-uncased", folder="runs/adapters", steps=8):
    torch.manual_seed(0)
    batch = AutoTokenizer.from_pretrained(name)(TEXTS, padding=True, return_tensors="pt", return_token_type_ids=False)
    batch = batch.to(DEVICE)
    lora = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["q_lin", "v_lin"])
    model = peft.get_peft_model(AutoModelForSequenceClassification.from_pretrained(name), lora).to(DEVICE)

    adapters = orc.Ensemble(orc.replicate(model, len(RATES))).train()
    optimizer = orc.optimizer(adapters, torch.optim.AdamW, lr=orc.per_member(RATES))
    for step in range(steps):
        optimizer.zero_grad()
        losses = torch.stack([F.cross_entropy(own, TARGETS) for own in adapters(**batch).logits])
        losses.sum().backward()
        optimizer.step()
        print(f"step {step}: losses {losses.detach().numpy().round(3)}")
    print(orc.explain(adapters))

    for n, adapter in enumerate(adapters):
        adapter.save_pretrained(f"{folder}/{n}")  # peft.PeftModel.from_pretrained loads it
    return adapters, batch


if __name__ == "__main__":
    main(*sys.argv[1:])
