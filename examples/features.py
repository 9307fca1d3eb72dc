"""Features from a frozen ResNet-50, eight images at a time. Needs the "pretrained" extra; "onnx" makes it faster."""

import sys
import time

import torch
from transformers import AutoModel

import orchestrator as orc

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Pooled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.resnet = AutoModel.from_pretrained("microsoft/resnet-50")

    def forward(self, pixels):
        return self.resnet(pixels).pooler_output.flatten(1)


if __name__ == "__main__":
    batches = [torch.randn(8, 3, 256, 128)] * (int(sys.argv[1]) if len(sys.argv) > 1 else 200)
    predictions, began = orc.predict(Pooled().to(DEVICE), batches), time.perf_counter()
    features = torch.cat(list(predictions))
    print(f"{tuple(features.shape)} at {len(features) / (time.perf_counter() - began):.1f} images/s", predictions.notes)
