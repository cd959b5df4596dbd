import dataclasses

import pytest

from gpuopt import Recipe
from gpuopt.quant.path import choose_path
from gpuopt.quant.recipe import RECIPES, from_text, to_text
from gpuopt.runtime.device import Device

FOLDED, EXACT = "folded (FP8 tensor cores)", "exact (bf16 tensor cores)"
REFERENCE = ["exact (PyTorch reference)", "exact (PyTorch reference)", "folded (PyTorch reference)"]


@pytest.mark.parametrize(
    ("capability", "paths"),
    [
        (0, REFERENCE),
        (75, REFERENCE),
        (80, [EXACT, EXACT, "folded (bf16 tensor cores)"]),
        (89, [FOLDED, EXACT, FOLDED]),
        (90, [FOLDED, EXACT, FOLDED]),
        (100, [EXACT, EXACT, FOLDED]),
        (120, [EXACT, EXACT, FOLDED]),
    ],
)
def test_paths(capability, paths):
    names = ("mxfp8", "mxfp8-exact", "mxfp8-folded")
    assert [str(choose_path(Device(capability), RECIPES[name])) for name in names] == paths


@pytest.mark.parametrize("recipe", [*RECIPES.values(), Recipe(forward=None, input_grad=("mxfp8-e5m2", "mxfp8"))])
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
        ({"folded": "yes"}, TypeError, "folded must be True, False or None; got 'yes'"),
    ],
)
def test_bad_fields(options, error, message):
    with pytest.raises(error, match=message):
        Recipe(**options)
