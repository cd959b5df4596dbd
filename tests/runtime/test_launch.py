import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import gpuopt
from gpuopt.runtime import compat
from tests.ops.cases import CASES
from tests.oracle import assert_linear, assert_same, problem, run

pytest.importorskip("triton")
from gpuopt.runtime import launch as launching
from gpuopt.runtime.launch import Launch

LARGE = (2048, 2304, 2560)  # enough tiles for the kernels that take TMA descriptors


@pytest.fixture
def through_triton(monkeypatch, replanned):
    """The kernels that go through Triton's own launcher."""
    seen = []
    monkeypatch.setattr(launching, "_binders", {})

    def record(self, arguments, launch=Launch._through_triton):
        seen.append(launch(self, arguments))
        return seen[-1]

    monkeypatch.setattr(Launch, "_through_triton", record)
    return seen


def test_a_repeated_shape_is_launched_directly_on_the_current_stream(cuda, recipe, through_triton):
    if not compat.is_known_triton():
        pytest.skip("no direct launcher for this Triton")
    tensors = problem(cuda, *LARGE)
    expected = run(*tensors, recipe)
    through_triton.clear()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**7)  # a kernel on another stream would overtake these clones
        assert_same(run(*(tensor.clone() for tensor in tensors), recipe), expected)
    assert not through_triton


def test_a_new_length_is_launched_directly_too(cuda, recipe, through_triton):
    if not compat.is_known_triton():
        pytest.skip("no direct launcher for this Triton")
    run(*problem(cuda, 4001, *LARGE[1:]), recipe)
    through_triton.clear()
    assert_linear(*problem(cuda, 4003, *LARGE[1:]), recipe)
    assert not through_triton


def test_aligned_and_unaligned_tensors_of_one_shape_in_either_order(cuda):
    for width, starts in ((80, (0, 1, 0)), (112, (1, 0, 1))):
        flat = torch.randn(64 * width + 1, device=cuda)
        for start in starts:
            x = flat[start : start + 64 * width].view(64, width)
            assert_same(gpuopt.quantize(x, "mxfp8").dequantize().cpu(), gpuopt.quantize(x.cpu(), "mxfp8").dequantize())


def test_a_plan_keeps_no_tensor_alive(cuda):
    x, weight, _, _ = problem(cuda, 2176, *LARGE[1:])
    y = gpuopt.mx_linear(x, weight)
    watched = [weakref.ref(tensor.untyped_storage()) for tensor in (x, weight, y)]
    del x, weight, y
    gc.collect()
    assert [reference() for reference in watched] == [None] * 3


def test_new_token_counts_cause_few_compiles(cuda, through_triton):
    layer = gpuopt.MXLinear(2048, 2304, device=cuda, dtype=torch.bfloat16)
    for tokens in range(8000, 72000, 1283):
        layer(torch.randn(tokens, 2048, device=cuda, dtype=torch.bfloat16, requires_grad=True)).sum().backward()
    assert len({kernel.hash for kernel in through_triton}) <= 12


@pytest.mark.parametrize("name", ["rms_norm", "gelu-bias", "swiglu", "softmax", "matmul"])
def test_new_token_counts_cause_few_compiles_of_the_fused_ops(cuda, name, through_triton):
    for tokens in range(8000, 72000, 1283):
        leaves = [torch.ones_like(x, device=cuda).requires_grad_() for x in CASES[name].inputs("meta", (tokens, 256))]
        CASES[name].ours(*leaves).sum().backward()
    assert len({kernel.hash for kernel in through_triton}) <= (24 if name == "matmul" else 4)


def test_a_thread_whose_first_cuda_call_is_ours(cuda):
    a, b = problem(cuda, *LARGE)[:2]
    expected = gpuopt.matmul(a, b.T)
    for rows in (len(a), len(a) - 128):  # a direct launch, then one through Triton
        gpuopt.matmul(a, b.T)  # leaves a block in the allocator's cache
        with ThreadPoolExecutor(1) as thread:
            found = thread.submit(gpuopt.matmul, a[:rows], b.T).result()
        torch.testing.assert_close(found, expected[:rows], rtol=0.02, atol=0.02)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_launches_go_to_the_tensors_device(cuda, recipe):
    tensors = problem(cuda, *LARGE)
    for _ in range(2):
        found = run(*(tensor.to("cuda:1") for tensor in tensors), recipe)
        assert_same([result.to(cuda) for result in found], list(run(*tensors, recipe)))


def test_a_failing_kernel_raises(kernel_device, monkeypatch, through_triton):
    def fail(self, arguments):
        raise RuntimeError("launch failed")

    monkeypatch.setattr(Launch, "_through_triton", fail)
    with pytest.raises(RuntimeError, match="launch failed"):
        gpuopt.mx_linear(*problem(kernel_device, 11, 13, 17)[:2])
