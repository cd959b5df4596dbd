"""Quantizing one weight by QuIP#: BlockLDLQ against the paper's formulas, and the errors that result."""

from functools import partial

import pytest
import torch

from gpuopt.quant.frozen.quip import ldlq, weights
from gpuopt.quant.frozen.quip.codebooks import RESIDUAL_WEIGHT, Search
from gpuopt.quant.frozen.quip.rotation import draw_rotation
from gpuopt.quant.frozen.quip.weights import quantize_weight
from tests.quant.quip import values_of, weight_of

every_width = pytest.mark.parametrize("bits", [2, 3, 4])


def correlated(width, device):
    """The Hessian of inputs with a decaying spectrum."""
    x = torch.randn(4 * width, width) @ (torch.logspace(0, -2, width)[:, None] * torch.randn(width, width))
    return (x.T @ x / x.square().sum(0).mean()).to(device)


def losses(error, hessian):
    """The proxy loss of each row."""
    return (error.double() @ hessian.double() * error).sum(1)


def loss_of(weight, given, bits, hessian):
    return losses(weight_of(quantize_weight(weight, given, bits)) - weight, hessian).sum()


def nearest(v, bits):
    """Of each row of [N, 8]. The search has tests of its own."""
    search, v = Search(v.device), v.T.float().contiguous()
    first = search.e8p(v)[1]
    if bits == 2:
        return first.T.double()
    second = (search.e8p if bits == 4 else search.small)((v - first) / RESIDUAL_WEIGHT[bits])[1]
    return (first + second * RESIDUAL_WEIGHT[bits]).bfloat16().T.double()


def naive_ldlq(weight, hessian, bits, sweeps):
    weight, hessian = weight.double(), hessian.double()
    groups = [slice(start, start + 8) for start in reversed(range(0, len(hessian), 8))]
    factor, rounded = torch.linalg.cholesky(hessian), weight.clone()
    for k in groups:
        feedback = factor[k.stop :, k] @ factor[k, k].inverse()
        rounded[:, k] = nearest(weight[:, k] + (weight - rounded)[:, k.stop :] @ feedback, bits)
    for k in groups * sweeps:
        trial = rounded.clone()
        trial[:, k] = nearest(rounded[:, k] + (weight - rounded) @ hessian[:, k] @ hessian[k, k].inverse(), bits)
        better = losses(weight - trial, hessian) < losses(weight - rounded, hessian)
        rounded[better] = trial[better]
    return rounded


@every_width
@pytest.mark.parametrize("sweeps", [0, 2])
def test_block_ldlq_is_the_naive_one(real_device, monkeypatch, bits, sweeps):
    monkeypatch.setattr(ldlq, "_SWEEPS", sweeps)
    weight = torch.randn(40, 2 * ldlq._PANEL + 24).to(real_device)
    hessian = correlated(weight.shape[1], real_device) + 0.01 * torch.eye(weight.shape[1], device=real_device)
    codes = ldlq.block_ldlq(weight.T.contiguous(), hessian, torch.linalg.cholesky(hessian), bits)
    found = values_of(codes)
    # Float32 may break a near tie the other way, which changes the rest of that row.
    assert (found == naive_ldlq(weight, hessian, bits, sweeps)).all(1).sum() >= len(weight) - 2


@every_width
def test_each_sweep_lowers_the_loss_that_feedback_has_lowered(real_device, monkeypatch, bits):
    weight, hessian = torch.randn(64, 128).to(real_device), correlated(128, real_device)
    found = []
    for sweeps, given in ((0, None), (0, hessian), (1, hessian), (2, hessian)):
        monkeypatch.setattr(ldlq, "_SWEEPS", sweeps)
        torch.manual_seed(1)
        found.append(loss_of(weight, given, bits, hessian))
    assert 0.5 * found[0] > found[1] > found[2] > found[3]


@every_width
def test_the_loops_never_wait_for_the_device(bits):
    """A meta tensor has no values to read, so waiting for one would raise."""
    weight, hessian = torch.empty(16, 24, device="meta"), torch.empty(16, 16, device="meta")
    search, error = Search(weight.device), torch.empty_like(weight)
    for codes in (
        ldlq.round_to_nearest(weight, bits),
        ldlq._first_pass(search, weight, error, hessian, bits),
        ldlq._sweep(search, weight, error, hessian, bits)[0],
    ):
        assert codes.first.negative.is_meta and codes.first.negative.shape == (24, 2, 8)


@pytest.mark.parametrize("bits, expected", [(2, 0.092), (3, 0.030), (4, 0.0097)])
def test_the_error_on_gaussian_weights(real_device, bits, expected):
    """The expected figures have two digits, so they are known to 2%. This many weights add 0.1 to 0.3% of noise."""
    weight = torch.randn(2048, 2048).to(real_device)
    error = (weight_of(quantize_weight(weight, None, bits)) - weight).square().mean()
    assert error.item() == pytest.approx(expected, rel=0.02)


@every_width
def test_it_beats_plain_rounding_at_the_same_bits(real_device, bits):
    """Each row gets the best of many even grids, judged by the same loss. Gaussian weights suit those."""
    weight, hessian = torch.randn(128, 128).to(real_device), correlated(128, real_device)
    top = 2 ** (bits - 1) - 0.5
    grids = [((weight / step).floor() + 0.5).clamp(-top, top) * step for step in torch.linspace(0.2, 1.5, 27).tolist()]
    for given, metric, share in ((None, torch.eye(128, device=real_device), 1), (hessian, hessian, 0.5)):
        plain = torch.stack([losses(grid - weight, metric) for grid in grids]).amin(0).sum()
        assert loss_of(weight, given, bits, metric) < share * plain


def test_outliers_cost_no_more_than_their_energy(real_device):
    weight = torch.randn(128, 192).to(real_device)
    weight[::31, ::47] *= 20
    error = weight_of(quantize_weight(weight, None, 3)) - weight
    assert error.square().sum() < 0.033 * weight.square().sum()


@pytest.mark.parametrize("shape", [(1, 1), (3, 100), (70, 9), (0, 5), (5, 0)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_any_shape_and_layout_is_read_and_not_written(real_device, monkeypatch, shape, dtype):
    monkeypatch.setattr(weights, "_CHUNK", 1000)
    weight, hessian = torch.randn(shape[::-1]).to(real_device, dtype).T, torch.eye(shape[1], device=real_device)
    before = weight.clone(), hessian.clone()
    found = weight_of(quantize_weight(weight.requires_grad_(), hessian, 4))
    assert found.shape == shape and found.dtype == torch.float32 and not found.requires_grad
    assert (found - weight).norm() <= 0.12 * weight.float().norm()
    assert torch.equal(weight, before[0]) and torch.equal(hessian, before[1])


@every_width
def test_zeros_stay_zeros(real_device, bits):
    for hessian in (None, correlated(20, real_device)):
        assert (weight_of(quantize_weight(torch.zeros(5, 20, device=real_device), hessian, bits)) == 0).all()


def seeded(weight, hessian, seed=1):
    torch.manual_seed(seed)
    return weight_of(quantize_weight(weight, hessian, 3))


def test_a_zero_hessian_rounds_to_nearest(real_device):
    weight = torch.randn(16, 64).to(real_device)
    assert torch.equal(seeded(weight, weight.new_zeros(64, 64)), seeded(weight, None))


@pytest.mark.parametrize("rank", [1, 8])
def test_a_singular_hessian_protects_what_it_saw_and_spares_the_rest(real_device, rank):
    weight, x = torch.randn(64, 64).to(real_device), torch.randn(rank, 64).to(real_device)
    x[:, ::3] = 0
    error, blind = seeded(weight, x.T @ x) - weight, seeded(weight, None) - weight
    assert (error @ x.T).norm() < 0.5 * (blind @ x.T).norm() and error.norm() < 2 * blind.norm()


def test_the_hessian_is_normalized_and_damped_more_only_if_it_must_be(real_device):
    rotation = draw_rotation(64, real_device)
    for least, damping in ((0, 0.01), (-0.05, 0.1), (-0.5, 1)):
        spectrum = torch.linspace(least, 2 - least, 64, device=real_device)
        damped, factor = weights._prepare(7 * spectrum.diag(), rotation)
        torch.testing.assert_close(torch.linalg.eigvalsh(damped.double()).float(), spectrum + damping)
        torch.testing.assert_close(factor @ factor.T, damped)


@pytest.mark.parametrize("scale", [2.0**-100, 2.0**100])
def test_scale_does_not_matter(real_device, scale):
    weight, hessian = torch.randn(16, 64).to(real_device), correlated(64, real_device)
    assert torch.equal(seeded(weight * scale, hessian / scale), seeded(weight, hessian) * scale)


def test_the_seed_alone_decides_the_result(real_device, request):
    weight, hessian = torch.randn(64, 64).to(real_device), correlated(64, real_device)
    expected = seeded(weight, hessian)
    assert not torch.equal(seeded(weight, hessian, seed=2), expected)
    for matmul, precision in ((torch.backends.cuda.matmul, "tf32"), (torch.backends.mkldnn.matmul, "bf16")):
        request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
        matmul.fp32_precision = precision
    with torch.autocast(real_device.type):
        assert torch.equal(seeded(weight, hessian), expected)
    assert (torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision) == ("tf32", "bf16")


def test_the_older_switch_for_tf32_is_overruled_and_put_back(real_device, request):
    weight, hessian = torch.randn(64, 64).to(real_device), correlated(64, real_device)
    expected = seeded(weight, hessian)
    for matmul in (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):
        request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    request.addfinalizer(partial(torch.set_float32_matmul_precision, "highest"))
    torch.set_float32_matmul_precision("medium")
    assert torch.equal(seeded(weight, hessian), expected) and torch.get_float32_matmul_precision() == "medium"


@pytest.mark.parametrize(
    "weight, hessian, bits, message",
    [
        (torch.ones(3, 5), None, 5, "bits must be 2, 3 or 4; got 5"),
        (torch.ones(5), None, 2, r"weight must be a matrix; got shape \(5,\)"),
        (torch.ones(3, 5), torch.eye(3), 2, r"hessian must have shape \(5, 5\); got \(3, 3\)"),
        (torch.tensor([[1, torch.nan]]), None, 2, "weight must be finite; it holds nan"),
        (torch.ones(3, 2), torch.full((2, 2), -torch.inf), 2, "hessian must be finite; it holds inf"),
        (torch.ones(3, 64), -torch.eye(64) - 1, 2, "hessian must be positive semidefinite"),
    ],
)
def test_bad_arguments_are_refused(weight, hessian, bits, message):
    with pytest.raises(ValueError, match=message):
        quantize_weight(weight, hessian, bits)
