"""The path through PyTorch's scaled matmuls: by `vendor.py`'s stand-ins for Blackwell's, and for real on a GPU."""

from dataclasses import replace
from functools import partial

import pytest
import torch

import gpuopt
from gpuopt import Recipe
from gpuopt.quant.cast import cast
from gpuopt.quant.dispatch import choose_encodings
from gpuopt.quant.first_use import FirstUse
from gpuopt.quant.matmul.scaled_mm import multiply_groups
from gpuopt.quant.operand import Operand
from gpuopt.runtime import compat
from gpuopt.runtime import device as devices
from gpuopt.runtime.device import Device, describe
from tests.oracle import DTYPES, assert_linear, assert_product, assert_same, problem, relative_error, run
from tests.quant import adapted, experts, nodes, vendor
from tests.quant.test_experts import assert_like_linears, make
from tests.quant.test_grouped_linear import assert_groups
from tests.rounding import rounded
from tests.watch import names_of

BF16, EXACT = torch.bfloat16, "mxfp8-exact"
NATIVE = [EXACT, "mxfp4-exact", "nvfp4"]


@pytest.fixture
def calls(blackwell, monkeypatch):
    """The output of each call. On a GPU the products that torch refuses are decoded, since Hopper emulates no NVFP4."""
    seen, is_real = [], blackwell.type == "cuda" and torch.cuda.get_device_capability()[0] == 10
    card = Device(100, sms=2, scaled_mm=True, dot_scaled=is_real or blackwell.type == "cpu")
    monkeypatch.setitem(devices._known, blackwell, card)
    for name in ("scaled_mm", "scaled_grouped_mm"):
        function = getattr(compat if is_real else vendor, name)
        monkeypatch.setattr(compat, name, lambda *a, out, call=function: (seen.append(out), call(*a, out=out)))
    return seen


@pytest.mark.parametrize("recipe", NATIVE)
def test_three_products_with_no_pass_but_the_casts(blackwell, calls, recipe, launches):
    x, weight, _, dy = problem(blackwell, 131, 80, 48)
    assert_linear(x, weight, None, dy, recipe)
    assert len(calls) == 3 and set(names_of(launches)) <= {"cast", "scan"}


@pytest.mark.parametrize(
    ("recipe", "dtype", "count"),
    [(EXACT, BF16, 3), (EXACT, torch.float32, 3), ("nvfp4", torch.float16, 3), ("mxfp4-exact", torch.float32, 0)],
)
def test_a_bias_in_each_dtype(blackwell, calls, recipe, dtype, count):
    assert_linear(*problem(blackwell, 1, 16, 32, dtype), recipe)
    assert len(calls) == count


def test_a_bias_that_the_kernel_would_drop_or_refuse(blackwell, calls):
    x, weight, bias, _ = problem(blackwell, 5, 32, 16)
    assert_same(gpuopt.mx_linear(x, 0 * weight, bias, recipe="mxfp4"), bias.expand(5, 16))
    with torch.autocast(blackwell.type, BF16):
        assert_same(gpuopt.mx_linear(x, 0 * weight, bias.float().repeat_interleave(2)[::2]), bias.expand(5, 16))
    assert len(calls) == 2


@pytest.mark.parametrize("has_instruction", [True, False])
@pytest.mark.parametrize("recipe", [EXACT, "nvfp4"])
def test_our_kernels_take_the_widths_that_it_refuses(blackwell, calls, recipe, has_instruction, launches):
    card = describe(blackwell)
    card = devices._known[blackwell] = replace(card, dot_scaled=card.dot_scaled and has_instruction)
    assert_linear(*problem(blackwell, 37, 48, 21), recipe)
    assert [out.shape[1] for out in calls] == [48, 48] and ("expand" in names_of(launches)) != card.dot_scaled
    layer = gpuopt.MXLinear(48, 21, device=blackwell, recipe=recipe)
    forward = "native (block-scaled" if card.dot_scaled else "exact (bf16"
    assert f"forward {forward} tensor cores); input_grad native (block-scaled tensor cores, by scaled_mm)" in repr(
        layer
    )


def test_our_kernels_take_the_formats_that_it_refuses(blackwell, calls):
    recipe = Recipe(input_grad=("mxfp8-e5m2", "mxfp8"), weight_grad=("mxfp8", "mxfp4"), folded=False)
    assert_linear(*problem(blackwell, 40, 32, 16), recipe)
    assert len(calls) == 1


def test_no_tokens_and_a_nan(blackwell, calls):
    x, weight, bias, dy = problem(blackwell, 40, 32, 16)
    assert_same(run(x[:0], weight, bias, dy[:0], EXACT)[2], torch.zeros_like(weight))
    x[2, 5] = float("nan")
    assert run(x, weight, bias, dy, EXACT)[0].isnan().nonzero()[:, 0].tolist() == [2] * 16


def test_torchs_checks_are_reached():
    a, scale = torch.empty(128, 128, dtype=torch.float8_e4m3fn), torch.empty(512, dtype=torch.float8_e8m0fnu)
    kind = [vendor.ScalingType.BlockWise1x32.value], [vendor.SwizzleType.SWIZZLE_32_4_4.value]
    vendor.check_call(a, a.t(), [scale], *kind, [scale], *kind, None, BF16)
    with pytest.raises((RuntimeError, ValueError), match="512"):
        vendor.check_call(a, a.t(), [scale[:500]], *kind, [scale], *kind, None, BF16)


@pytest.mark.parametrize("features", [48, pytest.param(2064, marks=pytest.mark.gpu)])
def test_fused_casts_write_the_scales_themselves(blackwell, calls, features, launches):
    if features > 48 and blackwell.type != "cuda":
        pytest.skip("too large for the interpreter")
    block = nodes.Block(EXACT, gpuopt.LayerNorm, "added", True, features, features + 32).to(blackwell, BF16)
    pair = nodes.leaf(blackwell, 2, features - 11, features)
    found = nodes.step(block, block, pair)
    assert len(calls) == 9 and not {"norm", "activation", "place_scales"} & set(names_of(launches))
    for actual, expected in zip(found, nodes.step(block, block.one_by_one, pair), strict=True):
        assert relative_error(actual, expected) < 4e-3


@pytest.mark.parametrize(("format", "dropout", "dtype"), [("mxfp8", 0.25, BF16), ("nvfp4", 0.0, torch.float32)])
def test_adapters_on_a_frozen_base(blackwell, calls, format, dropout, dtype):
    node = adapted.Adapted("mxfp8", (8,), format, dropout, widths=(32,), features=48).to(blackwell, dtype)
    adapted.compare(node, nodes.leaf(blackwell, 37, 48, dtype=dtype))
    assert len(calls) == 4


@pytest.mark.parametrize(("format", "features"), [("mxfp8", 80), ("mxfp4", 64), ("nvfp4", 160)])
def test_forward_reads_a_frozen_weights_own_codes(blackwell, calls, format, features, launches):
    x, weight, _, _ = problem(blackwell, 9, features, 144)
    layer = gpuopt.MXLinear(features, 144, False, blackwell, BF16, recipe=format)
    layer.weight.data = weight
    values, stored = adapted.frozen(layer, format).dequantize(), {k: v.clone() for k, v in layer.state_dict().items()}
    launches.clear()
    assert_product(layer(x), rounded(x, format, False), values)
    assert len(calls) == 1 and set(names_of(launches)) - {"scan", "cast"} == {"place_scales"}
    assert_same(layer.state_dict(), stored)


def test_compiled_with_any_token_count(blackwell, calls):
    layer = gpuopt.MXLinear(32, 16, device=blackwell, dtype=BF16)
    compiled = torch.compile(lambda x: (layer(x),), fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (5, 130):
        x = nodes.leaf(blackwell, tokens, 32)
        nodes.assert_same(nodes.step(layer, compiled, x), nodes.step(layer, lambda x: (layer(x),), x))
    nodes.assert_opcheck(lambda: layer(x[:5]).sum().backward())


@pytest.mark.parametrize(("sizes", "rest", "transposed"), [((70, 0, 257), 3, False), ((0, 5), 0, True)])
def test_groups(blackwell, calls, sizes, rest, transposed):
    x, weights, offsets, _, dy = experts.grouped_problem(blackwell, sizes, 128, 128 + 128 * transposed, rest=rest)
    assert_groups(x, weights.mT.contiguous().mT if transposed else weights, offsets, None, dy, EXACT)
    assert len(calls) == 3


def test_a_layer_of_experts(blackwell, calls):
    layer, tensors = make(blackwell, 20, 128, 128, 2, recipe="mxfp8")
    found = experts.step(layer, *tensors)
    assert len(calls) == 6 and "native (block-scaled tensor cores, by scaled_mm), grouped" in repr(layer)
    layer.cpu().recipe = Recipe(path="reference")
    for name, expected in experts.step(layer, *(tensor.cpu() for tensor in tensors)).items():
        assert relative_error(found[name].cpu(), expected) < 6e-3, name


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, dict(hidden=384), dict(gated=False, hidden=640)])
def test_large_layers_of_experts(blackwell, calls, options):
    if blackwell.type != "cuda":
        pytest.skip("too large for the interpreter")
    layer, tensors = make(
        blackwell, **dict(tokens=1501, features=1152, hidden=768, experts=12, top_k=3) | options, recipe=EXACT
    )
    found = assert_like_linears(layer, tensors, 1e-2)
    with gpuopt.reuse_weights(layer):
        assert_same(experts.step(layer, *tensors), found)
    with torch.autocast("cuda", BF16):
        wide = experts.step(layer.float(), *tensors)
    assert_same({name: value.to(BF16) for name, value in wide.items()}, found)
    with torch.autocast("cuda", BF16):
        assert not experts.step(layer, *(tensor[:0] for tensor in tensors))["down_proj"].any()


@pytest.mark.parametrize("options", [dict(features=40), dict(bias=True), dict(dtype=torch.float16)])
def test_our_kernels_take_the_experts_that_it_refuses(blackwell, calls, options):
    layer, (x, choices, weights, _) = make(
        blackwell, 3, experts=2, recipe="mxfp8", **dict(features=128, hidden=128) | options
    )
    assert "path=local (FP8 tensor cores), grouped" in repr(layer)
    found, layer.recipe = layer(x, choices, weights), Recipe(folded="local", path="reference")
    assert relative_error(found, layer(x, choices, weights)) < 6e-3
    assert len(calls) == layer.has_bias  # the second projection's bias is added apart


@pytest.mark.parametrize(
    ("recipe", "dtype", "count"), [("mxfp4", BF16, 3), ("mxfp4", torch.float16, 0), ("mxfp8-folded", torch.float32, 2)]
)
def test_the_report_names_it_only_for_the_dtypes_that_it_takes(blackwell, calls, recipe, dtype, count):
    layer = gpuopt.MXLinear(32, 16, False, blackwell, dtype, recipe=recipe)
    with torch.autocast(blackwell.type, BF16, dtype == torch.float32):
        layer(nodes.leaf(blackwell, 4, 32, dtype=BF16 if count else dtype)).sum().backward()
    assert len(calls) == count and repr(layer).count("by scaled_mm") == {3: 1}.get(count, count)


@pytest.fixture
def hopper(kernel_device, monkeypatch):
    """Its scalings, which run for real on a GPU."""
    where, seen, call = kernel_device, [], compat.scaled_mm if kernel_device.type == "cuda" else vendor.scaled_mm
    if describe(where).capability != 90:
        pytest.skip("needs Hopper")
    monkeypatch.setattr(FirstUse, "_fault", lambda *_: None)  # whose calls would be counted too
    monkeypatch.setattr(compat, "scaled_mm", lambda *arguments, out: (seen.append(out), call(*arguments, out=out)))
    return where, seen


@pytest.mark.parametrize(
    ("name", "dtype"), list(zip(["mxfp8-folded", "fp8-block", "mxfp4-folded"], DTYPES, strict=True))
)
def test_hoppers_scalings(hopper, name, dtype):
    (where, seen), recipe = hopper, Recipe.named(name, path="scaled_mm")
    shapes = [(36, 144, 48)] + [(4100, 2064, 1040)] * (where.type == "cuda")
    for shape in shapes:
        assert_linear(*problem(where, *shape, dtype), recipe)
    assert len(seen) == 3 * len(shapes)
    assert_linear(*problem(where, 35, 16, 16, dtype), recipe)
    assert len(seen) == 3 * len(shapes) + (1 if name == "fp8-block" else 3)  # its tokens must be a multiple of 4


def test_an_audit_measures_the_folding_that_it_brings(hopper):
    x, weight, _, dy = problem(hopper[0], 8, 512, 16)
    x[:, 0], weight[:, 0] = 2.0**24, 0  # a line's one scale flushes the rest, and a local one only half of it
    layer = gpuopt.MXLinear(
        512, 16, False, hopper[0], BF16, recipe=Recipe(input_grad=None, weight_grad=None, path="scaled_mm")
    )
    layer.weight.data = weight
    assert gpuopt.audit(layer, lambda: layer(x).backward(dy)).layers[""]["forward"].error > 0.99


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["mxfp8", "fp8-block"])
def test_a_graph_of_hoppers_scalings(cuda, name):
    tensors, recipe = problem(cuda, 512, 256, 384), Recipe.named(name, path="scaled_mm")
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        expected, graph = run(*tensors, recipe), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            found = run(*tensors, recipe)
        graph.replay()
        assert_same(found, expected)


@pytest.mark.gpu
def test_groups_with_hoppers_scales_for_each_line(cuda):
    if describe(cuda).capability != 90:
        pytest.skip("needs Hopper")
    folded, ends = choose_encodings(describe(cuda), Recipe(folded=True)).x_rows.read, [256, 512, 1024]
    copy, values = lambda x: cast(describe(cuda), x, folded, None).rows, partial(rounded, format="mxfp8", folded=True)
    x, weights, _, _ = problem(cuda, 1024, 1024, 3 * 128)
    parts = [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]
    multiply_groups(copy(x), copy(weights), y := x.new_empty(1024, 128), torch.tensor(ends, device=cuda))
    for rows, weight in zip(parts, weights.chunk(3), strict=True):
        assert_product(y[rows], values(x[rows]), values(weight), None, True)

    copies = [[copy(side[:, part]) for part in parts] for side in (x, weights)]
    a, b = (
        Operand(torch.cat([c.data for c in side], 1), torch.cat([c.scale for c in side]), folded) for side in copies
    )
    multiply_groups(a, b, out := x.new_empty(3, 1024, 384), torch.tensor(ends, device=cuda))
    for matrix, part in zip(out, parts, strict=True):
        assert_product(matrix, values(x[:, part]), values(weights[:, part]), None, True)


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", [EXACT, "nvfp4"])
def test_on_hopper_blackwells_calls_get_as_far_as_cublas(cuda, monkeypatch, recipe):
    """So they have passed every check in PyTorch's C++."""
    if describe(cuda).capability != 90:
        pytest.skip("needs Hopper")
    refusals = []

    def call(*arguments, out, real=compat.scaled_mm):
        with pytest.raises(RuntimeError, match="CUBLAS_STATUS_NOT_SUPPORTED") as refusal:
            real(*arguments, out=out)
        refusals.append(refusal)

    monkeypatch.setattr(compat, "scaled_mm", call)
    monkeypatch.setitem(devices._known, cuda, Device(100, sms=2, scaled_mm=True))
    for dtype in DTYPES:
        run(*problem(cuda, 131, 80, 48, dtype), recipe)
    assert len(refusals) == 9
