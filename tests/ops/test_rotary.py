"""`rotary`, against the formula that transformers uses."""

from functools import partial

import pytest
import torch

import gpuopt
from tests.ops.cases import EPS, assert_accurate, evaluate, incoming
from tests.oracle import DTYPES, assert_same
from tests.watch import Recorder, saved_by

BF16 = torch.bfloat16


def normalized(x, weight, round_before_weight=False, weight_offset=0.0):
    wide = x if x.dtype == torch.float64 else x.float()
    wide = wide * (wide.square().mean(-1, keepdim=True) + EPS).rsqrt()
    if round_before_weight:
        return weight * wide.to(x.dtype)
    return (wide * (weight.to(wide.dtype) + weight_offset)).to(x.dtype)


def theirs(tables, q, k, *weights, **options):
    pair = [normalized(x, w, **options) for x, w in zip((q, k), weights, strict=True)] if weights else (q, k)
    half = q.shape[-1] // 2
    return tuple(x * tables[0] + torch.cat((-x[..., half:], x[..., :half]), -1) * tables[1] for x in pair)


def ours(tables, q, k, *weights, **options):
    return gpuopt.rotary(
        q, k, *tables, **dict(zip(("q_weight", "k_weight"), weights, strict=False)), eps=EPS, **options
    )


def problem(device, batch=2, heads=(6, 2), tokens=19, width=16, dtype=BF16, normed=True):
    """As an attention has them. The tables are not those of angles, so that a half in the wrong place shows."""
    pair = [torch.randn(batch, tokens, count, width).to(device, dtype).transpose(1, 2) for count in heads]
    weights = [torch.randn(width).mul(0.3).add(1).to(device, dtype) for _ in range(2 * normed)]
    return tuple(torch.randn(2, 1, 1, tokens, width).to(device, dtype)), pair + weights


def check(tables, inputs, **options):
    return assert_accurate(partial(ours, tables, **options), partial(theirs, tables, **options), inputs)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("normed", [False, True])
def test_accurate_repeatable_and_laid_out_as_pytorch_would(device, dtype, normed):
    tables, inputs = problem(device, dtype=dtype, normed=normed)
    found = check(tables, inputs)
    assert_same(found, evaluate(partial(ours, tables), inputs))
    assert [y.stride() for y in found[:4]] == [x.stride() for x in inputs[:2]] * 2


@pytest.mark.parametrize("options", [{"round_before_weight": True}, {"weight_offset": 1.0}])
def test_norm_options(device, options):
    check(*problem(device, width=24), **options)


def test_float32_weights_and_tables_beside_16_bit_heads(device):
    """As under autocast."""
    tables, (q, k, *weights) = problem(device, dtype=torch.float32)
    found = check(tables, [q.to(BF16), k.to(BF16), *weights], round_before_weight=True)
    assert [result.dtype for result in found[:4]] == [torch.float32] * 2 + [BF16] * 2


@pytest.mark.parametrize(
    ("shape", "table"),
    [
        ((2,), (2,)),
        ((67, 6), (67, 6)),
        ((5, 3, 130), (5, 1, 130)),
        ((2, 3, 2, 5, 8), (3, 1, 5, 8)),
        ((1, 1, 1, 4), (4,)),
    ],
)
def test_any_shape(device, shape, table):
    inputs = [torch.randn(size).to(device, BF16) for size in (shape, shape, shape[-1:], shape[-1:])]
    check(tuple(torch.randn(2, *table).to(device, BF16)), inputs)


@pytest.mark.parametrize("sizes", [{"tokens": 0}, {"batch": 0}, {"width": 0}])
def test_empty_inputs(device, sizes):
    tables, inputs = problem(device, **sizes)
    assert_same(*(evaluate(partial(function, tables), inputs) for function in (ours, theirs)))


@pytest.mark.parametrize(("heads", "width"), [((16, 8), 128), ((28, 4), 80), ((3, 1), 8192)])
def test_many_tiles(cuda, heads, width):
    """Against the reference. Among so many rows, PyTorch's own error is by luck too small a limit for a few."""
    tables, inputs = problem("cpu", 3, heads, 2**17 // width + 1, width)
    expected = evaluate(partial(ours, tables), inputs)
    found = evaluate(partial(ours, [table.to(cuda) for table in tables]), [x.to(cuda) for x in inputs])
    for actual, true in zip(found, expected, strict=True):
        assert ((actual.cpu().float() - true).norm(dim=-1) <= 2**-7 * true.float().norm(dim=-1)).all()


def test_any_layout_of_inputs_and_gradients(device):
    def spread(tensor):
        return tensor.new_empty(*tensor.shape[::-1], 2)[..., 1].permute(*range(tensor.dim())[::-1]).copy_(tensor)

    tables, inputs = problem(device)
    grads = incoming(ours(tables, *inputs))
    expected = evaluate(partial(ours, tables), inputs, grads)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, spread):
        found = evaluate(partial(ours, [*map(spread, tables)]), [*map(spread, inputs)], [*map(spread, grads)])
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_bad_value_reaches_the_results_as_in_pytorch(device, value):
    tables, inputs = problem(device, normed=False)
    grads = incoming(ours(tables, *inputs))
    inputs[0][1, 2, 3, 4] = grads[1][0, 1, 5, 9] = value
    found, expected = (evaluate(partial(function, tables), inputs, grads) for function in (ours, theirs))
    assert_same([result.isfinite() for result in found], [result.isfinite() for result in expected])


def test_an_eps_of_zero(device):
    tables, (q, k, weight, _) = problem(device)
    found = evaluate(lambda weight: gpuopt.rotary(q, k, *tables, q_weight=weight, eps=0.0)[0], [weight])
    assert all(result.isfinite().all() for result in found)


def test_heads_are_saved_only_for_a_norm():
    tables, (q, k, weight, _) = problem("cpu")
    saved = saved_by(lambda: gpuopt.rotary(q.requires_grad_(), k.requires_grad_(), *tables, k_weight=weight))
    assert [tensor.numel() for tensor in saved if tensor.numel() > tables[0].numel()] == [k.numel()]


def test_compiles_to_the_same_bits_at_any_length(real_device):
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in (19, 37):
            tables, inputs = problem(real_device, tokens=tokens)
            assert_same(evaluate(partial(compiled, tables), inputs), evaluate(partial(ours, tables), inputs))


@pytest.mark.parametrize("normed", [False, True])
def test_opcheck(real_device, normed):
    tables, inputs = problem(real_device, dtype=torch.float32, normed=normed)
    with Recorder() as recorder:
        evaluate(partial(ours, tables), inputs)
    for op, arguments in recorder.own_calls[1:3]:
        grads = "backward" not in str(op)
        leaves = [x.detach().requires_grad_(grads and x.requires_grad) if torch.is_tensor(x) else x for x in arguments]
        torch.library.opcheck(op, leaves)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": torch.zeros(4, 8, dtype=torch.float64)}, TypeError, "q must be bfloat16"),
        ({"k": torch.zeros(4, 7)}, ValueError, "last dimension of k must be even"),
        ({"cos": torch.zeros(4, 4)}, ValueError, r"cos must broadcast to the shape of q, \[4, 8\]"),
        ({"sin": torch.zeros(2, 4, 8)}, ValueError, "sin must broadcast"),
        ({"sin": torch.zeros(4, 8, requires_grad=True)}, ValueError, "sin must not require a gradient"),
        ({"cos": torch.zeros(4, 8, device="meta")}, ValueError, "cos must be on the device of q"),
        ({"k_weight": torch.zeros(4)}, ValueError, r"k_weight must have shape \[8\]"),
        ({"weight_offset": 1.0}, ValueError, "weight_offset must be 0 where there is no weight"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        gpuopt.rotary(**dict.fromkeys(("q", "k", "cos", "sin"), torch.zeros(4, 8)) | change)
