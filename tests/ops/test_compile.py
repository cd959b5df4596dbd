"""The fused ops through the dispatcher: torch.compile, export, opcheck and CUDA graphs."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import gpuopt
from tests.ops.cases import CASES, as_tuple, evaluate, incoming, leaves_of
from tests.oracle import assert_same
from tests.watch import Recorder


def test_the_op_and_the_direct_way_give_the_same_bits(device, case):
    inputs = case.inputs(device)
    with Recorder() as recorder:
        found = evaluate(case.ours, inputs)
    assert len(recorder.own_calls) == 2
    assert_same(found, evaluate(case.ours, inputs))


def test_opcheck_on_both_ops(real_device, case):
    inputs = [tensor.mT.contiguous().mT if tensor.dim() > 1 else tensor for tensor in case.inputs(real_device, (7, 33))]
    with Recorder() as recorder:
        evaluate(case.ours, inputs)
    for (op, arguments), forward in zip(recorder.own_calls, (True, False), strict=True):
        leaves = [
            value.detach().requires_grad_(forward and value.is_floating_point()) if torch.is_tensor(value) else value
            for value in arguments
        ]
        torch.library.opcheck(op, leaves)


def test_one_compiled_graph_serves_every_token_count(real_device, case):
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(lambda *inputs: case.ours(*inputs), backend=counter, fullgraph=True, dynamic=True)
    counts = []
    for tokens in (5, 64, 131):
        inputs = case.inputs(real_device, (3, tokens, 48))
        assert_same(evaluate(compiled, inputs), evaluate(case.ours, inputs))
        counts.append(counter.frame_count)
    assert counts[0] == counts[-1]


def test_compiled_modules_under_autocast(real_device):
    layers = [gpuopt.RMSNorm(40, 1e-6, weight_offset=1), gpuopt.TiledLinear(40, 24, activation="gelu"), gpuopt.GELU()]
    model = torch.nn.Sequential(*layers, gpuopt.Softmax(1)).to(real_device)
    x, results = torch.randn(3, 7, 40, device=real_device), []
    for forward in (model, torch.compile(model, fullgraph=True, backend="aot_eager")):
        with torch.autocast(real_device.type, torch.bfloat16):
            y = forward(x)
        results.append((y, *torch.autograd.grad(y, list(model.parameters()), incoming([y]))))
    assert_same(*results)


@pytest.mark.parametrize("batches", [((2, 1), (3,)), ((), (3,)), ((3,), (1,))])
def test_compiled_batched_matmul(real_device, batches):
    inputs = [torch.randn(*batch, rows, 9, device=real_device) for batch, rows in zip(batches, (5, 7), strict=True)]

    def attend(q, k):
        return gpuopt.matmul(q, k.mT)

    assert_same(
        evaluate(torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager"), inputs),
        evaluate(attend, inputs),
    )


def test_a_graph_exported_for_inference_still_trains(real_device):
    layer = gpuopt.TiledLinear(48, 24, activation="gelu", device=real_device)
    x = torch.randn(5, 48, device=real_device)
    with torch.no_grad():
        exported = torch.export.export(layer, (x,)).module()
    assert_same(evaluate(exported, [x]), evaluate(layer, [x]))


def test_cuda_graph_replay(cuda, case):
    leaves = leaves_of(case.inputs(cuda))
    with torch.no_grad():
        grads = incoming(as_tuple(case.ours(*leaves)))
    evaluate(case.ours, leaves, grads)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = evaluate(case.ours, leaves, grads)
    leaves[0].detach().normal_()
    graph.replay()
    assert_same(results, evaluate(case.ours, leaves, grads))


def test_a_trace_before_dispatch_records_the_op():
    graph = make_fx(lambda x: gpuopt.gelu(x), pre_dispatch=True)(torch.randn(3)).graph
    assert torch.ops.gpuopt.activation.v1 in [node.target for node in graph.nodes]


def test_flops_are_counted_as_pytorchs():
    inputs, counts = CASES["matmul"].inputs("cpu", (3, 5, 48)), []
    for function in CASES["matmul"][:2]:
        with FlopCounterMode(display=False) as counter:
            evaluate(function, inputs)
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0
