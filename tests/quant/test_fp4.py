"""What only FP4 has: packing, stochastic rounding and the Hadamard transform."""

import ml_dtypes
import numpy as np
import pytest
import torch

import gpuopt
from gpuopt import Recipe
from gpuopt.quant.cast import rules
from gpuopt.quant.formats import FORMATS
from gpuopt.quant.operand import Encoding
from tests.oracle import assert_same, problem, relative_error, run
from tests.quant.casts import assert_cast
from tests.quant.public import every_way, unpacked


def off_grid(device, rows=64):
    """Each row is one constant between two steps of E2M1, after a 6 that makes its scale 1."""
    constants = torch.tensor([0.01, -0.3, 0.7, 1.1, -1.9, 2.5, 3.9, -5.25], device=device)
    x = constants[:, None, None].repeat(1, rows, 16)
    x[..., 0] = 6
    return x.flatten(1), constants


def drawn(x, format="nvfp4"):
    return gpuopt.quantize(x, format, stochastic_rounding=True).dequantize()


def test_every_tie_and_its_neighbours_round_as_ml_dtypes_does(any_device):
    grid = np.arange(8, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
    ties = (grid[1:] + grid[:-1]) / 2
    values = np.concatenate([grid, ties, np.nextafter(ties, np.inf), np.nextafter(ties, 0)])
    x = np.concatenate([np.full((5, 1), 6, np.float32), np.resize(np.concatenate([values, -values]), (5, 15))], axis=1)
    for format in ("mxfp4", "nvfp4"):
        for codes, _, _ in every_way(torch.from_numpy(x).to(any_device), format):
            assert_same(unpacked(codes), torch.from_numpy(x.astype(ml_dtypes.float4_e2m1fn).view(np.uint8)))


def every_bfloat16(device):
    """Along a row, a block holds both signs of four binades. Down a column, it holds 32 neighbours."""
    row, column = torch.arange(256)[:, None], torch.arange(256)
    bits = ((column & 1) << 15) | ((row >> 5) << 12) | ((column >> 1) << 5) | (row & 31)
    return bits.to(device, torch.int16).view(torch.bfloat16)


@pytest.mark.parametrize("stochastic", [False, True])
@pytest.mark.parametrize(
    ("format", "rounding", "limit"),
    [("mxfp4", "up", None), ("mxfp4", "floor", None), *(("nvfp4", "nearest", limit) for limit in (None, 5, 1e-35))],
)
def test_every_bfloat16_rounds_as_in_the_reference(kernel_device, format, rounding, limit, stochastic):
    """A limit moves the tensor scale, and with it the binades that NVFP4 can tell from zero."""
    x = every_bfloat16(kernel_device)
    assert len(x.view(torch.int16).unique()) == 2**16
    rows, columns = (Encoding(FORMATS[format], rounding, stochastic=stochastic, hadamard=h) for h in (False, True))
    assert_cast(x if limit is None else x.masked_fill(x.abs() > limit, 0), rows, columns)


def test_the_first_of_two_codes_is_the_low_half_and_an_odd_length_ends_in_zero(device):
    copy = gpuopt.quantize(torch.tensor([0.5, -6.0, 3.0], device=device), "mxfp4")
    assert copy.data.tolist() == [0xF1, 0x05] and copy.dequantize().tolist() == [0.5, -6.0, 3.0]
    assert "shape=[3]" in repr(copy) and copy.tensor_scale is None


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_stochastic_rounding_is_unbiased(real_device, format):
    x, constants = off_grid(real_device, 2**14)
    values = drawn(x, format).view(8, -1, 16)[..., 1:].flatten(1).double()
    assert all(len(line.unique()) == 2 for line in values)
    assert ((values.mean(1) - constants).abs() < 4 * values.std(1) / values.shape[1] ** 0.5).all()


def test_stochastic_rounding_leaves_the_grid_and_the_scales_alone(device):
    exact = gpuopt.quantize(problem(device, dtype=torch.float32)[0], "mxfp4").dequantize()
    assert_same(drawn(exact, "mxfp4"), exact)
    x = problem(device)[0]
    copies = (gpuopt.quantize(x, "nvfp4", stochastic_rounding=option) for option in (False, True))
    assert_same(*(copy.scale.float() for copy in copies))


def test_draws_are_independent_between_neighbours_lines_and_copies(real_device):
    x = torch.full((512, 512), 5.0, device=real_device)
    rows, columns = (copy.dequantize() - 5 for copy in gpuopt.quantize_both(x, "mxfp4", stochastic_rounding=True))
    others = [columns, columns.T, rows.roll(1, 0), *(rows.roll(shift, 1) for shift in range(1, 9))]
    assert max((rows * other).mean().abs() for other in others) < 4 / 512


def test_the_noise_has_16_uniform_bits():
    noise = rules.draw_noise(torch.tensor([5]), 2**15, 48, False)
    bits = torch.stack([(noise >> bit) & 1 for bit in range(6, 22)]).float()
    assert noise.shape == (2**15, 48) and noise.max() < 2**22
    assert (bits.mean(1) - 0.5).abs().max() < 4.5 * 0.5 / 2**7.5


@pytest.mark.parametrize("fraction", [0.02, 0.3, 0.5, 0.9])
def test_no_two_roundings_in_a_line_are_correlated(fraction):
    """Among them are those that share a call of Philox, a word, or two bytes."""
    up = (rules.draw_noise(torch.tensor([5]), 2**15, 64, False) + round(fraction * 2**22)) >> 22
    assert (torch.corrcoef(up.T.float()) - torch.eye(64)).abs().max() < 5.5 / 2**7.5


def test_draws_follow_the_seed(device):
    x = off_grid(device)[0]
    first, second = drawn(x), drawn(x)
    torch.manual_seed(0)
    assert_same(drawn(x), first)
    assert not torch.equal(first, second)


def gradient(x, weight, dy, linear=gpuopt.mx_linear):
    return torch.autograd.grad(linear(x, weight, recipe="nvfp4"), (x, weight), dy)


def assert_fresh_and_seeded(draw):
    """`draw` returns tensors, all of which depend on the noise."""
    draw()
    runs = []
    for seed in (3, 3, 4):
        torch.manual_seed(seed)
        runs.append([[part.clone() for part in draw()] for _ in range(2)])
    assert_same(runs[0], runs[1])
    assert not any(map(torch.equal, *runs[0])) and not any(map(torch.equal, runs[0][0], runs[2][0]))


@pytest.mark.parametrize("mode", ["aot_eager", "inductor", "reduce-overhead"])
def test_a_compiled_graph_draws_afresh(real_device, mode):
    if mode == "reduce-overhead" and real_device.type != "cuda":
        pytest.skip("CUDA graphs need a GPU")
    options = dict(fullgraph=True, **({"mode": mode} if "-" in mode else {"backend": mode}))
    x, weight, _, dy = problem(real_device)
    twice = torch.compile(lambda x: (drawn(x), drawn(x)), **options)
    assert not torch.equal(*twice(x))
    assert_fresh_and_seeded(lambda: twice(x))
    compiled, leaves = torch.compile(gpuopt.mx_linear, **options), (x.requires_grad_(), weight.requires_grad_())
    for _ in range(3):  # a graph is recorded on the second call
        gradient(*leaves, dy, compiled)
    assert_fresh_and_seeded(lambda: gradient(*leaves, dy, compiled))


def test_a_cuda_graph_draws_afresh(cuda):
    x, weight, _, dy = problem(cuda)

    def work():
        return drawn(x), *gradient(x.detach().requires_grad_(), weight.detach().requires_grad_(), dy)

    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = work()
    assert_fresh_and_seeded(lambda: graph.replay() or results)


def test_the_mean_gradient_tends_to_that_of_an_unquantized_dy(real_device):
    x, weight, _, dy = problem(real_device, dtype=torch.float32)
    true, leaves = dy @ gpuopt.quantize(weight, "mxfp4-32x32").dequantize(), (x.requires_grad_(), weight)
    outputs = (gpuopt.mx_linear(*leaves, recipe="mxfp4-exact") for _ in range(256))
    draws = torch.stack([torch.autograd.grad(y, x, dy)[0] for y in outputs])
    assert relative_error(draws.mean(0), true) < 1.2 * relative_error(draws[0], true) / 16


def test_inference_draws_nothing():
    x, weight, _, _ = problem("cpu")
    before = torch.get_rng_state()
    with torch.inference_mode():
        gpuopt.mx_linear(x, weight, recipe="nvfp4")
    assert torch.equal(torch.get_rng_state(), before)


def test_the_reference_needs_no_subnormals():
    x = torch.tensor([6.0] + [0.5] * 31)
    torch.set_flush_denormal(True)
    try:
        assert_same(drawn(x, "mxfp4"), x)
    finally:
        torch.set_flush_denormal(False)


def test_the_tensor_scale_leaves_out_whole_tiles_of_infinity(device):
    x = torch.ones(128, 256, device=device)
    x[:64] = float("inf")
    copy = gpuopt.quantize(x, "nvfp4")
    assert copy.tensor_scale.item() == pytest.approx(1 / 2688) and copy.dequantize()[64:].isfinite().all()


@pytest.mark.parametrize("size", [16, 32])
def test_the_transform_is_a_signed_hadamard_matrix(size):
    hadamard = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(size)] for i in range(size)]) / size**0.5
    matrix = rules.rotate(torch.eye(size), torch.float32)
    signs = matrix[:, 0].sign()
    torch.testing.assert_close(matrix, signs[:, None] * hadamard)
    assert "".join("+" if sign > 0 else "-" for sign in signs[:16]) == "+++-+------+-+--"


@pytest.mark.parametrize("name", ["mxfp4-exact", "nvfp4"])
def test_the_transform_cancels_and_touches_only_the_weight_gradient(real_device, name):
    x, weight, _, dy = problem(real_device, 500, 64, 48, torch.float32)
    plain, rotated = (
        run(x, weight, None, dy, Recipe.named(name, hadamard=option, stochastic_rounding=False))
        for option in (False, True)
    )
    assert_same(plain[:2], rotated[:2])
    assert relative_error(rotated[2], dy.T @ x) < 0.2 and not torch.equal(plain[2], rotated[2])
