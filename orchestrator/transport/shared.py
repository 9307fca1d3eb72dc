"""Tensors between two processes on one node, through memory that both have mapped.

The memory is a memfd. It has no name to outlive a kill, and the size of /dev/shm does not limit it.
"""

import mmap
import os
import weakref
from typing import Any

import torch

from orchestrator.transport.base import LinkBuffer, Transport

AVAILABLE = hasattr(os, "memfd_create")


def _mapped(descriptor: int) -> LinkBuffer:
    return LinkBuffer(torch.frombuffer(mmap.mmap(descriptor, 0), dtype=torch.uint8))


class SharedMemory(Transport):
    name = "shared_memory"

    def create(self, size: int) -> tuple[LinkBuffer, Any]:
        descriptor = os.memfd_create("orchestrator")
        os.ftruncate(descriptor, size)
        buffer = _mapped(descriptor)
        weakref.finalize(buffer, os.close, descriptor)
        return buffer, f"/proc/{os.getpid()}/fd/{descriptor}"  # which only this user can open

    def open(self, handle: Any) -> LinkBuffer:
        # In another PID namespace, that path is some other process's file.
        if not os.readlink(handle).startswith("/memfd:orchestrator"):
            raise OSError(f"{handle} is not the other process's memory")
        with open(handle, "r+b") as file:
            return _mapped(file.fileno())
