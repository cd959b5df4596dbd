"""Hopper's matmul casts an activation's gradients in its epilogue, to the bits that the standalone cast gives."""

from dataclasses import replace
from fnmatch import fnmatch

import pytest
import torch

import gpuopt
from gpuopt.check.cases import GPU_SIZES
from gpuopt.ops.matmul.config import Schedule
from gpuopt.runtime import device as devices
from gpuopt.runtime.device import describe, describe_gpu
from tests.quant.nodes import Node, assert_same, leaf, step
from tests.quant.test_node import BF16
from tests.watch import names_of

casting = pytest.importorskip("gpuopt.quant.matmul.casting")
launcher = pytest.importorskip("gpuopt.quant.matmul.launcher")
FUSED = "hopper_fp8_activation"
TOKENS, HIDDEN, OUT = 8192, 4352, 256  # which take it, as the last test shows


def mlp(where, hidden, out, activation="silu", gated=True, bias=False, recipe="mxfp8"):
    node = Node(recipe, activation, widths=(hidden,) * (1 + gated), features=64, bias=False)
    for index, layer in enumerate(node.layers):
        node.layers[index] = gpuopt.MXLinear(
            layer.in_features, out if layer.in_features == hidden else hidden, bias, recipe=recipe
        )
    return node.to(where, BF16)


@pytest.fixture
def compare(cuda, monkeypatch, replanned, launches):
    """A step with the epilogue and one without. Every product takes whole tiles, so that both sum in one order."""
    if not describe(cuda).gluon:
        pytest.skip("only Hopper's kernel has this epilogue")
    config = launcher.FOLDED[0]
    monkeypatch.setattr(
        launcher,
        "choose",
        lambda _, products: (config, Schedule(sum(config.tiles(1, *x.sizes[:2]) for x in products), 0, 0, 0)),
    )

    def run(node, x, forward=None):
        results = []
        for fused in (True, False):
            monkeypatch.setattr(casting, "_gains", lambda *_, fused=fused: fused)
            replanned()
            launches.clear()
            results.append(step(node, forward or node, x))
            assert names_of(launches).count(FUSED) == fused
        for found, expected in zip(*results, strict=True):  # a bias sums its gradient in another order
            assert_same([found], [expected], bits=found is None or found.dim() > 1)
        return results[0]

    return run


@pytest.mark.parametrize(
    ("tokens", "hidden", "out"),
    [(1, 8, 16), (100, 136, 256), (257, 520, 272), (1000, 5000, 1056), (8250, 4360, 784)],
)
def test_any_shape(cuda, compare, tokens, hidden, out):
    """The last takes each program through its mailbox's slots several times."""
    compare(mlp(cuda, hidden, out), leaf(cuda, tokens, 64))


@pytest.mark.parametrize(
    ("activation", "gated", "bias"),
    [("silu", True, True), ("gelu-tanh", True, False), ("gelu", False, True), ("relu", False, False)],
)
def test_each_activation(cuda, compare, activation, gated, bias):
    compare(mlp(cuda, 4360, 528, activation, gated, bias), leaf(cuda, 4400, 64))


@pytest.mark.parametrize(
    ("gated", "bias", "frozen"),
    [
        (True, False, "*"),
        (True, False, "layers.[01].*"),
        (True, False, "layers.2.*"),
        (True, False, "x"),
        (True, True, "*.weight"),
        (True, True, "layers.0.bias"),
        (False, False, "*"),
        (False, False, "layers.0.*"),
        (False, False, "x"),
    ],
)
def test_only_what_is_needed(cuda, compare, gated, bias, frozen):
    node, x = mlp(cuda, 4360, 528, gated=gated, bias=bias), leaf(cuda, 4400, 64).requires_grad_(frozen != "x")
    for name, parameter in node.named_parameters():
        parameter.requires_grad_(not fnmatch(name, frozen))
    compare(node, x)


def test_rows_and_columns_in_different_formats(cuda, compare):
    compare(mlp(cuda, 1160, 528, recipe=gpuopt.Recipe(input_grad=("mxfp8-e5m2", "mxfp8"))), leaf(cuda, 1000, 64))


def scaling_dy(node, factors):
    return lambda x: (node(x)[0] * factors,)


def test_zeros_and_the_ends_of_the_range(cuda, compare):
    node, powers = mlp(cuda, 520, 272), torch.linspace(-140, 100, 2100, device=cuda)
    found = compare(node, leaf(cuda, 2100, 64), scaling_dy(node, powers.exp2().to(BF16)[:, None]))
    assert not found[1][:10].any() and all(tensor.isfinite().all() for tensor in found)


@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
def test_a_bad_value_reaches_the_gradients(cuda, compare, bad):
    node, x, factors = mlp(cuda, 520, 272), leaf(cuda, 600, 64), torch.ones(600, 272, device=cuda, dtype=BF16)
    x.data[3, 5] = factors[450, 1] = bad
    _, dx, *grads = compare(node, x, scaling_dy(node, factors))
    assert (~dx.isfinite().all(1)).nonzero().flatten().tolist() == [3, 450]
    assert not any(grad.isfinite().all() for grad in grads)


def test_two_streams_share_the_device(cuda):
    """Programs that wait for each other must not block those of another launch."""
    nodes, x = [mlp(cuda, HIDDEN, OUT) for _ in range(2)], leaf(cuda, TOKENS, 64)
    expected, streams = [step(node, node, x)[1] for node in nodes], [torch.cuda.Stream() for _ in nodes]
    dy, ys = torch.randn(TOKENS, OUT, generator=torch.Generator().manual_seed(2)).to(x), []
    inputs = [x.detach().requires_grad_() for _ in nodes]
    torch.cuda.synchronize()
    for node, stream, source in zip(nodes, streams, inputs, strict=True):
        with torch.cuda.stream(stream):
            ys.append(node(source)[0])
            torch.cuda._sleep(10**8)  # so that both backwards are queued before either starts
    found = [torch.autograd.grad(ys, inputs, (dy, dy), retain_graph=True) for _ in range(8)]
    torch.cuda.synchronize()
    assert_same([dx for pair in found for dx in pair], expected * 8)


def test_compiled_under_autocast(cuda):
    node, x = mlp(cuda, HIDDEN, OUT).float(), leaf(cuda, TOKENS, 64, dtype=torch.float32)
    wrap, compiled = torch.autocast("cuda", BF16), torch.compile(node, fullgraph=True, backend="aot_eager")
    assert_same(step(node, wrap(compiled), x), step(node, wrap(node), x))


def test_cuda_graph(cuda):
    node, x = mlp(cuda, HIDDEN, OUT), leaf(cuda, TOKENS, 64)
    graphed = torch.cuda.make_graphed_callables(lambda x, *_: node(x), (x, *node.parameters()))
    for _ in range(2):
        x = leaf(cuda, TOKENS, 64)
        found = [tensor.clone() for tensor in step(node, lambda x: graphed(x, *node.parameters()), x)]
        assert_same(found, step(node, node, x))


@pytest.mark.parametrize(
    ("change", "fused"),
    [
        ({}, True),
        ({"gated": False, "bias": True}, True),
        ({"tokens": 2 * GPU_SIZES[0], "out": GPU_SIZES[1], "hidden": GPU_SIZES[2]}, True),  # the self-check's
        ({"hidden": 4356}, False),  # TMA cannot address its rows
        ({"hidden": 512, "out": 16384, "tokens": 512}, False),  # splitting K is faster
        ({"recipe": "mxfp8-folded"}, False),
        ({"recipe": "mxfp8-exact"}, False),
        ({"recipe": gpuopt.Recipe(weight_grad=("mxfp4", "mxfp4"))}, False),
        ({"recipe": gpuopt.Recipe(input_grad=("mxfp8", "mxfp4"))}, False),
        ({"tokens": 0}, False),
        ({"recipe": "fp8-block"}, False),
        ({"dtype": torch.float16}, False),
        ({"frozen": 1}, False),
        ({"capability": 89}, False),
    ],
)
def test_which_nodes_take_it(monkeypatch, change, fused):
    options = {"hidden": HIDDEN, "out": OUT, "tokens": TOKENS, "dtype": BF16, "capability": 90} | change
    meta, launched = torch.device("meta"), []
    monkeypatch.setitem(
        devices._known, meta, replace(describe_gpu(options.pop("capability"), 132), is_proven=True, scaled_mm=False)
    )
    monkeypatch.setattr(launcher.Launch, "run", lambda self, *_: launched.append(self))
    x, frozen = leaf(meta, options.pop("tokens"), 64, dtype=options.pop("dtype")), options.pop("frozen", None)
    node = mlp(meta, **options).to(x.dtype)
    if frozen is not None:
        node.layers[frozen].requires_grad_(False)
    step(node, node, x)
    assert names_of(launched).count(FUSED) == (fused and describe(meta).gluon)
