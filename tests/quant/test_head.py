"""`linear_cross_entropy` with its backward in FP8."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from gpuopt.quant.head import backward
from tests.ops.cases import evaluate
from tests.ops.test_cross_entropy import EVERY_OPTION, ours, problem, theirs
from tests.oracle import DTYPES, assert_same, relative_error
from tests.rounding import rounded
from tests.watch import jobs_of

quantized = partial(ours, fp8_backward=True)


def gradients(function, inputs, target, **options):
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    loss = function(*leaves, target=target, **options)
    return loss.detach(), *torch.autograd.grad(loss.sum(), leaves)


def assert_local_products(inputs, target, **options):
    """Against products of quantized values in float64. A last bit of the logits' gradient can move a few codes."""
    loss, *found = gradients(quantized, inputs, target, **options)
    torch.testing.assert_close(loss, ours(*inputs, target=target, **options), rtol=1e-5, atol=1e-5)
    x, weight = inputs[:2]
    logits = F.linear(*(tensor.double() for tensor in inputs)).to(x.dtype).double().requires_grad_()
    identity = torch.eye(len(weight), dtype=torch.float64, device=x.device)
    (grad,) = torch.autograd.grad(
        theirs(logits, identity, target=target, **options | {"reduction": "sum"}).sum(), logits
    )
    grad = (grad * 2**10).to(x.dtype).double() / 2**10
    count = (target != -100).sum() if options.get("reduction", "mean") == "mean" else 1
    dx = rounded(grad, folded="local") @ rounded(weight.T, folded=True).T
    dw = rounded(grad.T, folded="local") @ rounded(x.T, folded=True).T
    for name, actual, true in zip(("dx", "dw", "bias"), found, (dx, dw, grad.sum(0)), strict=False):
        assert actual.dtype == x.dtype and relative_error(actual, true / count) < 8e-3, name


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_gradients_are_the_local_products(any_device, dtype, reduction):
    assert_local_products(*problem(any_device, 40, 32, 270, dtype), reduction=reduction)


def test_options(device):
    assert_local_products(*problem(device, 40, 32, 50), reduction="sum", **EVERY_OPTION)


def test_new_values_of_the_options_take_the_same_kernels(kernel_device, launches):
    inputs, target = problem(kernel_device, 8, 32, 50)
    target[0], constants = -100, []
    for smoothing, softcap in ((0.1, 5.0), (0.3, 2.0)):
        assert_local_products(inputs, target, label_smoothing=smoothing, softcap=softcap)
        constants.append({launch.constants.get("JOBS") for launch in launches})
    assert constants[0] == constants[1]


@pytest.mark.parametrize(("chunk_size", "chunks_a_product"), [(256, 8), (300, 2), (256, 1)])
def test_chunks_of_whole_blocks_share_products(device, monkeypatch, chunk_size, chunks_a_product):
    monkeypatch.setattr(backward, "_CHUNKS_A_PRODUCT", chunks_a_product)
    inputs, target = problem(device, 530, 16, 40)
    target[20:250] = target[270:500] = -100  # which the interpreter is quick to skip
    assert_local_products(inputs, target, chunk_size=chunk_size)


def test_many_tiles(cuda):
    assert_local_products(*problem(cuda, 4100, 1024, 5001), chunk_size=1024)


def test_chunks_shorter_than_a_block(device):
    inputs, target = problem(device, 20)
    found, true = (gradients(function, inputs, target, chunk_size=6) for function in (quantized, theirs))
    assert all(relative_error(*pair) < 0.06 for pair in zip(found, true, strict=True))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_words_that_never_occur_keep_their_rows_of_the_weights_gradient(real_device, dtype):
    """Their probabilities are down to 1e-15, beside the targets' gradients of about 1."""
    if real_device.type == "cpu" and dtype == torch.bfloat16:
        pytest.skip("the reference takes seconds at this size")
    classes = 151936
    (x, weight, _), _ = problem(real_device, 300 if real_device.type == "cpu" else 3000, 16, classes, dtype)
    bias, target = torch.linspace(0, -25, classes).to(x), torch.randint(1000, x.shape[:1], device=x.device)
    found = gradients(quantized, (x + 1, weight, bias), target)
    true = gradients(theirs, [tensor.double() for tensor in (x + 1, weight, bias)], target)
    errors = (found[2] - true[2]).norm(dim=1) / true[2].norm(dim=1)
    assert errors[1000:].max() < 0.1 and errors[1000:].median() < 0.02
    assert relative_error(found[1], true[1]) < 0.05


def test_small_probabilities_reach_the_gradient_of_x(real_device):
    """One feature is zero in the targets' weights, so its gradient is all from probabilities of under 1e-5."""
    x, weight = torch.zeros(8, 16, device=real_device), torch.ones(151936, 16, device=real_device)
    weight[:8, 0] = 0
    dx = gradients(quantized, (x, weight), torch.arange(8, device=real_device), reduction="sum")[1]
    torch.testing.assert_close(dx[:, 0], torch.ones_like(dx[:, 0]), rtol=0.04, atol=0)


def test_a_frozen_head_makes_no_column_copy_of_the_gradient(kernel_device, launches):
    (x, weight, _), target = problem(kernel_device)
    expected = gradients(quantized, (x, weight), target)[1]
    launches.clear()
    assert_same(torch.autograd.grad(quantized(x.requires_grad_(), weight, target=target), x)[0], expected)
    assert [job for jobs in jobs_of(launches) for job in jobs if job.endswith("+")] == ["rows+"]


def test_any_one_gradient_alone(device):
    inputs, target = problem(device)
    expected = gradients(quantized, inputs, target)[1:]
    for index, true in enumerate(expected):
        leaves = [tensor.detach().requires_grad_(place == index) for place, tensor in enumerate(inputs)]
        assert relative_error(torch.autograd.grad(quantized(*leaves, target=target), leaves[index])[0], true) < 1e-3


@pytest.mark.parametrize("sizes", [(0, 32, 50), (5, 0, 50)], ids=str)
def test_empty_dimensions(device, sizes):
    inputs, target = problem(device, *sizes)
    found, true = (gradients(function, inputs, target, reduction="sum") for function in (quantized, ours))
    torch.testing.assert_close(found, true)


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), None])
def test_a_bad_value_or_target_reaches_every_gradient(device, bad):
    inputs, target = problem(device)
    if bad is None:
        target[2] = 50
    else:
        inputs[0][2, 3] = bad
    loss, dx, dw, db = gradients(quantized, inputs, target)
    assert loss.isnan() and dw.isnan().any() and db.isnan().any()
    assert dx.isnan().any(1).nonzero().flatten().tolist() == [2]


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_compiles_to_the_same_bits(real_device, reduction):
    inputs, target = problem(real_device)
    function = partial(quantized, target=target, reduction=reduction)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager", dynamic=True)
    assert_same(evaluate(compiled, inputs), evaluate(function, inputs))
