"""Every kernel that an architecture can be given compiles for it, fits it, uses its tensor cores and spills little."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from gpuopt.runtime import compat

pytest.importorskip("triton")

# Shared memory for one program in KiB, and the tensor-core instruction.
GPUS = {80: (163, "mma.sync"), 89: (99, "mma.sync"), 90: (227, "wgmma"), 100: (227, "tcgen05"), 120: (99, "mma.sync")}
ROOT = Path(__file__).parents[2]
SOURCE = "".join(path.read_text() for path in ROOT.glob("gpuopt/**/*.py"))
DEFINED = set(re.findall(r"def ([a-z]\w*_kernel)\(", SOURCE))
# Bytes of each thread's registers. The warp-specialized kernels' are nearly all outside their inner loops.
SPILLS = dict(scan_kernel=0, cast_kernel=64, frozen_matmul_kernel=64, hopper_fp8_kernel=128, hopper_matmul_kernel=64)
SPILLS |= dict(hopper_fp8_activation_kernel=16, hopper_frozen_kernel=128)
JOBS = {"tiles", "rows", "squares", "strips", "blocks", "clear"}
GLUON = {name for name in DEFINED if name.startswith("hopper_")}


def run_module(*arguments):
    """The last line that it prints, outside the interpreter."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run([sys.executable, "-m", *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout.splitlines()[-1]


def compile_for(capability, *options):
    return json.loads(run_module("tests.offline", str(capability), *options))


@pytest.mark.slow
@pytest.mark.parametrize("capability", GPUS)
def test_compiles(capability):
    kernels = compile_for(capability)
    named = {name: [kernel for kernel in kernels if kernel["name"] == name] for name in {k["name"] for k in kernels}}
    assert named.keys() == kernels_of(capability)
    assert any(kernel["fp8"] for kernel in kernels) == (capability >= 89)
    assert any(kernel["tma"] for kernel in named["tiled_matmul_kernel"]) == (capability >= 90)
    assert {kernel["tile"][0] for kernel in kernels if kernel["step"] == "fp8_step"} == {64, 128}
    assert {job for kernel in named["cast_kernel"] for job in kernel["jobs"]} == JOBS
    for name in {"tiled_matmul_kernel", "hopper_matmul_kernel"} & named.keys():
        plain = [kernel for kernel in named[name] if kernel["step"] is None]
        assert any(kernel["int8"] for kernel in plain), name
        for kernel in plain:
            assert all(("s32.s8.s8" in mma or "kind::i8" in mma) == kernel["int8"] for mma in kernel["mma"]), kernel
    if capability >= 100:
        assert {kernel["format"] for kernel in kernels if kernel["step"] == "block_scaled_step"} == {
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
    assert any(kernel["step"] == "block_scaled_step" for kernel in kernels) == (capability >= 100)
    assert_each_suits(capability, kernels)


@pytest.mark.slow
def test_the_fragile_kernels_compile():
    """What CI has time for on the newest Triton."""
    kernels = compile_for(90, "sample", "fragile")
    assert {kernel["name"] for kernel in kernels} == GLUON | {"scan_kernel", "cast_kernel", "frozen_matmul_kernel"}
    assert_each_suits(90, kernels)


@pytest.mark.slow
def test_sizes_of_one_compile():
    traced = compile_for(90, "ones")
    assert {name for name, _ in traced} == DEFINED - {"scan_kernel", "cast_kernel"}
    assert not [error for _, error in traced if error]


def test_a_direct_launch_passes_what_tritons_own_does():
    if not compat.is_known_triton():
        pytest.skip("no direct launcher for this Triton")
    assert run_module("tests.runtime.launchers") == "11 3"  # launches, and those with descriptors


def kernels_of(capability):
    return DEFINED - (GLUON if capability != 90 else set())


def assert_each_suits(capability, kernels):
    shared, instruction = GPUS[capability]
    assert max(kernel["shared"] for kernel in kernels) <= shared * 1024
    for kernel in kernels:
        if kernel["rank"] or kernel["name"] == "thin_kernel":  # an adapter's products, beside any of the base
            assert any("f16" in name for name in kernel["mma"]), kernel
            others = [name for name in kernel["mma"] if "f16" not in name]
            kernel = kernel | {"mma": others or kernel["mma"]}
        if kernel["name"] == "tiled_matmul_kernel" and kernel["tile"][2] == 16:
            assert not kernel["mma"], kernel  # true float32 has no tensor-core instruction
        elif kernel["step"] == "block_scaled_step":
            assert kernel["mma"] and all(
                name.startswith(instruction) and "block_scale" in name for name in kernel["mma"]
            ), kernel
            assert all(("mxf4" in name) == ("fp4" in kernel["format"]) for name in kernel["mma"]), kernel
        elif kernel["name"] == "frozen_matmul_kernel":  # the only instruction that takes both operands from registers
            assert kernel["mma"] == ["mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"], kernel
            assert not (kernel["shares_in_loop"] or kernel["barriers_in_loop"]), kernel
        elif kernel["name"] == "hopper_frozen_kernel":
            assert kernel["mma"] and all(("e4m3" in name) == kernel["fp8"] for name in kernel["mma"]), kernel
            assert not kernel["serialized"], kernel
        elif "attention" in kernel["name"]:  # a tile of under 64 rows gets the older instruction
            allowed = (instruction, "mma.sync") if (kernel["held"] or 64) < 64 else instruction
            assert kernel["mma"] and all(name.startswith(allowed) for name in kernel["mma"]), kernel
            assert kernel["tma"] or kernel["wide_loads"], kernel
        elif kernel["name"].endswith(("matmul_kernel", "fp8_kernel", "fp8_activation_kernel")):
            # Triton 3.6 gives int8 the older instruction on sm_100.
            allowed = (
                (instruction, "mma.sync")
                if capability == 100 and kernel["int8"] and kernel["name"].startswith("tiled")
                else instruction
            )
            assert kernel["mma"] and all(name.startswith(allowed) for name in kernel["mma"]), kernel
            assert all(("e4m3" in name or "f8" in name) == kernel["fp8"] for name in kernel["mma"]), kernel
            assert all(("tf32" in name) == bool(kernel["tf32"]) for name in kernel["mma"]), kernel
        if kernel["name"] == "tiled_matmul_kernel":
            assert kernel["adds_in_loop"] == (kernel["step"] == "fp8_step"), kernel  # partial sums move to float32
        narrow = set(kernel["jobs"]) == {"clear"} or (kernel["name"] == "scan_kernel" and "blocks" in kernel["jobs"])
        if (
            kernel["name"].startswith(("scan", "cast", "norm", "rotary", "activation", "cross", "rescale", "thin"))
            and not narrow
        ):
            assert kernel["wide_loads"], kernel
        if capability == 90:  # the only one that they are tuned for
            allowed = max(256, 8 * kernel["rank"]) if kernel["rank"] else SPILLS.get(kernel["name"], 1024)
            assert kernel["spilled"] <= allowed, kernel
            assert not kernel["jobs"] or kernel["barriers"] <= 32 * len(kernel["jobs"]), kernel
