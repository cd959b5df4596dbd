"""`mx_linear` as a registered op: under the compiler, dispatch modes, checkpointing and CUDA graphs."""

import functools

import pytest
import torch
import torch._inductor.config
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch._functorch.aot_autograd import make_boxed_func
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import gpuopt
from gpuopt import Recipe
from gpuopt.quant.linear.op import backward_op, forward_op
from gpuopt.quant.recipe import get_recipe
from tests.oracle import assert_same, problem, run, seeded
from tests.quant.nodes import assert_opcheck
from tests.watch import Recorder, needs_trace


@pytest.fixture(autouse=True)
def _eager_random_numbers():
    """Inductor has a generator of its own, which would give stochastic rounding another seed."""
    with torch._inductor.config.patch(fallback_random=True):
        yield


def test_the_op_and_the_eager_shortcut_give_the_same_bits(device, recipe):
    tensors = problem(device)
    with Recorder() as recorder:
        found = run(*tensors, recipe)
    assert_same(found, run(*tensors, recipe))
    # One dispatch each way, and no zero gradients made for the saved copies.
    assert [op for op in recorder.seen if op is not torch.ops.aten.detach.default] == [
        *[torch.ops.aten.randint.default] * get_recipe(recipe).stochastic_rounding,
        forward_op,
        backward_op,
    ]


def test_a_subclass_goes_through_the_op(real_device):
    class Tagged(torch.Tensor):
        pass

    x, weight, _, _ = problem(real_device)
    y = gpuopt.mx_linear(x.as_subclass(Tagged), weight)
    assert type(y) is Tagged
    assert_same(y.as_subclass(torch.Tensor), gpuopt.mx_linear(x, weight))


@pytest.mark.parametrize(("trained", "requantize"), [(True, False), (True, True), (False, True)])
@pytest.mark.parametrize("shape", [(33, 47, 29), (1, 1, 1)], ids=str)
def test_opcheck(real_device, recipe, shape, trained, requantize):
    x, weight, bias, dy = problem(real_device, *shape)
    leaves = x.T.contiguous().T.requires_grad_(), weight.requires_grad_(trained), bias.requires_grad_()
    recipe = Recipe.named(recipe, requantize_weight=requantize)
    assert_opcheck(lambda: gpuopt.mx_linear(*leaves, recipe=recipe).backward(dy))


def test_inductor_gives_the_same_bits_at_any_token_count(real_device, recipe):
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(gpuopt.mx_linear, fullgraph=True, backend=counter)
    for tokens in (70, 33, 64, 31, 129, 17, 200):
        tensors = problem(real_device, tokens, 72, 2880)
        assert_same(run(*tensors, recipe, compiled), run(*tensors, recipe))
    assert counter.frame_count == 2  # once for the first count, once for all the others


@pytest.mark.parametrize("recipe", [Recipe(), Recipe(requantize_weight=True), Recipe(forward=None, weight_grad=None)])
def test_compiled_under_autocast_with_an_in_place_op(real_device, recipe):
    def linear(x, weight, bias, recipe):
        with torch.autocast(real_device.type, torch.bfloat16):
            return gpuopt.mx_linear(x, weight, bias, recipe=recipe).relu_()

    x, weight, _, dy = problem(real_device, dtype=torch.float32)
    tensors = (x.view(7, 10, 96), weight, None, dy.view(7, 10, 48).bfloat16())
    compiled = torch.compile(linear, fullgraph=True, backend="aot_eager")
    assert_same(run(*tensors, recipe, compiled), run(*tensors, recipe, linear))


def test_an_export_serves_any_token_count(recipe):
    layer = gpuopt.MXLinear(40, 72, recipe=recipe)
    exported = torch.export.export(layer, (torch.randn(70, 40),), dynamic_shapes=({0: torch.export.Dim("tokens")},))
    for tokens in (5, 200):
        x = torch.randn(tokens, 40)
        assert_same(exported.module()(x), layer(x))


@pytest.mark.filterwarnings("ignore")
@needs_trace
def test_a_trace_trains():
    layer, x = gpuopt.MXLinear(40, 72), torch.randn(5, 40)
    assert_same(*(torch.autograd.grad(run(x).sum(), layer.weight) for run in (torch.jit.trace(layer, x), layer)))


def test_flops_are_counted_as_for_nn_linear():
    with FlopCounterMode(display=False) as counter:
        run(*problem("cpu"), "mxfp8")
    assert counter.get_total_flops() == 3 * 2 * 70 * 96 * 48


def test_compiled_graphs_hold_only_the_versioned_ops():
    """The compiler's disk cache keeps these graphs, so arithmetic that showed in them would outlive an upgrade."""
    graphs = []

    def keep(graph, inputs):
        graphs.append([node.target for node in graph.graph.nodes if isinstance(node.target, torch._ops.OpOverload)])
        return make_boxed_func(graph.forward)

    run(
        *problem("cpu"),
        "mxfp8",
        torch.compile(gpuopt.mx_linear, fullgraph=True, backend=aot_autograd(fw_compiler=keep)),
    )
    assert [[op.name() for op in ops] for ops in graphs] == [
        ["gpuopt::mx_node.v5"],
        ["gpuopt::mx_node_backward.v5"],
    ]


CHECKPOINTS = {
    "reentrant": {"use_reentrant": True},
    "plain": {"use_reentrant": False},
    "selective": {"use_reentrant": False, "context_fn": lambda: create_selective_checkpoint_contexts([forward_op])},
}


@pytest.mark.parametrize("mode", CHECKPOINTS)
def test_checkpointing_gives_the_same_gradients(real_device, recipe, mode):
    def block(x, weight, bias, recipe):
        hidden = torch.dropout(gpuopt.mx_linear(x, weight, bias, recipe=recipe).tanh(), 0.5, train=True)
        return gpuopt.mx_linear(hidden, weight.T, recipe=recipe)

    def checkpointed(*leaves, recipe):
        return checkpoint(functools.partial(block, recipe=recipe), *leaves, **CHECKPOINTS[mode])

    x, weight, bias, _ = problem(real_device)
    assert_same(run(x, weight, bias, x, recipe, checkpointed), run(x, weight, bias, x, recipe, block))


@pytest.mark.parametrize("shape", [(70, 96, 48), (2048, 2304, 2560)], ids=str)
def test_a_cuda_graph_replays_on_new_values(cuda, recipe, shape):
    """Capture fails on any host synchronisation."""
    static = problem(cuda, *shape)
    run(*static, recipe)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run(*static, recipe)
    for tensor in static:
        tensor.copy_(torch.randn_like(tensor) / 64)  # smaller, so that a stale scale would show
    with seeded(cuda):
        graph.replay()
    assert_same(results, run(*static, recipe))


def test_reduce_overhead_mode(cuda, recipe):
    compiled = torch.compile(gpuopt.mx_linear, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        tensors = problem(cuda)
        assert_same(run(*tensors, recipe, compiled), run(*tensors, recipe))
