"""A swizzled cast writes the plain cast's codes, and its scales as PyTorch's own `to_blocked` rearranges them."""

import ast
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from gpuopt.quant.cast import cast, draw_seed
from gpuopt.quant.dispatch import choose_encodings
from gpuopt.quant.recipe import RECIPES, Recipe
from gpuopt.runtime.device import Device, describe
from tests.oracle import assert_same, layouts, problem
from tests.quant.casts import hard_values

E5M2 = Recipe(input_grad=("mxfp8-e5m2", "mxfp8"), weight_grad=("mxfp8-e5m2", "mxfp8"))
CASES = {"mxfp8 x": RECIPES["mxfp8"], "e5m2 dy": E5M2}
CASES |= {f"{name} {tensor}": RECIPES[name] for name in ("mxfp4", "nvfp4") for tensor in ("x", "w", "dy")}


def torchs_own(name):
    """From its test utilities, whose import would change global settings."""
    source, names = Path(torch.__file__).parent / "testing/_internal/common_quantized.py", {"torch": torch}
    functions = [node for node in ast.parse(source.read_text()).body if getattr(node, "name", "") in (name, "ceil_div")]
    exec(compile(ast.Module(functions, []), source, "exec"), names)
    return names[name]


to_blocked = torchs_own("to_blocked")


def assert_swizzled(x, case, sides=(0, 1)):
    encodings, tensor = choose_encodings(Device(100), CASES[case]), case.split()[1]
    pair = [
        getattr(encodings, f"{tensor}_{name}").cast if i in sides else None
        for i, name in enumerate(("rows", "columns"))
    ]
    device, seed = describe(x.device), draw_seed(x.device)
    found = cast(device, x, *pair, None, seed)
    plain = cast(device, x, *(each and replace(each, swizzled=False) for each in pair), None, seed)
    for copy, expected in ((found[side], plain[side]) for side in sides):
        assert copy.encoding.swizzled and torch.equal(copy.data, expected.data)
        header, own = expected.encoding.header, copy.encoding.header
        assert_same(copy.scale[:own], torch.nn.functional.pad(expected.scale[:header], (0, own - header)))
        grid = expected.scale[header:]
        assert_same(copy.scale[own:], to_blocked(grid.view(-1, len(copy.data)).t().contiguous()) if len(grid) else grid)


@pytest.mark.parametrize("case", CASES)
def test_scaled_mm_gets_the_scales_that_to_blocked_gives(device, case):
    assert_swizzled(hard_values(device, 131, 70, torch.bfloat16), case)


@pytest.mark.parametrize("case", ["mxfp8 x", "nvfp4 w"])
@pytest.mark.parametrize("shape", [(0, 40), (40, 0), (1, 1), (64, 128)])
def test_edges(device, case, shape):
    assert_swizzled(problem(device, *shape)[0], case)


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_many_shapes(cuda, case):
    for shape in ((16384, 4096), (2880, 2880), (4099, 1031), (127, 14336), (129, 161), (33, 4097)):
        assert_swizzled(hard_values(cuda, *shape, torch.bfloat16), case)


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["mxfp8 x", "nvfp4 x"])
def test_one_copy_of_any_layout(cuda, case):
    for side, x in enumerate(layouts(hard_values(cuda, 300, 520, torch.float32))):
        assert_swizzled(x, case, [side % 2])
