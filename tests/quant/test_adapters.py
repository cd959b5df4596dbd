"""Low-rank adapters in the node."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from gpuopt.quant import lowrank
from gpuopt.quant.lowrank import reference
from gpuopt.quant.lowrank.request import drop_threshold
from gpuopt.runtime.device import describe
from tests.quant.adapted import Adapted, compare, mask_of
from tests.quant.nodes import KINDS, assert_opcheck, assert_same, leaf, step

BF16 = torch.bfloat16
MLP = KINDS["norm, gated"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("format", "dropout"), [(None, 0.0), ("nvfp4", 0.25)])
def test_equals_the_adapters_spelled_out(real_device, kind, format, dropout):
    node = Adapted("mxfp8-local", (16, 3, 40), format, dropout, **KINDS[kind]).to(real_device, BF16)
    compare(node, leaf(real_device, 3, 23, 80))


@pytest.mark.parametrize("format", [None, "mxfp8"])
def test_each_recipe(device, recipe, format):
    """Stochastic rounding would draw other seeds in the two."""
    node = Adapted(recipe, (8, 0), format, 0.1, widths=(40, 24), features=48)
    for layer in node.layers:
        layer.recipe = layer.recipe.__class__(**vars(layer.recipe) | {"stochastic_rounding": False})
    compare(node.to(device, BF16), leaf(device, 37, 48))


def test_kernels_on_odd_shapes(kernel_device):
    node = Adapted("mxfp8-local", (5, 40, 16), "mxfp8", 0.2, **MLP | {"widths": (259, 259), "bias": False}, features=45)
    compare(node.to(kernel_device, BF16), leaf(kernel_device, 70, 45))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_factors_keep_their_own_dtype(device, dtype):
    node = Adapted("mxfp8-local", (4,), widths=(24,), features=40).to(device, dtype)
    node.a.float(), node.b.bfloat16()
    *_, da, db = compare(node, leaf(device, 9, 40, dtype=dtype))
    assert (da.dtype, db.dtype) == (torch.float32, BF16)


def test_factors_beyond_the_range_of_float16(device):
    node = Adapted("mxfp8-local", (4,), "mxfp8", widths=(128,), features=128).to(device, torch.float16)
    node.a.float(), node.b.float()
    node.a[0].data *= 2.0**30
    node.b[0].data /= 2.0**30
    compare(node, leaf(device, 9, 128, dtype=torch.float16))


@pytest.mark.parametrize("recipe", ["mxfp8-local", "mxfp8-folded", "fp8-block"])
@pytest.mark.parametrize(
    ("tokens", "ranks", "dropout", "kind"),
    [
        (4096, (16, 16, 16), 0.0, {"widths": (2048, 512, 512)}),  # three products in a launch
        (2100, (8, 0, 8), 0.1, {"widths": (2048, 520, 264)}),  # one with no adapter, and edges
        (1100, (64, 16, 256), 0.1, {"widths": (4096, 4096, 4096)}),
        (256, (16,), 0.1, {"widths": (1024,), "features": 16384}),  # every tile is split
        (2100, (16, 32, 16), 0.05, MLP | {"widths": (4104, 4104)}),
    ],
)
def test_hoppers_kernel(cuda, recipe, tokens, ranks, dropout, kind):
    node = Adapted(recipe, ranks, "mxfp8", dropout, **{"features": 2048} | kind).to(cuda, BF16)
    x = leaf(cuda, tokens, node.layers[0].in_features)
    assert_same(compare(node, x), step(node, node, x))


def test_a_trained_base(device):
    node = Adapted("mxfp8-local", (4, 4, 4), **MLP).to(device, BF16).requires_grad_()
    compare(node, leaf(device, 33, 80))
    compare(Adapted("mxfp8-local", (4, 4, 4)).to(device, BF16).requires_grad_(), leaf(device, 33, 80))


def saved_by(node, x):
    names = node(x)[0].grad_fn.node.saved
    return {name for name in names if not name.startswith("norm.")}


@pytest.mark.parametrize(
    ("trained", "saved"),
    [
        ("b.2", {"2.B", "2.low"}),
        ("a.2", {"0.y", "1.y", "2.B"}),
        ("b.0", {"0.y", "1.y", "2.weight.codes", "2.weight.scales", "2.A", "2.B", "0.B", "0.low"}),
        ("a.1", {"x", "rstd", "0.y", "1.y", "2.weight.codes", "2.weight.scales", "2.A", "2.B", "1.B"}),
    ],
)
def test_only_what_a_gradient_needs_is_saved(real_device, trained, saved):
    node, x = Adapted("mxfp8", (4, 4, 4), "mxfp8", **MLP).to(real_device, BF16), leaf(real_device, 33, 80).detach()
    node.requires_grad_(False).get_parameter(trained).requires_grad_()
    assert saved_by(node, x) == saved
    compare(node, x)


def test_an_unused_output_gives_its_adapter_no_gradient(real_device):
    compare(Adapted("mxfp8", (4, 4, 4)).to(real_device, BF16), leaf(real_device, 33, 80), used=slice(1, 2))


def test_no_tokens(device):
    node = Adapted("mxfp8-local", (4, 4, 4), "mxfp8", 0.1, **MLP).to(device, BF16)
    y, dx, *grads = step(node, node, leaf(device, 0, 80))
    assert (y.shape, dx.shape) == ((0, 48), (0, 80))
    assert not any(grad.any() for grad in grads if grad is not None)


def test_a_nan_reaches_the_gradients(device):
    node = Adapted("mxfp8-local", (4,), widths=(24,), features=40).to(device, BF16)
    node.b[0].data[3, 1] = torch.nan
    y, dx, *_, da, _ = step(node, node, leaf(device, 9, 40))
    assert y[:, 3].isnan().all() and dx.isnan().all() and da[1].isnan().all()


def test_the_kernel_draws_the_references_mask(kernel_device):
    seed, device = torch.tensor([2**61 + 12345], device=kernel_device), describe(kernel_device)
    mask = torch.empty(37, 9, dtype=torch.int32, device=kernel_device)
    lowrank.backend(device).draw_mask(device, seed, 2, drop_threshold(0.3), mask)
    assert torch.equal(mask, mask_of(seed, 2, 0.3, (37, 9 * 32)))


@pytest.mark.parametrize("probability", [0.001, 0.05, 0.5, 0.9])
def test_masks_drop_their_share_independently(probability):
    ones, seed = torch.ones(1024, 1024), torch.tensor([7])
    first, second = (1 - reference.masked(ones, mask_of(seed, n, probability, ones.shape)) for n in (0, 1))
    pairs = (first * second, first[1:] * first[:-1], first[:, 1:] * first[:, :-1], first[:, 32:] * first[:, :-32])
    for dropped, share in ((first, probability), *((both, probability**2) for both in pairs)):
        assert abs(dropped.mean() - share) < 6 * (share * (1 - share) / ones.numel()) ** 0.5 + 2**-17


def test_opcheck(real_device):
    node = Adapted("mxfp8", (4, 0, 20), "nvfp4", 0.1, **MLP).to(real_device, BF16)
    assert_opcheck(lambda: step(node, node, leaf(real_device, 33, 80)))


def test_compiles_for_any_token_count(real_device):
    node = Adapted("mxfp8", (4, 0, 20), "nvfp4", 0.1, **MLP).to(real_device, BF16)
    compiled = torch.compile(node, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in ((33, "default"), (70, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            x = leaf(real_device, tokens, 80)
            assert_same(step(node, compiled, x), step(node, node, x))


def test_flops_are_those_of_the_separate_products():
    node, x, counts = Adapted("mxfp8", (4, 0, 20), "mxfp8", **MLP), leaf("cpu", 33, 80, dtype=torch.float32), []
    for forward in (node, node.one_by_one):
        with FlopCounterMode(display=False) as counter:
            step(node, forward, x)
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0
