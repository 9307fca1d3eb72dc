"""Two ends of a link in one process, and what every transport must do."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch

from orchestrator.cluster.client import WorkerClient
from orchestrator.cluster.plan import Plan, Slot
from orchestrator.cluster.protocol import step_request
from orchestrator.cluster.server import WorkerServer
from orchestrator.cluster.serving import ServingLoop
from orchestrator.transport import control, negotiation
from orchestrator.transport.base import End
from orchestrator.transport.link import Link, Posted

CPU = torch.device("cpu")


def channels(listener):
    with ThreadPoolExecutor(1) as pool:
        accepted = pool.submit(listener.accept, 5)
        return control.connect(listener.address, 5), accepted.result()


def link_on(channel, names, leads, device=CPU, timeout=5):
    transport, failures = negotiation.negotiate(channel, names, End(leads, device, "127.0.0.1", timeout))
    link = Link(channel, transport, device)
    link.failures = failures
    return link


@contextmanager
def linked(*names, listener=None, devices=(CPU, CPU)):
    near, far = channels(listener or control.UnixListener())
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(link_on, far, names, False, devices[1])
        links = link_on(near, names, True, devices[0]), other.result()
    try:
        yield links
    finally:
        for link in links:
            link.close()


def doubled(server, x):
    return 2 * x


def interrupted_request(name, devices=(CPU, CPU)):
    """A request whose wait was interrupted must not disturb the next."""
    with ThreadPoolExecutor(1) as pool, linked(name, devices=devices) as (near, far):
        pool.submit(ServingLoop(WorkerServer(devices[1]), far).run)
        client, x = WorkerClient([near], Plan("", "cpu", workers=(Slot("a"),)), 5), torch.ones(3, device=devices[0])
        client.begin(0, step_request(doubled, x))
        torch.testing.assert_close(client.ask_all(step_request(doubled, x[:2])), [2 * x[:2]])
        near.close()


def echo(link):
    """The far end of `contract`."""
    while (message := link.receive(60)) is not None:
        if isinstance(message, Posted):
            doubled = [2 * tensor for tensor in message.tensors]
            message.buffer.release()
            link.post(message.note, doubled)
        elif message[0] == "keep":
            echo.kept.append(message[1])
        elif message[0] == "ping":
            link.send(None)
        else:
            link.send(echo.kept if message[0] == "kept" else message[1], bulk=message[0] == "bulk")
            echo.kept = []


echo.kept = []


def contract(link, device=CPU):
    """What every transport must do. The other end of `link` runs `echo`."""
    torch.manual_seed(0)
    kinds = [torch.randn(size) for size in (3, 0, 300_000, ())]
    kinds += [torch.randn(4, 6).bfloat16()[::2].t(), torch.tensor(True), torch.randn(3, dtype=torch.cfloat).conj()]
    kinds = [tensor.to(device) for tensor in kinds]

    def answer(*message):
        link.send(message, bulk=message[0] == "bulk")
        return link.receive(60)

    def same(ours, theirs):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)

    first = answer("echo", {"a": kinds, "b": None})
    same(first, {"a": kinds, "b": None})
    same(answer("echo", kinds[1]), kinds[1])
    same(answer("bulk", kinds), [tensor.cpu() for tensor in kinds])
    assert answer("echo", kinds[0].clone().requires_grad_()).requires_grad

    for tensor in kinds:  # no answer comes between these, so none may overwrite another
        link.send(("keep", tensor))
    same(answer("kept"), kinds)

    # The far end has heard of each, but its device may not have read it when the next goes into the same buffer.
    series = [torch.randn(5).to(device) for _ in range(3)]
    for tensor in series:
        link.send(("keep", tensor))
        answer("ping")
        tensor.cpu()  # waits for this end's device
    same(answer("kept"), series)

    created, create = [], link.transport.create
    link.transport.create = lambda size: created.append(size) or create(size)
    for rows in torch.randint(1, 50, (40,)).tolist():
        x = torch.randn(rows, 7).to(device)
        link.send(("keep", x))
        same(answer("kept"), [x])
    assert not created, "buffers are set up once"
    same(first["a"], kinds)

    for step in range(5):
        x = torch.randn(4 + step, 3).to(device)
        link.post((step,), [x, x[0].long()])
        arrived = link.receive(60)
        assert arrived.note == (step,)
        same(link.copies(arrived), [2 * x, 2 * x[0].long()])
    assert not created, "a post needs no buffer of its own"
    link.send(None)
