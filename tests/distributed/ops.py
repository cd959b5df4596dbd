"""The ops on DTensors, against the same calls on whole tensors."""

from functools import partial
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor.debug import CommDebugMode

import gpuopt
from tests.distributed.world import assert_near, check, compiled, differentiate, grid, spread, whole
from tests.oracle import assert_same, relative_error

R, P = Replicate(), Partial()
# The placements of X, W and the bias.
COLUMNS, ROWS, TOKENS = (R, Shard(0), Shard(0)), (Shard(2), Shard(1), R), (Shard(1), R, R)
RECIPES = ("mxfp8-exact", "mxfp8-folded", "fp8-block", "nvfp4", "mxfp4-exact", "mxfp4-folded")
exact = partial(gpuopt.mx_linear, recipe="mxfp8-exact")


def randn(mesh, *shapes):
    return [torch.randn(shape, device=mesh.device_type) for shape in shapes]


def problem(mesh, tokens=64, inner=128, outer=192):
    """X, W, the bias and dY. Half of each default size is whole blocks."""
    return randn(mesh, (2, tokens, inner), (outer, inner), (outer,), (2, tokens, outer))


def placements(tensors):
    return tuple(tensor.placements[0] for tensor in tensors)


@check
def exact_mx_gives_one_process_results_in_any_placement(mesh):
    *tensors, dy = problem(mesh)
    expected = differentiate(exact, tensors, dy)
    for given in product((R, Shard(0), Shard(1), Shard(2), P), (R, Shard(0), Shard(1), P)):
        for bias in (R, Shard(0)):
            assert_near(differentiate(exact, tensors, dy, mesh, (*given, bias)), expected, 1e-5, f"{given} {bias}")


@check
def the_usual_placements_need_no_communication(mesh):
    *tensors, dy = problem(mesh)
    wanted = {  # of Y, and of the gradients of X, W and the bias
        COLUMNS: (Shard(2), P, Shard(0), Shard(0)),
        ROWS: (P, Shard(2), Shard(1), R),
        TOKENS: (Shard(1), Shard(1), P, P),
    }
    for given, (result, *grads) in wanted.items():
        leaves = [spread(tensor, mesh, placement) for tensor, placement in zip(tensors, given, strict=True)]
        incoming = spread(dy, mesh, R if result == P else result).detach()
        with CommDebugMode() as communication:
            y = exact(*leaves)
            found = torch.autograd.grad(y, leaves, incoming)
        assert placements((y, *found)) == (result, *grads)
        assert communication.get_total_counts() == 0


@check
def a_row_parallel_bias_is_added_once(mesh):
    x, weight, bias, dy = problem(mesh)
    y, _, _, dbias = differentiate(exact, (x, 0 * weight, bias), dy, mesh, ROWS)
    assert_same(whole(y), bias.expand_as(dy))
    torch.testing.assert_close(dbias.to_local(), dy.sum((0, 1)), rtol=1e-5, atol=1e-4)


@check
def shards_with_their_own_scales_are_as_accurate(mesh, recipes=RECIPES, sizes=(35, 101, 45)):
    """The shards are uneven and split blocks. One half of each tensor is larger, so that the scales differ."""
    *tensors, dy = problem(mesh, *sizes)
    for tensor in (*tensors[:2], dy):
        tensor[..., : tensor.shape[-1] // 2] *= 8
    true = differentiate(F.linear, [tensor.double() for tensor in tensors], dy.double())
    for recipe in recipes:
        linear = partial(gpuopt.mx_linear, recipe=recipe)
        alone = differentiate(linear, tensors, dy)
        for given in (COLUMNS, ROWS, TOKENS):
            for found, single, wanted in zip(differentiate(linear, tensors, dy, mesh, given), alone, true, strict=True):
                error, allowed = relative_error(whole(found), wanted), relative_error(single, wanted)
                assert 0.5 * allowed - 1e-6 <= error <= 1.15 * allowed + 1e-6, f"{recipe} {given}: {error}, {allowed}"


@check
def a_process_may_hold_nothing(mesh):
    tensors, dy = [tensor.sign() for tensor in problem(mesh, 1, 1, 1)[:3]], torch.ones(2, 1, 1, device=mesh.device_type)
    for given in (COLUMNS, ROWS, TOKENS):
        found = differentiate(exact, tensors, dy, mesh, given)
        assert_same([whole(tensor) for tensor in found], list(differentiate(F.linear, tensors, dy)))


@check
def replicas_agree_under_stochastic_rounding(mesh):
    *tensors, dy = problem(mesh)
    torch.manual_seed(mesh.get_local_rank())
    results = differentiate(partial(gpuopt.mx_linear, recipe="nvfp4"), tensors, dy, mesh, (R, R, R))
    assert results[0].placements == (R,)
    for found in map(whole, results):
        first = found.detach().clone()
        torch.distributed.broadcast(first, 0)
        assert_same(found, first)


@check
def autocast_and_no_grad_work_on_shards(mesh):
    *tensors, dy = problem(mesh)
    with torch.autocast(mesh.device_type, torch.bfloat16):
        expected = differentiate(exact, tensors, dy.bfloat16())
        for given in (COLUMNS, ROWS):
            found = differentiate(exact, tensors, dy.bfloat16(), mesh, given)
            assert_near(found, expected, 2**-7)
            with torch.no_grad():
                y = exact(*(spread(tensor, mesh, placement) for tensor, placement in zip(tensors, given, strict=True)))
            assert not y.requires_grad and torch.equal(y.to_local(), found[0].to_local())


@check
def norms_and_activations_take_any_placement(mesh):
    x, other, dy, vector = randn(mesh, *[(3, 5, 33)] * 3, (33,))
    cases = {  # the function, its tensors, and whether it needs whole rows
        "rms_norm": (lambda x, w: gpuopt.rms_norm(x, (33,), w, weight_offset=1.0), (x, vector), True),
        "add_rms_norm": (lambda x, r, w: gpuopt.add_rms_norm(x, r, (33,), w), (x, other, vector), True),
        "layer_norm": (lambda x, w, b: gpuopt.layer_norm(x, (33,), w, b), (x, vector.flip(0), vector), True),
        "gelu": (lambda x, bias: gpuopt.gelu(x, bias=bias), (x, vector), False),
        "swiglu": (gpuopt.swiglu, (x, other), False),
    }
    for name, (function, tensors, rows) in cases.items():
        expected = differentiate(function, tensors, dy)
        for first, rest in product((R, Shard(1), Shard(2), P), (R, Shard(0))):
            found = differentiate(function, tensors, dy, mesh, (first, *[rest] * (len(tensors) - 1)))
            assert_near(found, expected, 1e-5, f"{name} {first} {rest}")
            if first == Shard(1) or (first == Shard(2) and not rows):
                assert found[0].placements == (first,)
            if (first, rest) == (Shard(1), R) and tensors[-1] is vector:
                assert found[-1].placements == (P,)


@check
def a_transposed_activation_and_a_norm_of_two_dimensions_work(mesh):
    x, dy, weight = randn(mesh, (4, 6, 10), (4, 10, 6), (10, 6))

    def function(x, weight):
        return gpuopt.rms_norm(gpuopt.gelu(x.mT), (10, 6), weight)

    expected = differentiate(function, (x, weight), dy)
    for placement in (Shard(0), Shard(2)):
        assert_near(differentiate(function, (x, weight), dy, mesh, (placement, R)), expected, 1e-5)


@check
def compiling_keeps_the_placements_and_the_bits(mesh, sizes=(35, 101, 45)):
    """Each op is given a DTensor that was made inside the graph, which Dynamo knows less about than an input."""
    *tensors, dy = problem(mesh, *sizes)

    def function(x, weight, bias):
        normed, total = gpuopt.add_rms_norm(x, x, x.shape[-1:])
        return exact(gpuopt.swiglu(gpuopt.gelu(normed), total), weight, bias)

    found, expected = (differentiate(run, tensors, dy, mesh, TOKENS) for run in (compiled(function, mesh), function))
    assert placements(found) == placements(expected) == (Shard(1), Shard(1), P, P)
    assert_same([tensor.to_local() for tensor in found], [tensor.to_local() for tensor in expected])


@check
def changing_a_saved_dtensor_makes_backward_raise(mesh):
    x, weight, vector = randn(mesh, (8, 32), (32, 32), (32,))
    weight, vector = spread(weight, mesh, R), spread(vector, mesh, R)
    unquantized = gpuopt.Recipe(weight_grad=None)
    for function in (  # each gives a result, and a tensor that its backward reads
        lambda x: (gpuopt.mx_linear(x, weight, recipe=unquantized), x),
        lambda x: (gpuopt.rms_norm(x, (32,), vector), x),
        lambda x: gpuopt.add_rms_norm(x, x, (32,), vector),
        lambda x: (gpuopt.gelu(x), x),
    ):
        y, saved = function(spread(x, mesh, Shard(0)).clone())
        y.mul_(2).sum().backward(retain_graph=True)
        saved.mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


@check
def what_is_unsupported_is_refused(mesh):
    x, weight, bias, _ = problem(mesh)
    dx, dweight, dbias = (spread(tensor, mesh, R) for tensor in (x, weight, bias))
    for call, message in (
        (lambda: exact(x, dweight), "weight must be a local tensor, as x is; got a DTensor"),
        (lambda: exact(dx, dweight, bias), "bias must be a DTensor, as x is; got a local tensor"),
        (lambda: gpuopt.rms_norm(dx, (128,), weight[0]), "weight must be a DTensor, as input is"),
        (lambda: gpuopt.swiglu(x, dx), "up must be a local tensor, as gate is"),
        (lambda: gpuopt.softmax(dx, -1), "got a DTensor, which this op does not take"),
        (lambda: gpuopt.matmul(dx, dweight.T), "got a DTensor, which this op does not take"),
        (lambda: gpuopt.quantize(dx, "mxfp8"), "got a DTensor, which this op does not take"),
    ):
        with pytest.raises(TypeError, match=message):
            call()
    with pytest.raises(ValueError, match=r"x must have shape \[..., 192\] to match the weight; got \[2, 64, 128\]"):
        exact(spread(x, mesh, Shard(2)), spread(weight.T, mesh, Shard(1)), dbias)
    with pytest.raises(ValueError, match="weight must be on the mesh of x"):
        exact(dx, spread(weight, grid(mesh, mesh.size(), 1)["tensor"], R))

    first = DeviceMesh(mesh.device_type, [0])
    if mesh.get_rank() != 0:
        with pytest.raises(ValueError, match="a mesh that includes this process"):
            gpuopt.gelu(spread(x, first, R))
