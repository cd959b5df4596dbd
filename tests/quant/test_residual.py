"""A node with a LayerNorm or with residual sums gives what those give apart from it."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import gpuopt
from gpuopt.runtime.device import describe
from gpuopt.runtime.launch import Launch
from tests.quant.nodes import Block, assert_opcheck, assert_same, leaf, step
from tests.watch import names_of

BF16, LAYER, RMS = torch.bfloat16, gpuopt.LayerNorm, gpuopt.RMSNorm
USES = [("added", True), ("added", False), ("passed", False), (None, True)]


def compare(block, pair, **options):
    """The input's gradient is rounded once in the node, and twice or more apart from it."""
    found, expected = (step(block, forward, pair, **options) for forward in (block, block.one_by_one))
    place = len(found) - len(list(block.parameters())) - 1
    dx, true = found.pop(place), expected.pop(place)
    assert_same(found, expected, bits=not describe(pair.device).has_kernels)
    assert (dx is None) == (true is None)
    if dx is not None:
        error = (dx.double() - true.double()).norm(dim=-1)
        limit = 0.03 if describe(pair.device).has_kernels else 2 * torch.finfo(dx.dtype).eps
        assert (error <= limit * true.double().norm(dim=-1)).all() and error.norm() <= 4e-3 * true.double().norm()


@pytest.mark.parametrize(("use", "summed"), USES)
@pytest.mark.parametrize("norm", [LAYER, RMS])
def test_equals_separate_sums(real_device, norm, use, summed):
    compare(Block("mxfp8", norm, use, summed).to(real_device, BF16), leaf(real_device, 2, 3, 23, 80))


def test_each_recipe(real_device, recipe):
    compare(Block(recipe, LAYER, "added", True).to(real_device, BF16), leaf(real_device, 2, 69, 80))


@pytest.mark.parametrize(("recipe", "dtype"), [("mxfp8-local", BF16), ("mxfp8-exact", torch.float32)])
def test_kernels_on_odd_shapes(kernel_device, recipe, dtype, launches):
    block = Block(recipe, LAYER, "added", True, features=45, hidden=19).to(kernel_device, dtype)
    pair = (leaf(kernel_device, 2, 45, 70, dtype=dtype).mT + 3).detach().requires_grad_()
    compare(block, pair)
    assert names_of(launches).count("norm") == 1  # by the separate layers


@pytest.mark.parametrize("recipe", ["mxfp8", "fp8-block"])
@pytest.mark.parametrize(
    ("tokens", "features", "hidden", "dtype"),
    [(8200, 1000, 2048, BF16), (4096, 2560, 9728, torch.float16), (9000, 520, 768, torch.float32)],
)
def test_hoppers_kernel_with_ragged_and_split_tiles(cuda, recipe, tokens, features, hidden, dtype):
    block = Block(recipe, RMS, "added", True, features, hidden, bias=dtype != BF16).to(cuda, dtype)
    pair = leaf(cuda, 2, tokens, features, dtype=dtype)
    with torch.no_grad():
        added, total = block(pair)
        block.use = None
        assert torch.equal(total, pair[0] + pair[1]) and torch.equal(added, total + block(pair)[0])


@pytest.mark.parametrize("features", [768, 4096, 12288])
def test_wide_layer_norms(cuda, features):
    compare(Block("mxfp8", LAYER, "added", True, features, 512).to(cuda, BF16), leaf(cuda, 2, 2100, features))


@pytest.mark.parametrize("used", [slice(0, 1), slice(1, 2)])
@pytest.mark.parametrize(("use", "summed"), [("added", True), ("passed", False)])
def test_one_output_alone(use, summed, used):
    compare(Block("mxfp8", LAYER, use, summed), leaf("cpu", 2, 40, 80, dtype=torch.float32), used=used)


def test_any_one_gradient_alone():
    block, pair = Block("mxfp8", LAYER, "added", True, bias=False), leaf("cpu", 2, 40, 80, dtype=torch.float32)
    leaves = [pair, *block.parameters()]
    for wanted in leaves:
        for tensor in leaves:
            tensor.requires_grad_(tensor is wanted)
        compare(block, pair)
        assert block(pair)[1].requires_grad == (wanted is pair)


@pytest.mark.parametrize("shape", [(0, 80), (80,)])
def test_no_tokens_and_one_token(device, shape):
    compare(Block("mxfp8-local", LAYER, "added", True).to(device, BF16), leaf(device, 2, *shape))


def test_a_float32_residual_takes_an_addend_from_autocast(device):
    block = Block("mxfp8-local", LAYER, None, True).to(device)
    pair = leaf(device, 2, 40, 80, dtype=torch.float32)
    wrap = torch.autocast(device.type, BF16)
    found, expected = (
        step(block, wrap(lambda pair, forward=forward: forward((pair[0], pair[1].to(BF16)))), pair)
        for forward in (block, block.one_by_one)
    )
    assert [y.dtype for y in found[:2]] == [BF16, torch.float32]
    assert_same(found, expected, bits=False)


@pytest.mark.parametrize(("use", "summed"), [("added", True), ("passed", False)])
def test_compiles_to_the_same_bits(real_device, use, summed):
    block = Block("mxfp8", LAYER, use, summed).to(real_device, BF16)
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager" if summed else "inductor")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in (37, 130):
            pair = leaf(real_device, 2, tokens, 80)
            assert_same(step(block, compiled, pair), step(block, block, pair))


@pytest.mark.parametrize(("use", "summed"), [("added", True), ("passed", False)])
def test_opcheck(real_device, use, summed):
    block = Block("mxfp8", LAYER, use, summed).to(real_device)
    assert_opcheck(lambda: step(block, block, leaf(real_device, 2, 17, 80, dtype=torch.float32)))


@pytest.mark.parametrize("is_last", [True, False])
def test_a_checkpoint_does_not_repeat_its_last_product(kernel_device, is_last, monkeypatch):
    block, pair = Block("mxfp8-local", RMS, "added", True).to(kernel_device, BF16), leaf(kernel_device, 2, 20, 80)

    def forward(pair):
        return [block(pair)[0] if is_last else block(pair)[0].sin()]

    names, run = [], Launch.run
    monkeypatch.setattr(Launch, "run", lambda self, *x: names.append(self.kernel.__name__) or run(self, *x))
    monkeypatch.setattr("gpuopt.runtime.compat.direct_stream", lambda _: None)
    expected = step(block, forward, pair)
    assert sum("matmul" in name for name in names) == 9
    assert_same(step(block, lambda pair: checkpoint(forward, pair, use_reentrant=False), pair), expected)
    assert sum("matmul" in name for name in names) == 9 + 12 - is_last
