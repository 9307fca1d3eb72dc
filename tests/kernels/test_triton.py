"""The Triton kernels without a GPU: run in the interpreter, and compiled for three generations of card."""

import subprocess
import sys

import pytest
from commands import ROOT

from orchestrator.kernels import triton_kernel

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.slow


def test_in_the_interpreter(child_env):
    command, env = [sys.executable, ROOT / "tests/support/triton_cases.py"], child_env | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(command, env=env, timeout=300, capture_output=True, text=True, check=False)
    assert "all match" in done.stdout, done.stderr


TILES = {"K": 70, "N": 19, "TILE_ROWS": 16, "TILE_K": 64, "TILE_N": 32}
VARIANTS = [
    ("product", TILES | {"TRANSPOSED": True, "RELU": True, "PRECISION": "ieee", "gate": None}, 4),
    ("product", TILES | {"TRANSPOSED": False, "RELU": False, "PRECISION": "tf32", "bias": None}, 4),
    ("weight_gradient", TILES | {"PRECISION": "ieee"}, 4),
    ("weight_gradient", TILES | {"PRECISION": "tf32", "bias_grad": None}, 4),
    ("adam", {"DECOUPLED": False, "MAXIMIZE": True, "TILE": 1024}, 4),
    ("adam", {"DECOUPLED": True, "MAXIMIZE": False, "TILE": 1024, "active": None, "steps_stride": 1, "width": 1}, 4),
    ("sort_labels", {"TILE": 1024}, 4),
]
# The largest chain that each setting may get.
for (wide, precision), settings in triton_kernel._SETTINGS.items():
    widths = (32, 64, 64, 32) if wide else (32,) * 5
    activations = ("tanh", "silu", "") if wide else ("relu", "sigmoid", "tanh", "")
    chain = {"WIDTHS": widths, "ROOMS": widths, "ACTIVATIONS": activations, "PRECISION": precision}
    for name, (tile, warps) in zip(("chain_forward", "chain_backward"), settings):
        VARIANTS.append((name, chain | {"TILE": tile} | ({"starts": None} if wide else {}), warps))
TYPES = dict.fromkeys(("starts", "labels", "order", "back"), "*i64") | {"table": "*fp64", "active": "*i1"}
TYPES |= dict.fromkeys(("rows", "width", "count"), "i32")
SHARED_BYTES = {80: 163 << 10, 86: 99 << 10, 90: 227 << 10}


def type_of(argument, layers):
    if layers and argument in ("weights", "biases", "weight_grads", "bias_grads"):
        return ("*fp32",) * layers
    if argument.endswith("strides"):
        return ("i32",) * (2 * layers if argument == "strides" else 3)
    return TYPES.get(argument, "i32" if argument.endswith("stride") else "*fp32")


@pytest.mark.parametrize("capability", SHARED_BYTES)
@pytest.mark.parametrize(("name", "constants", "warps"), VARIANTS)
def test_compiles(name, constants, warps, capability):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from orchestrator.kernels import triton_programs

    program, layers = getattr(triton_programs, name), len(constants.get("ACTIVATIONS", ()))
    kinds = {argument: type_of(argument, layers) for argument in program.arg_names}
    source = ASTSource(program, kinds | dict.fromkeys(constants, "constexpr"), constants)
    options = {"num_warps": warps} | ({"num_stages": 1} if layers else {})
    compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)
    assert compiled.asm["cubin"] and (".tf32" in compiled.asm["ptx"]) == (constants.get("PRECISION") == "tf32")
    assert compiled.metadata.shared <= SHARED_BYTES[capability]
