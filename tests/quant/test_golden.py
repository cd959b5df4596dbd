"""`quantize` against vectors made by torchao's and TransformerEngine's reference code."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch

import gpuopt
from gpuopt.quant.cast import cast
from gpuopt.quant.formats import FORMATS
from gpuopt.quant.operand import Encoding
from gpuopt.runtime.device import describe
from tests.oracle import assert_same
from tests.quant.public import every_way, unpacked

GOLDEN = Path(os.environ.get("GPUOPT_TEST_GOLDEN", Path(__file__).parents[3] / "shared" / "golden"))
pytestmark = pytest.mark.skipif(not GOLDEN.is_dir(), reason="no golden vectors; set GPUOPT_TEST_GOLDEN")
MX = {"e4m3": "mxfp8", "e5m2": "mxfp8-e5m2", "e2m1": "mxfp4"}


def load(name, *keys):
    golden = np.load(GOLDEN / f"{name}.npz")
    return [torch.from_numpy(golden[key]) for key in keys]


@pytest.mark.parametrize("name", [f"{e}_{rule}" for e in MX for rule in ("rceil", "floor")] + ["e4m3_rceil_nonfinite"])
def test_mx(any_device, name):
    x, codes, scales, values = load(f"mx_{name}", "x", "packed" if "e2m1" in name else "codes", "scales", "dequant")
    finite = (scales != 255).repeat_interleave(codes.shape[1] // scales.shape[1], 1)
    for found in every_way(x.to(any_device), MX[name[:4]], scale_rounding="up" if "rceil" in name else "floor"):
        assert_same((found[0][finite], *found[1:]), (codes[finite], scales, values))


@pytest.mark.parametrize("scales", ["pow2", "fp32"])
@pytest.mark.parametrize("block", ["1x128", "128x128"])
def test_block_fp8(any_device, block, scales):
    x, *expected = load(f"fp8block_te_{block}_{scales}", "x", "codes", "scales", "dequant")
    for found in every_way(x.to(any_device), f"fp8-{block}", scale_rounding="up" if scales == "pow2" else "none"):
        assert_same(list(found), expected)


def assert_nvfp4_codes(packed, expected, scales):
    """That reference drops the sign of an exact zero, and its codes under a zero scale mean nothing."""
    meant = (scales != 0).repeat_interleave(16, 1)
    assert_same(*(codes.masked_fill(codes == 8, 0)[meant] for codes in (unpacked(packed), expected)))


@pytest.mark.parametrize(("block", "format"), [("1x16", "nvfp4"), ("16x16", "nvfp4-16x16")])
def test_nvfp4(any_device, block, format):
    cases = load(f"nvfp4_te_{block}", "x", "codes", "scales", "amax", "dequant")
    for x, codes, scales, largest, values in zip(*cases, strict=True):
        assert_same(gpuopt.quantize(x.to(any_device), format).tensor_scale.cpu(), (largest.double() / 2688).float())
        for found in every_way(x.to(any_device), format):
            assert_nvfp4_codes(found[0], codes, scales)
            assert_same(found[1:], (scales, values))


def test_nvfp4_after_the_hadamard_transform(any_device):
    encoding = Encoding(FORMATS["nvfp4"], "nearest", hadamard=True)
    for x, codes, scales, largest in zip(*load("nvfp4_te_rht", "x", "codes", "scales", "amax"), strict=True):
        copy = cast(describe(any_device), x.to(any_device, torch.bfloat16), None, encoding)[1]
        assert_nvfp4_codes(copy.data.cpu(), codes, scales)
        assert_same(copy.scale[16:].view(2, 48).T.cpu(), scales)
        assert_same(copy.scale[4:8].view(torch.float32)[0].cpu(), largest)
