"""A C++ operator with a parameter for each row, its rows divided over workers. Needs a C++ compiler and ninja."""

from pathlib import Path

import torch
from torch import nn
from torch.utils import cpp_extension

import orchestrator as orc


class Smooth(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, rate):
        y = torch.ops.smooth.forward(x, rate)
        ctx.save_for_backward(x, rate, y)
        return y

    @staticmethod
    def backward(ctx, grad):
        return torch.ops.smooth.backward(grad, *ctx.saved_tensors)


class Operator(nn.Module):
    def forward(self, x, rate):
        return Smooth.apply(x, rate)


class Model(nn.Module):
    def __init__(self, rows):
        super().__init__()
        self.rate = nn.Parameter(torch.zeros(rows))
        self.operator = orc.Sharded(Operator())

    def forward(self, x):
        return self.operator(x, self.rate.sigmoid())  # an argument with rows is divided, and gets its gradient back


def gradient(model, x):
    model.zero_grad()
    model(x).square().mean().backward()
    return model.rate.grad


if __name__ == "__main__":
    # A library that is loaded before orc.place is loaded on the workers too.
    cpp_extension.load("smooth", [str(Path(__file__).with_name("smooth.cpp"))], is_python_module=False)
    model, x = Model(9), torch.randn(9, 1000)
    expected = gradient(model, x)
    with orc.place(model, "cpu_workers", workers=2):  # this operator is for the CPU; one for CUDA takes "per_gpu"
        torch.testing.assert_close(gradient(model, x), expected)
        print(orc.explain(model))
