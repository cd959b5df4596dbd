import os
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch

import gpuopt
from gpuopt.quant.quantize import dequantize_op, quantize_op
from tests.oracle import DTYPES, assert_same, layouts, problem, rounded

GOLDEN = Path(os.environ.get("GPUOPT_TEST_GOLDEN", Path(__file__).parents[3] / "shared" / "golden"))
FORMATS = {"mxfp8": ml_dtypes.float8_e4m3fn, "mxfp8-e5m2": ml_dtypes.float8_e5m2}


def raw(quantized):
    return quantized.data.view(torch.uint8).cpu(), quantized.scale.view(torch.uint8).cpu()


def every_way(x, format, **options):
    """Codes, scales and values of x's rows: from the row and the column kernel, alone and together."""
    flipped = x.T.contiguous()
    for copy in (gpuopt.quantize(x, format, **options), gpuopt.quantize_both(x, format, **options)[0]):
        yield *raw(copy), copy.dequantize().cpu()
    for copy in (gpuopt.quantize(flipped, format, 0, **options), gpuopt.quantize_both(flipped, format, **options)[1]):
        yield *(part.T for part in raw(copy)), copy.dequantize().cpu().T


@pytest.mark.skipif(not GOLDEN.is_dir(), reason="no golden vectors; set GPUOPT_TEST_GOLDEN")
@pytest.mark.parametrize("name", ["e4m3_rceil", "e4m3_floor", "e5m2_rceil", "e5m2_floor", "e4m3_rceil_nonfinite"])
def test_golden_vectors(any_device, name):
    golden = np.load(GOLDEN / f"mx_{name}.npz")
    x, codes, scales, values = (torch.from_numpy(golden[key]) for key in ("x", "codes", "scales", "dequant"))
    finite = (scales != 255).repeat_interleave(32, 1)
    format, rounding = "mxfp8" if "e4m3" in name else "mxfp8-e5m2", "up" if "rceil" in name else "floor"
    for found_codes, found_scales, found_values in every_way(x.to(any_device), format, scale_rounding=rounding):
        assert_same((found_codes[finite], found_scales, found_values), (codes[finite], scales, values))


@pytest.mark.parametrize("format", FORMATS)
def test_every_tie_and_its_neighbours_round_as_ml_dtypes_does(any_device, format):
    grid = np.arange(128, dtype=np.uint8).view(FORMATS[format]).astype(np.float32)
    grid = grid[np.isfinite(grid)]
    ties = (grid[1:] + grid[:-1]) / 2
    values = np.concatenate([grid, ties, np.nextafter(ties, np.inf), np.nextafter(ties, 0)])
    values = np.resize(np.concatenate([values, -values]), (33, 31))
    x = np.concatenate([np.full((33, 1), grid.max()), values], axis=1)  # the first column makes every scale 1
    for codes, scales, _ in every_way(torch.from_numpy(x).to(any_device), format):
        assert (scales == 127).all()
        assert_same(codes, torch.from_numpy(x.astype(FORMATS[format]).view(np.uint8)))


@pytest.mark.parametrize(
    ("largest", "up", "floor"),
    [(0.0, 0, 0), (1e-45, 0, 0), (256.0, 127, 127), (448.0, 127, 127), (448.0001, 128, 127), (3.4e38, 247, 246)],
)
def test_scale_rules(any_device, largest, up, floor):
    x = torch.tensor([[-largest, 0.0]], device=any_device)
    assert raw(gpuopt.quantize(x, "mxfp8"))[1].item() == up
    assert raw(gpuopt.quantize(x, "mxfp8", scale_rounding="floor"))[1].item() == floor


def test_floor_clips_instead_of_overflowing(any_device):
    x = torch.tensor([511.0, -480.0, 1.0], device=any_device)
    assert gpuopt.quantize(x, "mxfp8", scale_rounding="floor").dequantize().tolist() == [448.0, -448.0, 1.0]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(32, 256), (1, 1), (67, 33), (0, 5), (5, 0)])
def test_both_copies_at_any_shape(device, shape, dtype):
    x = problem(device, *shape, dtype=dtype)[0]
    rows, columns = gpuopt.quantize_both(x, "mxfp8")
    assert rows.scale.shape == (shape[0], -(-shape[1] // 32))
    assert columns.scale.shape == (-(-shape[0] // 32), shape[1])
    for copy in (rows, columns):
        assert (copy.data.shape, copy.data.dtype, copy.scale.dtype) == (
            shape,
            torch.float8_e4m3fn,
            torch.float8_e8m0fnu,
        )
        assert copy.data.is_contiguous() and copy.scale.is_contiguous()
    assert_same(rows.dequantize(torch.float64), rounded(x))
    assert_same(columns.dequantize(torch.float64), rounded(x.T).T)


@pytest.mark.parametrize("dim", [0, 1, 2, -1, -3])
def test_any_dim(device, dim):
    x = torch.randn(34, 3, 40, device=device)
    copy = gpuopt.quantize(x, "mxfp8-e5m2", dim)
    lines = x.movedim(dim, -1)
    expected = rounded(lines.reshape(-1, x.shape[dim]), "mxfp8-e5m2").reshape(lines.shape).movedim(-1, dim)
    assert_same(copy.dequantize(torch.float64), expected)
    assert copy.data.is_contiguous() and copy.scale.is_contiguous() and copy.dim == dim % 3


def test_column_blocks_run_through_leading_dimensions(device):
    x = torch.randn(3, 20, 8, device=device)
    rows, columns = gpuopt.quantize_both(x, "mxfp8")
    assert_same(raw(rows), raw(gpuopt.quantize(x, "mxfp8")))
    assert_same(raw(columns), raw(gpuopt.quantize(x.reshape(60, 8), "mxfp8", 0)))


def test_any_layout(device):
    x = problem(device, 48, 80)[0]
    expected = [raw(copy) for copy in gpuopt.quantize_both(x, "mxfp8")]
    for other in (*layouts(x), (-x)._neg_view()):
        assert_same([raw(copy) for copy in gpuopt.quantize_both(other, "mxfp8")], expected)


@pytest.mark.parametrize("rounding", ["up", "floor"])
@pytest.mark.parametrize("bad", [float("nan"), -float("nan"), float("inf"), -float("inf")])
def test_a_non_finite_value_spoils_its_block_and_no_other(any_device, bad, rounding):
    x = torch.randn(3, 96, device=any_device)
    x[1, 40] = bad
    spoiled = torch.zeros(3, 96, dtype=torch.bool)
    spoiled[1, 32:64] = True
    for _, scales, values in every_way(x, "mxfp8", scale_rounding=rounding):
        assert scales[1, 1] == 255
        assert_same(values.isnan(), spoiled)


@pytest.mark.parametrize(("rows", "columns"), [(True, False), (False, True), (True, True)])
def test_opcheck(real_device, rows, columns):
    x = torch.randn(45, 37, device=real_device).T
    torch.library.opcheck(quantize_op, (x, "mxfp8", "up", rows, columns))
    codes, scale, *_ = quantize_op(x, "mxfp8", "up", rows, columns)
    torch.library.opcheck(dequantize_op, (codes, scale, "mxfp8", int(rows)))


def test_compiles(real_device):
    def round_trip(x):
        rows, columns = gpuopt.quantize_both(x, "mxfp8")
        return rows.dequantize(), columns.dequantize(), rows.data.float()

    x = torch.randn(70, 40, device=real_device, requires_grad=True)
    assert_same(torch.compile(round_trip, fullgraph=True)(x), round_trip(x))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: gpuopt.quantize(x, "fp8"), ValueError, "format must be one of 'mxfp8', 'mxfp8-e5m2'; got 'fp8'"),
        (lambda x: gpuopt.quantize(x, "mxfp8", 2), ValueError, "dim must be an integer from -2 to 1; got 2"),
        (lambda x: gpuopt.quantize_both(x, "mxfp8", scale_rounding="none"), ValueError, "scale_rounding .* got 'none'"),
        (lambda x: gpuopt.quantize(x.double(), "mxfp8"), TypeError, "x must be bfloat16, .* got torch.float64"),
        (lambda x: gpuopt.quantize(x.to_sparse(), "mxfp8"), TypeError, "x must be a dense tensor"),
        (lambda x: gpuopt.quantize([1.0], "mxfp8"), TypeError, "x must be a torch.Tensor; got list"),
        (lambda x: gpuopt.quantize(x[0, 0], "mxfp8"), ValueError, "at least one dimension"),
        (lambda x: gpuopt.quantize(x, "mxfp8").dequantize(torch.int8), TypeError, "dtype .* got torch.int8"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(2, 3))
