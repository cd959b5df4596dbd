"""`mx_grouped_linear`: each group's three products against float64, and the contract of an op."""

from itertools import pairwise

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import gpuopt
from gpuopt import Recipe
from tests.oracle import DTYPES, assert_results, assert_same, layouts, problem, relative_error, require_memory
from tests.quant.experts import grouped_problem, run_grouped

LOCAL = "mxfp8-local"


def assert_groups(x, weights, offsets, bias, dy, recipe):
    y, dx, dw, db = results = run_grouped(x, weights, offsets, bias, dy, recipe)
    for number, (start, end) in enumerate(pairwise([0, *offsets.tolist()])):
        rows, (own_bias, own_db) = slice(start, end), (None if it is None else it[number] for it in (bias, db))
        if start == end:
            assert not dw[number].any() and (db is None or not own_db.any())
        else:
            assert_results(
                (y[rows], dx[rows], dw[number], own_db), x[rows], weights[number], own_bias, dy[rows], recipe
            )
    assert not y[end:].any() and not dx[end:].any()
    return results


@pytest.mark.parametrize(
    ("sizes", "in_features", "out_features", "rest"),
    [
        ((70, 0, 257, 1), 96, 48, 3),
        ((0, 300, 0), 33, 7, 0),
        ((128, 256), 264, 272, 0),
        ((0, 0), 40, 24, 70),
        ((5,), 1, 1, 0),
    ],
)
def test_each_group_is_a_linear_of_its_own(device, sizes, in_features, out_features, rest):
    assert_groups(*grouped_problem(device, sizes, in_features, out_features, rest=rest), LOCAL)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("in_features", "out_features"), [(2048, 1536), (1000, 2888), (14336, 520), (777, 333)])
def test_many_uneven_groups(cuda, dtype, in_features, out_features):
    sizes = [0, 1, 63, 64, 65, 127, 129, 255, 256, 0, 0, 511, 513, 3000, *torch.randint(400, (9,)).tolist()]
    assert_groups(*grouped_problem(cuda, sizes, in_features, out_features, dtype, rest=200), LOCAL)


@pytest.mark.parametrize(
    "recipe",
    [
        "mxfp8-folded",
        "mxfp8-exact",
        "fp8-block",
        Recipe.named("nvfp4", stochastic_rounding=False),
        Recipe.named("mxfp4-folded", stochastic_rounding=False),
        Recipe(input_grad=("mxfp8-e5m2", "mxfp8"), folded="local"),
        Recipe(weight_grad=None, folded=False),
        Recipe(forward=None, input_grad=None, folded=False),
    ],
)
def test_every_recipe(real_device, recipe):
    assert_groups(*grouped_problem(real_device, (70, 0, 33), rest=2), recipe)


def test_stochastic_rounding_repeats_and_differs_between_groups(real_device):
    x, weights, _, _, dy = grouped_problem(real_device, (64,))
    twice = (
        torch.cat([x, x]),
        weights.expand(2, -1, -1),
        torch.tensor([64, 128], device=x.device),
        None,
        torch.cat([dy, dy]),
    )
    _, dx, dw, _ = found = run_grouped(*twice, "nvfp4")
    assert_same(found, run_grouped(*twice, "nvfp4"))
    assert 0 < relative_error(dw[0], dw[1]) < 0.4 and 0 < relative_error(dx[:64], dx[64:]) < 0.4


@pytest.mark.parametrize("spoiler", [1e30, float("nan"), float("inf")])
def test_one_groups_values_never_reach_another(device, spoiler):
    x, weights, offsets, bias, dy = grouped_problem(device, (20, 9, 30), 40, 24, rest=2)
    clean = run_grouped(x, weights, offsets, bias, dy, LOCAL)
    x[[20, 28, 60], 3], dy[[20, 28, 59], 5], weights[1, -1, -1] = spoiler, spoiler, spoiler
    found, others = run_grouped(x, weights, offsets, bias, dy, LOCAL), [*range(20), *range(29, 61)]
    for result, expected, kept in zip(found, clean, (others, others, [0, 2], [0, 2]), strict=True):
        assert_same(result[kept], expected[kept])
    assert spoiler == 1e30 or not any(result.isfinite().all() for result in found)


def test_any_layout_gives_the_same_bits(device):
    x, weights, offsets, bias, dy = grouped_problem(device, (9, 30), 40, 24)
    expected = run_grouped(x, weights, offsets, bias, dy, LOCAL)
    spaced = torch.stack([offsets, offsets], 1).int()[:, 0]
    stacks = [weights.mT.contiguous().mT, *(each.unflatten(0, (2, -1)) for each in layouts(weights.flatten(0, 1)))]
    for other_x, stack, other_bias, other_dy in zip(layouts(x), stacks, layouts(bias), layouts(dy), strict=False):
        assert_same(run_grouped(other_x, stack, spaced, other_bias, other_dy, LOCAL), expected)


@pytest.mark.parametrize(("sizes", "in_features", "out_features"), [((0, 0), 8, 16), ((2, 3), 0, 16), ((2, 3), 8, 0)])
def test_empty_tensors(device, sizes, in_features, out_features):
    x, weights, offsets, bias, dy = grouped_problem(device, sizes, in_features, out_features)
    y, dx, dw, _ = run_grouped(x, weights, offsets, bias, dy, LOCAL)
    assert_same(y, bias.repeat_interleave(torch.tensor(sizes, device=device), 0))
    assert_same((dx, dw), (torch.zeros_like(x), torch.zeros_like(weights)))


def test_autocast(device):
    x, weights, offsets, bias, dy = grouped_problem(device, (9, 30), 40, 24, torch.float32)
    with torch.autocast(device.type, torch.bfloat16):
        y, *grads = run_grouped(x, weights, offsets, bias, dy.bfloat16(), LOCAL)
    expected = run_grouped(x, weights, offsets, bias, dy.bfloat16().float(), LOCAL)
    assert_same((y, *grads), (expected[0].bfloat16(), *expected[1:]))


def test_compiles_once_for_any_sizes(real_device):
    compiled = torch.compile(gpuopt.mx_grouped_linear, fullgraph=True, dynamic=True, backend="aot_eager")
    for count, sizes in enumerate(((9, 30, 5), (70, 0, 300))):
        tensors = grouped_problem(real_device, sizes)
        with torch.compiler.set_stance("fail_on_recompile" if count else "default"):
            assert_same(run_grouped(*tensors, LOCAL, compiled), run_grouped(*tensors, LOCAL))


def test_counts_its_flops():
    with FlopCounterMode(display=False) as counter:
        run_grouped(*grouped_problem("cpu", (9, 30)), LOCAL)
    assert counter.get_total_flops() == 3 * 2 * 39 * 96 * 48


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("x", lambda x: x[None], ValueError, r"x must have shape \[tokens, features\]"),
        ("x", torch.Tensor.double, TypeError, "x must be bfloat16"),
        ("weights", lambda w: w[0], ValueError, r"weights must have shape \[groups, out_features, 96\]"),
        ("weights", lambda w: w.mT, ValueError, r"weights must have shape \[groups, out_features, 96\]"),
        ("weights", lambda w: w[:0], ValueError, "with a group at least"),
        ("weights", lambda w: None, TypeError, "weights must be a torch.Tensor"),
        ("weights", torch.Tensor.float, TypeError, "weights must have the dtype of x"),
        ("bias", lambda b: b[0], ValueError, r"bias must have shape \[2, 48\]"),
        ("offsets", torch.Tensor.tolist, TypeError, "offsets must be an int32 or int64 tensor; got list"),
        ("offsets", torch.Tensor.float, TypeError, "offsets must be an int32 or int64 tensor"),
        ("offsets", lambda o: o[:1], ValueError, r"offsets must have shape \[2\]"),
        ("offsets", lambda o: o.to("meta"), ValueError, "offsets must be on the device"),
        ("offsets", lambda o: o.flip(0), RuntimeError, "offsets must not fall"),
        ("offsets", lambda o: o + 1, RuntimeError, "offsets must not fall"),
        ("offsets", lambda o: o - 10, RuntimeError, "offsets must not fall"),
    ],
)
def test_bad_arguments(name, change, error, message):
    arguments = dict(zip(("x", "weights", "offsets", "bias"), grouped_problem("cpu", (9, 30)), strict=False))
    with pytest.raises(error, match=message):
        gpuopt.mx_grouped_linear(**arguments | {name: change(arguments[name])})


@pytest.mark.large
@pytest.mark.parametrize(
    ("groups", "rows", "out_features"), [(130, 64, 4096), (2, 2**19 + 64, 4096), (2, 2**19 + 64, 4097)]
)
def test_more_than_2_to_the_31_elements(cuda, groups, rows, out_features):
    """In the weights, or in x and y. The last group has the last 32 rows, and the first has the others."""
    require_memory(40)
    tail_x, weight, bias, tail_dy = problem(cuda, 32, 4096, out_features)
    x, dy, weights = (
        tail_x.new_zeros(rows, 4096),
        tail_x.new_zeros(rows, out_features),
        weight.new_zeros(groups, *weight.shape),
    )
    x[-32:], dy[-32:], weights[-1] = tail_x, tail_dy, weight
    offsets = torch.tensor([rows - 32] * (groups - 1) + [rows], device=cuda)
    y, dx, dw, db = run_grouped(x, weights, offsets, bias.expand(groups, -1), dy, LOCAL)
    assert_results((y[-32:], dx[-32:], dw[-1], db[-1]), tail_x, weight, bias, tail_dy, LOCAL)
    assert (y[:-32] == bias).all() and not dx[:-32].any() and not dw[:-1].any()
