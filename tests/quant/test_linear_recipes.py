"""Each option of a recipe, mixed recipes, and Blackwell's block-scaled path."""

import pytest
import torch

import gpuopt
from gpuopt import Recipe
from tests.oracle import DTYPES, assert_linear, assert_results, assert_same, problem, run, seeded
from tests.watch import names_of

NVFP4, BLOCKS, E5M2 = ("nvfp4", "nvfp4"), ("fp8-1x128", "fp8-1x128"), ("mxfp8-e5m2", "mxfp8")
VARIANTS = {
    "mxfp4-exact": "mxfp4-exact",
    "nearest": Recipe.named("nvfp4", stochastic_rounding=False),
    "no hadamard": Recipe.named("nvfp4", hadamard=False),
    "no squares": Recipe.named("nvfp4", forward=NVFP4, input_grad=NVFP4),
    "bf16 forward": Recipe.named("nvfp4", forward=None),
    "bf16 dW": Recipe.named("mxfp4-folded", weight_grad=None),
    "free scales": Recipe.named("fp8-block", scale_rounding="none"),
    "three families": Recipe.named("nvfp4", forward=BLOCKS, input_grad=E5M2, folded=True),
    "FP8 dW": Recipe.named("nvfp4", weight_grad=E5M2, folded=False),
    "FP8 beside FP4, folded": Recipe.named("mxfp4-folded", forward=("mxfp8", "mxfp4"), weight_grad=("mxfp4", "mxfp8")),
    "FP8 beside FP4, exact": Recipe.named("mxfp4-exact", input_grad=("mxfp8-e5m2", "mxfp4")),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_each_product_follows_the_recipe(device, name):
    assert_linear(*problem(device, 70, 136, 48), VARIANTS[name])


def test_free_scales_apply_to_partial_sums_on_every_card(any_device):
    assert_linear(*problem(any_device, 140, 260, 136, torch.float32), VARIANTS["free scales"])


def test_the_recipe_can_change_in_mid_run_and_before_a_backward(real_device):
    x, weight, bias, dy = problem(real_device)
    layer = gpuopt.MXLinear(96, 48, device=real_device, dtype=x.dtype, recipe="nvfp4")
    layer.load_state_dict({"weight": weight, "bias": bias})
    for following in ("fp8-block", "mxfp4-exact", "mxfp8-folded", "nvfp4"):
        with seeded(real_device):
            recipe, y = layer.recipe, layer(x.requires_grad_())
        layer.recipe = following
        grads = torch.autograd.grad(y, (x, *layer.parameters()), dy)
        assert_results((y, *grads), x, weight, bias, dy, recipe)


@pytest.fixture(params=["mxfp8-exact", "mxfp4-exact", "nvfp4", Recipe(input_grad=E5M2, folded=False)], ids=str)
def native(request, blackwell):
    if request.param == "nvfp4" and blackwell.type == "cuda" and torch.cuda.get_device_capability()[0] < 10:
        pytest.skip("Triton cannot emulate NVFP4")
    return request.param


@pytest.mark.parametrize(("shape", "dtype"), list(zip([(131, 290, 264), (1, 17, 3), (33, 64, 1)], DTYPES, strict=True)))
def test_blackwell_multiplies_odd_shapes_as_they_are_stored(blackwell, native, shape, dtype, launches):
    assert_linear(*problem(blackwell, *shape, dtype), native)
    steps = [launch.constants["STEP"].__name__ for launch in launches if "STEP" in launch.constants]
    assert steps == ["block_scaled_step"] * 3 and "expand" not in names_of(launches)


def test_blackwell_on_many_tiles(blackwell, native):
    if blackwell.type != "cuda":
        pytest.skip("too large for the interpreter")
    assert_linear(*problem(blackwell, 2048, 1280, 1536), native)


def test_blackwell_with_no_tokens_or_a_nan(blackwell, native):
    x, weight, bias, dy = problem(blackwell, 40, 64, 48)
    assert_same(run(x[:0], weight, bias, dy[:0], native)[2], torch.zeros_like(weight))
    x[2, 35] = float("nan")
    y, _, dw, _ = run(x, weight, bias, dy, native)
    assert y.isnan().nonzero()[:, 0].tolist() == [2] * 48 and dw.isnan().nonzero()[:, 1].tolist() == [35] * 48
