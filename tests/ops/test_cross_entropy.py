from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from gpuopt.ops.cross_entropy import reference, sweep
from gpuopt.ops.cross_entropy.config import SweepConfig, choose_sweep
from gpuopt.quant.head.function import linear_cross_entropy
from tests.ops.cases import evaluate, leaves_of
from tests.oracle import DTYPES, assert_same, layouts, relative_error, require_memory
from tests.watch import Recorder, saved_by

BOTH_BACKWARDS = pytest.mark.parametrize("reduction", ["mean", "none"])
EVERY_OPTION = {"label_smoothing": 0.1, "softcap": 3.0}


def ours(x, weight, bias=None, *, target, **options):
    return linear_cross_entropy(x, weight, target, bias=bias, **options)


def theirs(x, weight, bias=None, *, target, softcap=None, chunk_size=None, **options):
    logits = F.linear(x, weight, bias).flatten(0, -2)
    logits = logits if softcap is None else torch.tanh(logits / softcap) * softcap
    loss = F.cross_entropy(logits.to(torch.promote_types(logits.dtype, torch.float32)), target.flatten(), **options)
    return loss.view(target.shape) if loss.dim() else loss


def problem(device, tokens=11, features=32, classes=50, dtype=torch.bfloat16):
    """x, the weight and the bias, then a target that has the first and last class and ignores every fourth token."""
    inputs = torch.randn(tokens, features), torch.randn(classes, features) / 4, torch.randn(classes)
    target = torch.randint(classes, (tokens,))
    target[:1], target[-1:], target[1::4] = 0, classes - 1, -100
    return [tensor.to(device, dtype) for tensor in inputs], target.to(device)


def assert_loss(inputs, target, **options):
    """The error against float64 is at most twice PyTorch's overall, and a few steps more in a short line."""
    found, baseline = (evaluate(partial(function, target=target, **options), inputs) for function in (ours, theirs))
    true = evaluate(partial(theirs, target=target, **options), [tensor.double() for tensor in inputs])
    step = torch.finfo(inputs[0].dtype).eps
    for index, (actual, allowed, exact) in enumerate(zip(found, baseline, true, strict=True)):
        assert (actual.shape, actual.dtype) == (allowed.shape, allowed.dtype)
        error, allowed, exact = (torch.atleast_2d(t) for t in (actual - exact, allowed - exact, exact))
        luck = step * (exact.numel() < 64 or index == 3) + 2**-22  # a few values can all be nearly exact
        assert error.norm() <= 2 * allowed.norm() + luck * exact.norm(), f"result {index}"
        for dim in (0, 1):
            sizes = exact.norm(dim=dim)
            limit = 2 * allowed.norm(dim=dim) + 4 * (step + 2**-21) * (sizes + sizes.mean())
            assert (error.norm(dim=dim) <= limit).all(), f"result {index}, over dim {dim}"


@pytest.mark.parametrize("dtype", DTYPES)
@BOTH_BACKWARDS
def test_accuracy_over_uneven_chunks(device, dtype, reduction):
    assert_loss(*problem(device, dtype=dtype), reduction=reduction, chunk_size=6)


@pytest.mark.parametrize(
    "options", [{"label_smoothing": 1.0}, {"softcap": 30}, {"reduction": "sum", **EVERY_OPTION}], ids=str
)
def test_options(device, options):
    assert_loss(*problem(device, dtype=torch.float32), **options)


def test_a_class_can_be_the_ignored_index(device):
    inputs, target = problem(device)
    assert_loss(inputs, target.clamp(min=1), ignore_index=1)


@pytest.mark.parametrize("classes", [1, 2049, 8192, 8193, 50257, 65537, 128256, 262144])
def test_any_shape_of_vocabulary(device, classes, monkeypatch):
    if device.type == "cpu":  # the interpreter takes minutes over matmuls this wide
        monkeypatch.setattr(sweep, "multiply", lambda _, a, b, out, bias=None: out.copy_(a.float() @ b.float()))
        monkeypatch.setattr("gpuopt.ops.cross_entropy.launcher.rescale", reference.rescale)
    # A row of dx hangs on how one value rounds, so a few wide rows would compare luck.
    inputs, target = problem(device, *((3, 2) if device.type == "cpu" else (64, 32)), classes)
    assert_loss(inputs[:2], target)


@pytest.mark.parametrize("cublas", [False, True])
def test_both_kinds_of_matmul(real_device, cublas, monkeypatch):
    monkeypatch.setattr(sweep, "choose_sweep", lambda *_: SweepConfig(128, cublas, cublas))
    monkeypatch.setattr(sweep, "_SLAB", 1)
    for dtype in DTYPES if real_device.type == "cuda" else [torch.float32]:
        assert_loss(*problem(real_device, 300, 64, 601, dtype))


def test_the_weights_gradient_is_summed_in_float32(real_device):
    (x, weight, _), target = problem(real_device, 1)
    once = evaluate(partial(ours, target=target), [x, weight])[2]
    many = evaluate(partial(ours, target=target.expand(300), chunk_size=1), [x.expand(300, -1), weight])[2]
    assert relative_error(many, once) < 2**-9


@BOTH_BACKWARDS
def test_any_layout(real_device, reduction):
    (x, weight, bias), target = problem(real_device, 12, classes=48, dtype=torch.float32)
    expected = evaluate(partial(ours, target=target, reduction=reduction), [x, weight, bias])
    bias, target = (tensor.repeat_interleave(2)[::2] for tensor in (bias, target.int()))
    for a, b in zip(layouts(x), layouts(weight), strict=True):
        found = evaluate(partial(ours, target=target, reduction=reduction), [a, b, bias])
        torch.testing.assert_close(found, expected)
    x, target = x.view(3, 4, -1).transpose(0, 1), target.view(3, 4).T
    assert_same(ours(x, weight, target=target, reduction="none").shape, target.shape)
    torch.testing.assert_close(ours(x, weight, target=target), theirs(x, weight, target=target.long()))


def test_strided_targets_and_gradients(device):
    inputs, target = problem(device, 4)
    expected = evaluate(partial(ours, target=target), inputs, [torch.tensor(3.0, device=device)])
    each = partial(ours, target=target.repeat_interleave(2)[::2], reduction="none")
    assert_same(evaluate(each, inputs, [torch.ones((), device=device).expand(4)])[1:], expected[1:])


@pytest.mark.parametrize("tokens, features", [(0, 32), (2, 32), (3, 0)])
@BOTH_BACKWARDS
def test_nothing_to_count_or_to_multiply(device, tokens, features, reduction):
    inputs, target = problem(device, tokens, features, dtype=torch.float32)
    options = {"target": target.fill_(-100) if features else target, "reduction": reduction}
    found, expected = (evaluate(partial(function, **options), inputs) for function in (ours, theirs))
    torch.testing.assert_close(found, expected, equal_nan=True)


@pytest.mark.parametrize("label", [-1, 50, 63, 2**32])
def test_a_target_out_of_range_gives_nan(device, label):
    inputs, target = problem(device, 3)
    target[2] = label
    assert ours(*inputs, target=target, reduction="none").isnan().tolist() == [False, False, True]
    loss, dx, dweight, dbias = evaluate(partial(ours, target=target), inputs)
    assert all(result.isnan().all() for result in (loss, dx[2], dweight, dbias)) and dx[:2].isfinite().all()


@pytest.mark.parametrize("value, place", [(torch.nan, 0), (torch.inf, 0), (torch.nan, 1), (torch.inf, 2)])
def test_nan_and_infinity_reach_the_results(device, value, place):
    inputs, target = problem(device, 3)
    inputs[place].view(-1)[7] = value
    assert not any(result.isfinite().all() for result in evaluate(partial(ours, target=target), inputs))


def test_classes_masked_by_the_bias(device):
    inputs, target = problem(device, 2, classes=2100, dtype=torch.float32)
    inputs[2][:2080], target[0] = -torch.inf, 2090
    assert_loss(inputs, target)


def test_float16_gradients_wait_for_the_scaler(device):
    (x, weight, _), target = problem(device, 4, dtype=torch.float16)
    inputs = [x, weight, torch.full((50,), -17.0).index_fill(0, target.cpu().clamp(min=0), 0.0).to(x)]
    scale, function = [torch.tensor(1024.0, device=device)], partial(ours, target=target, num_items_in_batch=3)
    found, true = (
        evaluate(function, inputs, scale),
        evaluate(partial(theirs, target=target), [t.double() for t in inputs], scale),
    )
    rare = inputs[2] < 0  # their probabilities are below float16's range
    assert relative_error(found[2][rare], true[2][rare]) < 0.02
    assert not evaluate(function, inputs, [scale[0] * 2**20])[2].isfinite().all()


@pytest.mark.parametrize("count", [20, torch.tensor(20), torch.tensor([20])], ids=str)
def test_num_items_in_batch_divides_the_sum(real_device, count):
    inputs, target = problem(real_device)
    found = evaluate(partial(ours, target=target, num_items_in_batch=count), inputs)
    assert_same(found, evaluate(lambda *inputs: ours(*inputs, target=target, reduction="sum") / 20, inputs))


@BOTH_BACKWARDS
def test_backward_twice_writes_nothing_it_was_given(device, reduction):
    inputs, target = problem(device, 3)
    leaves, results = leaves_of(inputs), []
    saved = saved_by(lambda: results.append(ours(*leaves, target=target, reduction=reduction).mul_(2)))
    given = [torch.full_like(results[0], 3.0), target, *leaves, *saved]
    before = [tensor.clone() for tensor in given]
    first = torch.autograd.grad(results, leaves, given[0], retain_graph=True)
    expected = [grad.clone() for grad in first]
    for grad in first:
        grad.zero_()
    assert_same(torch.autograd.grad(results, leaves, given[0]), expected)
    assert_same(given, before)


@pytest.mark.parametrize(
    "reduction, trained, products",
    [("mean", "xw", 3), ("sum", "x", 2), ("sum", "w", 2), ("sum", "b", 1), ("none", "xw", 4)],
)
def test_only_the_products_that_are_needed_are_made(reduction, trained, products, monkeypatch):
    inputs, target = problem("cpu")
    function, made, multiply = partial(ours, target=target, reduction=reduction), [], sweep.multiply
    expected = evaluate(lambda *inputs: function(*inputs).sum(), inputs, [torch.tensor(1.0)])[1:]
    monkeypatch.setattr(sweep, "multiply", lambda *arguments: made.append(multiply(*arguments)))
    leaves = [tensor.requires_grad_(name in trained) for name, tensor in zip("xwb", inputs, strict=True)]
    with FlopCounterMode(display=False) as counter:
        function(*leaves).sum().backward()
    assert len(made) == products and counter.get_total_flops() == products * 2 * 11 * 32 * 50
    assert_same(
        [t.grad for t in leaves], [grad if t.requires_grad else None for t, grad in zip(leaves, expected, strict=True)]
    )
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            function(*leaves)
    assert len(made) == products + 2


def test_autocast(real_device):
    inputs, target = problem(real_device, dtype=torch.float32)
    expected = evaluate(partial(ours, target=target), [tensor.bfloat16() for tensor in inputs])
    with torch.autocast(real_device.type, torch.bfloat16):
        assert_same(evaluate(partial(ours, target=target), inputs), [result.float() for result in expected])


@BOTH_BACKWARDS
def test_the_ops_pass_opcheck_and_give_the_same_bits(real_device, reduction):
    inputs, target = problem(real_device)
    function = partial(ours, target=target, reduction=reduction)
    with Recorder() as recorder:
        found = evaluate(function, inputs)
    assert_same(found, evaluate(function, inputs))
    for (op, arguments), forward in zip(recorder.own_calls, (True, False), strict=True):
        values = [
            v.detach().requires_grad_(forward and v.is_floating_point()) if torch.is_tensor(v) else v for v in arguments
        ]
        torch.library.opcheck(op, values)


@BOTH_BACKWARDS
def test_one_compiled_graph_serves_every_token_count(real_device, reduction):
    counter = CompileCounterWithBackend("inductor" if real_device.type == "cuda" else "aot_eager")
    compiled, counts = torch.compile(ours, backend=counter, fullgraph=True, dynamic=True), []
    for tokens in (5, 7, 23):
        inputs, target = problem(real_device, tokens)
        options = dict(EVERY_OPTION, target=target, reduction=reduction, chunk_size=8)
        if reduction == "mean":
            options["num_items_in_batch"] = 2**tokens
        assert_same(evaluate(partial(compiled, **options), inputs), evaluate(partial(ours, **options), inputs))
        counts.append(counter.frame_count)
    assert counts[0] == counts[-1]


def test_checkpointing_and_a_graph_traced_for_inference():
    inputs, target = problem("cpu", dtype=torch.float32)
    function = partial(ours, target=target, reduction="sum")
    expected = evaluate(function, inputs)
    assert_same(evaluate(partial(checkpoint, function, use_reentrant=False), inputs), expected)
    torch.testing.assert_close(
        evaluate(make_fx(lambda x, w, b: function(x, w, b))(*inputs), inputs),
        expected,
    )


@BOTH_BACKWARDS
def test_cuda_graph_replay(cuda, reduction):
    inputs, target = problem(cuda)
    grads = [torch.ones(target.shape if reduction == "none" else (), device=cuda)]
    step = partial(evaluate, partial(ours, target=target, reduction=reduction, chunk_size=6), inputs, grads)
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()
    inputs[0].normal_()
    target[0] = -100
    graph.replay()
    assert_same(results, step())


@pytest.mark.large
def test_logits_past_2_to_the_31_and_the_memory_they_take(cuda):
    require_memory(12)
    inputs, target = problem(cuda, 8200, 64, 262144)
    target[:-3] = -100
    expected = evaluate(partial(ours, target=target[-3:]), [inputs[0][-3:], inputs[1]])
    for chunk_size, most in ((None, 2**30 + 2**28), (8200, 2**33)):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        loss, dx, dweight = evaluate(partial(ours, target=target, chunk_size=chunk_size), inputs[:2])
        assert torch.cuda.max_memory_allocated() - before < most
        assert all(relative_error(*pair) < 2**-7 for pair in zip((loss, dx[-3:], dweight), expected, strict=True))


@pytest.mark.parametrize(
    "sizes, weight_grad, tokens",
    [
        ((16384, 4096, 32000), True, 8192),
        ((8400, 4096, 32000), True, 4224),
        ((16384, 4096, 128256), True, 4096),
        ((16384, 640, 262144), True, 2048),
        ((16384, 4096, 262144), False, 1024),
    ],
)
def test_chunks_are_few_and_even(sizes, weight_grad, tokens):
    assert choose_sweep(sizes, torch.bfloat16, weight_grad, None, True).tokens == tokens


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"weight": torch.ones(5, 3)}, ValueError, r"x and weight must have shapes .* got \[2, 4\] and \[5, 3\]"),
        ({"weight": torch.ones(5, 4).half()}, TypeError, "weight must have the dtype of x"),
        ({"bias": torch.ones(4)}, ValueError, r"bias must have shape \[5\]"),
        ({"target": torch.ones(2)}, TypeError, "target must be a tensor of integer"),
        ({"target": torch.ones(1, 2).long()}, ValueError, r"target must have shape \[2\]"),
        ({"target": torch.ones(2, device="meta").long()}, ValueError, "target must be on the device of x"),
        ({"reduction": "max"}, ValueError, "reduction must be one of"),
        ({"ignore_index": None}, TypeError, "ignore_index must be an int"),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing must be from 0 to 1; got 1.5"),
        ({"softcap": 0}, ValueError, "softcap must be None, or positive"),
        ({"chunk_size": 0}, ValueError, "chunk_size must be None or at least 1"),
        ({"num_items_in_batch": 2, "reduction": "sum"}, ValueError, "reduction must be 'mean'"),
        ({"num_items_in_batch": torch.ones(2)}, ValueError, "num_items_in_batch must have one element"),
    ],
)
def test_bad_arguments(options, error, message):
    arguments = {"x": torch.ones(2, 4), "weight": torch.ones(5, 4), "target": torch.ones(2).long()}
    with pytest.raises(error, match=message):
        linear_cross_entropy(**arguments | options)
