"""The MXFP8 cast kernels against their reference, in the private encodings that matmuls read."""

import pytest
import torch

from gpuopt.quant.cast import cast, expand
from gpuopt.quant.formats import FORMATS
from gpuopt.quant.operand import Encoding
from gpuopt.runtime.device import describe
from tests.oracle import DTYPES, assert_same, layouts, problem
from tests.quant.casts import assert_cast, hard_values
from tests.rounding import rounded

pytest.importorskip("triton")
from gpuopt.quant.cast import config

MXFP8 = ("mxfp8", "mxfp8-e5m2")
ENCODINGS = {
    (format, folded, decoded): Encoding(FORMATS[format], folded=folded, decoded=decoded)
    for format in MXFP8
    for folded in (False, True)
    for decoded in (False, True)
}
LOCAL, FOLDED = Encoding(FORMATS["mxfp8"], local=True), ENCODINGS["mxfp8", True, False]
PUBLIC = Encoding(FORMATS["mxfp8"], for_matmul=False)


@pytest.fixture(autouse=True, params=["tiles", "strips"])
def _either_way_to_fold(request, monkeypatch, replanned):
    """Folded casts go through each of their kernels, whatever the size."""
    arguments = request.node.callspec.params
    encoding = arguments.get("encoding") or ENCODINGS.get(arguments.get("key"))
    if request.param == "strips" and not arguments.get("folded", encoding is None or encoding.folded):
        pytest.skip("only folded casts go by strips")
    monkeypatch.setattr(config, "in_one_launch", lambda *shape: request.param == "strips")


@pytest.mark.parametrize("key", ENCODINGS, ids=str)
def test_each_encoding_matches_the_reference(kernel_device, key):
    assert_cast(hard_values(kernel_device, 70, 144, torch.bfloat16), ENCODINGS[key], ENCODINGS[key])


@pytest.mark.parametrize(
    ("rows", "columns"),
    [(LOCAL, None), (None, LOCAL), (LOCAL, LOCAL), (LOCAL, FOLDED), (FOLDED, LOCAL), (LOCAL, PUBLIC)],
    ids=["rows", "columns", "both", "X", "folded rows", "exact columns"],
)
def test_local_copies_match_the_reference(kernel_device, rows, columns):
    on_gpu = kernel_device.type == "cuda"
    assert_cast(hard_values(kernel_device, *((1040, 2064) if on_gpu else (262, 272)), torch.bfloat16), rows, columns)
    x = problem(kernel_device, *((700, 530) if on_gpu else (9, 270)), dtype=torch.float32)[0]
    assert_cast(x.T, rows, columns, torch.float32)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("folded", [False, True])
@pytest.mark.parametrize("wanted", ["rows", "columns", "both"])
def test_each_set_of_copies_matches_the_reference(device, wanted, folded, dtype):
    rows, columns = ENCODINGS["mxfp8", folded, not folded], ENCODINGS["mxfp8", folded, False]
    x = hard_values(device, 40, 144, dtype)
    assert_cast(x, None if wanted == "columns" else rows, None if wanted == "rows" else columns)


@pytest.mark.parametrize("folded", [False, True])
def test_any_layout_matches_the_reference(device, folded):
    encoding = ENCODINGS["mxfp8", folded, not folded]
    x = problem(device, 48, 80)[0]
    assert_cast(problem(device, 290, 530)[0], encoding, encoding, torch.float32)
    for other in (*layouts(x), x[:1].expand(48, 80), x[:, :1].expand(48, 80)):
        assert_cast(other, encoding, encoding, torch.float32)


@pytest.mark.parametrize("format", MXFP8)
@pytest.mark.parametrize("folded", [False, True])
def test_decoding_a_saved_copy_gives_the_formats_values(any_device, format, folded):
    x = problem(any_device, 290, 19)[0]
    x[:, 3] *= 2.0**-120
    x[:100, 4] *= 2.0**-15
    columns = cast(describe(any_device), x, None, ENCODINGS[format, folded, False])[1]
    values = expand(describe(any_device), columns, ENCODINGS[format, folded, True]).data
    assert_same(values[:, :290].double(), rounded(x.T, format, folded))
    assert values.shape == (19, 320) and not values[:, 290:].any()


@pytest.mark.parametrize("key", ENCODINGS, ids=str)
def test_a_single_line_is_padded_with_zeros(device, key):
    for shape in [(17, 1), (1, 17), (1, 1)]:
        assert_cast(problem(device, *shape)[0], ENCODINGS[key], ENCODINGS[key])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("encoding", [*list(ENCODINGS.values())[:3], LOCAL, PUBLIC])
def test_many_tiles_in_each_register_layout(cuda, encoding, dtype):
    """The dtype, the alignment and the strides each change how Triton spreads a tile over threads."""
    x = problem(cuda, 1040, 2064, dtype=dtype)[0]
    for other in (x, x[:, 1:], x.T):
        assert_cast(other, encoding, encoding)


def test_column_sums_are_reduced_in_float32(real_device):
    x = (torch.randn(65536, 128, device=real_device) + 1).bfloat16()
    assert_cast(x, ENCODINGS["mxfp8", True, False], None, torch.bfloat16)


@pytest.mark.parametrize("shape", [(0, 40), (40, 0)], ids=str)
def test_lines_of_no_length_get_their_scales(device, shape):
    for rows, columns in ((FOLDED, FOLDED), (LOCAL, FOLDED), (LOCAL, LOCAL)):
        assert_cast(torch.zeros(shape, device=device), rows, columns, torch.float32)
