"""Attention as a drop-in for PyTorch's: its arguments, and what every fused op promises."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

import gpuopt
from tests.ops.cases import Case, evaluate, leaves_of
from tests.ops.test_compile import (  # noqa: F401
    test_cuda_graph_replay,
    test_opcheck_on_both_ops,
    test_the_op_and_the_direct_way_give_the_same_bits,
)
from tests.ops.test_contract import (  # noqa: F401
    test_any_layout_of_inputs_and_gradients,
    test_checkpointing,
    test_dtypes_under_autocast_are_pytorchs,
    test_each_gradient_alone,
    test_grad_modes_in_any_order,
    test_inputs_and_gradients_are_never_written,
    test_lazily_negated_tensors,
    test_meta_tensors,
    test_saved_tensors_may_come_back_with_other_strides,
    test_what_is_not_supported_raises,
    test_zeros_stay_zeros,
)
from tests.oracle import assert_same
from tests.watch import Recorder, needs_trace

sdpa = F.scaled_dot_product_attention


@pytest.fixture
def case():
    return Case(partial(gpuopt.attention, is_causal=True), partial(sdpa, is_causal=True), "xxx")


def shaped(device, *shapes):
    return [torch.randn(shape, device=device) for shape in shapes]


@pytest.mark.parametrize(
    "shapes, grouped",
    [
        (((5, 16), (7, 16), (7, 32)), False),
        (((3, 5, 16), (7, 16), (1, 7, 32)), False),
        (((2, 1, 5, 16), (1, 3, 7, 16), (2, 3, 7, 32)), False),
        (((2, 3, 4, 5, 16), (3, 1, 7, 16), (2, 1, 4, 7, 32)), False),
        (((2, 6, 5, 16), (1, 3, 7, 16), (2, 2, 7, 32)), True),
        (((6, 5, 16), (2, 7, 16), (2, 7, 32)), True),
    ],
)
def test_shapes_broadcast_as_in_pytorch(real_device, shapes, grouped):
    inputs = shaped(real_device, *shapes)
    with sdpa_kernel(SDPBackend.MATH):
        expected = evaluate(partial(sdpa, enable_gqa=grouped), inputs)
    torch.testing.assert_close(evaluate(partial(gpuopt.attention, enable_gqa=grouped), inputs), expected)


@pytest.mark.parametrize("leading, queries, keys", [((2, 3), 5, 0), ((2, 3), 0, 7), ((2, 0), 5, 7), ((0, 3), 5, 7)])
def test_empty_inputs_give_zeros(device, leading, queries, keys):
    inputs = shaped(device, (*leading, queries, 16), (*leading, keys, 16), (*leading, keys, 32))
    assert_same(evaluate(gpuopt.attention, inputs), [sdpa(*inputs), *map(torch.zeros_like, inputs)])


def test_results_are_laid_out_as_their_inputs(real_device):
    q, k, v = shaped(real_device, (2, 5, 4, 16), (2, 2, 7, 16), (2, 7, 2, 32))
    out, dq, dk, dv = evaluate(partial(gpuopt.attention, enable_gqa=True), [q.transpose(1, 2), k, v.transpose(1, 2)])
    assert dk.is_contiguous() and all(x.transpose(1, 2).is_contiguous() for x in (out, dq, dv))


@pytest.mark.parametrize("width, dropout, masked", [(16, 0.0, True), (16, 0.5, False), (264, 0.0, False)])
def test_masks_dropout_and_wider_heads_go_to_pytorch(real_device, width, dropout, masked):
    inputs = shaped(real_device, (2, 4, 5, width), (2, 2, 7, width), (2, 2, 7, width))
    mask, results = torch.randn(5, 7, device=real_device) if masked else None, []
    for function in (gpuopt.attention, sdpa):
        torch.manual_seed(0)
        with Recorder() as recorder:
            results.append(function(*inputs, mask, dropout, not masked, scale=0.3, enable_gqa=True))
        assert not recorder.own_calls
    assert_same(*results)


def test_it_can_take_the_place_of_pytorchs_and_passes_on_what_only_that_takes(monkeypatch):
    monkeypatch.setattr(F, "scaled_dot_product_attention", gpuopt.attention)
    inputs = [x.double() for x in shaped("cpu", *[(2, 5, 8)] * 3, (5, 5))]
    assert_same(F.scaled_dot_product_attention(*inputs), sdpa(*inputs))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
@needs_trace
def test_a_traced_scale():
    def attend(x):
        return gpuopt.attention(x, x, x, scale=x.shape[-1] ** -1.0)

    x = torch.randn(1, 2, 5, 8)
    assert_same(torch.jit.trace(attend, x)(2 * x), attend(2 * x))


def test_changing_the_output_in_place_makes_backward_raise():
    out = gpuopt.attention(*leaves_of(shaped("cpu", *[(1, 2, 5, 8)] * 3))).mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("scale", [None, 0.2])
def test_one_compiled_graph_serves_every_length(real_device, scale):
    def attend(x):
        q, k, v = x.transpose(1, 2).split((4, 2, 2), 1)
        return gpuopt.attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True).transpose(1, 2).flatten(2)

    counter, counts = CompileCounterWithBackend("inductor" if real_device.type == "cuda" else "aot_eager"), []
    compiled = torch.compile(attend, backend=counter, fullgraph=True, dynamic=True)
    for tokens in (5, 64, 131):
        inputs = [torch.randn(3, tokens, 8, 32, device=real_device, dtype=torch.bfloat16)]
        assert_same(evaluate(compiled, inputs), evaluate(attend, inputs))
        counts.append(counter.frame_count)
    assert counts[0] == counts[-1]


def test_flops_are_counted_as_pytorchs():
    shapes = (2, 3, 5, 8), (2, 3, 7, 8), (2, 3, 7, 4)
    with FlopCounterMode(display=False) as counter:
        evaluate(gpuopt.attention, shaped("cpu", *shapes))
    assert counter.get_total_flops() == sdpa_flop_count(*shapes) + sdpa_backward_flop_count((2, 3, 5, 4), *shapes)


@pytest.mark.parametrize(
    "changes, error, message",
    [
        (dict(query=[1.0]), TypeError, "query must be a torch.Tensor; got list"),
        (dict(query=torch.ones(8)), ValueError, r"2 dimensions or more; got shapes \[8\]"),
        (dict(query=torch.ones(5, 8), enable_gqa=True), ValueError, "3 dimensions or more"),
        (dict(key=torch.ones(4, 7, 9)), ValueError, r"\[..., S, E\].*\[4, 7, 9\]"),
        (dict(value=torch.ones(4, 6, 8)), ValueError, r"\[..., S, Ev\].*\[4, 6, 8\]"),
        (dict(key=torch.ones(2, 7, 8)), ValueError, "pass enable_gqa=True"),
        (dict(key=torch.ones(3, 7, 8), enable_gqa=True), ValueError, "heads that divide the query's"),
        (dict(value=torch.ones(4, 7, 8).half()), TypeError, "value must have the dtype of query"),
        (dict(is_causal=1), TypeError, "is_causal must be True or False; got 1"),
        (dict(dropout_p=-0.1), ValueError, "dropout_p must be from 0 to 1; got -0.1"),
        (dict(scale="1"), TypeError, "scale must be a number; got '1'"),
    ],
)
def test_bad_arguments(changes, error, message):
    arguments = dict(query=torch.ones(4, 5, 8), key=torch.ones(4, 7, 8), value=torch.ones(4, 7, 8))
    with pytest.raises(error, match=message):
        gpuopt.attention(**arguments | changes)
