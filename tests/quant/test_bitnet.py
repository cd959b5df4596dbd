"""BitNet's casts, its int8 product and `BitLinear`."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.flop_counter import FlopCounterMode

import gpuopt
from gpuopt.quant.bitnet import op, reference, ternarize
from gpuopt.quant.bitnet.function import bit_linear, round_tokens
from tests.ops.cases import evaluate
from tests.oracle import DTYPES, assert_product, assert_same, layouts, problem, require_memory
from tests.quant.ternary import token_values, weight_codes
from tests.watch import saved_by


def assert_casts(matrix):
    codes, gamma = weight_codes(matrix)
    for found in (ternarize(matrix), reference.ternarize(matrix)):
        assert_same(found, (codes.to(torch.int8), gamma))
    assert_same(round_tokens(matrix), token_values(matrix).to(matrix.dtype))


def assert_products(x, weight, bias, dy):
    y, dx, dw, db = evaluate(bit_linear, (x, weight, bias), [dy])
    tokens, ternary = token_values(x), torch.mul(*weight_codes(weight))
    assert_product(y, tokens, ternary, bias)
    assert_product(dx, dy, ternary.T)
    assert_product(dw, dy.T, tokens.to(dy.dtype).T)
    assert_product(db, dy.new_ones(1, len(dy)), dy.T)


@pytest.mark.parametrize("dtype", DTYPES)
def test_casts_are_exact_in_any_layout(device, dtype):
    matrix = problem(device, 70, 131, dtype=dtype)[0]
    matrix[3], matrix[4] = 0, matrix[4] * 1e-7  # under the floor
    for source in (matrix, *layouts(matrix), matrix[:1].expand(5, -1), matrix[4:5]):
        assert_casts(source)


def test_ties_go_to_even(device):
    x = torch.tensor([[127, 0.5, 1.5, 2.5, -0.5, -125.5, -126.5]], device=device)
    assert round_tokens(x).tolist() == [[127, 0, 2, 2, 0, -126, -126]]
    assert ternarize(x.new_tensor([[0.5, -0.5, 1.5, -1.5, 0.625, 1.375]]))[0].tolist() == [[0, 0, 1, -1, 1, 1]]
    largest = torch.arange(128.0, 256, device=device)[:, None]  # half of it is 63.5 steps, give or take a rounding
    assert_casts(largest * x.new_tensor([1, 0.5, -0.5]))


@pytest.mark.parametrize("width, whole", [(16384, True), (16385, False)])
def test_rows_on_each_side_of_the_widest_tile(kernel_device, launches, width, whole):
    x = torch.randn(2, width, device=kernel_device)
    x[0, -1], x[1, 0] = 9, -7
    assert_same(round_tokens(x), token_values(x))
    assert [launch.constants["WHOLE"] for launch in launches] == [whole]


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_product(any_device, dtype):
    assert_products(*problem(any_device, 70, 100, 40, dtype))


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_product_at_sizes_for_every_kernel(cuda, dtype):
    for shape in [(1026, 1296, 2320), (4225, 4099, 1024), (300, 20000, 257), (1, 4096, 1024)]:
        assert_products(*problem(cuda, *shape, dtype))


def test_a_sum_too_long_for_int32_is_made_in_float32(device, monkeypatch):
    monkeypatch.setattr(op, "_LONGEST_SUM", 64)
    assert_products(*problem(device))


@pytest.mark.parametrize("width", [2**24, 2**24 + 2**20])
def test_the_longest_sums(cuda, width):
    ones = torch.ones(1, width, device=cuda)
    assert bit_linear(ones, ones).item() == pytest.approx(width, rel=1e-2)


@pytest.mark.large
def test_more_than_2_to_the_31_elements(cuda):
    require_memory(40)
    tail_x, weight, bias, tail_dy = problem(cuda, 32, 256, 272)
    x, dy = (F.pad(tail, (0, 0, 2**23, 0)) for tail in (tail_x, tail_dy))
    y, dx, *others = evaluate(bit_linear, (x, weight, bias), [dy])
    torch.testing.assert_close([y[-32:], dx[-32:], *others], evaluate(bit_linear, (tail_x, weight, bias), [tail_dy]))
    assert (y[:-32] == bias).all() and not dx[:-32].any()
    del y, dx, dy
    codes, gamma = ternarize(x.mul_(2**10))
    assert gamma.item() == pytest.approx(x[-32:].double().abs().sum().item() / x.numel())
    assert_same(codes[-32:], (x[-32:].float() * gamma.reciprocal()).round().clamp(-1, 1).to(torch.int8))


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf")])
def test_what_is_not_finite_spoils_its_token_or_the_whole_weight(device, value):
    x, weight, bias, dy = problem(device, 5, 40, 24)
    x[2, 7] = value
    y, dx, dw, _ = evaluate(bit_linear, (x, weight, bias), [dy])
    for result in (y, round_tokens(x)):
        assert result[2].isnan().all() and result[[0, 1, 3, 4]].isfinite().all()
    assert dx.isfinite().all() and dw.isnan().all()
    x[2, 7], weight[3, 9] = 0, value
    y, dx, dw, _ = evaluate(bit_linear, (x, weight, bias), [dy])
    assert y.isnan().all() and dx.isnan().all() and dw.isfinite().all() and not ternarize(weight)[0].any()


def test_saves_only_what_a_gradient_needs():
    x, weight, _, _ = problem("cpu")

    def saved(x_grad, weight_grad):
        found = saved_by(lambda: bit_linear(x.requires_grad_(x_grad), weight.requires_grad_(weight_grad)))
        return ["W" if tensor is weight else (tensor.dtype, tensor.numel()) for tensor in found]

    for_dw, for_dx = [(torch.int8, x.numel()), (torch.float32, len(x))], ["W", (torch.float32, 1)]
    assert (saved(True, True), saved(False, True), saved(True, False)) == (for_dw + for_dx, for_dw, for_dx)


def test_compiles_once_for_every_token_count(real_device):
    layer = gpuopt.BitLinear(40, 24, device=real_device)

    def forward(x):
        with torch.autocast(real_device.type, torch.bfloat16):
            return layer(x), round_tokens(x)

    counter = CompileCounterWithBackend("inductor" if real_device.type == "cuda" else "aot_eager")
    compiled = torch.compile(forward, backend=counter, fullgraph=True, dynamic=True)
    for tokens in (5, 64):
        x, results = torch.randn(3, tokens, 40, device=real_device, requires_grad=True), []
        for y, rounded in (compiled(x), forward(x)):
            loss = y.square().sum() + rounded.square().sum()
            results.append((y, rounded, *torch.autograd.grad(loss, (x, *layer.parameters()))))
        assert_same(*results)
    assert counter.frame_count == 1


def test_rounding_tokens_passes_the_gradient_through():
    x, dy = torch.randn(2, 3, 33).mT, torch.randn(2, 33, 3)
    assert_same(evaluate(round_tokens, [x], [dy]), [token_values(x), dy])
    torch.library.opcheck(torch.ops.gpuopt.round_tokens.v1, (x.requires_grad_(),))


def test_flops_are_counted_as_pytorchs():
    counts = []
    for function in (bit_linear, F.linear):
        with FlopCounterMode(display=False) as counter:
            evaluate(function, problem("cpu")[:3])
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


def test_the_layer_is_a_linear_and_never_stale(device):
    torch.manual_seed(1)
    stock = torch.nn.Linear(40, 24, device=device)
    torch.manual_seed(1)
    layer, x = gpuopt.BitLinear(40, 24, device=device), torch.randn(5, 40, device=device)
    assert_same(dict(layer.state_dict()), dict(stock.state_dict()))
    layer(x)
    layer.weight.data.normal_()
    for same in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert_product(same(x), token_values(x), torch.mul(*weight_codes(layer.weight)), stock.bias.detach())
    assert "path=ternary (" in repr(layer) and "undecided" in repr(gpuopt.BitLinear(4, 4, device="meta"))


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"x must have shape \[\.\.\., 8\]"):
        gpuopt.BitLinear(8, 4)(torch.ones(3, 7))
    with pytest.raises(TypeError, match="weight must have the dtype of x"):
        gpuopt.BitLinear(8, 4)(torch.ones(3, 8).half())
    with pytest.raises(ValueError, match=r"x must have shape \[\.\.\., features\]"):
        round_tokens(torch.ones(()))
    with pytest.raises(ValueError, match=r"Use gpuopt\.BitLinear"):
        gpuopt.MXLinear(8, 4, recipe="bitnet")
