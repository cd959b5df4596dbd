"""`MXExperts`: the whole layer against one dense Linear for each expert, and the contract of a module."""

import copy
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import gpuopt
from gpuopt.quant.experts import op
from gpuopt.quant.recipe import HIGH_PRECISION
from tests.oracle import DTYPES, assert_same, relative_error
from tests.quant.experts import one_by_one, routed, step

LOCAL = "mxfp8-local"


def make(device, tokens=50, features=40, hidden=24, experts=4, top_k=2, dtype=torch.bfloat16, **options):
    layer = gpuopt.MXExperts(experts, features, hidden, device=device, dtype=dtype, **{"recipe": LOCAL, **options})
    return layer, routed(device, tokens, features, experts, top_k, dtype)


def assert_like_linears(layer, tensors, limit=6e-3):
    """The limit is a tenth of what quantizing costs. A value that rounds the other way on the way takes some of it."""
    found, parameters = step(layer, *tensors), dict(layer.named_parameters())
    expected = step(one_by_one(layer, partial(gpuopt.mx_linear, recipe=layer.recipe)), *tensors, parameters)
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert found[name].dtype == value.dtype and relative_error(found[name], value) < limit, name
        assert name not in parameters or not found[name][-1].any()
    assert not found["weights"][(tensors[1] < 0) | (tensors[1] >= layer.num_experts)].any()
    return found


@pytest.mark.parametrize(
    "options",
    [
        dict(tokens=400, top_k=3),
        dict(hidden=256, features=24, tokens=20, experts=3),
        dict(hidden=259, features=33, tokens=20, experts=3, activation="gelu-tanh", dtype=torch.float16),
        dict(gated=False, activation="relu", top_k=1, dtype=torch.float32),
    ],
)
def test_one_node_gives_what_linears_do(device, options):
    assert_like_linears(*make(device, **options))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("features", "hidden", "experts", "top_k"), [(2048, 768, 40, 8), (1032, 1408, 300, 10)])
def test_large_layers(cuda, dtype, features, hidden, experts, top_k):
    layer, tensors = make(cuda, 3001, features, hidden, experts, top_k, dtype)
    assert_same(assert_like_linears(layer, tensors, 1e-2), step(layer, *tensors))


@pytest.mark.parametrize("gated", [True, False])
def test_biases(device, gated):
    """PyTorch applies the gains here, after the activation has been rounded."""
    assert_like_linears(*make(device, bias=True, gated=gated, dtype=torch.float32))


@pytest.mark.parametrize("name", ["mxfp8-folded", "mxfp8-exact", "fp8-block", "mxfp4", "nvfp4"])
def test_other_recipes(real_device, name):
    recipe = gpuopt.Recipe.named(name, stochastic_rounding=False)
    assert_like_linears(*make(real_device, hidden=256, recipe=recipe))


@pytest.mark.parametrize("options", [{}, dict(bias=True), dict(features=41)])
def test_high_precision(real_device, options):
    layer, tensors = make(real_device, recipe=HIGH_PRECISION, **options)
    expected = step(one_by_one(layer, F.linear), *tensors, dict(layer.named_parameters()))
    for name, value in step(layer, *tensors).items():
        assert relative_error(value, expected[name]) < 1e-2, name


def test_each_gradient_alone(device):
    layer, (x, choices, weights, dy) = make(device, tokens=12, experts=3)
    expected = step(layer, x, choices, weights, dy)
    for name, leaf in {"x": x, "weights": weights, **dict(layer.requires_grad_(False).named_parameters())}.items():
        leaf.requires_grad_()
        assert_same(torch.autograd.grad(layer(x, choices, weights), leaf, dy)[0], expected[name])
        leaf.requires_grad_(False)


def test_one_expert_takes_every_choice(device):
    layer, (x, choices, weights, dy) = make(device, tokens=140)
    assert_like_linears(layer, (x, torch.ones_like(choices).int(), weights, dy))


@pytest.mark.parametrize(("tokens", "top_k"), [(0, 2), (5, 0)])
def test_no_rows(device, tokens, top_k):
    layer, tensors = make(device, tokens, top_k=top_k)
    assert not any(result.any() for result in step(layer, *tensors).values())


def test_saves_neither_the_gathered_input_nor_the_outputs(device):
    layer, (x, choices, weights, _) = make(device, tokens=30, features=64, hidden=8)
    saved, given = [], {tensor.data_ptr() for tensor in (x, *layer.parameters())}
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        layer(x.requires_grad_(), choices, weights.requires_grad_())
    assert max(tensor.numel() for tensor in saved if tensor.data_ptr() not in given) == 30 * 2 * 16


@pytest.mark.parametrize("bias", [False, True])
def test_reused_weights_give_the_same_bits(device, bias):
    layer, tensors = make(device, tokens=12, experts=3, bias=bias)
    expected = step(layer, *tensors)
    with gpuopt.reuse_weights(layer):
        assert_same(step(layer, *tensors), expected)
        for kept in layer._copies.of.values():
            kept.quantized.parts["rows"].zero_(), kept.quantized.parts["columns"].zero_()
        assert not step(layer, *tensors)["x"].any()
    with pytest.raises(RuntimeError, match="changed inside reuse_weights"), gpuopt.reuse_weights(layer):
        layer.down_proj.data.mul_(2)


@pytest.mark.parametrize("bias", [False, True])
def test_compiles_and_checkpoints(real_device, bias):
    layer, tensors = make(real_device, bias=bias, dtype=torch.float32)
    parameters, expected = dict(layer.named_parameters()), step(layer, *tensors)
    compiled = torch.compile(layer, fullgraph=True, backend="inductor" if real_device.type == "cuda" else "aot_eager")
    for tokens in (50, 31, 17):  # the second makes the count dynamic
        with torch.compiler.set_stance("fail_on_recompile" if tokens == 17 else "default"):
            fewer = [tensor[:tokens].clone() for tensor in tensors]
            torch.testing.assert_close(
                step(compiled, *fewer, parameters), step(layer, *fewer), rtol=1e-2 * bias, atol=1e-2 * bias
            )
    for reentrant in (True, False):
        layer.zero_grad()
        checkpoint(layer, tensors[0].requires_grad_(), *tensors[1:3], use_reentrant=reentrant).backward(tensors[3])
        assert_same(layer.gate_up_proj.grad, expected["gate_up_proj"])


def test_a_checkpoint_does_not_repeat_the_last_product(kernel_device, launches):
    layer, (x, choices, weights, dy) = make(kernel_device, tokens=12, experts=3)
    expected = step(layer, x, choices, weights, dy)
    launches.clear()
    assert_same(
        step(partial(checkpoint, layer, use_reentrant=False), x, choices, weights, dy, dict(layer.named_parameters())),
        expected,
    )
    assert sum("ALONG_K" in launch.constants for launch in launches) == 2 + 1 + 4


def test_opcheck(real_device, monkeypatch):
    layer, (x, choices, weights, dy) = make(real_device)
    calls = {name: (getattr(op, name), []) for name in ("forward_op", "backward_op")}
    with monkeypatch.context() as patch:
        patch.setattr(op, "is_plain_eager", lambda *_: False)
        for name, (run, seen) in calls.items():
            patch.setattr(op, name, lambda *args, run=run, seen=seen: seen.append(args) or run(*args))
        found = step(layer, x, choices.clamp(0, 3), weights, dy)
    assert_same(found, step(layer, x, choices.clamp(0, 3), weights, dy))
    for run, ((tensors, *others),) in calls.values():
        leaves = [tensor.detach().requires_grad_(tensor.requires_grad and run is op.forward_op) for tensor in tensors]
        torch.library.opcheck(run, (leaves, *others))


@pytest.mark.gpu
def test_a_cuda_graph_replays_other_routing(cuda):
    layer, tensors = make(cuda, 700, 264, 136, 8)
    torch.cuda.set_sync_debug_mode("error")
    try:
        step(layer, *[tensor.clone() for tensor in tensors])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = step(layer, *tensors)
    tensors[1][:500] = 2
    graph.replay()
    assert_same(found, step(layer, *tensors))
    layer.recipe = "nvfp4"
    with pytest.raises(RuntimeError, match="must have grouped kernels"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        layer(*tensors[:3])


def test_module(real_device):
    layer, (x, choices, weights, _) = make(real_device, bias=True, dtype=torch.float32)
    shapes = dict(gate_up_proj=(4, 48, 40), gate_up_proj_bias=(4, 48), down_proj=(4, 40, 24), down_proj_bias=(4, 40))
    assert {name: value.shape for name, value in layer.state_dict().items()} == shapes
    assert 0.9 < layer.down_proj.abs().max() * 24**0.5 <= 1 and "recipe='mxfp8-local'" in repr(layer)
    y = layer(x, choices, weights)
    with torch.inference_mode():
        assert_same(
            [each(x, choices, weights) for each in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)))], [y, y]
        )
    with torch.autocast(real_device.type, torch.bfloat16):
        narrow = layer(x, choices, weights)
    assert narrow.dtype == torch.float32 and 0 < relative_error(narrow, y) < 0.03
    y.mul_(2).sum().backward()
    assert layer.to("meta")(*(each.to("meta") for each in (x, choices, weights))).shape == x.shape


def test_bad_arguments():
    layer, (x, choices, weights, dy) = make("cpu")
    for arguments, error, message in (
        ((x[None], choices, weights), ValueError, "hidden_states must have shape"),
        ((x[:, 1:], choices, weights), ValueError, r"gate_up_proj must have shape \[groups, out_features, 39\]"),
        ((x, weights, weights), TypeError, "top_k_index must be an int32 or int64"),
        ((x, choices[:, :1], weights), ValueError, r"top_k_index must have shape \[50, 2\]"),
        ((x, choices, weights[1:]), ValueError, r"top_k_weights must have shape \[50, top_k\]"),
    ):
        with pytest.raises(error, match=message):
            layer(*arguments)
    with pytest.raises(ValueError, match="num_experts must be an integer, 1 or more"):
        gpuopt.MXExperts(0, 8, 8)
    with pytest.raises(NotImplementedError, match="double backward"):
        torch.autograd.grad(layer(x, choices, weights), layer.down_proj, dy, create_graph=True)
