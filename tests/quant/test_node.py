"""A fused node gives what its layers give one by one. Those are checked against float64 elsewhere."""

import gc

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import gpuopt
from gpuopt.nn.fusion import fuse
from gpuopt.quant.linear.function import try_fused
from gpuopt.runtime.device import describe
from tests.quant.nodes import KINDS, Node, assert_opcheck, assert_same, leaf, step
from tests.watch import jobs_of, names_of

BF16 = torch.bfloat16


@pytest.fixture
def tiled(monkeypatch, replanned):
    """Small matrices take the kernels that large ones do."""
    monkeypatch.setattr(pytest.importorskip("gpuopt.quant.cast.config"), "in_one_launch", lambda *shape: False)


def compare(node, x, **options):
    assert_same(
        step(node, node, x, **options), step(node, node.one_by_one, x, **options), not describe(x.device).has_kernels
    )


@pytest.mark.parametrize("kind", KINDS)
def test_equals_separate_layers(real_device, recipe, kind):
    compare(Node(recipe, **KINDS[kind]).to(real_device, BF16), leaf(real_device, 3, 23, 80))


@pytest.mark.parametrize("recipe", ["mxfp8-local", "mxfp8-folded", "mxfp8-exact"])
def test_kernels_on_odd_shapes(kernel_device, recipe, tiled, launches):
    node = Node(recipe, **KINDS["norm, gated"] | {"widths": (67, 67)}, features=45).to(kernel_device, BF16)
    compare(node, leaf(kernel_device, 70, 45))
    jobs = [job for launch in jobs_of(launches) + jobs_of(launches, "scan_kernel") for job in launch]
    # Each prologue runs once in each pass, but that folded copies of the activation's gradients need a scan.
    assert sum(job.endswith("+") for job in jobs) == 4 + (recipe == "mxfp8-folded")
    assert names_of(launches).count("activation") == names_of(launches).count("norm") == 1  # by the separate layers


def test_projections_share_their_launches(kernel_device, tiled, launches, monkeypatch):
    if not describe(kernel_device).has_fp8:
        pytest.skip("decoded products go in turn")
    monkeypatch.setattr("gpuopt.quant.linear.passes.can_share", lambda *_: True)
    node = Node("mxfp8-local", **KINDS["norm, projections"], bias=False).to(kernel_device, BF16)
    found = step(node, node, x := leaf(kernel_device, 70, 80))
    assert jobs_of(launches) == [["clear"] * 4, ["squares"] * 3 + ["tiles+"] + ["tiles"] * 3]
    assert jobs_of(launches, "scan_kernel") == [["rows+", "rows", "rows", "rows"]]
    assert_same(found, step(node, node.one_by_one, x), bits=False)


def test_products_that_cannot_share_a_launch_cast_their_weights_in_turn(kernel_device, launches):
    with torch.no_grad():
        Node("fp8-block", bias=False).to(kernel_device, BF16)(leaf(kernel_device, 70, 80))
    assert [name for name in names_of(launches) if name != "expand"] == ["cast", "tiled_matmul"] * 3


@pytest.mark.parametrize(("features", "widths"), [(1024, (2048, 520, 1024)), (768, (768, 256, 256))])
def test_projections_share_their_matmuls_on_hopper(cuda, features, widths, launches):
    if not describe(cuda).gluon:
        pytest.skip("only Hopper's kernel takes several products")
    node = Node("mxfp8", norm={}, widths=widths, features=features, bias=False).to(cuda, BF16)
    x = leaf(cuda, 8200, features)
    step(node, node, x)
    assert [launch.constants["PRODUCTS"] for launch in launches if "PRODUCTS" in launch.constants] == [3, 3, 3]
    compare(node, x)


@pytest.mark.parametrize("kind", ["projections", "norm, gated"])
@pytest.mark.parametrize("skipped", [1, 4])
def test_saved_tensors_may_come_back_at_any_alignment(device, recipe, kind, skipped):
    def shifted(tensor):
        count = max(skipped // tensor.itemsize, 1)
        return tensor.new_empty(tensor.numel() + count)[count:].view(tensor.shape).copy_(tensor)

    if device.type == "cpu" and describe(device).has_kernels and (skipped, recipe) != (4, "mxfp8-local"):
        pytest.skip("the interpreter has no alignment")
    sizes = dict(features=1024, widths=(2048, 2048)) if device.type == "cuda" else {}  # for the kernels that use TMA
    node = Node(recipe, **KINDS[kind] | sizes).to(device, BF16)
    x = leaf(device, *((2100, 1024) if sizes else (40, 80)))
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, shifted):
        found = step(node, node, x)
    assert_same(found, step(node, node, x))


@pytest.mark.parametrize(
    ("activation", "dtype", "norm"),
    [
        ("gelu-tanh", torch.float16, {"elementwise_affine": False}),
        ("relu", torch.float32, {"round_before_weight": True}),
    ],
)
def test_other_prologues_on_odd_shapes(device, activation, dtype, norm, tiled):
    node = Node("mxfp8-local", activation, norm, widths=(33,), features=20).to(device, dtype)
    compare(node, leaf(device, 20, 9, dtype=dtype).T)


@pytest.mark.parametrize("recipe", ["mxfp8-local", "mxfp8-folded", "mxfp8-exact"])
@pytest.mark.parametrize(("features", "width"), [(4096, 14336), (1000, 28672), (2048, 33000)])
def test_wide_layers(cuda, recipe, features, width):
    node = Node(recipe, **KINDS["norm, gated"] | {"widths": (width, width)}, features=features).to(cuda, BF16)
    compare(node, leaf(cuda, 2100, features))


@pytest.mark.parametrize("features", [45, 8200])
def test_a_norm_adds_the_gradients_of_three_layers(kernel_device, features):
    if features > 8192 and kernel_device.type == "cpu":
        pytest.skip("too wide for the interpreter")
    node = Node("mxfp8-local", norm={}, widths=(16, 8, 24), features=features).to(kernel_device, BF16)
    compare(node, leaf(kernel_device, 9, features))


@pytest.mark.large
def test_past_2_31_elements(cuda):
    node = Node("mxfp8-local", **KINDS["norm, gated"] | {"widths": (2048, 2048)}, bias=False).to(cuda, BF16)
    x, rows = torch.zeros(2**20 + 64, 80, device=cuda, dtype=BF16), leaf(cuda, 64, 80)
    expected = torch.autograd.grad(node(rows)[0].float().square().sum(), (rows, *node.parameters()))
    y = node(torch.cat((x[64:], rows)))[0]
    assert_same(torch.autograd.grad(y.float().square().sum(), (rows, *node.parameters())), expected, bits=False)


@pytest.mark.parametrize("kind", KINDS)
def test_autocast(real_device, kind):
    node, x = Node("mxfp8", **KINDS[kind]).to(real_device), leaf(real_device, 40, 80, dtype=torch.float32)
    wrap = torch.autocast(real_device.type, BF16)
    found, expected = (step(node, wrap(forward), x) for forward in (node, node.one_by_one))
    assert found[0].dtype == BF16 and found[-1].dtype == torch.float32
    assert_same(found, expected, real_device.type == "cpu")


@pytest.mark.parametrize("kind", ["projections", "norm, gated"])
def test_any_one_gradient_alone(kind):
    node = Node("mxfp8", **KINDS[kind])
    x = leaf("cpu", 40, 80, dtype=torch.float32)
    leaves = [x, *node.parameters()]
    for wanted in leaves:
        for tensor in leaves:
            tensor.requires_grad_(tensor is wanted)
        compare(node, x)


def test_frozen_weights_make_no_column_copy(device, tiled, launches):
    node = Node("mxfp8-local", **KINDS["norm, gated"], bias=False).to(device, BF16).requires_grad_(False)
    compare(node, leaf(device, 40, 80))
    jobs = [job for launch in launches for job in launch.constants.get("JOBS", ()) if job.prologue]
    assert all(columns is None for job in jobs for _, columns in job.encodings)
    assert len(jobs) == 3 * describe(device).has_kernels  # two in forward, and the activation's in backward


def test_an_unused_output_gives_its_layer_no_gradient():
    node = Node("mxfp8", **KINDS["norm, projections"]).to(BF16)
    compare(node, leaf("cpu", 40, 80), used=slice(1, 2))
    assert [layer.weight.grad is None for layer in node.layers] == [True, False, True]


@pytest.mark.parametrize("shape", [(0, 80), (80,)])
def test_no_tokens_and_one_token(device, shape):
    compare(Node("mxfp8-local", **KINDS["norm, gated"]).to(device, BF16), leaf(device, *shape))


@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
def test_a_bad_value_reaches_the_results(device, bad, tiled):
    node = Node("mxfp8-local", **KINDS["norm, gated"]).to(device, BF16)
    x, dy = leaf(device, 33, 80), torch.randn(33, 48, device=device, dtype=BF16)
    x.data[3, 5], x.data[4], dy[7, 1] = bad, 0, bad
    (y,) = node(x)
    y.backward(dy)
    assert (~y.isfinite().all(1)).nonzero().flatten().tolist() == [3]
    assert (~x.grad.isfinite().all(1)).nonzero().flatten().tolist() == [3, 7]
    assert not any(parameter.grad.isfinite().all() for parameter in node.parameters())


def saved_shapes(forward, x):
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: shapes.append((*t.shape, t.dtype)) or t, lambda t: t):
        forward(x)
    return [shape for shape in shapes if len(shape) == 3]


def test_saves_one_copy_of_a_shared_input_and_none_of_a_produced_one():
    recipe, x = gpuopt.Recipe(folded=True, requantize_weight=True), leaf("cpu", 64, 80)
    weights = [(width, 80, BF16) for width in (96, 40, 72)]
    assert saved_shapes(Node(recipe).to(BF16), x) == [(80, 64, torch.uint8), *weights]
    found = saved_shapes(Node(recipe, **KINDS["norm, gated"]).to(BF16), x)
    assert found == [(64, 80, BF16), *[(64, 72, BF16)] * 2, *[(72, 80, BF16)] * 2, (48, 72, BF16)]


def test_inputs_and_gradients_are_never_written_and_outputs_may_be(real_device):
    node, x = Node("mxfp8", **KINDS["norm, projections"]).to(real_device, BF16), leaf(real_device, 2, 20, 80)
    outputs, before = [y.relu_() for y in node(x)], x.clone()
    dys = [torch.ones(1, device=real_device, dtype=BF16).expand(y.shape) for y in outputs]
    first, second = (torch.autograd.grad(outputs, x, dys, retain_graph=True) for _ in range(2))
    assert torch.equal(first[0], second[0]) and torch.equal(x, before) and all((dy == 1).all() for dy in dys)
    with pytest.raises(NotImplementedError, match="double backward"):
        torch.autograd.grad(outputs, x, dys, create_graph=True)


def test_layers_that_do_not_fit_together_are_left_to_the_caller():
    node, x = Node("mxfp8"), torch.randn(4, 80)
    layers = list(node.layers)
    assert fuse(x, None, layers)[1] is not None
    for wrong in (x[:, 1:], x.double(), x.bfloat16(), x[0, 0], x.to("meta")):
        assert fuse(wrong, None, layers)[1] is None
    assert fuse(x, None, layers, "silu")[1] is None
    for recipe in ("nvfp4", gpuopt.Recipe(weight_grad=None)):
        layers[0].recipe = recipe
        assert fuse(x, None, layers)[1] is None


@pytest.mark.parametrize(("kind", "recipe"), [("projections", "nvfp4"), ("norm, gated", "mxfp8"), ("plain", "mxfp8")])
def test_compiles_to_the_same_bits_at_any_token_count(real_device, kind, recipe):
    node = Node(recipe, **KINDS[kind]).to(real_device, BF16)
    backend = "inductor" if kind == "norm, gated" else "aot_eager"
    compiled = torch.compile(node, fullgraph=True, dynamic=True, backend=backend)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in (37, 130):
            x = leaf(real_device, tokens, 80)
            assert_same(step(node, compiled, x), step(node, node, x))


def test_cuda_graph(cuda):
    node, x = Node("mxfp8", **KINDS["norm, gated"]).to(cuda, BF16), leaf(cuda, 2100, 80)
    graphed = torch.cuda.make_graphed_callables(lambda x, *_: node(x), (x, *node.parameters()))
    x = leaf(cuda, 2100, 80)
    found = [tensor.clone() for tensor in step(node, lambda x: graphed(x, *node.parameters()), x)]
    assert_same(found, step(node, node, x))


@pytest.mark.parametrize("kind", ["projections", "norm, gated"])
def test_opcheck(real_device, kind):
    node = Node("mxfp8", **KINDS[kind]).to(real_device)
    assert_opcheck(lambda: step(node, node, leaf(real_device, 2, 17, 80, dtype=torch.float32)))


def test_flops_are_those_of_the_products():
    layers = [layer._projection() for layer in Node("mxfp8", **KINDS["plain"]).to(BF16).layers]
    with FlopCounterMode(display=False) as counter:
        try_fused(leaf("cpu", 10, 80).detach(), layers, "gelu")[0].sum().backward()
    assert counter.get_total_flops() == 2 * 10 * (2 * 80 * 104 + 3 * 104 * 48)


def test_a_call_like_an_earlier_one_is_still_checked(device):
    x, weight, bias = leaf(device, 8, 32), leaf(device, 16, 32), leaf(device, 16)
    gpuopt.mx_linear(x, weight, bias)
    nested = torch.nested.as_nested_tensor(list(x.detach().view(2, 4, 32)))
    for arguments, message in (
        ((x.double(), weight, bias), "x must be bfloat16"),
        ((x.to_sparse(), weight, bias), "x must be a dense"),
        ((nested, weight, bias), "x must be a dense"),
        ((None, weight, bias), "x must be a torch.Tensor"),
        ((x, None, bias), "weight must be a torch.Tensor"),
        ((x, weight.half(), bias), "weight must have the dtype"),
        ((x, weight.to("meta"), bias), "weight must be on the device"),
        ((x, weight, bias[:8]), "bias must have shape"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            gpuopt.mx_linear(*arguments)


def test_a_call_like_an_earlier_one_follows_what_has_changed(device):
    layer, x = gpuopt.MXLinear(32, 16, device=device, dtype=BF16), leaf(device, 8, 32)

    def saved():
        return [name for name in layer(x).grad_fn.node.saved if not name.endswith("scale")]

    with torch.no_grad():
        layer(x)
    assert saved() == ["x.columns", "0.weight", "0.weight.amax"]
    with torch.autocast(device.type, torch.float16):
        assert layer(x).dtype == torch.float16
    layer.recipe = gpuopt.Recipe(requantize_weight=False)
    assert saved() == ["x.columns", "0.weight.columns"]
    layer.weight.requires_grad_(False)
    assert saved() == ["0.weight.columns"]


@pytest.mark.parametrize("kind", KINDS)
def test_no_tensor_waits_for_the_garbage_collector(kind):
    node = Node("mxfp8-local", **KINDS[kind]).to(BF16)
    while gc.collect():  # freeing an earlier test's garbage can leave more
        pass
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        step(node, node, leaf("cpu", 8, 80))
        gc.collect()
        assert not [garbage.shape for garbage in gc.garbage if isinstance(garbage, torch.Tensor)]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
