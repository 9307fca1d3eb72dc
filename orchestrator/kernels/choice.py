"""Choosing a kernel: the first in KERNELS that suits the call."""

import torch

from orchestrator.base.cache import BoundedCache
from orchestrator.kernels.bmm import BmmKernel
from orchestrator.kernels.c_kernel import CKernel
from orchestrator.kernels.interface import Kernel, KernelContext, Layout
from orchestrator.kernels.products import AutogradKernel
from orchestrator.kernels.triton_kernel import TritonKernel
from orchestrator.kernels.vmap import VmapKernel
from orchestrator.members.call import Call
from orchestrator.members.chain import Chain
from orchestrator.watch import recording

KERNELS: list[type[Kernel]] = [TritonKernel, CKernel, BmmKernel, AutogradKernel, VmapKernel]


class Kernels:
    """The kernels of one group, each built when it is first needed."""

    def __init__(self, members: KernelContext) -> None:
        self._members = members
        self._built = BoundedCache[Chain | None, list[Kernel]]()

    def choose(self, chain: Chain | None, call: Call, layout: Layout) -> Kernel | None:
        if chain not in self._built:
            self._built[chain] = self._build(chain)
        for kernel in self._built[chain]:
            if kernel.suits(call, layout):
                return kernel
        return None

    @recording.paused()
    def _build(self, chain: Chain | None) -> list[Kernel]:
        with torch.inference_mode(False):
            return [kernel for kind in KERNELS if (kernel := kind.build(self._members, chain)) is not None]
