"""The arithmetic of `mx_linear`."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import gpuopt
from gpuopt import Recipe
from gpuopt.runtime.device import describe
from tests.oracle import DTYPES, assert_linear, assert_same, layouts, problem, relative_error, run
from tests.watch import jobs_of, names_of


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_product(any_device, recipe, dtype):
    results = assert_linear(*problem(any_device, dtype=dtype), recipe)
    assert {result.dtype for result in results} == {dtype}


@pytest.mark.parametrize("shape", [(1, 128, 256), (17, 1, 3), (33, 47, 1), (129, 65, 31)], ids=str)
def test_odd_shapes(device, recipe, shape):
    assert_linear(*problem(device, *shape), recipe)


@pytest.mark.parametrize("shape", [(7984, 128, 256), (1027, 2880, 2888), (2051, 1001, 2047)], ids=str)
def test_odd_shapes_of_many_tiles(real_device, recipe, shape):
    if real_device.type == "cpu" and shape[1] > 128:
        pytest.skip("the reference has no tiles, and takes seconds at this size")
    assert_linear(*problem(real_device, *shape), recipe)


@pytest.mark.parametrize("shape", [(0, 40, 24), (5, 0, 24), (5, 40, 0)], ids=str)
def test_empty_dimensions_give_what_pytorch_gives(device, recipe, shape):
    tensors = problem(device, *shape)
    expected = run(*tensors, None, lambda *leaves, recipe: F.linear(*leaves))
    torch.testing.assert_close(run(*tensors, recipe), expected)


@pytest.mark.parametrize("leading", [(), (2, 3, 5), (3, 0)], ids=str)
def test_leading_dimensions(device, recipe, leading):
    x, weight, bias, dy = problem(device, torch.Size(leading).numel())
    assert_linear(x.view(*leading, 96), weight, bias, dy.view(*leading, 48), recipe)


def test_any_layout_gives_the_same_bits(device, recipe):
    x, weight, bias, dy = problem(device, 40, 64, 32)
    expected = run(x, weight, bias, dy, recipe)
    strided_bias = bias.repeat_interleave(2)[::2]
    for other_x, other_weight, other_dy in zip(layouts(x), layouts(weight), layouts(dy), strict=True):
        found = run(other_x, other_weight, strided_bias, other_dy, recipe)
        assert_same(found[:3], expected[:3])
        torch.testing.assert_close(found[3], expected[3])  # the order of a sum follows the layout
    assert_linear(x.view(4, 10, 64).transpose(0, 1), weight, None, dy.view(4, 10, 32).transpose(0, 1), recipe)


@pytest.mark.parametrize("requantize", [False, True])
def test_lazily_negated_tensors(device, requantize):
    """Autograd makes these when a complex conjugate follows the layer."""
    tensors, recipe = problem(device), Recipe(requantize_weight=requantize)
    for which in range(4):
        lazy = [(-tensor)._neg_view() if place == which else tensor for place, tensor in enumerate(tensors)]
        assert_same(run(*lazy, recipe), run(*tensors, recipe))


def test_a_gradient_of_zeros_that_has_no_memory(device):
    x, weight, _, _ = problem(device)
    gpuopt.mx_linear(x, weight.requires_grad_()).sgn().sum().backward()
    assert_same(weight.grad, torch.zeros_like(weight))


def test_the_stride_zero_gradient_of_a_sum(device, recipe):
    x, weight, bias, dy = problem(device)
    assert_same(run(x, weight, bias, dy.new_ones(()).expand_as(dy), recipe), run(x, weight, bias, dy * 0 + 1, recipe))


@settings(max_examples=12, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.tuples(*[st.integers(1, 140)] * 3), st.tuples(*[st.integers(0, 3)] * 3), st.booleans())
def test_random_shapes_and_layouts(device, recipe, shape, choices, has_bias):
    x, weight, bias, dy = problem(device, *shape)
    x, weight, dy = (list(layouts(matrix))[choice] for matrix, choice in zip((x, weight, dy), choices, strict=True))
    assert_linear(x, weight, bias if has_bias else None, dy, recipe)


@pytest.mark.parametrize("folded", [False, True, "local"])
@pytest.mark.parametrize(
    "products",
    [
        {"forward": None},
        {"input_grad": None},
        {"weight_grad": None},
        {"forward": None, "input_grad": None, "weight_grad": None},
        {"input_grad": ("mxfp8-e5m2", "mxfp8"), "weight_grad": ("mxfp8", "mxfp8-e5m2")},
    ],
    ids=lambda products: "+".join(products),
)
def test_each_product_follows_the_recipe(device, products, folded):
    assert_linear(*problem(device), Recipe(**products, folded=folded))


def test_requantizing_the_weight_gives_the_same_bits(any_device, recipe):
    tensors = problem(any_device)
    saved, again = (run(*tensors, Recipe.named(recipe, requantize_weight=option)) for option in (False, True))
    assert_same(again, saved)


def test_repeatable_and_writes_no_input(device, recipe):
    tensors = problem(device)
    before = [tensor.clone() for tensor in tensors]
    assert_same(run(*tensors, recipe), run(*tensors, recipe))
    assert_same(list(tensors), before)


def test_the_bias_is_added_and_its_gradient_is_the_column_sum(device, recipe):
    x, weight, bias, dy = problem(device, 32, 32, 32, torch.float32)
    y, _, _, bias_grad = run(x, weight * 0, bias, dy.round(), recipe)
    assert_same((y, bias_grad), (bias.expand_as(y), dy.round().sum(0)))


def test_zeros_stay_zeros(any_device, recipe):
    x, weight, _, dy = problem(any_device, 32, 64, 40)
    x[3], x[:, 7], dy[5], dy[:, 9] = 0, 0, 0, 0
    y, dx, dw, _ = assert_linear(x, weight, None, dy, recipe)
    assert not (y[3].any() or dx[5].any() or dw[9].any() or dw[:, 7].any())


@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
@pytest.mark.parametrize("which", [0, 1, 3], ids=["x", "weight", "dy"])
def test_non_finite_values_reach_the_same_results_as_in_pytorch(any_device, recipe, which, bad):
    tensors = problem(any_device, 40, 64, 48)
    tensors[which][2, 35] = bad
    expected = run(*(tensor.double() for tensor in tensors), None, lambda *leaves, recipe: F.linear(*leaves))
    for found, true in zip(run(*tensors, recipe), expected, strict=True):
        if which == 1 and not recipe.startswith("mxfp8"):  # the whole of a square block is spoiled
            assert not found[~true.isfinite()].isfinite().any() and found.isfinite().all() == true.isfinite().all()
        else:
            assert_same(found.isfinite(), true.isfinite())


def test_opposed_scales_harm_folding_and_not_exact(device):
    x, weight = torch.randn(40, 128, device=device), torch.randn(24, 128, device=device)
    x[:, :32] *= 2**16
    weight[:, :32] /= 2**16
    true = x.double() @ weight.double().T
    assert relative_error(gpuopt.mx_linear(x, weight, recipe="mxfp8-exact"), true) < 0.05
    assert relative_error(gpuopt.mx_linear(x, weight, recipe="mxfp8-folded"), true) > 0.2


def test_each_256_elements_of_a_first_operand_have_their_own_scale(any_device):
    x, weight, _, dy = problem(any_device, 270, 270, 270)
    x[:, 256:] /= 2**20
    dy[256:] /= 2**20
    dy[:, 256:] /= 2**20
    weight[:256, :40], weight[:40, :256], x[:256, :40] = 0, 0, 0  # so that some results are of the small values alone
    assert_linear(x, weight, None, dy, "mxfp8-local")


@pytest.mark.parametrize("spike", [1e5, 1e6, 1e9])
def test_a_spike_in_one_tokens_gradient_spares_all_but_its_neighbours(real_device, spike):
    """Where that token's input is zero. Of the other tokens, 1 in 64 shares its scale, which may flush them."""
    x, dy = torch.randn(16384, 32, device=real_device).relu(), torch.randn(16384, 24, device=real_device)
    x[300], dy[300] = 0, dy[300].sign() * spike
    true, weight = dy.double().T @ x.double(), x.new_ones(24, 32)
    local, folded = (relative_error(run(x, weight, None, dy, f"mxfp8-{kind}")[2], true) for kind in ("local", "folded"))
    assert local < {1e5: 0.05}.get(spike, 0.15) and folded > 2 * local


def test_the_float32_matmul_setting_changes_no_bits(real_device, recipe):
    tensors = problem(real_device, dtype=torch.float32)
    expected = run(*tensors, recipe)
    torch.set_float32_matmul_precision("high")
    try:
        assert_same(run(*tensors, recipe), expected)
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(
    ("recipe", "forward", "backward"),
    [("mxfp8-folded", ["strips"], ["strips"]), ("mxfp8-local", ["rows", "strips"], ["squares", "strips"])],
)
def test_a_small_step_is_five_launches(kernel_device, launches, recipe, forward, backward):
    run(*problem(kernel_device, 2048, 32, 16), recipe)
    assert jobs_of(launches) == [["strips", *forward], [*backward, "strips"]]
    assert (
        len([name for name in names_of(launches) if name != "finish_tail"]) == 5 or not describe(kernel_device).has_fp8
    )


@pytest.mark.parametrize(("recipe", "scans"), [("mxfp8-folded", 1), ("mxfp8-local", 0)])
def test_backward_scans_no_weight_and_only_a_folded_dy(kernel_device, launches, recipe, scans):
    x, weight, _, dy = problem(kernel_device, 2049, 32, 16)
    y = gpuopt.mx_linear(x.requires_grad_(), weight.requires_grad_(), recipe=recipe)
    launches.clear()
    y.backward(dy)
    assert jobs_of(launches, "scan_kernel") == [["rows"]] * scans


@pytest.mark.parametrize("recipe", ["mxfp8-folded", "mxfp8-local"])
def test_a_row_copy_alone_takes_no_scan(kernel_device, launches, recipe):
    x, weight, _, _ = problem(kernel_device, 2049, 40, 16)
    y = gpuopt.mx_linear(x, weight, recipe=recipe)
    assert [job for jobs in jobs_of(launches) for job in jobs] == ["rows", "rows"] and "scan" not in names_of(launches)
    assert_same(y, gpuopt.mx_linear(x.requires_grad_(), weight.requires_grad_(), recipe=recipe))
