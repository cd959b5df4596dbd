import dataclasses
import itertools

import pytest

from gpuopt import Recipe
from gpuopt.quant.dispatch import describe_paths
from gpuopt.quant.formats import FORMATS
from gpuopt.quant.recipe import RECIPES, from_text, to_text
from gpuopt.runtime.device import Device

FOLDED, EXACT, BLOCKS = "folded (FP8 tensor cores)", "exact (bf16 tensor cores)", "exact (FP8 tensor cores)"
LOCAL = "local (FP8 tensor cores)"
NATIVE, REFERENCE = "native (block-scaled tensor cores)", "exact (PyTorch reference)"


@pytest.mark.parametrize(
    ("capabilities", "paths"),
    [
        ((0, 75), [REFERENCE, REFERENCE, "folded (PyTorch reference)", REFERENCE, REFERENCE]),
        ((80, 86), [EXACT, EXACT, "folded (bf16 tensor cores)", EXACT, EXACT]),
        ((89, 90), [FOLDED, EXACT, FOLDED, EXACT, BLOCKS]),
        ((100, 103, 110, 120, 121), [NATIVE, NATIVE, FOLDED, NATIVE, BLOCKS]),
        ((130,), [EXACT, EXACT, FOLDED, EXACT, BLOCKS]),
    ],
)
def test_paths(capabilities, paths):
    for capability, mx in itertools.product(capabilities, ("mxfp8", "mxfp4")):
        names = (mx, f"{mx}-exact", f"{mx}-folded", "nvfp4", "fp8-block")
        bare = LOCAL if (mx, paths[0]) == ("mxfp8", FOLDED) else paths[0]
        assert [describe_paths(Device(capability), RECIPES[name]) for name in names] == [bare, *paths[1:]]
        assert describe_paths(Device(capability), RECIPES["mxfp8-local"]) == paths[2].replace("folded", "local")


def test_the_paths_of_a_mixed_recipe():
    recipe = Recipe(forward=("mxfp8", "mxfp4"), input_grad=None)
    assert describe_paths(Device(90), recipe) == LOCAL
    assert describe_paths(Device(120), recipe) == f"forward {EXACT}; weight_grad {NATIVE}"
    assert describe_paths(Device(90), Recipe(forward=None, input_grad=None, weight_grad=None)) == "high precision"


def test_a_named_recipe_with_changes():
    lines, squares = ("nvfp4", "nvfp4"), ("nvfp4", "nvfp4-16x16")
    assert Recipe.named("nvfp4", hadamard=False) == Recipe(
        forward=squares, input_grad=squares, weight_grad=lines, stochastic_rounding=True
    )
    with pytest.raises(ValueError, match=r"name must be one of .* got 'fp4'"):
        Recipe.named("fp4")


@pytest.mark.parametrize(
    "recipe",
    [
        *RECIPES.values(),
        Recipe(forward=None, input_grad=("mxfp8-e5m2", "mxfp8")),
        Recipe.named("nvfp4", hadamard=False, forward=("fp8-1x128", "fp8-1x128"), scale_rounding="none"),
        Recipe.named("fp8-block", scale_rounding="none", path="bf16"),
    ],
)
def test_a_recipe_crosses_the_op_boundary_whole(recipe):
    assert from_text(to_text(recipe)) == recipe


def test_frozen_and_keyword_only():
    with pytest.raises(dataclasses.FrozenInstanceError):
        Recipe().folded = True
    with pytest.raises(TypeError, match="positional"):
        Recipe(None)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"forward": "mxfp8"}, TypeError, "forward must be a tuple of two format names, or None; got 'mxfp8'"),
        ({"input_grad": ("mxfp8", "fp8")}, ValueError, "each format in input_grad must be one of .* got 'fp8'"),
        ({"folded": "yes"}, TypeError, "folded must be True, False, 'local' or None; got 'yes'"),
        ({"forward": ("nvfp4", "mxfp4")}, ValueError, "must pair 'nvfp4' with one of 'nvfp4', 'nvfp4-16x16'; got 'mx"),
        ({"path": "cublas"}, ValueError, "path, unless it is None, must be one of 'scaled_mm', .* got 'cublas'"),
        ({"hadamard": None}, TypeError, "hadamard must be True or False; got None"),
        ({"stochastic_rounding": True}, ValueError, "stochastic_rounding must be False in a recipe with no FP4"),
        ({"scale_rounding": "floor"}, ValueError, "scale_rounding must be one of 'up', 'none'; got 'floor'"),
        ({"scale_rounding": "none"}, ValueError, "scale_rounding must be 'up' in a recipe with no block FP8"),
    ],
)
def test_bad_fields(options, error, message):
    with pytest.raises(error, match=message):
        Recipe(**options)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("fp8-1x128", dict(block=64), "blocks of 1x128 or 128x128, to take float32 scales; got e4m3 in 1x64"),
        ("fp8-128x128", dict(lines=64), "got e4m3 in 64x128"),
        ("mxfp8", dict(block=16), "blocks of 1x32 or 32x32"),
        ("mxfp8", dict(lines=32), "blocks of one line"),
        ("nvfp4", dict(element=FORMATS["mxfp8"].element), "must have e2m1 elements"),
        ("fp8-1x128", dict(element=FORMATS["mxfp8-e5m2"].element), "must have e4m3 elements"),
    ],
)
def test_a_format_that_the_kernels_cannot_run_is_refused(name, changes, message):
    with pytest.raises(ValueError, match=message):
        dataclasses.replace(FORMATS[name], **changes)
