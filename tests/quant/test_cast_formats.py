"""The FP4 and block FP8 cast kernels against their reference, and what `expand` makes of their copies."""

from dataclasses import replace

import pytest
import torch

from gpuopt.quant.cast import cast, expand, reference
from gpuopt.quant.formats import FORMATS
from gpuopt.quant.operand import Encoding
from gpuopt.runtime.device import describe
from tests.oracle import DTYPES, assert_same, layouts, problem
from tests.quant.casts import assert_cast, hard_values
from tests.rounding import rounded

NAMES = [name for name in FORMATS if not name.startswith("mxfp8")]
PAIRS = {name: [Encoding(FORMATS[name], FORMATS[name].scale.roundings[0])] * 2 for name in NAMES}
PAIRS |= {f"{name}, free": [Encoding(FORMATS[name], "none")] * 2 for name in ("fp8-1x128", "fp8-128x128")}
for name in ("mxfp4", "nvfp4"):
    gradient = replace(PAIRS[name][0], stochastic=True)
    PAIRS[f"{name}, X"] = [PAIRS[name][0], replace(PAIRS[name][0], hadamard=True)]
    PAIRS[f"{name}, dY"] = [gradient, replace(gradient, hadamard=True)]
BUSIEST = ["mxfp4, dY", "nvfp4, dY", "nvfp4-16x16", "fp8-1x128"]


@pytest.mark.parametrize("pair", PAIRS)
def test_each_encoding_matches_the_reference(kernel_device, pair):
    assert_cast(hard_values(kernel_device, 150, 144, torch.bfloat16), *PAIRS[pair])


@pytest.mark.parametrize("pair", BUSIEST)
def test_each_copy_alone_matches_the_reference(device, pair):
    rows, columns = PAIRS[pair]
    assert_cast(hard_values(device, 40, 144, torch.float16), rows, None)
    assert_cast(hard_values(device, 40, 144, torch.float32), None, columns)
    assert_cast(problem(device, 150, 40)[0], rows, None, torch.float32)


@pytest.mark.parametrize("pair", BUSIEST)
def test_whole_tiles_need_no_masks(kernel_device, pair, launches):
    x = problem(kernel_device, 128, 256)[0]
    for other, whole in ((x, True), (x[:-1], False), (x[:, :-16], False)):
        assert_cast(other, *PAIRS[pair])
        assert launches[-1].constants["JOBS"][0].row_share.whole == whole


@pytest.mark.parametrize("pair", BUSIEST)
def test_any_layout_or_single_line_matches_the_reference(device, pair):
    x = problem(device, 48, 80)[0]
    for other in (*layouts(x), x[:1].expand(48, 80), x[:17, :1], x[:1, :17], x[:0], x[:, :0]):
        assert_cast(other, *PAIRS[pair], torch.float32)


def test_the_two_copies_may_be_of_different_families(device):
    x, folded = problem(device, 150, 70)[0], Encoding(FORMATS["mxfp8"], folded=True)
    assert_cast(x, PAIRS["nvfp4, dY"][0], folded, torch.float32)
    assert_cast(x, PAIRS["fp8-1x128"][0], PAIRS["mxfp4, dY"][1], torch.float32)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("pair", PAIRS)
def test_many_tiles_in_each_register_layout(cuda, pair, dtype):
    """The dtype, the alignment and the strides each change how Triton spreads a tile over threads."""
    x = problem(cuda, 1040, 2064, dtype=dtype)[0]
    for other in (x, x[:, 1:], x.T) if dtype == torch.bfloat16 else (x,):
        assert_cast(other, *PAIRS[pair])
    if dtype == torch.bfloat16:
        assert_cast(x[:1024, :2048], *PAIRS[pair])
    if pair in NAMES:
        assert_cast(x, *[replace(PAIRS[pair][0], for_matmul=False)] * 2)


@pytest.mark.parametrize(
    ("format", "folded", "decoded"),
    [
        ("mxfp4", False, True),
        ("mxfp4", True, False),
        ("mxfp4", True, True),
        ("nvfp4", False, True),
        ("fp8-1x128", False, True),
    ],
)
def test_expanding_a_copy_gives_the_formats_values(any_device, format, folded, decoded):
    device, wanted = (
        describe(any_device),
        Encoding(FORMATS["mxfp8" if folded else format], folded=folded, decoded=decoded),
    )
    x = problem(any_device, 4200, 35)[0]
    x[:, 3] *= 2.0**-120
    x[:2000, 4] *= 2.0**-15
    x[:, 5], x[4100, 6], x[7, 8] = 0, 1e4, float("nan")
    copy = cast(device, x, None, PAIRS[format][1])[1]
    found = expand(device, copy, wanted)
    assert_same(found[:2], reference.expand(device, copy, wanted)[:2])

    values = (found.data if decoded else reference.values_of(found)).double()
    values = values * found.scale if format == "nvfp4" else values
    finite = [line for line in range(35) if line != 8]
    assert_same(values[finite, :4200], rounded(x.T[finite], format, folded))
    assert values[8, 7].isnan() and not values[finite, 4200:].any()
