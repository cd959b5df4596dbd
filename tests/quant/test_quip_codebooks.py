"""QuIP#'s codebooks."""

import hashlib

import pytest
import torch

from gpuopt.quant.frozen.quip import codebooks
from gpuopt.quant.frozen.quip.codebooks import E8P, Search, combine, magnitudes, small_points
from tests.quant.quip import e8p_values


def digest(*tensors):
    return hashlib.sha256(b"".join(t.to(torch.int8).numpy().tobytes() for t in tensors)).hexdigest()[:16]


def every_e8p_point():
    word = torch.arange(65536)
    index, seven = word & 255, (word[:, None] >> torch.arange(8, 15) & 1).bool()
    eighth = (magnitudes().sum(1)[index] + seven.sum(1)) % 2 == 1
    return e8p_values(E8P(index.to(torch.uint8), torch.cat([seven, eighth[:, None]], 1), word >= 32768))


def nearest_e8p(v):
    code, values = Search(v.device).e8p(v.T.contiguous())
    assert torch.equal(e8p_values(code), values.T)
    return code


def nearest_small(v):
    index, values = Search(v.device).small(v.T.contiguous())
    assert torch.equal(small_points().to(v.device)[index.long()], values.T)
    return index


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


@pytest.mark.parametrize("bits, beta", [(3, 2.04), (4, 3.45)])
def test_two_stages_are_rounded_once(real_device, bits, beta):
    weight = codebooks.RESIDUAL_WEIGHT[bits]
    assert weight == torch.tensor(1 / beta).bfloat16().item()
    first, second = torch.cartesian_prod(*[torch.arange(-11, 12, device=real_device) / 4] * 2).T
    assert torch.equal(combine(first, second, bits), (first.double() + second.double() * weight).bfloat16().float())
