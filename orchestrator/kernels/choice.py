"""Choosing a kernel: the first in KERNELS that suits the call."""

import torch

from orchestrator.base.cache import BoundedCache
from orchestrator.kernels.bmm import BmmKernel
from orchestrator.kernels.c_kernel import CKernel
from orchestrator.kernels.interface import Kernel, KernelContext, Layout
from orchestrator.kernels.products import AutogradKernel
from orchestrator.kernels.triton_kernel import TritonChain, TritonKernel
from orchestrator.kernels.vmap import VmapKernel
from orchestrator.members.call import Call
from orchestrator.members.chain import Chain
from orchestrator.watch import recording

KERNELS: list[type[Kernel]] = [TritonChain, TritonKernel, CKernel, BmmKernel, AutogradKernel, VmapKernel]


class Kernels:
    """The kernels of one group, each built when it is first needed."""

    def __init__(self, members: KernelContext) -> None:
        self._members = members
        self._built = BoundedCache[Chain | None, dict[type[Kernel], Kernel | None]]()

    def choose(self, chain: Chain | None, call: Call, layout: Layout) -> Kernel | None:
        if chain not in self._built:
            self._built[chain] = {}
        built = self._built[chain]
        for kind in KERNELS:
            if kind not in built:
                with recording.paused(), torch.inference_mode(False):
                    built[kind] = kind.build(self._members, chain)
            if (kernel := built[kind]) is not None and kernel.suits(call, layout):
                return kernel
        return None
