import io

import ml_dtypes
import numpy as np
import pytest
import torch

import gpuopt
from gpuopt.quant.quantize import dequantize_op, quantize_op
from tests.oracle import DTYPES, assert_same, layouts, problem, relative_error
from tests.quant.public import every_way, raw
from tests.rounding import FORMATS as BLOCKS
from tests.rounding import rounded
from tests.watch import needs_trace

FORMATS = {"mxfp8": ml_dtypes.float8_e4m3fn, "mxfp8-e5m2": ml_dtypes.float8_e5m2}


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


@pytest.mark.parametrize("format", BLOCKS)
@pytest.mark.parametrize("shape", [(32, 256), (1, 1), (131, 33), (0, 5), (5, 0)])
def test_both_copies_at_any_shape(device, shape, format):
    (_, shared, block), fp4 = BLOCKS[format], "fp4" in format
    data_dtype = torch.uint8 if fp4 else torch.float8_e5m2 if "e5m2" in format else torch.float8_e4m3fn
    scale_dtype = {"mx": torch.float8_e8m0fnu, "nv": torch.float8_e4m3fn, "fp": torch.float32}[format[:2]]
    for dtype in DTYPES if format == "mxfp8" or device.type == "cpu" else DTYPES[:1]:
        x = problem(device, *shape, dtype=dtype)[0]
        for copy, flip in zip(gpuopt.quantize_both(x, format), (torch.detach, torch.t), strict=True):
            lines, length = flip(x).shape
            assert flip(copy.data).shape == (lines, -(-length // 2) if fp4 else length)
            assert flip(copy.scale).shape == (-(-lines // 128) if shared == 128 else lines, -(-length // block))
            assert (copy.data.dtype, copy.scale.dtype) == (data_dtype, scale_dtype)
            assert copy.data.is_contiguous() and copy.scale.is_contiguous()
            assert_same(flip(copy.dequantize()), rounded(flip(x), format).float())


@pytest.mark.parametrize("format", ["mxfp8-e5m2", "nvfp4", "fp8-1x128"])
@pytest.mark.parametrize("dim", [0, 1, 2, -1, -3])
def test_any_dim(device, dim, format):
    x = torch.randn(34, 3, 41, device=device)
    copy = gpuopt.quantize(x, format, dim)
    lines = x.movedim(dim, -1)
    expected = rounded(lines.reshape(-1, x.shape[dim]), format).reshape(lines.shape).movedim(-1, dim)
    assert_same(copy.dequantize(), expected.float())
    assert copy.data.is_contiguous() and copy.scale.is_contiguous() and copy.dim == dim % 3


@pytest.mark.parametrize("format", ["mxfp4-32x32", "nvfp4-16x16", "fp8-128x128"])
def test_square_blocks_give_both_copies_the_same_values(device, format):
    assert_same(*(copy.dequantize() for copy in gpuopt.quantize_both(problem(device, 150, 140)[0], format)))


@pytest.mark.parametrize("format", BLOCKS)
def test_zeros_stay_zeros_in_a_block_and_in_a_tensor(device, format):
    x = torch.zeros(130, 256, device=device)
    assert not gpuopt.quantize(x, format).dequantize().any()
    x[:128, :128] = torch.randn(128, 128) * 1e-6
    values = gpuopt.quantize(x, format).dequantize()
    assert relative_error(values, x) < 0.2 and not values[x == 0].any()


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


@pytest.mark.parametrize(
    ("format", "rounding"),
    [("mxfp8", "up"), ("mxfp8", "floor"), ("mxfp4", "up"), ("nvfp4", None), ("fp8-1x128", "up"), ("fp8-1x128", "none")],
)
def test_a_non_finite_value_spoils_its_block_and_no_other(any_device, format, rounding):
    block, x = BLOCKS[format][2], torch.randn(5, 256, device=any_device)
    x[:4, 130] = torch.tensor([float("nan"), -float("nan"), float("inf"), -float("inf")])
    spoiled = torch.zeros(5, 256, dtype=torch.bool)
    spoiled[:4, 128 : 128 + block] = True
    assert gpuopt.quantize(x, format, scale_rounding=rounding).scale.float()[:4, 128 // block].isnan().all()
    for _, _, values in every_way(x, format, scale_rounding=rounding):
        assert_same(values.isnan(), spoiled)
        assert relative_error(values[~spoiled], x.cpu()[~spoiled]) < 0.2


@pytest.mark.parametrize("format", ["mxfp8", "nvfp4", "fp8-128x128"])
@pytest.mark.parametrize(("rows", "columns"), [(True, False), (False, True), (True, True)])
def test_opcheck(real_device, rows, columns, format):
    x = torch.randn(45, 37, device=real_device).T
    torch.library.opcheck(quantize_op, (x, format, "up", rows, columns))
    copy = gpuopt.quantize(x, format, int(rows))
    parts = (copy._codes, copy._scale_bytes, format, copy.dim, copy._spare)
    torch.library.opcheck(dequantize_op, parts)


@pytest.mark.parametrize("format", ["mxfp8", "nvfp4", "fp8-128x128"])
def test_compiles(real_device, format):
    def round_trip(x):
        rows, columns = gpuopt.quantize_both(x, format)
        return rows.dequantize(), columns.dequantize(), rows.data.float(), rows.tensor_scale

    x = torch.randn(70, 41, device=real_device, requires_grad=True)
    assert_same(torch.compile(round_trip, fullgraph=True)(x), round_trip(x))


@pytest.mark.parametrize("format", BLOCKS)
def test_a_copy_and_its_parts_can_be_saved(format):
    copy = gpuopt.quantize(torch.randn(9, 71), format)
    for saved, read in ((copy, gpuopt.QuantizedTensor.dequantize), ([copy.data, copy.scale, copy.tensor_scale], list)):
        file = io.BytesIO()
        torch.save(saved, file)
        assert_same(read(torch.load(io.BytesIO(file.getvalue()), weights_only=False)), read(saved))


@pytest.mark.filterwarnings("ignore")
@needs_trace
def test_a_trace_serves_another_width_or_is_refused():
    x = torch.randn(9, 33)
    traced = torch.jit.trace(lambda x: gpuopt.quantize(x, "fp8-1x128").dequantize(), torch.randn(9, 70))
    assert_same(traced(x), gpuopt.quantize(x, "fp8-1x128").dequantize())
    with pytest.raises(NotImplementedError, match="cannot record quantizing to mxfp4"):
        torch.jit.trace(lambda x: gpuopt.quantize(x, "mxfp4").dequantize(), x)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: gpuopt.quantize(x, "fp8"), ValueError, "format must be one of 'mxfp8', .*; got 'fp8'"),
        (lambda x: gpuopt.quantize(x, "nvfp4", scale_rounding="up"), ValueError, "nvfp4 must be one of 'nearest'"),
        (lambda x: gpuopt.quantize(x, "fp8-1x128", scale_rounding="floor"), ValueError, "'up', 'none'; got 'floor'"),
        (lambda x: gpuopt.quantize(x, "mxfp8", stochastic_rounding=True), ValueError, "must be False for mxfp8"),
        (lambda x: gpuopt.quantize(x, "mxfp4", stochastic_rounding=1), TypeError, "True or False; got 1"),
        (lambda x: gpuopt.quantize(x[None], "nvfp4-16x16"), ValueError, r"x must be a matrix .* \[1, 2, 3\]"),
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
