"""Every kernel that an architecture can be given compiles for it, fits it, and uses its tensor cores."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

# Shared memory for one program in KiB, and the tensor-core instruction.
CARDS = {80: (163, "mma.sync"), 89: (99, "mma.sync"), 90: (227, "wgmma"), 100: (227, "tcgen05"), 120: (99, "mma.sync")}
ROOT = Path(__file__).parents[2]
SOURCE = "".join(path.read_text() for path in ROOT.glob("gpuopt/**/*.py"))
DEFINED = set(re.findall(r"def ([a-z]\w*_kernel)\(", SOURCE))
GLUON = {"fp8_kernel", "block_fp8_kernel", *(name for name in DEFINED if name.startswith("hopper_"))}


def compile_for(capability, *options):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.offline", str(capability), *options]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.slow
@pytest.mark.parametrize("capability", CARDS)
def test_compiles(capability):
    kernels = compile_for(capability)
    named = {name: [kernel for kernel in kernels if kernel["name"] == name] for name in {k["name"] for k in kernels}}
    assert named.keys() == kernels_of(capability)
    assert any(kernel["fp8"] for kernel in kernels) == (capability >= 89)
    assert any(kernel["tma"] for kernel in named["tiled_matmul_kernel"]) == (capability >= 90)
    assert {kernel["tile"][0] for kernel in named["plain_fp8_kernel"]} == {64, 128}
    for name in {"tiled_matmul_kernel", "hopper_matmul_kernel"} & named.keys():
        assert any(kernel["int8"] for kernel in named[name]), name
        for kernel in named[name]:
            assert all(("s32.s8.s8" in mma or "kind::i8" in mma) == kernel["int8"] for mma in kernel["mma"]), kernel
    if capability >= 100:
        assert {kernel["format"] for kernel in named["block_scaled_kernel"]} == {
            "mxfp8",
            "mxfp8-e5m2",
            "mxfp4",
            "nvfp4",
        }
    for name in ("softmax_kernel", "softmax_backward_kernel"):  # also compiled for rows that are not aligned
        assert any(kernel["wide_loads"] for kernel in named[name]), name
    assert_each_suits(capability, kernels)


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 89, 100])
def test_a_sample_compiles(capability):
    """What CI has time for."""
    kernels = compile_for(capability, "sample")
    assert {kernel["name"] for kernel in kernels} == kernels_of(capability)
    assert_each_suits(capability, kernels)


def test_a_sample_of_gluon_compiles():
    """Gluon's names move between Triton releases."""
    kernels = compile_for(90, "sample", "gluon")
    assert {kernel["name"] for kernel in kernels} == GLUON
    assert_each_suits(90, kernels)


def kernels_of(capability):
    return DEFINED - (GLUON if capability != 90 else set()) - ({"block_scaled_kernel"} if capability < 100 else set())


def assert_each_suits(capability, kernels):
    shared, instruction = CARDS[capability]
    assert max(kernel["shared"] for kernel in kernels) <= shared * 1024
    for kernel in kernels:
        if kernel["name"] == "tiled_matmul_kernel" and kernel["tile"][2] == 16:
            assert not kernel["mma"], kernel  # true float32 has no tensor-core instruction
        elif kernel["name"] == "block_scaled_kernel":
            assert kernel["mma"] and all(
                name.startswith(instruction) and "block_scale" in name for name in kernel["mma"]
            ), kernel
            assert all(("mxf4" in name) == ("fp4" in kernel["format"]) for name in kernel["mma"]), kernel
        elif kernel["name"] == "frozen_matmul_kernel":  # the only instruction that takes both operands from registers
            assert kernel["mma"] == ["mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"], kernel
            assert not kernel["shares_in_loop"], kernel
        elif "attention" in kernel["name"]:  # a tile of under 64 rows gets the older instruction
            allowed = (instruction, "mma.sync") if (kernel["held"] or 64) < 64 else instruction
            assert kernel["mma"] and all(name.startswith(allowed) for name in kernel["mma"]), kernel
            assert kernel["tma"] or kernel["wide_loads"], kernel
        elif kernel["name"].endswith(("matmul_kernel", "fp8_kernel")):
            # Triton 3.6 gives int8 the older instruction on sm_100.
            allowed = (
                (instruction, "mma.sync")
                if capability == 100 and kernel["int8"] and kernel["name"].startswith("tiled")
                else instruction
            )
            assert kernel["mma"] and all(name.startswith(allowed) for name in kernel["mma"]), kernel
            assert all(("e4m3" in name or "f8" in name) == kernel["fp8"] for name in kernel["mma"]), kernel
            assert all(("tf32" in name) == bool(kernel["tf32"]) for name in kernel["mma"]), kernel
        if kernel["name"] in ("plain_fp8_kernel", "tiled_matmul_kernel"):
            assert kernel["adds_in_loop"] == ("fp8" in kernel["name"]), kernel  # partial sums move to float32
        if kernel["name"].startswith(
            ("line_scales", "cast", "fold_strips", "rms_norm", "activation", "fused", "cross", "rescale")
        ):
            assert kernel["wide_loads"], kernel
