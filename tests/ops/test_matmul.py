"""`gpuopt.matmul`: shapes, layouts, precision and arguments."""

from functools import partial

import pytest
import torch

import gpuopt
from tests.ops.cases import ACTIVATIONS, assert_accurate, evaluate, leaves_of, torch_matmul
from tests.oracle import assert_product, assert_same, relative_error
from tests.watch import saved_by


def random(device, *shapes, dtype=torch.bfloat16):
    return [torch.randn(shape).to(device, dtype) for shape in shapes]


@pytest.mark.parametrize(
    "shapes",
    [
        ((9,), (9,)),
        ((9,), (9, 5)),
        ((7, 9), (9,)),
        ((9,), (3, 9, 5)),
        ((3, 7, 9), (9,)),
        ((3, 7, 9), (3, 9, 5)),
        ((7, 9), (3, 9, 5)),
        ((3, 7, 9), (1, 9, 5)),
        ((7, 9), (1, 1, 9, 5)),
        ((1, 1, 7, 9), (3, 9, 5)),
        ((7, 9), (0, 9, 5)),
        ((2, 1, 7, 9), (3, 9, 5)),
        ((0, 7, 9), (1, 9, 5)),
        ((2, 7, 0), (2, 0, 5)),
    ],
    ids=str,
)
def test_any_shape_that_torch_matmul_takes(device, shapes):
    inputs = [tensor.mul(2).round() for tensor in random(device, *shapes, dtype=torch.float16)]  # every sum is exact
    assert_same(evaluate(gpuopt.matmul, inputs), evaluate(torch.matmul, inputs))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_fused_activation_sees_what_a_separate_one_would(device, activation):
    def separate(a, b, bias):
        y = gpuopt.matmul(a, b, bias)
        return gpuopt.swiglu(y, torch.ones_like(y), activation=activation)

    inputs = random(device, (2, 35, 16), (2, 16, 40), (40,))
    fused = partial(gpuopt.matmul, activation=activation)
    found = assert_accurate(fused, partial(torch_matmul, activation=activation), inputs)
    assert_same(found[:3], evaluate(separate, inputs)[:3])


@pytest.mark.parametrize("shapes", [((48, 32), (24, 48)), ((3, 48, 32), (3, 24, 48)), ((3, 48, 32), (24, 48))])
def test_transposed_operands_are_not_copied(kernel_device, shapes, monkeypatch):
    from gpuopt.runtime.launch import Launch

    a, b = (tensor.mT for tensor in random(kernel_device, *shapes))
    assert_accurate(gpuopt.matmul, torch.matmul, [a, b])
    seen = []
    monkeypatch.setattr(Launch, "__call__", lambda self, *tensors: seen.extend(tensors[:2]))
    gpuopt.matmul(a, b)
    assert [tensor.data_ptr() for tensor in seen] == [a.data_ptr(), b.data_ptr()]


def test_a_broadcast_matrix_gets_its_gradient_from_one_product(device):
    """Rounded for each of the batch, these gradients would overflow before they cancel."""
    lone = torch.ones(2, 2, device=device, dtype=torch.float16)
    batch = torch.stack([lone * 300, lone * -299])
    grads = [torch.full_like(batch, 256)]
    for matrix in (lone, lone[None]):
        assert evaluate(gpuopt.matmul, [matrix, batch], grads)[1].eq(512).all()
        assert evaluate(gpuopt.matmul, [batch, matrix], grads)[2].eq(512).all()


def test_odd_shapes_are_padded_for_tma(device):
    a, b = random(device, (2, 257, 259), (1, 261, 259))
    assert_accurate(gpuopt.matmul, torch.matmul, [a, b.mT])
    shifted = a.flatten()[1 : 1 + 256 * 272].view(256, 272)
    assert_product(gpuopt.matmul(shifted, shifted.T), shifted, shifted)


def test_a_weights_gradient_has_its_layout(real_device):
    a, b = random(real_device, (5, 7), (7, 9))
    for layout in (b, b.T.contiguous().T):
        assert evaluate(gpuopt.matmul, [a, layout])[2].stride() == layout.stride()


def test_a_frozen_weight_saves_no_input(real_device):
    a, b = random(real_device, (5, 7), (7, 9))
    saved = saved_by(lambda: gpuopt.matmul(*leaves_of([a]), b))
    assert [tensor.data_ptr() for tensor in saved] == [b.data_ptr()]


def test_float32_is_true_float32_unless_tf32_is_allowed(kernel_device, request):
    a, b = (tensor + 1 for tensor in random(kernel_device, (130, 512), (512, 144), dtype=torch.float32))
    assert_product(gpuopt.matmul(a, b), a, b.T)
    request.addfinalizer(partial(torch.set_float32_matmul_precision, "highest"))
    torch.set_float32_matmul_precision("high")
    # Operands that were cut to TF32, and not rounded, would give 7e-4.
    assert 2e-6 < relative_error(gpuopt.matmul(a, b), a.double() @ b.double()) < 1e-4
    a.view(torch.int32)[0, 0] = 0x7FFFFFFF
    assert gpuopt.matmul(a, b)[0].isnan().all()


@pytest.mark.parametrize(
    "shapes, message",
    [
        (((), (3,)), "must each have a dimension"),
        (((2, 3), (4, 5)), r"summed over; got shapes \[2, 3\] and \[4, 5\]"),
        (((2, 2, 3), (4, 3, 5)), "leading dimensions that broadcast"),
        (((2, 3), (3, 5), (2, 5)), r"bias must have shape \[5\]; got \[2, 5\]"),
        (((2, 3), (3,), (3,)), "bias must be None where b is a vector"),
    ],
)
def test_bad_shapes(shapes, message):
    with pytest.raises(ValueError, match=message):
        gpuopt.matmul(*random("cpu", *shapes))


def test_bad_options():
    a, b, bias = random("cpu", (2, 3), (3, 5), (5,))
    with pytest.raises(ValueError, match=r"activation must be one of .* got 'tanh'"):
        gpuopt.matmul(a, b, activation="tanh")
    with pytest.raises(TypeError, match=r"b must have the dtype of a, torch\.bfloat16, outside autocast"):
        gpuopt.matmul(a, b.float())
    with pytest.raises(TypeError, match="bias must have the dtype of a"):
        gpuopt.matmul(a, b, bias.float())
