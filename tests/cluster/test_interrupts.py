"""Ctrl-C at any moment of a placed step."""

import copy
import gc
import os
import random
import signal
import threading

import pytest
import torch
from helpers import Headed, ids, looped, mlp, rand
from racing import training_step
from torch import optim

import orchestrator as orc
from orchestrator.base import interrupts

INTERRUPTS = int(os.environ.get("INTERRUPTS", "250"))  # for each of four cases


@pytest.fixture
def alarm():
    """A timer that stands in for the key."""
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    yield lambda seconds: signal.setitimer(signal.ITIMER_REAL, seconds)
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, before)


def flat(model):
    return torch.cat([tensor.flatten() for tensor in model.state_dict().values()])


@pytest.mark.filterwarnings("ignore:A tensor shares the memory of a placed member")
@pytest.mark.parametrize("routed", [False, True])
@pytest.mark.parametrize("recorded", [False, True])
def test_interrupted_steps_are_whole_or_not_taken(placed, alarm, recorded, routed):
    model = Headed((orc.Routed if routed else orc.Ensemble)([mlp() for _ in range(4)]))
    twin, chance, args = looped(model), random.Random(0), (rand(12, 4), ids(12, high=4))[: 1 + routed]
    options = {"lr": 1e-5, "momentum": 0.9}
    loop = training_step(twin, optim.SGD(twin.parameters(), **options))
    with placed(model):
        step = training_step(model, orc.optimizer(model, optim.SGD, **options))
        step, begun = orc.capture(step) if recorded else step, 0
        for count in range(1, INTERRUPTS + 1):
            copying = False
            try:
                alarm(chance.uniform(1e-5, 4e-3))
                for _ in range(10_000):
                    begun += 1
                    step(*args)
                    if copying := chance.random() < 0.02:
                        copy.deepcopy(model.members[0].state_dict())
                pytest.fail("the interrupt was lost")
            except KeyboardInterrupt:
                torch.set_grad_enabled(True)
            if copying:  # the frames of an interrupted `deepcopy` keep its state_dict
                gc.collect()
            if count % 25 == 0:
                weights, taken = flat(model), 0
                while not torch.allclose(flat(twin), weights, rtol=0, atol=1e-11):
                    assert (taken := taken + 1) <= begun, "no number of whole steps gives these weights"
                    loop(*args)
                begun = 0
        assert not recorded or any(step(*args) is not None and step.recorded for _ in range(10)), step.reason


def test_a_second_interrupt_is_not_put_off_and_handlers_come_back(alarm):
    reached = []

    @interrupts.deferred
    def work(signals):
        for n in range(signals):
            signal.raise_signal(signal.SIGALRM)
            reached.append(n)

    with interrupts.deferrable():
        for signals in (1, 2, 1):
            with pytest.raises(KeyboardInterrupt):
                work(signals)
        other = threading.Thread(target=work, args=(0,))
        other.start()
        other.join()
    assert reached == [0, 0, 0] and signal.getsignal(signal.SIGALRM) is signal.default_int_handler
