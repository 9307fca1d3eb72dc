"""A module of a user's, whose variables change while a program runs."""

import enum

import torch
from torch import nn

SCALE, LOG = 1.0, []


class Options:
    shift = 0.0


def scaled(x):
    return SCALE * x + Options.shift


UNSET, TABLE, OFFSET, ACTIVATION = object(), {"power": 1}, torch.zeros(3).double(), torch.tanh


IMPORTED = AS_FLOAT = 1.0
TABLE["mask"] = UNSET


class Mode(enum.Enum):
    PLAIN = 1


class Number:
    def __float__(self):
        return AS_FLOAT


class NeverUnpickled:
    def __reduce__(self):
        return int, ("no number",)


class Base(nn.Linear):
    gain = 1.0


class Member(Base):
    @staticmethod
    def last(x, options={"factor": 1.0}):  # noqa: B006
        return x * options["factor"]

    def forward(self, x, mask=UNSET):
        import own_settings
        from own_settings import IMPORTED

        assert mask is UNSET is TABLE["mask"] and Mode.PLAIN.value
        y = ACTIVATION(scaled(super().forward(x))) ** TABLE["power"] + OFFSET
        return self.last(y) * self.gain * getattr(own_settings, "LATER", 1.0) * IMPORTED * float(Number())
