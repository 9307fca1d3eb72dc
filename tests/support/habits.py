"""Things that a member's Python does. Each is a function in its forward, and perhaps one that the program calls
between steps. All their state is in this module, which workers import afresh.
"""

import collections
import contextvars
import functools
import itertools
import logging
import os
import sys
import types
import weakref
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

HABITS = {}
LOGGER, VARIABLE = logging.getLogger("habits"), contextvars.ContextVar("habits", default=1.0)
LOGGER.propagate = False
DEFAULTS, TORCHS_SOFTPLUS = {"gain": 1.0}, F.softplus


class Habit(NamedTuple):
    forward: object
    between: object  # of the step's number and the members
    fuses: bool  # in the end
    travels: bool
    says: str  # a part of the reason, if it does not


def habit(between=None, fuses=False, travels=False, says=""):
    def register(forward):
        HABITS[forward.__name__] = Habit(forward, between or (lambda step, members: None), fuses, travels, says)
        return forward

    return register


class Collecting(logging.Handler):
    def emit(self, record):
        SEEN.append(record.getMessage())


class Singleton:
    instance = None

    def __new__(cls):
        if cls.instance is None:
            cls.instance = super().__new__(cls)
            cls.instance.gain = 1.0
        return cls.instance


class Counted:
    calls = 0


@functools.lru_cache
def cached_settings():
    return types.SimpleNamespace(gain=1.0, rate=0.0)


def reset():
    global PENALTIES, SEEN, CALLS, GAIN, LOGGING, CACHE, BY_KEY, IDS, COUNTER, TOTAL, SHARED, RECENT, WEAK, SCALE, NOISE
    PENALTIES, SEEN, CALLS, GAIN, LOGGING, CACHE, BY_KEY, IDS = [], [], 0, 1.0, False, {}, {}, set()
    COUNTER, TOTAL, SHARED = itertools.count(1), torch.zeros((), dtype=torch.float64), types.SimpleNamespace(last=None)
    RECENT, WEAK = collections.deque(maxlen=3), weakref.WeakKeyDictionary()
    SCALE, NOISE = torch.ones(3, dtype=torch.float64), torch.Generator().manual_seed(0)
    Counted.calls, Singleton.instance, DEFAULTS["gain"], F.softplus = 0, None, 1.0, TORCHS_SOFTPLUS
    cached_settings.cache_clear()
    VARIABLE.set(1.0)
    os.environ.pop("HABITS_GAIN", None)
    LOGGER.handlers = [Collecting()]
    LOGGER.setLevel(logging.WARNING)


reset()


def state(members):
    """All that a program could look at afterwards."""
    own = [(m.calls, m.kl, m.hidden, m.history, m.table, dict(m.state_dict())) for m in members]
    outside = SEEN, CALLS, CACHE, next(COUNTER), TOTAL, SHARED.last, list(RECENT), Counted.calls, NOISE.get_state()
    return own, outside


def penalty(members):
    """What the program adds to its loss."""
    found = sum(PENALTIES) + sum(member.kl for member in members)
    PENALTIES.clear()
    return found


class Member(nn.Module):
    def __init__(self, names):
        super().__init__()
        self.first, self.last = nn.Linear(4, 3), nn.Linear(3, 3)
        self.register_buffer("average", torch.zeros(3))
        self.calls, self.kl, self.hidden, self.history, self.table = 0, 0.0, None, [], None
        self.habits = [HABITS[name].forward for name in names]
        self.through_closure = lambda h: self.parts.layers["last"](h)
        self.parts = types.SimpleNamespace(layers=collections.OrderedDict(last=self.last))
        self.double()

    def forward(self, x, step=0):
        h = self.first(x).tanh()
        for function in self.habits:
            h = function(self, h, step)
        return self.last(h)


def at(number, action):
    return lambda step, members: action(members) if step == number else None


def assign(**values):
    return lambda members: globals().update(values)


# Effects outside the member


@habit(says="`PENALTIES`")
def appends_a_penalty(self, h, step):
    PENALTIES.append(h.abs().mean())
    return h


@habit(says="`CALLS`")
def counts_in_a_global(self, h, step):
    global CALLS
    CALLS += 1
    return h * min(1, CALLS / 20)


@habit(says="`calls`")
def counts_in_a_class(self, h, step):
    Counted.calls += 1
    return h + Counted.calls / 100


@habit(says="an iterator")
def advances_an_iterator(self, h, step):
    return h + next(COUNTER) / 100


@habit(says="edits a tensor")
def adds_to_a_global_tensor(self, h, step):
    TOTAL.add_(h.detach().mean())
    return h + TOTAL.clone()


@habit(says="`last`")
def leaves_a_value_for_the_next(self, h, step):
    earlier, SHARED.last = SHARED.last, h.detach().mean()
    return h if earlier is None else h + earlier


@habit(says="`RECENT`")
def keeps_the_latest(self, h, step):
    RECENT.append(h.detach().sum())
    return h


@habit(says="logs a message")
def logs(self, h, step):
    LOGGER.warning("%d rows", len(h))
    return h


@habit(says="print")
def prints(self, h, step):
    print("rows", len(h))
    return h


@habit(says="generator")
def draws_from_a_generator(self, h, step):
    return h + torch.rand(3, generator=NOISE, dtype=h.dtype)


class Spy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        return h.clone()

    @staticmethod
    def backward(ctx, grad):
        TOTAL.add_(grad.sum())
        return grad


@habit(says="edits a tensor")
def has_an_effect_in_its_backward(self, h, step):
    return Spy.apply(h)


@habit(says="edits a tensor")
def hooks_a_gradient(self, h, step):
    if h.requires_grad:
        h.register_hook(lambda grad: TOTAL.add_(grad.sum()) is None or None)
    return h


# Effects that do not happen at first, or only at first


@habit(at(8, assign(LOGGING=True)), says="`SEEN`")
def has_an_effect_after_a_flag(self, h, step):
    if LOGGING:
        SEEN.append(h.detach().sum())
    return h


@habit(at(8, lambda members: LOGGER.setLevel(logging.DEBUG)), says="`SEEN`")
def asks_for_a_loggers_level(self, h, step):
    if LOGGER.isEnabledFor(logging.DEBUG):
        SEEN.append(h.detach().sum())
    return h


@habit(says="`SEEN`")
def has_an_effect_at_some_steps(self, h, step):
    if step >= 9:
        SEEN.append(h.detach().sum())
    return h


@habit(says="")
def has_an_effect_at_some_values(self, h, step):
    if h.mean() > 0.05:
        SEEN.append(h.detach().sum())
    return h


@habit(fuses=True, travels=True)
def fills_a_cache(self, h, step):
    if "table" not in CACHE:
        CACHE["table"] = torch.arange(3.0).double()
    return h + CACHE["table"]


@habit(fuses=True, travels=True)
def fills_its_own_cache(self, h, step):
    if self.table is None:
        self.table = torch.arange(3.0).double()
    return h + self.table


def noted(h):
    SEEN.append(h.detach().sum())
    return h


BY_PHASE = {0: torch.clone, 9: noted}


@habit(says="`SEEN`")
def picks_a_function_by_a_number(self, h, step):
    return BY_PHASE[step](h)


@habit(says="`SEEN`")
def calls_a_local_at_some_steps(self, h, step, note=noted):
    if step >= 9:
        note(h)
    return h


@habit(says="`SEEN`")
def extends_by_nothing_at_first(self, h, step):
    SEEN.extend(h.detach()[:step, 0])
    return h


# The member's own state


@habit(says="`average`")
def assigns_to_data(self, h, step):
    self.average.data = 0.9 * self.average + 0.1 * h.detach().mean(0)
    return h - self.average


@habit(says="`kl`")
def keeps_a_penalty(self, h, step):
    self.kl = h.square().mean()
    return h


@habit(at(6, lambda members: setattr(members[1], "calls", 0)), says="`calls`")
def counts_its_calls(self, h, step):
    self.calls += 1
    return h * min(1, self.calls / 5)


@habit(lambda step, members: [setattr(m, "hidden", None) for m in members if step % 3 == 0], says="`hidden`")
def is_recurrent(self, h, step):
    h = h if self.hidden is None else h + self.hidden
    self.hidden = h.detach().mean(0)
    return h


@habit(says="`history`")
def keeps_a_history(self, h, step):
    self.history.append(h.detach().mean())
    return h


@habit(says="`average`")
def assigns_a_buffer(self, h, step):
    self.average = 0.9 * self.average + 0.1 * h.detach().mean(0)
    return h - self.average


@habit(fuses=True, travels=True)
def edits_a_buffer(self, h, step):
    self.average.mul_(0.9).add_(0.1)
    return h - self.average.clone()


@habit(fuses=True, travels=True)
def calls_a_closure_over_itself(self, h, step):
    return self.through_closure(h)


# Which member is which


def give_masks(members):
    for i, member in enumerate(members):
        member.last.weight.keep = torch.arange(3) + i


@habit(at(0, give_masks), travels=True, says="keep")
def has_a_mask_on_a_parameter(self, h, step):
    return h * getattr(self.last.weight, "keep", 1.0)


@habit(at(8, lambda members: setattr(members[2].last.bias, "gain", 3.0)), fuses=True, travels=True)
def gets_an_attribute_on_a_parameter(self, h, step):
    return h * getattr(self.last.bias, "gain", 1.0)


@habit(at(0, lambda members: BY_KEY.update({m.first: i / 4 for i, m in enumerate(members)})), says="`BY_KEY`")
def looks_its_layer_up(self, h, step):
    return h + BY_KEY.get(self.first, 0.0)


@habit(at(8, lambda members: WEAK.update({members[1]: 2.0})), says="reaches a member")
def is_later_given_an_entry(self, h, step):
    return h * WEAK.get(self, 1.0)


@habit(at(0, lambda members: IDS.add(id(members[2].first.weight))), says="tell one member from another")
def looks_a_parameters_id_up(self, h, step):
    return -h if id(self.first.weight) in IDS else h


# Settings


@habit(lambda step, members: globals().update(GAIN=1 + step // 6), fuses=True, travels=True)
def reads_a_global(self, h, step):
    return h * GAIN


@habit(at(7, lambda members: SCALE.mul_(2)), fuses=True, travels=True)
def reads_a_global_tensor(self, h, step):
    return h * SCALE


@habit(at(0, lambda members: setattr(cached_settings(), "gain", 2.0)), fuses=True, says="another result")
def reads_cached_settings(self, h, step):
    return h * cached_settings().gain


@habit(at(0, lambda members: setattr(cached_settings(), "gain", 20.0)), fuses=True, says="another result")
def reads_a_setting_that_shows_later(self, h, step):
    return h * (1 + step / cached_settings().gain)


@habit(at(7, lambda members: setattr(Singleton(), "gain", 2.0)), fuses=True, travels=True)
def reads_a_singleton(self, h, step):
    return h * Singleton().gain


@habit(at(7, lambda members: DEFAULTS.update(gain=2.0)), fuses=True, says="another result")
def reads_a_default_argument(self, h, step, options=DEFAULTS):
    return scaled(h)


def scaled(h, options=DEFAULTS):
    return h * options["gain"]


@habit(at(7, lambda members: os.environ.update(HABITS_GAIN="2")), fuses=True, says="another result")
def reads_the_environment(self, h, step):
    return h * float(os.environ.get("HABITS_GAIN", "1"))


@habit(at(7, lambda members: VARIABLE.set(2.0)), fuses=True, says="another result")
def reads_a_context_variable(self, h, step):
    return h * VARIABLE.get()


def __getattr__(name):
    if name != "COMPUTED":
        raise AttributeError(name)
    return 3 * GAIN


@habit(at(7, assign(GAIN=2.0)), fuses=True, travels=True)
def reads_a_computed_variable(self, h, step):
    return h * THIS_MODULE.COMPUTED


THIS_MODULE = sys.modules[__name__]


@habit(at(7, lambda members: setattr(F, "softplus", torch.sin)), fuses=True, says="another result")
def calls_a_function_that_is_replaced(self, h, step):
    return F.softplus(h)


# Paths that one member takes, or that a backward takes


@habit(at(8, lambda members: members[2].average.fill_(-5)), travels=True, says="catches an error")
def catches_a_failed_factorisation(self, h, step):
    try:
        return h @ torch.linalg.cholesky((2 + self.average).diag())
    except RuntimeError:
        return h


@habit(at(8, assign(LOGGING=True)), travels=True, says="Parameter")
def later_asks_for_a_weights_class(self, h, step):
    return 2 * h if LOGGING and type(self.last.weight) is nn.Parameter else h


class Noting(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        return h.clone()

    @staticmethod
    def backward(ctx, grad):
        Counted.calls += 1
        return grad


@habit()
def has_an_effect_under_a_reentrant_checkpoint(self, h, step):
    return checkpoint(Noting.apply, h, use_reentrant=True)
