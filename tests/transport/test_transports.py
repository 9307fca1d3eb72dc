"""The control channels and the tensor transports. test_gpu_workers.py has CUDA IPC and NCCL."""

import inspect
import os
import socket
import stat
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transports
from torch.testing import assert_close
from transports import channels, contract, echo, linked

from orchestrator.compat import torch_transport
from orchestrator.errors import PlacementError
from orchestrator.transport import control, negotiation, shared
from orchestrator.transport.base import LinkBuffer
from orchestrator.transport.negotiation import Location, candidates
from orchestrator.transport.packing import pack, unpack

LISTENERS = [control.UnixListener, lambda: control.TcpListener("127.0.0.1")]
needs_memfd = pytest.mark.skipif(not shared.AVAILABLE, reason="this system has no memfd")
NAMES = [pytest.param("shared_memory", marks=needs_memfd), "gloo"]


@pytest.mark.parametrize("listener", LISTENERS)
@pytest.mark.parametrize("name", NAMES)
def test_the_contract(name, listener):
    with ThreadPoolExecutor(1) as pool, linked(name, listener=listener()) as (near, far):
        assert near.transport.name == far.transport.name == name
        echoing = pool.submit(echo, far)
        contract(near)
        echoing.result(10)


@pytest.mark.parametrize("name", NAMES)
def test_a_request_whose_wait_was_interrupted_does_not_disturb_the_next(name):
    transports.interrupted_request(name)


@pytest.mark.parametrize("listener", LISTENERS)
def test_a_channel_keeps_order_and_has_deadlines(listener):
    one, other = channels(listener())
    messages = [b"a", b"", os.urandom(3_000_000), b"b" * 70_000, b"c"]
    sender = threading.Thread(target=lambda: [one.send(message[:1], message[1:]) for message in messages])
    sender.start()
    assert [other.receive(5) for _ in messages] == messages
    with pytest.raises(TimeoutError):
        other.receive(0.01)
    one.patience = 0.01
    with pytest.raises(TimeoutError):
        one.send(bytes(50_000_000))
    one.close()
    with pytest.raises(control.Closed):
        other.receive(5)
    other.close()


def test_a_tcp_listener_waits_for_the_peer_that_has_its_token():
    listener = control.TcpListener("127.0.0.1")
    with socket.create_connection(listener.address[:2]) as stranger:
        stranger.sendall(bytes(32))
        one, other = channels(listener)
        one.send(b"hello")
        assert other.receive(5) == b"hello" and stranger.recv(1) == b""
    one.close()
    other.close()


@needs_memfd
def test_the_socket_is_private_and_messages_use_no_named_memory():
    listener, before = control.UnixListener(), set(os.listdir("/dev/shm"))
    assert stat.S_IMODE(os.stat(os.path.dirname(listener.address)).st_mode) == 0o700
    with linked("shared_memory", listener=listener) as (one, other):
        assert not os.path.exists(os.path.dirname(listener.address))
        messages = [torch.randn(size) for size in (3, 0, 20_000_000, 5)]
        messages += [torch.randn(4, 6).bfloat16()[::2].t(), torch.tensor(True)]
        for message in messages:  # none is read yet, so none may be overwritten
            one.send(message)
        assert_close([other.receive(5) for _ in messages], messages)
        assert set(os.listdir("/dev/shm")) <= before


@needs_memfd
def test_buffers_that_are_outgrown_are_freed():
    with linked("shared_memory") as (one, other):
        before = len(os.listdir("/proc/self/fd"))
        for power in range(30):
            one.send(torch.zeros(int(50_000 * 1.15**power)))
            other.receive(5)
            other.send(None)
            one.receive(5)
        assert len(os.listdir("/proc/self/fd")) <= before + 3


@needs_memfd
def test_which_transports_suit_two_processes():
    gpu = Location("a", "GPU-1")
    assert candidates(gpu, gpu) == ["cuda_ipc", "shared_memory", "gloo"]
    assert candidates(gpu, Location("a", "GPU-2")) == ["nccl", "shared_memory", "gloo"]
    assert candidates(gpu, Location("b", "GPU-1")) == ["nccl", "gloo"]
    assert candidates(Location("a", None), gpu) == ["shared_memory", "gloo"]
    assert candidates(Location("a", None), Location("b", None)) == ["gloo"]


def raising(*_):
    raise RuntimeError("CUDA error: invalid device context")


@pytest.mark.parametrize(
    ("opening", "why"),
    [
        (raising, "invalid device context"),
        (lambda *_: LinkBuffer(torch.zeros(4096, dtype=torch.uint8)), "other bytes arrived"),
        (lambda *_: time.sleep(2), "no result within 0.5 s"),
    ],
)
def test_a_transport_that_fails_its_check_falls_back_at_both_ends(monkeypatch, opening, why):
    monkeypatch.setattr(negotiation, "CHECK_SECONDS", 0.5 if "within" in why else 10)
    monkeypatch.setattr(shared.SharedMemory, "open", opening)
    with linked("shared_memory", "gloo") as links:
        assert all(link.transport.name == "gloo" and why in link.failures[0] for link in links)
        links[0].send(torch.ones(2))
        assert_close(links[1].receive(5), torch.ones(2))


def test_no_transport_is_a_clear_error(monkeypatch):
    monkeypatch.setattr(shared.SharedMemory, "create", raising)
    with (
        pytest.raises(PlacementError, match="No tensor transport works: shared_memory failed"),
        linked("shared_memory"),
    ):
        pass


def test_torch_still_names_the_device_in_an_exported_tensor():
    assert "storage_device" in inspect.signature(torch_transport.reductions.rebuild_cuda_tensor).parameters


class OnGpu(torch.Tensor):
    """Says that it is on a GPU. Like a real one's in a process without CUDA, its own pickle cannot be loaded."""

    is_cpu = False

    def cpu(self):
        return self.as_subclass(torch.Tensor)

    def __reduce_ex__(self, protocol):
        return raising, ()


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_what_was_on_a_gpu_is_unpacked_on_the_receivers_device(device):
    member = torch.nn.Linear(2, 2)
    member.weight = torch.nn.Parameter(member.weight.data.as_subclass(OnGpu))
    member.tied, member.scale, member.where = member.weight, torch.ones(2).as_subclass(OnGpu), torch.device("cuda", 3)
    copy = unpack(pack(member), torch.device(device))
    assert type(copy.weight) is torch.nn.Parameter and copy.weight.requires_grad and copy.tied is copy.weight
    assert [copy.weight.device, copy.scale.device, copy.where] == [torch.device(device)] * 3 and copy.bias.is_cpu
    if device == "cpu":
        assert_close(copy.weight.data, member.weight.data.cpu())
