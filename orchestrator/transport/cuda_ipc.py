"""Tensors between two processes on one GPU, through device memory that both have mapped.

Two shared CUDA events order the processes' streams, so neither process waits for the device.
"""

from typing import Any

import torch
from torch import Tensor

from orchestrator.compat import torch_transport
from orchestrator.transport.base import LinkBuffer, Transport


class _DeviceBuffer(LinkBuffer):
    def __init__(self, data: Tensor, device: torch.device, written: Any, read: Any) -> None:
        self.data, self._device, self._written, self._read = data, device, written, read

    def acquire(self) -> None:
        self._read.wait(torch.cuda.current_stream(self._device))

    def publish(self, size: int) -> None:
        self._written.record(torch.cuda.current_stream(self._device))

    def collect(self, size: int) -> None:
        self._written.wait(torch.cuda.current_stream(self._device))

    def release(self) -> None:
        self._read.record(torch.cuda.current_stream(self._device))


class CudaIpc(Transport):
    name = "cuda_ipc"

    def create(self, size: int) -> tuple[LinkBuffer, Any]:
        device = self._end.device
        data = torch.empty(size, dtype=torch.uint8, device=device)
        events = [torch.cuda.Event(interprocess=True) for _ in range(2)]
        for event in events:
            event.record(torch.cuda.current_stream(device))  # an event gets its device at its first use
        handle = torch_transport.export_cuda_tensor(data), [event.ipc_handle() for event in events]
        return _DeviceBuffer(data, device, *events), handle

    def open(self, handle: Any) -> LinkBuffer:
        exported, event_handles = handle
        device = self._end.device
        events = [torch.cuda.Event.from_ipc_handle(device, own) for own in event_handles]
        return _DeviceBuffer(torch_transport.import_cuda_tensor(exported, device), device, *events)
