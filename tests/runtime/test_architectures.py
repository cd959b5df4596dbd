"""Every kernel that an architecture can be given compiles for it, fits it, and uses its tensor cores."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

# Shared memory for one program in KiB, and the tensor-core instruction.
CARDS = {80: (163, "mma.sync"), 89: (99, "mma.sync"), 90: (227, "wgmma"), 100: (227, "tcgen05"), 120: (99, "mma.sync")}


@pytest.mark.parametrize("capability", CARDS)
def test_compiles(capability):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.offline", str(capability)]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    kernels = json.loads(done.stdout.splitlines()[-1])

    shared, instruction = CARDS[capability]
    expected = {"clear_scales", "line_scales", "cast", "fold_strips", "finish_sums", "decode", "matmul"} | (
        {"fp8", "bf16"} if capability == 90 else set()
    )
    assert {kernel["name"].removesuffix("_kernel") for kernel in kernels} == expected
    assert max(kernel["shared"] for kernel in kernels) <= shared * 1024
    assert any(kernel["fp8"] for kernel in kernels) == (capability >= 89)
    plain = {(kernel["fp8"], kernel["tile"]) for kernel in kernels if kernel["name"] == "matmul_kernel"}
    assert plain == {(fp8, tile) for fp8 in {False, capability >= 89} for tile in (64, 128)}

    for kernel in kernels:
        if kernel["name"] in ("matmul_kernel", "fp8_kernel", "bf16_kernel"):
            assert kernel["mma"] and all(name.startswith(instruction) for name in kernel["mma"]), kernel
            assert all(("e4m3" in name or "f8" in name) == kernel["fp8"] for name in kernel["mma"]), kernel
        if kernel["name"] == "matmul_kernel":
            assert kernel["adds_in_loop"] == kernel["fp8"], kernel  # FP8 partial sums move to float32 at each step
        if kernel["name"] in ("line_scales_kernel", "cast_kernel", "fold_strips_kernel"):
            assert kernel["wide_loads"], kernel
