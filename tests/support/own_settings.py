"""A module of a user's, whose variables change while a program runs."""

SCALE, LOG = 1.0, []


class Options:
    shift = 0.0


def scaled(x):
    return SCALE * x + Options.shift
