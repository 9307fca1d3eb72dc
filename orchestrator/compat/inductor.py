"""Torch's compiler, which has no public way in for a graph that is already made of operators."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from orchestrator.compat.lookup import private


def compile_graph(graph: fx.GraphModule, examples: Sequence[Tensor]) -> Callable[..., Any]:
    """Inductor keeps what it builds on disk. Importing it takes seconds, so that waits until here."""
    options = {
        # Inside a CUDA graph no wrapper runs, and building one in C++ would need the CUDA toolkit.
        "cpp_wrapper": all(example.is_cpu for example in examples),
        "cpp.threads": torch.get_num_threads(),
        "compile_threads": 1,  # it would keep a pool of processes
        "deterministic": True,  # it would choose among reductions by timing them
        "triton.autotune_pointwise": False,
        "emulate_precision_casts": True,  # half precision rounds after each operator
        "joint_graph_constant_folding": False,  # it would make 0 of a NaN times 0
        "layout_optimization": False,
        "comprehensive_padding": False,  # later operators count on the recorded strides
        "shape_padding": False,  # which it also decides by timing
        "size_asserts": False,
        "alignment_asserts": False,
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about its own use of deprecated names, and its advice on precision
        return private("torch._inductor:compile")(graph, list(examples), options)
