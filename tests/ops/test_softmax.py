from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import gpuopt
from tests.ops.cases import assert_accurate, evaluate
from tests.oracle import DTYPES, assert_same


def assert_softmax(x, dim):
    def theirs(x):  # along other dimensions, PyTorch's CPU kernel rounds twice
        return F.softmax(x.movedim(dim, -1), -1).movedim(-1, dim)

    return assert_accurate(partial(gpuopt.softmax, dim=dim), theirs, [x])


@pytest.mark.parametrize("width", [1, 2, 1000, 4096, 16384, 16385, 32768, 32769, 65536, 128256])
def test_any_shape_of_row(kernel_device, width, launches):
    assert_softmax((torch.randn(3, width) * 3).to(kernel_device, torch.bfloat16), -1)
    assert [launch.constants["WHOLE"] for launch in launches] == [width <= 32768, width <= 16384]


@pytest.mark.parametrize("dtype", DTYPES)
def test_many_vocabulary_rows(cuda, dtype):
    # With a wider spread, a few elements make each column's error, and PyTorch's is half of ours in some by luck.
    assert_softmax((torch.randn(300, 50257) / 2).to(cuda, dtype), -1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_element_of_peaked_vocabulary_rows_is_within_a_step(real_device, dtype):
    x, dy = ((torch.randn(300, 50257) * 2).to(real_device, dtype) for _ in range(2))
    y, dx = (result.double() for result in evaluate(partial(gpuopt.softmax, dim=-1), [x], [dy]))
    eps, subnormal = torch.finfo(dtype).eps, torch.finfo(dtype).eps * torch.finfo(dtype).smallest_normal
    torch.testing.assert_close(y, F.softmax(x.double(), -1), rtol=eps, atol=subnormal)
    true = y * (dy - (y * dy).sum(-1, keepdim=True))
    assert ((dx - true).abs() <= eps * true.abs() + 2**-22 * y + subnormal).all()


@pytest.mark.parametrize("shape", [(3, 5, 7, 2), (2, 600, 37), (1, 512, 1, 3)])
def test_any_shape_along_any_dim(device, shape):
    x = torch.randn(shape).to(device, torch.float16)
    for dim in range(-1, len(shape) - 1):
        assert_softmax(x, dim)


def test_a_scalar(device):
    assert_softmax(torch.tensor(3.0, device=device), -1)


@pytest.mark.parametrize("dim, width", [(1, 40), (1, 70000), (0, 1100)])
def test_masked_rows_behave_as_in_pytorch(device, dim, width):
    x = torch.randn(7, width, device=device)
    x[0], x[1, :-3], x[2, 3:] = -torch.inf, -torch.inf, -torch.inf
    x[3], x[4, 5], x[5, 5], x[6] = torch.finfo().min, torch.inf, torch.nan, x[6] * 1e30
    x = x if dim else x.T.contiguous()
    found, expected = (evaluate(partial(function, dim=dim), [x]) for function in (gpuopt.softmax, F.softmax))
    torch.testing.assert_close(found, expected, equal_nan=True)
    assert_same(found[0] == 0, expected[0] == 0)


@pytest.mark.parametrize("source, dtype", [(torch.bfloat16, torch.float32), (torch.float32, torch.float16)])
def test_the_input_is_cast_to_dtype_first(device, source, dtype):
    x = (torch.randn(20, 50) * 20).to(device, source)
    found = evaluate(partial(gpuopt.softmax, dim=1, dtype=dtype), [x])
    assert_same(found, evaluate(lambda x: gpuopt.softmax(x.to(dtype), 1), [x]))


def test_integers_with_a_dtype_and_a_numpy_dim():
    x = torch.arange(12).view(3, 4)
    assert_same(gpuopt.softmax(x, np.int64(1), dtype=torch.float32), gpuopt.softmax(x.float(), 1))


@pytest.mark.parametrize("shape", [(3, 4), (2, 3, 4)])
def test_no_dim_means_what_it_does_in_pytorch(shape):
    x = torch.randn(shape)
    with pytest.warns(UserWarning, match="Implicit dimension"):
        torch.testing.assert_close(gpuopt.Softmax()(x), F.softmax(x))


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"dim": 2}, IndexError, "dim must be from -2 to 1 .* got 2"),
        ({"dim": (0, 1)}, TypeError, "dim must be an int"),
        ({"dim": 0, "dtype": torch.float64}, TypeError, "dtype must be .* got torch.float64"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        gpuopt.softmax(torch.ones(3, 4), **options)
