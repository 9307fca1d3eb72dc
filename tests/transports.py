"""Two ends of a link in one process, and stand-ins for the CUDA and NCCL calls of the GPU transports."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch

from orchestrator.compat import torch_transport
from orchestrator.transport import control, negotiation
from orchestrator.transport.base import End
from orchestrator.transport.link import Link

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
def linked(*names, listener=None):
    near, far = channels(listener or control.UnixListener())
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(link_on, far, names, False)
        links = link_on(near, names, True), other.result()
    try:
        yield links
    finally:
        for link in links:
            link.close()


class Event:
    """A CUDA event, which both "processes" find by its handle. `log` has every call."""

    made, log = {}, []

    def __init__(self, interprocess):
        assert interprocess
        self.made[id(self)] = self

    def ipc_handle(self):
        return id(self)

    @classmethod
    def from_ipc_handle(cls, device, handle):
        return cls.made[handle]

    def record(self, stream):
        self.log.append(("record", self))

    def wait(self, stream):
        self.log.append(("wait", self))


class NcclGroup:
    """Gloo, with NCCL's rule that a group's transfers happen one after the other, in one order at both ends."""

    orders, lock = {}, threading.Lock()

    def __init__(self, store, rank, timeout):
        self._gloo, self._rank, self._done = torch_transport.gloo_pair(store, rank, "127.0.0.1", timeout), rank, 0
        self._order = self.orders.setdefault(store.port, [])

    def _take_turn(self, sender):
        with self.lock:
            if self._done == len(self._order):
                self._order.append(sender)
            assert self._order[self._done] == sender, "NCCL would deadlock here"
            self._done += 1

    def send(self, tensors, peer, tag):
        self._take_turn(self._rank)
        return self._gloo.send(tensors, peer, tag)

    def recv(self, tensors, peer, tag):
        self._take_turn(peer)
        return self._gloo.recv(tensors, peer, tag)

    def abort(self):
        self._gloo = None


def stand_in_for_gpus(monkeypatch):
    """Our own CUDA IPC and NCCL classes then run on CPU tensors."""
    exported = {}
    monkeypatch.setattr(Event, "log", [])
    monkeypatch.setattr(NcclGroup, "orders", {})
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: None)
    monkeypatch.setattr(torch_transport, "export_cuda_tensor", lambda t: exported.update({id(t): t}) or id(t))
    monkeypatch.setattr(torch_transport, "import_cuda_tensor", lambda handle, device: exported[handle])
    monkeypatch.setattr(torch_transport, "nccl_pair", NcclGroup)


def echo(link):
    """The far end of `contract`."""
    mailbox = None
    while (message := link.receive(60)) is not None:
        if hasattr(message, "mailbox"):
            mailbox = mailbox or link.reserve(1024)
            doubled = [2 * tensor for tensor in message.mailbox.tensors]
            message.mailbox.buffer.release()
            link.post(mailbox, doubled, message.note)
        elif message[0] == "keep":
            echo.kept.append(message[1])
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

    created, create = [], link.transport.create
    link.transport.create = lambda size: created.append(size) or create(size)
    for rows in torch.randint(1, 50, (40,)).tolist():
        x = torch.randn(rows, 7).to(device)
        link.send(("keep", x))
        same(answer("kept"), [x])
    assert not created, "buffers are set up once"
    same(first["a"], kinds)

    mailbox, addresses = link.reserve(1024), set()
    for step in range(5):
        x = torch.randn(4, 3).to(device)
        link.post(mailbox, [x, x[0].long()], (step,))
        note, arrived = link.receive(60)
        assert note == (step,)
        same(arrived.tensors, [2 * x, 2 * x[0].long()])
        addresses.add(tuple(tensor.data_ptr() for tensor in arrived.tensors))
        arrived.buffer.release()
    assert len(addresses) == 1
    link.send(None)
