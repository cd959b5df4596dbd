"""What every fused op promises."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from tests.ops.cases import FEW_EXAMPLES, as_tuple, assert_accurate, evaluate, incoming, leaves_of
from tests.oracle import DTYPES, assert_same, layouts

pytestmark = pytest.mark.filterwarnings("ignore:Mismatch dtype")


@pytest.mark.parametrize("dtype", DTYPES)
def test_accurate_and_repeatable(device, case, dtype):
    inputs = case.inputs(device, (3, 23, 80), dtype)
    assert_same(assert_accurate(case.ours, case.theirs, inputs), evaluate(case.ours, inputs))


def test_odd_shapes(device, case):
    for shape in [(1, 1), (67, 3), (1, 259), (131,), (2, 1, 3, 17)]:
        assert_accurate(case.ours, case.theirs, case.inputs(device, shape))


def test_empty_inputs_give_zero_parameter_gradients(device, case):
    for shape in [(3, 0, 48), (0, 48), (5, 0)]:
        inputs = case.inputs(device, shape)
        torch.testing.assert_close(evaluate(case.ours, inputs), evaluate(case.theirs, inputs))


def _awkward(tensor):
    """The tensor's values in four layouts."""
    return list(layouts(tensor)) if tensor.dim() == 2 else [matrix[0] for matrix in layouts(tensor[None])]


def test_any_layout_of_inputs_and_gradients(device, case):
    inputs = case.inputs(device)
    grads = incoming(as_tuple(case.ours(*inputs)))
    expected = evaluate(case.ours, inputs, grads)
    for index in range(4):
        others = [_awkward(tensor)[(index + turn) % 4] for turn, tensor in enumerate(inputs + grads)]
        torch.testing.assert_close(evaluate(case.ours, others[: len(inputs)], others[len(inputs) :]), expected)
    for cut in (lambda grad: grad[:1], lambda grad: grad[:, :1], lambda grad: grad[0, 0]):
        spread = [cut(grad).expand(grad.shape) for grad in grads]
        dense = [grad.contiguous() for grad in spread]
        torch.testing.assert_close(evaluate(case.ours, inputs, spread), evaluate(case.ours, inputs, dense))


@FEW_EXAMPLES
@given(st.lists(st.integers(1, 9), min_size=1, max_size=3), st.integers(2, 70), st.randoms())
def test_any_shape_and_order_of_dimensions(device, case, leading, width, random):
    def shuffled(tensor):
        order = random.sample(range(tensor.dim()), tensor.dim())
        return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=device).copy_(tensor)

    assert_accurate(case.ours, case.theirs, [shuffled(tensor) for tensor in case.inputs(device, (*leading, width))])


def test_inputs_and_gradients_are_never_written(device, case):
    leaves = leaves_of(case.inputs(device))
    outputs = as_tuple(case.ours(*leaves))
    grads = incoming(outputs)
    before = [tensor.detach().clone() for tensor in (*leaves, *outputs, *grads)]
    first, second = (torch.autograd.grad(outputs, leaves, grads, retain_graph=True) for _ in range(2))
    assert_same(first, second)
    assert_same([tensor.detach() for tensor in (*leaves, *outputs, *grads)], before)


def test_each_gradient_alone(device, case):
    inputs = case.inputs(device)
    expected = evaluate(case.ours, inputs)[-len(inputs) :]
    for index, tensor in enumerate(inputs):
        leaf = tensor.detach().requires_grad_()
        outputs = as_tuple(case.ours(*inputs[:index], leaf, *inputs[index + 1 :]))
        assert_same(torch.autograd.grad(outputs, leaf, incoming(outputs))[0], expected[index])


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_nan_and_infinity_reach_the_results_as_in_pytorch(device, case, value):
    inputs = case.inputs(device, dtype=torch.float16)
    grads = incoming(as_tuple(case.ours(*inputs)))
    grads[0][7, 5] = value
    found, expected = (evaluate(function, inputs, grads) for function in (case.ours, case.theirs))
    assert_same([result.isfinite() for result in found], [result.isfinite() for result in expected])
    inputs[0][3, 4] = value
    found, expected = (as_tuple(function(*inputs))[0].isfinite() for function in (case.ours, case.theirs))
    assert not found.all() and (found | ~expected).all()


def test_zeros_stay_zeros(device, case):
    inputs = [torch.zeros_like(tensor) for tensor in case.inputs(device)]
    expected = as_tuple(case.theirs(*inputs))
    found = evaluate(case.ours, inputs, [torch.zeros_like(y) for y in expected])
    assert_same(found, [*expected, *inputs])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_dtypes_under_autocast_are_pytorchs(real_device, case, dtype):
    inputs = case.inputs(real_device, dtype=dtype)

    def cast(function):
        return evaluate(torch.autocast(real_device.type, torch.bfloat16)(function), inputs)

    found, expected = cast(case.ours), cast(case.theirs)
    if case.kinds == "xwb":  # `a @ b + bias` promotes, where a fused bias follows F.linear
        expected[0] = expected[0].bfloat16()
    torch.testing.assert_close(found, expected, rtol=0.05, atol=0.25)


def test_grad_modes_in_any_order(device, case):
    leaves, results = leaves_of(case.inputs(device)), []
    for mode in (torch.inference_mode, torch.enable_grad, torch.no_grad):
        with mode():
            results.append(as_tuple(case.ours(*leaves))[0])
        assert results[-1].requires_grad == (mode is torch.enable_grad)
        assert_same(results[-1].detach(), results[0])


def test_in_place_ops_on_the_output(real_device, case):
    def doubled(*inputs):
        return as_tuple(case.ours(*inputs))[0].mul_(2)

    inputs = case.inputs(real_device)
    if "dim" in getattr(case.ours, "keywords", {}):  # softmax saves its output, as PyTorch's does
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            evaluate(doubled, inputs)
    else:
        assert_same(evaluate(doubled, inputs), evaluate(lambda *given: as_tuple(case.ours(*given))[0] * 2, inputs))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(real_device, case, reentrant):
    inputs = case.inputs(real_device)
    leaves = leaves_of(inputs)
    outputs = as_tuple(checkpoint(case.ours, *leaves, use_reentrant=reentrant))
    torch.autograd.backward(outputs, incoming(outputs))
    assert_same([leaf.grad for leaf in leaves], evaluate(case.ours, inputs)[len(outputs) :])


def test_saved_tensors_may_come_back_with_other_strides(device, case):
    def spread(tensor):
        return tensor.new_empty(*tensor.shape, 2)[..., 0].copy_(tensor)

    inputs = case.inputs(device)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, spread):
        found = evaluate(case.ours, inputs)
    torch.testing.assert_close(found, evaluate(case.ours, inputs))


def test_lazily_negated_tensors(device, case):
    inputs = case.inputs(device)
    assert_same(evaluate(case.ours, [torch._neg_view(-tensor) for tensor in inputs]), evaluate(case.ours, inputs))


def test_meta_tensors(case):
    found, expected = (evaluate(case.ours, case.inputs(where)) for where in ("meta", "cpu"))
    assert [(result.shape, result.dtype) for result in found] == [(result.shape, result.dtype) for result in expected]


def test_what_is_not_supported_raises(case):
    x, *others = leaves_of(case.inputs("cpu"))

    def loss(x):
        return as_tuple(case.ours(x, *others))[0].sum()

    with pytest.raises(NotImplementedError, match="double backward"):
        torch.autograd.grad(loss(x), x, create_graph=True)
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        torch.func.jvp(loss, (x,), (x,))
    with pytest.raises(TypeError, match=r"got torch\.float64"):
        loss(x.double())
    if others:
        with pytest.raises(ValueError, match=r"must be on the device of .*got cpu"):
            loss(x.to("meta"))
