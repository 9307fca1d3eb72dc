"""A module of a user's, whose variables change while a program runs."""

import torch
from torch import nn

SCALE, LOG = 1.0, []


class Options:
    shift = 0.0


def scaled(x):
    return SCALE * x + Options.shift


UNSET, TABLE, OFFSET, ACTIVATION = object(), {"power": 1}, torch.zeros(3).double(), torch.tanh


class Member(nn.Linear):
    def forward(self, x, mask=UNSET):
        assert mask is UNSET
        return ACTIVATION(scaled(super().forward(x))) ** TABLE["power"] + OFFSET
