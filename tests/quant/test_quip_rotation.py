"""QuIP#'s randomized Hadamard rotations."""

import hashlib

import pytest
import torch

from gpuopt.quant.frozen.quip.rotation import draw_rotation, factor_width, hadamard, rotate, unrotate


def test_the_factors_of_a_width_are_pinned():
    known = {
        1: (1, 64), 100: (1, 128), 192: (12, 16), 576: (36, 16), 768: (12, 64), 1536: (12, 128),
        4096: (32, 128), 8192: (64, 128), 11008: (348, 32), 13824: (108, 128), 14336: (112, 128), 18944: (148, 128),
        28672: (224, 128), 29568: (464, 64), 50257: (396, 128), 128256: (1008, 128),
    }  # fmt: skip
    assert {width: factor_width(width) for width in known} == known
    every = {width: factor_width(width) for width in range(1, 60000, 16)}  # the answer changes only at such steps
    assert hashlib.sha256(repr(every).encode()).hexdigest()[:16] == "fee49d89713001ba"
    for width, (a, b) in every.items():
        assert a * b % 64 == 0 and width <= a * b <= max(1.08 * width, width + 127) and (a <= 512 or b == 128)


@pytest.mark.parametrize("order", [1, 2, 4, 12, 20, 28, 36, 56, 64, 108, 148, 224, 348, 396])
def test_hadamard_matrices(order):
    matrix = hadamard(order)
    assert matrix.dtype == torch.int8 and (matrix.abs() == 1).all()
    assert torch.equal(matrix.float() @ matrix.float().T, order * torch.eye(order))


def test_an_order_with_no_construction_is_refused():
    with pytest.raises(ValueError, match="got 92"):
        hadamard(92)


@pytest.mark.parametrize("width", [1, 7, 100, 192, 577])
def test_rotations_are_orthogonal(real_device, width):
    rotation, (a, b) = draw_rotation(width, real_device), factor_width(width)
    identity = torch.eye(width, device=real_device, dtype=torch.float64)
    matrix = rotate(identity, rotation, b)
    sylvester = torch.tensor([[(-1) ** (i & j).bit_count() for j in range(b)] for i in range(b)], device=real_device)
    expected = torch.kron(rotation.mixer.double(), sylvester.double())[:, :width] * rotation.signs / (a * b) ** 0.5
    torch.testing.assert_close(matrix, expected.T)
    torch.testing.assert_close(matrix @ matrix.T, identity)
    torch.testing.assert_close(unrotate(torch.eye(a * b, device=real_device).double(), rotation), matrix.T)


def test_rotations_follow_the_seed_and_keep_the_dtype(real_device):
    drawn = []
    for device in (real_device, "cpu"):
        torch.manual_seed(1)
        drawn.append(draw_rotation(100, device))
    assert torch.equal(drawn[0].signs.cpu(), drawn[1].signs) and drawn[1].signs.unique().tolist() == [-1, 1]
    assert not torch.equal(draw_rotation(100, "cpu").signs, drawn[1].signs)
    with torch.autocast(real_device.type):
        assert rotate(torch.ones(100, device=real_device), drawn[0], 128).dtype == torch.float32
    meta = draw_rotation(100, "meta")
    assert unrotate(rotate(torch.empty(2, 0, 100, device="meta"), meta, 128), meta).shape == (2, 0, 100)


def test_an_outlier_is_spread_evenly(real_device):
    x = torch.eye(576, device=real_device)[::50] * 24
    rotated = rotate(x, draw_rotation(576, real_device), factor_width(576)[1])
    assert torch.equal(rotated.abs().round(decimals=5), torch.ones_like(x))
