"""The Triton kernels without a GPU: run in the interpreter, and compiled for two generations of card."""

import subprocess
import sys

import pytest
from commands import ROOT

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.slow


def test_in_the_interpreter(child_env):
    command, env = [sys.executable, ROOT / "tests/support/triton_cases.py"], child_env | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(command, env=env, timeout=300, capture_output=True, text=True, check=False)
    assert "all match" in done.stdout, done.stderr


TILES = {"K": 70, "N": 19, "TILE_ROWS": 16, "TILE_K": 64, "TILE_N": 32}
VARIANTS = [
    ("product", TILES | {"TRANSPOSED": True, "RELU": True, "PRECISION": "ieee", "gate": None}),
    ("product", TILES | {"TRANSPOSED": False, "RELU": False, "PRECISION": "tf32", "bias": None, "starts": None}),
    ("product", TILES | {"TRANSPOSED": True, "RELU": False, "PRECISION": "ieee", "starts": None, "rows": 1}),
    ("weight_gradient", TILES | {"PRECISION": "ieee"}),
    ("weight_gradient", TILES | {"PRECISION": "tf32", "starts": None, "bias_grad": None}),
    ("adam", {"DECOUPLED": False, "MAXIMIZE": True, "TILE": 1024}),
    ("adam", {"DECOUPLED": True, "MAXIMIZE": False, "TILE": 1024, "active": None, "steps_stride": 1, "width": 1}),
]
TYPES = {"starts": "*i64", "table": "*fp64", "active": "*i1", "rows": "i32", "width": "i32"}


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(("name", "constants"), VARIANTS)
def test_compiles(name, constants, capability):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from orchestrator.kernels import triton_programs

    program = getattr(triton_programs, name)
    kinds = {arg: TYPES.get(arg, "i32" if arg.endswith("stride") else "*fp32") for arg in program.arg_names}
    source = ASTSource(program, kinds | dict.fromkeys(constants, "constexpr"), constants)
    compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32))
    assert compiled.asm["cubin"] and (".tf32" in compiled.asm["ptx"]) == (constants.get("PRECISION") == "tf32")
