"""What a Linear's results should be, worked out in float64 from the values in `tests/rounding.py`."""

import contextlib

import pytest
import torch

import gpuopt
from gpuopt.quant.cast import draw_seed
from gpuopt.quant.recipe import get_recipe
from gpuopt.runtime.device import describe
from tests.rounding import rounded

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def assert_product(actual, a, b, bias=None, fp8_cores=False):
    """Check `actual` against a b^T + bias in each row, in each column and overall.

    The allowance is twice the error of rounding the true result to its dtype, which no PyTorch op can beat, plus
    that of the accumulator: float32, or the 14 bits that FP8 tensor cores keep between promotions.
    """
    a, b = a.double(), b.double()
    true, sizes = a @ b.T, a.abs() @ b.abs().T
    if bias is not None:
        true, sizes = true + bias.double(), sizes + bias.double().abs()
    error = actual.detach().double().reshape(true.shape) - true
    rounding = true.to(actual.dtype).double() - true
    accumulating = sizes * 2**-12 + true.abs() * 2**-9 if fp8_cores else sizes * 2**-20
    for dim in (0, 1, (0, 1)):
        found, allowed = error.norm(dim=dim), 2 * rounding.norm(dim=dim) + accumulating.norm(dim=dim)
        assert (found <= allowed).all(), (
            f"over dim {dim}, error is {(found / allowed).nan_to_num(1e9).max():.3g}x allowed"
        )


def uses_fp8_cores(device, suits_fp8=True):
    return suits_fp8 and device.type == "cuda" and describe(device).has_fp8


def run(x, weight, bias, dy, recipe, linear=gpuopt.mx_linear):
    """Y and the gradients of X, W and the bias. Stochastic rounding starts from the same seed in each run."""
    leaves = [None if tensor is None else tensor.detach().requires_grad_() for tensor in (x, weight, bias)]
    with seeded(x.device):
        y = linear(*leaves, recipe=recipe)
        y.backward(dy)
    return y.detach(), *(None if leaf is None else leaf.grad for leaf in leaves)


@contextlib.contextmanager
def seeded(device):
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        yield
        return
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(1)
        yield


def assert_linear(*problem):
    results = run(*problem)
    assert_results(results, *problem)
    return results


def assert_results(results, x, weight, bias, dy, recipe):
    """Check each of the three products, and the bias gradient, on its own. `recipe` must say whether it folds."""
    y, dx, dw, db = results
    assert (y.shape, dx.shape, dw.shape) == (dy.shape, x.shape, weight.shape)
    recipe = get_recipe(recipe)
    x, dy = x.reshape(x.shape[:-1].numel(), x.shape[-1]), dy.reshape(dy.shape[:-1].numel(), dy.shape[-1])
    with seeded(x.device):
        seed = draw_seed(x.device)
    for actual, a, b, formats, added in (
        (y, x, weight, recipe.forward, bias),
        (dx, dy, weight.T, recipe.input_grad, None),
        (dw, dy.T, x.T, recipe.weight_grad, None),
    ):
        if formats is None:
            assert_product(actual, a, b, added)
            continue
        fp4 = ["fp4" in name for name in formats]
        options = dict(free=recipe.scale_rounding == "none" and formats[0].startswith("fp8"))
        options["hadamard"] = recipe.hadamard and actual is dw and all(fp4)
        stochastic = recipe.stochastic_rounding and actual is not y and fp4[0]
        a = rounded(a, formats[0], recipe.folded, **options, seed=seed if stochastic else None, columns=actual is dw)
        b = rounded(b, formats[1], bool(recipe.folded), **options)
        suits_fp8 = formats[0].startswith("fp8") or (formats[0].startswith("mx") and recipe.folded)
        assert_product(actual, a, b, added, uses_fp8_cores(x.device, suits_fp8))
    if bias is not None:
        assert_product(db, torch.ones(1, len(dy), device=dy.device), dy.T)


def problem(device, tokens=70, in_features=96, out_features=48, dtype=torch.bfloat16):
    """Random X, W, bias and dY. Every row and column has its own size, so that a misplaced scale shows."""

    def matrix(rows, columns):
        sizes = torch.exp2(torch.rand(rows, 1) * 4 - 2) * torch.exp2(torch.rand(columns) * 4 - 2)
        return (torch.randn(rows, columns) * sizes).to(device, dtype)

    bias = torch.randn(out_features).to(device, dtype)
    return matrix(tokens, in_features), matrix(out_features, in_features), bias, matrix(tokens, out_features)


def assert_same(actual, expected):
    """Equal values and dtypes, NaN included, through any nesting."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def relative_error(actual, expected):
    """In float64, a piece at a time, since parallel workers share one card's memory."""

    def pieces(tensor):
        return (piece.double() for piece in tensor.flatten().split(2**24))

    pairs = zip(*map(pieces, torch.broadcast_tensors(actual, expected)), strict=True)
    error = sum((found - wanted).square().sum() for found, wanted in pairs)
    return (error / sum(piece.square().sum() for piece in pieces(expected))).sqrt().item()


def layouts(matrix):
    """The same values in every awkward layout."""
    rows, columns = matrix.shape
    yield matrix.T.contiguous().T
    yield matrix.new_zeros(rows, 2 * columns)[:, ::2].copy_(matrix)
    yield matrix.new_zeros(rows, columns + 16)[:, :columns].copy_(matrix)
    yield matrix.new_zeros(rows * columns + 1)[1:].view(rows, columns).copy_(matrix)


def require_memory(gibibytes):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < gibibytes * 2**30:
        pytest.skip(f"needs {gibibytes} GiB of free GPU memory")
