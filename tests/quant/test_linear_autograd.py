"""What `mx_linear` saves, what it skips, and what it refuses."""

import itertools

import pytest
import torch
from torch.autograd import forward_ad

import gpuopt
from gpuopt import Recipe
from gpuopt.quant.cast.request import Cast
from gpuopt.quant.linear import passes
from tests.oracle import assert_same, problem, run, seeded
from tests.watch import saved_by


def test_only_quantized_column_copies_are_saved(device, recipe):
    x, weight, bias, _ = (tensor.requires_grad_() for tensor in problem(device, 256, 64, 32))
    copying = Recipe.named(recipe, requantize_weight=False)
    x_codes, x_scale, w_codes, _, *seed = saved_by(lambda: gpuopt.mx_linear(x, weight, bias, recipe=copying))
    packed = 2 if "fp4" in recipe else 1
    assert [part.numel() for part in seed] == [1] * ("fp4" in recipe)
    assert [(codes.dtype, len(codes)) for codes in (x_codes, w_codes)] == [(torch.uint8, 64)] * 2
    scale_bytes = {"mxfp8-local": 64 * 4, "mxfp8-folded": 64 * 4, "nvfp4": 64 * 16 + 16}.get(recipe, 64 * 8)
    assert [part.untyped_storage().nbytes() for part in (x_codes, x_scale)] == [64 * 256 // packed, scale_bytes]


@pytest.mark.parametrize("trained", [False, True])
def test_a_weight_is_copied_only_if_trained_in_fp4(real_device, recipe, trained):
    x, weight, _, _ = problem(real_device)
    saved = saved_by(lambda: gpuopt.mx_linear(x.requires_grad_(), weight.requires_grad_(trained), recipe=recipe))
    codes = [tensor for tensor in saved if tensor.dtype == torch.uint8 and tensor.dim() == 2]
    is_copied = trained and "fp4" in recipe
    assert (len(codes), any(tensor is weight for tensor in saved)) == (trained + is_copied, not is_copied)


def test_a_parametrized_weight_is_saved_as_its_copy(real_device):
    layer = torch.nn.utils.parametrizations.weight_norm(gpuopt.MXLinear(64, 32, False, real_device))
    saved = saved_by(lambda: layer(torch.randn(96, 64, device=real_device, requires_grad=True)))
    assert [tensor.dtype for tensor in saved if tensor.shape == (64, 32)] == [torch.uint8]
    assert all(tensor is layer.parametrizations.weight.original1 for tensor in saved if tensor.shape == (32, 64))


def test_only_what_a_gradient_needs_is_made(device, recipe, monkeypatch, steps, replanned):
    *inputs, dy = problem(device)
    expected = run(*inputs, dy, recipe)[1:]
    products = []

    def counting_matmul(device, given, matmul=passes.matmul):
        products.extend(given := list(given))
        matmul(device, given)

    monkeypatch.setattr(passes, "matmul", counting_matmul)
    for needs in list(itertools.product([False, True], repeat=3))[1:]:
        replanned(), steps.clear(), products.clear()
        leaves = [tensor.detach().requires_grad_(needed) for tensor, needed in zip(inputs, needs, strict=True)]
        with seeded(device):
            gpuopt.mx_linear(*leaves, recipe=recipe).backward(dy)
        wanted = [grad if needed else None for grad, needed in zip(expected, needs, strict=True)]
        assert_same([leaf.grad for leaf in leaves], wanted)
        copies = sum(len(step.encodings) for step in steps if isinstance(step, Cast))
        assert (copies, len(products)) == (2 * (1 + sum(needs[:2])), 1 + sum(needs[:2])), needs


def test_backward_twice_through_a_retained_graph(device, recipe):
    x, weight, _, dy = problem(device)
    y = gpuopt.mx_linear(x.requires_grad_(), weight.requires_grad_(), recipe=recipe)
    assert_same(*(torch.autograd.grad(y, (x, weight), dy, retain_graph=True) for _ in range(2)))


def test_saved_copies_survive_a_hook_that_moves_them(real_device, recipe):
    def restride(tensor):
        return tensor.t().contiguous().t().to(real_device)

    tensors = problem(real_device)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.cpu(), restride):
        found = run(*tensors, recipe)
    assert_same(found, run(*tensors, recipe))


def test_changing_a_weight_before_backward_raises_unless_its_copy_is_saved():
    x, weight, _, dy = problem("cpu")
    expected = run(x, weight, None, dy, "mxfp8")[1]
    y = gpuopt.mx_linear(x.requires_grad_(), weight)
    copied = gpuopt.mx_linear(x, weight, recipe=Recipe(requantize_weight=False))
    weight.add_(1)
    with pytest.raises(RuntimeError, match=r"modified by an inplace operation.*requantize_weight=False"):
        y.backward(dy)
    assert_same(torch.autograd.grad(copied, x, dy)[0], expected)


def test_double_backward_raises():
    x, weight, _, _ = problem("cpu")
    y = gpuopt.mx_linear(x.requires_grad_(), weight.requires_grad_())
    with pytest.raises(NotImplementedError, match="double backward"):
        torch.autograd.grad(y.sum(), x, create_graph=True)


def test_batched_gradients_raise():
    x, weight, _, _ = problem("cpu", 2, 3, 4)
    with pytest.raises(NotImplementedError, match="batched gradients"):
        torch.autograd.functional.jacobian(lambda x: gpuopt.mx_linear(x, weight), x, vectorize=True)


def with_dual(f, x):
    with torch.no_grad(), forward_ad.dual_level():
        return f(forward_ad.make_dual(x, x))


@pytest.mark.parametrize(
    "transform",
    [
        lambda f, x: torch.func.jvp(f, (x,), (x,)),
        lambda f, x: torch.func.grad(lambda x: f(x).sum())(x),
        lambda f, x: torch.func.vmap(f)(x),
        lambda f, x: torch.compile(lambda x: torch.func.jvp(f, (x,), (x,)), backend="aot_eager")(x),
        with_dual,
    ],
    ids=["jvp", "grad", "vmap", "compiled jvp", "dual"],
)
def test_transforms_raise(transform):
    x, weight, _, _ = problem("cpu")
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        transform(lambda x: gpuopt.mx_linear(x, weight), x)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.ones(2, 5)}, ValueError, r"x must have shape \[\.\.\., 4\] to match the weight; got \[2, 5\]"),
        ({"x": torch.ones(())}, ValueError, "x must have shape"),
        ({"x": torch.ones(2, 4).double()}, TypeError, "x must be bfloat16, float16 or float32; got torch.float64"),
        ({"weight": torch.ones(4)}, ValueError, r"weight must have shape .* got \[4\]"),
        ({"weight": torch.ones(3, 4).half()}, TypeError, "weight must have the dtype of x, .* got torch.float16"),
        ({"weight": torch.ones(3, 4, device="meta")}, ValueError, "weight must be on the device of x, cpu; got meta"),
        ({"bias": torch.ones(4)}, ValueError, r"bias must have shape \[3\] .* got \[4\]"),
        ({"bias": True}, TypeError, "bias must be a torch.Tensor; got bool"),
        ({"recipe": "fp8"}, ValueError, "recipe.* must be one of 'mxfp8', .*, 'fp8-block'; got 'fp8'"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        gpuopt.mx_linear(**{"x": torch.ones(2, 4), "weight": torch.ones(3, 4), **change})
