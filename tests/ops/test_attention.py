"""Attention's arithmetic, at each tile and edge."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import gpuopt
from gpuopt.runtime.device import Device, _known, describe
from tests.ops.cases import FEW_EXAMPLES, evaluate
from tests.oracle import DTYPES, assert_same, relative_error, require_memory
from tests.watch import saved_by


def operands(device, heads=(4, 2), lengths=(70, 90), widths=(32, 32), dtype=torch.bfloat16, batch=1):
    shapes = (heads[0], lengths[0], widths[0]), (heads[1], lengths[1], widths[0]), (heads[1], lengths[1], widths[1])
    return [torch.randn(batch, *shape).to(device, dtype) for shape in shapes]


def both(**options):
    functions = gpuopt.attention, F.scaled_dot_product_attention
    return [partial(function, enable_gqa=True, **options) for function in functions]


def assert_near(inputs, **options):
    """Against float64, in every row and column, within a few roundings of the dtype at that line's size or the whole's.

    PyTorch's own error is no measure at shapes that it has no fused kernel for, since it then works in float32.
    """
    ours, theirs = both(**options)
    found, true = evaluate(ours, inputs), evaluate(theirs, [x.double() for x in inputs])
    limit = 2 * torch.finfo(inputs[0].dtype).eps + 2**-18
    for index, (actual, exact) in enumerate(zip(found, true, strict=True)):
        assert (actual.shape, actual.dtype) == (exact.shape, inputs[0].dtype)
        for dim in (-1, -2):
            error, size = ((x**2).mean(dim).sqrt() for x in (actual - exact, exact))
            if (index, dim) == (1, -1):  # a query's gradient subtracts `out . dy`, and so takes on out's rounding
                size = size + (true[0] ** 2).mean(dim).sqrt()
            ratio = (error / (limit * (size + (exact**2).mean().sqrt()) + 2**-18)).max()
            assert ratio <= 1, f"result {index}, over dim {dim}: error is {ratio:.3g}x allowed"
    return found


@pytest.mark.parametrize(
    "dtype, width, group", [*((dtype, 64, 1) for dtype in DTYPES), (torch.bfloat16, 128, 2), (torch.bfloat16, 256, 1)]
)
@pytest.mark.parametrize("causal", [False, True])
def test_as_accurate_as_pytorchs_and_repeatable(device, causal, dtype, width, group):
    """At most twice the error of PyTorch's fused kernel: overall, in each column, and in each band of 20 rows.

    A single row at a causal edge hangs on one or two roundings, so either side can be nearly exact there by luck.
    """
    heads, tokens = (4, 1100) if device.type == "cuda" else (1, 100)
    inputs = operands(device, (heads * group, heads), (tokens, tokens), (width, width), dtype)
    ours, theirs = both(is_causal=causal)
    found, true = assert_near(inputs, is_causal=causal), evaluate(theirs, [x.double() for x in inputs])
    assert_same(found, evaluate(ours, inputs))
    for index, (*results, exact) in enumerate(zip(found, evaluate(theirs, inputs), true, strict=True)):
        error, allowed = ((result - exact).reshape(-1, 20, width).square() for result in results)
        for dim in ((0, 1, 2), (0, 1), (1, 2)):
            ratio = (error.sum(dim) / allowed.sum(dim)).sqrt().max()
            assert ratio <= 2, f"result {index}, over dim {dim}: error is {ratio:.3g}x PyTorch's"


@pytest.mark.parametrize("widths", [(1, 1), (24, 40), (72, 72), (128, 19), (192, 128), (8, 256)])
def test_odd_shapes_of_heads(any_device, widths):
    assert_near(operands(any_device, (2, 1), (70, 67), widths), is_causal=True)


@pytest.mark.parametrize("widths", [(72, 19), (130, 256)])
def test_wide_heads_in_float32(device, widths):
    assert_near(operands(device, (1, 1), (40, 37), widths, torch.float32), is_causal=True)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("width", [16, 128, 256])
def test_ragged_edges(any_device, width, causal):
    lengths = [(1, 1), (1, 130), (130, 1), (64, 128), (129, 65)]
    if any_device.type == "cuda":
        lengths += [(128, 128), (127, 129), (256, 257), (385, 1000), (1000, 385), (640, 640)]
    elif width > 16:
        lengths = lengths[-1:]
    for pair in lengths:
        assert_near(operands(any_device, (1, 1), pair, (width, width)), is_causal=causal)


@pytest.mark.parametrize("width", [64, 128])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("heads, lengths", [((24, 12), (1100, 1350)), ((24, 1), (1350, 1100))])
def test_programs_that_take_many_tiles(cuda, heads, lengths, causal, width):
    inputs = operands(cuda, heads, lengths, (width, width), batch=5)
    found = assert_near(inputs, is_causal=causal)
    for _ in range(20):
        assert_same(evaluate(both(is_causal=causal)[0], inputs), found)


@FEW_EXAMPLES
@given(st.integers(1, 2), st.integers(1, 3), st.tuples(*[st.integers(1, 70)] * 2), st.booleans(), st.randoms())
def test_any_shape_and_order_of_dimensions(device, shared, group, lengths, causal, random):
    inputs = operands(device, (shared * group, shared), lengths, batch=2)
    orders = [random.sample(range(4), 4) for _ in inputs]
    shuffled = [
        torch.empty_permuted(x.shape, order, dtype=x.dtype, device=device).copy_(x)
        for x, order in zip(inputs, orders, strict=True)
    ]
    assert_near(shuffled, is_causal=causal)


@pytest.mark.parametrize("parts", [1, 2, 6])
def test_a_group_of_heads_cut_into_parts(kernel_device, monkeypatch, parts):
    monkeypatch.setattr("gpuopt.ops.attention.launcher.choose_parts", lambda *_: parts)
    assert_near(operands(kernel_device, (12, 2), (20, 30)), is_causal=True)


def test_groups_are_cut_only_to_fill_the_card():
    config = pytest.importorskip("gpuopt.ops.attention.config")
    card = Device(90, 132)
    for sizes, parts in (((4, 32, 4, 4096, 4096), 1), ((1, 32, 32, 4096, 4096), 8), ((1, 7, 7, 9, 9), 7)):
        assert config.choose_parts(card, config.Sizes(*sizes)) == parts


@pytest.mark.parametrize("scale", [0.3, 1, -0.2, 0.0, 1e-30])
def test_scale(device, scale):
    inputs = operands(device, (1, 1), (20, 30))
    # PyTorch's takes a square root, so it is given the scale in the queries.
    true = evaluate(lambda q, k, v: both(is_causal=True, scale=1)[1](q * scale, k, v), [x.double() for x in inputs])
    for found, expected in zip(evaluate(both(is_causal=True, scale=scale)[0], inputs), true, strict=True):
        assert (found - expected).norm() <= 0.02 * expected.norm()


@pytest.mark.parametrize("size", [2.0**8, 2.0**20])
def test_huge_scores_of_either_sign(any_device, size):
    """Each row picks one key. An exponent that is off by one rounding of such a score would overflow."""
    q, k, v = operands(any_device, (1, 1), (40, 70))
    q, k = (x.mul(32).round().div(32) for x in (q, k))  # so that a score is the same in any order of summation
    for queries in (q * size, -q.abs() * size):
        inputs = [queries, k.abs() * size, v]
        found, true = evaluate(both()[0], inputs), evaluate(both()[1], [x.double() for x in inputs])
        assert all(x.isfinite().all() for x in found)
        assert relative_error(found[0], true[0]) < 0.01 and relative_error(found[3], true[3]) < 0.01


def test_an_offset_that_all_keys_share(device):
    """It cancels in the queries' gradient only as far as each row's probabilities add up to 1."""
    q, k, v = operands(device, (2, 2), (64, 64), (64, 64), torch.float32)
    true = evaluate(both()[1], [x.double() for x in (q, k + 100, v)])[1]
    ours, theirs = (relative_error(evaluate(function, [q, k + 100, v])[1], true) for function in both())
    assert ours <= 2 * theirs


def test_scores_of_minus_infinity_get_no_weight(device):
    q, k, v = operands(device, (1, 1), (20, 400))
    k[:, :, :128] = k[:, :, 256:] = -torch.inf  # whole steps at both ends, wherever a kernel starts
    found, true = gpuopt.attention(q.abs(), k, v), both()[1](*(x.double() for x in (q.abs(), k, v)))
    assert relative_error(found, true) < 0.01


def test_a_causal_row_depends_on_no_later_token(device):
    inputs = operands(device, (1, 1), (140, 140))
    before = gpuopt.attention(*inputs, is_causal=True)
    for x in inputs:
        x[:, :, 135:] = 1000
    assert_same(gpuopt.attention(*inputs, is_causal=True)[:, :, :135], before[:, :, :135])


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_nan_and_infinity_reach_the_results(device, value):
    for index in range(4):
        tensors = operands(device, (1, 1), (20, 20), dtype=torch.float16)
        tensors.append(torch.randn_like(tensors[0]))
        tensors[index][0, 0, 7, 5] = value
        out, dq, dk, dv = evaluate(both(is_causal=True)[0], tensors[:3], tensors[3:])
        assert not dq.isfinite().all() and not dk.isfinite().all()
        assert out.isfinite().all() == (index == 3) and dv.isfinite().all() == (index == 2)


def test_saves_its_inputs_its_output_and_a_number_for_each_row(real_device):
    q, k, v = (x.requires_grad_() for x in operands(real_device))
    results = []
    *shared, extra = saved_by(lambda: results.append(gpuopt.attention(q, k, v, enable_gqa=True)))
    assert [x.data_ptr() for x in shared] == [x.data_ptr() for x in (q, k, v, *results)]
    assert (extra.shape, extra.dtype) == (q.shape[:3], torch.float32)


def test_hopper_runs_its_own_kernels_up_to_a_width(cuda, launches):
    for width in (128, 136):
        evaluate(both()[0], operands(cuda, widths=(width, width)))
    expected = [describe(cuda).gluon] * 3 + [False] * 3
    assert [launch.kernel.__name__.startswith("hopper") for launch in launches] == expected


@pytest.mark.parametrize("width", [64, 128])
def test_the_plain_kernels_of_a_hopper_without_gluon(cuda, monkeypatch, width):
    if describe(cuda).capability != 90:
        pytest.skip("needs Hopper")
    monkeypatch.setitem(_known, cuda, Device(90, 132))
    assert_near(operands(cuda, (1, 1), (385, 300), (width, width)), is_causal=True)


@pytest.mark.large
@pytest.mark.parametrize("width", [128, 256])
def test_the_last_batch_past_2_to_the_31_is_reached(cuda, width):
    require_memory(48)
    small = operands(cuda, (2, 2), (128, 128), (width, width))
    small.append(torch.randn_like(small[0]))
    large = [x.new_zeros(2**31 // x.numel() + 1, *x.shape[1:]) for x in small]
    for x, last in zip(large, small, strict=True):
        x[-1:] = last
    found, expected = (evaluate(both(is_causal=True)[0], each[:3], each[3:]) for each in (large, small))
    assert_same([x[-1:] for x in found], expected)
