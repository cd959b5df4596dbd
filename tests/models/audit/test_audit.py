"""`audit`: its figures, its advice and its summary."""

import copy
import functools
import pickle

import pytest
import torch
from torch import nn

from gpuopt import Recipe, convert
from gpuopt.models.audit import audit, measure
from gpuopt.quant.recipe import PRODUCTS, get_recipe
from gpuopt.runtime.device import describe
from tests.models.audit.steps import audit_one, holding, measured, mlp, numbers, stepper
from tests.oracle import problem, relative_error, uses_fp8_cores
from tests.rounding import E4M3, on_grid, rounded


def opposed(device, binades):
    x, weight, dy = torch.randn(64, 128), torch.randn(48, 128), torch.randn(64, 48)
    x[:, :32] *= 2.0**binades
    weight[:, :32] /= 2.0**binades
    return x.to(device), weight.to(device), dy.to(device)


@pytest.mark.parametrize(
    "name", ["mxfp8", "mxfp8-local", "mxfp8-folded", "mxfp4-folded", "mxfp4-exact", "nvfp4", "fp8-block"]
)
def test_figures_match_float64(real_device, name):
    x, weight, _, dy = problem(real_device, 300, 320)
    x[:, :32] *= 2.0**14
    weight[:, :32] /= 2.0**14
    dy[:32] /= 2.0**14
    dy[-1] = 0
    recipe, seed = get_recipe(name), torch.tensor([measure.SEED], device=real_device)
    folds = describe(real_device).capability in (89, 90) if recipe.folded is None else bool(recipe.folded)
    close = functools.partial(pytest.approx, rel=1e-3, abs=3e-3 if uses_fp8_cores(real_device) else 1e-6)
    report = audit_one(x, weight, dy, name)
    for product, a, b in zip(PRODUCTS, (x, dy, dy.T), (weight, weight.T, x.T), strict=True):
        found, (first, second) = report.layers["0"][product], getattr(recipe, product)
        rotated, noise = recipe.hadamard and product == "weight_grad", recipe.stochastic_rounding and a is not x
        left = functools.partial(rounded, a, first, seed=seed if noise else None, columns=product == "weight_grad")
        right = functools.partial(rounded, b, second, hadamard=rotated)
        copies = [(left(fold, hadamard=rotated), right(bool(fold))) for fold in (False, recipe.folded or "local")]
        true, (exact, folded) = a.double() @ b.double().T, (p @ q.T for p, q in copies)
        assert found.error == close(relative_error(folded if folds else exact, true))
        assert found.exact_error == close(relative_error(exact, true))
        if name.startswith("mx"):
            rows, columns = (((folded - exact).norm(dim=d) / exact.norm(dim=d)).nan_to_num().max() for d in (1, 0))
            assert found.folding == close(relative_error(folded, exact))
            assert (found.folding_row, found.folding_column) == close((rows.item(), columns.item()))
        else:
            assert found.folding is found.folding_row is found.folding_column is None
        if not rotated:
            shares = [(q[p != 0] == 0).double().mean().item() for p, q in zip((a, b), copies[folds], strict=True)]
            assert found.flushed == pytest.approx(shares)
        assert name == "nvfp4" or found.clipped == (0, 0)


def test_nvfp4_clips_where_a_scale_rounds_down(real_device):
    x, weight, _, dy = problem(real_device, dtype=torch.float32)
    blocks = x.double().abs().unflatten(1, (-1, 16))
    unit = blocks.max() / 448
    limit = on_grid(blocks.amax(2, keepdim=True) / unit, E4M3) * unit
    share = (blocks > limit * 1.000001).double().mean().item()
    assert share > 0.01
    assert audit_one(x, weight, dy, "nvfp4").layers["0"]["forward"].clipped[0] == pytest.approx(share)


@pytest.mark.parametrize("name", ["mxfp8-folded", "nvfp4"])
def test_tiles_change_no_figure(real_device, monkeypatch, name):
    x, weight, _, dy = problem(real_device, 140, 160, 130)
    x[3, 5] = 2.0**17
    whole, sizes, multiply = audit_one(x, weight, dy, name), [], measure.compute_product
    monkeypatch.setattr(measure, "TILE_ELEMENTS", 1)
    monkeypatch.setattr(measure, "compute_product", lambda *a: sizes.extend(map(len, a[2:4])) or multiply(*a))
    tiled = audit_one(x, weight, dy, name)
    assert max(sizes) == (160 if name == "nvfp4" else 128)
    noise = 1e-3 if uses_fp8_cores(real_device) else 1e-6
    torch.testing.assert_close(numbers(tiled), numbers(whole), rtol=1e-3, atol=noise)


def test_opposed_scales_run_exact(real_device):
    assert not audit_one(*opposed(real_device, 6)).reasons
    report = audit_one(*opposed(real_device, 13))
    assert (report.skip, report.recipes) == ((), {"0": get_recipe("mxfp8-exact")})
    assert "run exact 0: folding moves forward by" in str(report)
    assert not audit_one(*opposed(real_device, 13), "mxfp8-exact").reasons


def test_scales_opposed_within_a_block_are_skipped(real_device):
    report = audit_one(*opposed(real_device, 18), "fp8-block")
    assert (report.skip, report.recipes) == (("0",), {})
    assert report.reasons["0"].startswith("forward is off by")


def test_one_spoiled_column_runs_exact(real_device):
    x, weight, _, dy = problem(real_device, 512, 128, 48, torch.float32)
    x[:, 7] /= 64
    x[0, 7], dy[0] = 2.0**16, 0
    report = audit_one(x, weight, dy)
    assert report.layers["0"]["weight_grad"].folding < 0.01
    assert report.recipes == {"0": get_recipe("mxfp8-exact")}
    assert report.reasons["0"].startswith("folding moves a column of weight_grad")


def test_a_single_result_that_cancels_is_no_alarm(real_device):
    x, weight = torch.randn(64, 64, device=real_device), torch.ones(1, 64, device=real_device)
    x[0], x[0, 0], x[0, 1], x[0, 32] = 0, 1, -1, 2.0**-20
    assert not audit_one(x, weight, torch.randn(64, 1, device=real_device)).reasons


def test_advice_applies_before_and_after_convert(real_device):
    x, weight, _ = opposed(real_device, 14)
    layers = {"first": holding(weight), "second": nn.Linear(48, 32), "head[0]": nn.Linear(32, 16)}
    plain = nn.ModuleDict(layers).to(real_device)
    converted = copy.deepcopy(plain)
    convert(converted, include_head=True)
    for model in (plain, converted):

        def step(model=model):
            nn.Sequential(*model.values())(x).square().mean().backward()

        report = pickle.loads(pickle.dumps(audit(model, step)))
        assert list(report.reasons) == ["first", "head[0]"]
        assert f"{'skip' if model is plain else 'stop quantizing'} head[0]: the output head" in str(report)
        if model is plain:
            assert list(convert(model, skip=report.skip, include_head=True).skipped) == ["head[0]"]
        for name, recipe in report.recipes.items():
            model.get_submodule(name).recipe = recipe
        after = audit(model, step)
        assert list(after.layers) == ["first", "second"] and not after.reasons


def test_converted_layers_use_their_own_recipes_unless_one_is_given(real_device):
    model = mlp(real_device)
    convert(model)
    model[0].recipe, model[2].recipe = "nvfp4", Recipe(weight_grad=None)
    own, given = (audit(model, stepper(model, real_device), recipe=recipe) for recipe in (None, "mxfp8"))
    assert measured(own) == {"0": PRODUCTS, "2": PRODUCTS[:2]}
    assert measured(given) == dict.fromkeys("024", PRODUCTS)
    assert own.layers["0"]["forward"].error > 2 * given.layers["0"]["forward"].error
    assert "2 layers under 2 recipes" in str(own)


def test_the_summary_stays_short(real_device):
    x, weight, dy = opposed(real_device, 14)
    model = nn.ModuleList([holding(weight) for _ in range(14)] + [nn.Linear(4, 4) for _ in range(30)])
    text = str(audit(model, lambda: sum(layer(x) for layer in model[:14]).backward(dy)))
    assert len(text.splitlines()) < 25
    assert "never called: * (x30)" in text and text.endswith("and 5 more, in .reasons")
