"""QuIP#'s codebooks and rotations."""

import hashlib

import pytest
import torch

from gpuopt.quant.quip import codebooks
from gpuopt.quant.quip.codebooks import E8P, combine, e8p_values, magnitudes, nearest_e8p, nearest_small, small_points
from gpuopt.quant.quip.rotation import draw_rotation, factor_width, hadamard, rotate, unrotate


def digest(*tensors):
    return hashlib.sha256(b"".join(t.to(torch.int8).numpy().tobytes() for t in tensors)).hexdigest()[:16]


def every_e8p_point():
    word = torch.arange(65536)
    index, seven = word & 255, (word[:, None] >> torch.arange(8, 15) & 1).bool()
    eighth = (magnitudes().sum(1)[index] + seven.sum(1)) % 2 == 1
    return e8p_values(E8P(index.to(torch.uint8), torch.cat([seven, eighth[:, None]], 1), word >= 32768))


def distances(v, points):
    return torch.cdist(v.double(), points.double()).amin(1)


def test_e8p_has_65536_points_of_the_shifted_lattice():
    points = every_e8p_point()
    assert len(((4 * points).long() + 16).mul(32 ** torch.arange(8)).sum(1).unique()) == 65536
    lattice = points - torch.where(torch.arange(65536) >= 32768, -0.25, 0.25)[:, None]
    assert (lattice % 1 == 0.5).all() and (lattice.sum(1) % 2 == 0).all()
    assert torch.equal(e8p_values(nearest_e8p(points)), points)


def test_the_tables_are_pinned():
    norms = magnitudes().square().sum(1)
    assert (norms[:227] <= 10).all() and (norms[227:] == 12).all()
    assert magnitudes()[227].tolist() == [1.5, 0.5, 0.5, 0.5, 1.5, 1.5, 1.5, 1.5]
    assert len(small_points().unique(dim=0)) == 256
    assert small_points().square().sum(1).tolist() == sorted(small_points().square().sum(1).tolist())
    assert small_points().square().sum(1).long().bincount().tolist() == [1, 0, 240, 0, 15]
    assert small_points().sum(0).tolist() == [0] * 7 + [2]
    assert digest(2 * magnitudes(), 2 * small_points()) == "54f04157e44ee0eb"


def test_nearest_is_that_of_brute_force(real_device):
    v = torch.cat([torch.randn(64, 8) * scale for scale in (0.1, 0.7, 1, 1.3, 2, 10)])
    v = torch.cat([v, (v[::3] * 4).round() / 4, torch.zeros(1, 8)]).to(real_device)  # with ties
    code = nearest_e8p(v)
    assert ((e8p_values(code) - 0.25 + 0.5 * code.lowered[:, None]).sum(1) % 2 == 0).all()
    small = small_points().to(real_device)
    for found, points in ((e8p_values(code), every_e8p_point()), (small[nearest_small(v).long()], small)):
        best = torch.cat([distances(part, points.to(real_device)) for part in v.split(32)])
        torch.testing.assert_close((v - found).double().norm(dim=1), best, rtol=0, atol=1e-5)


@pytest.mark.parametrize("shape", [(8,), (0, 8), (3, 5, 8)])
def test_nearest_keeps_the_leading_shape(real_device, shape):
    v = torch.randn(shape, device=real_device, dtype=torch.bfloat16)
    assert e8p_values(nearest_e8p(v)).shape == shape and nearest_small(v).shape == shape[:-1]


@pytest.mark.parametrize("bits, beta", [(3, 2.04), (4, 3.45)])
def test_two_stages_are_rounded_once(real_device, bits, beta):
    weight = codebooks.RESIDUAL_WEIGHT[bits]
    assert weight == torch.tensor(1 / beta).bfloat16().item()
    first, second = torch.cartesian_prod(*[torch.arange(-11, 12, device=real_device) / 4] * 2).T
    assert torch.equal(combine(first, second, bits), (first.double() + second.double() * weight).bfloat16().float())


def test_the_factors_of_a_width_are_pinned():
    known = {
        1: (1, 64), 100: (1, 128), 192: (12, 16), 576: (36, 16), 768: (12, 64), 1536: (12, 128),
        4096: (32, 128), 8192: (64, 128), 11008: (348, 32), 13824: (108, 128), 14336: (112, 128), 18944: (148, 128),
        28672: (224, 128), 29568: (464, 64), 50257: (396, 128), 128256: (1008, 128),
    }  # fmt: skip
    assert {width: factor_width(width) for width in known} == known
    for width in range(1, 60000, 97):
        a, b = factor_width(width)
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
