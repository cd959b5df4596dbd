"""On a card or a Triton that has never been run, a path is checked before its first use, and steps down if it fails."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import gpuopt
from gpuopt import Recipe
from gpuopt.quant import first_use
from gpuopt.quant.experts import paths
from gpuopt.quant.linear import products
from gpuopt.runtime import compat
from gpuopt.runtime import device as devices
from gpuopt.runtime.device import Device, describe
from gpuopt.runtime.recording import compute
from tests.oracle import assert_linear, assert_results, assert_same, problem, relative_error, run
from tests.quant import experts, vendor
from tests.quant.test_experts import make

launcher = pytest.importorskip("gpuopt.quant.matmul.launcher")
BY_TORCH, NATIVE = "native (block-scaled tensor cores, by scaled_mm)", "native (block-scaled tensor cores)"
BF16, REFERENCE = "exact (bf16 tensor cores)", "exact (PyTorch reference)"


@pytest.fixture
def unproven(blackwell, monkeypatch):
    """Makes the device an unproven card, and returns it with the list of the paths that are checked on it."""
    checked, fault = [], first_use.FirstUse._fault
    monkeypatch.setattr(first_use.FirstUse, "_fault", lambda self, *a: checked.append(a[0]) or fault(self, *a))
    monkeypatch.setattr(compat, "scaled_mm", vendor.scaled_mm)
    monkeypatch.setattr(compat, "scaled_grouped_mm", vendor.scaled_grouped_mm)
    if blackwell.type == "cpu":
        monkeypatch.setattr(products, "SIZES", (36, 48, 16))
        monkeypatch.setattr(paths, "_ENDS", (0, 9))
        monkeypatch.setattr(paths, "_SHAPE", (2, 128, 128))

    def enter(capability, **fields):
        card = Device(capability, 132, scaled_mm=capability >= 100, is_proven=False, **fields)
        monkeypatch.setitem(devices._known, blackwell, card)
        return blackwell, checked

    return enter


def spoil(out):
    out.view(-1, out.shape[-1])[-1] *= 1.05


def break_torch(monkeypatch, name="scaled_mm", raises=False):
    def call(*arguments, out):
        if raises:
            raise RuntimeError("no kernel image\nis available")
        getattr(vendor, name)(*arguments, out=out)
        if out.dtype == torch.float32 or out.dim() == 3:  # only in backward
            spoil(out)

    monkeypatch.setattr(compat, name, call)


def break_kernel(monkeypatch, is_broken, name="_plain"):
    sound = getattr(launcher, name)

    def launch(device, config, schedule, products, *rest):
        sound(device, config, schedule, products, *rest)
        if is_broken(device, products[0].a.encoding):
            compute(torch.Tensor.zero_, products[0].out)

    monkeypatch.setattr(launcher, name, launch)


def assert_steps_down(where, recipe, path, cause):
    with pytest.warns(RuntimeWarning, match=cause) as caught:
        layer = gpuopt.MXLinear(48, 32, device=where, recipe=recipe)
        report = gpuopt.report(layer)
        tensors = problem(where, 20, 48, 32)
        found = run(*tensors, recipe)
    (message,) = [text for each in caught if (text := str(each.message)).startswith("gpuopt: ")]
    assert f"run as {path}, because" in message
    assert report.converted == {"": path} and message.removeprefix("gpuopt: ") in str(report)
    for actual, expected in zip(found, run(*tensors, replace(layer.recipe, path="reference")), strict=True):
        assert relative_error(actual, expected) < 4e-3


@pytest.mark.parametrize(("raises", "cause"), [(True, "no kernel image is available"), (False, "dW has a relative")])
def test_scaled_mm_steps_down_to_our_kernel(unproven, monkeypatch, raises, cause):
    break_torch(monkeypatch, raises=raises)
    assert_steps_down(unproven(120)[0], "mxfp8", NATIVE, cause)


def test_scaled_mm_outlasts_our_kernel_which_steps_down_to_bf16(unproven, monkeypatch):
    where, _ = unproven(100)
    break_kernel(monkeypatch, lambda _, encoding: encoding.swizzled)
    assert_steps_down(where, "mxfp8", BY_TORCH, "Y has a relative error of 1,")
    assert_linear(*problem(where, 9, 21, 7), Recipe())
    assert_steps_down(where, Recipe(path="triton"), BF16, "Y has a relative error of 1,")


@pytest.mark.parametrize("recipe", ["mxfp8", "fp8-block"])
def test_fp8_steps_down_to_bf16(unproven, monkeypatch, recipe):
    break_kernel(monkeypatch, lambda device, _: device.has_fp8)
    assert_steps_down(unproven(89)[0], recipe, BF16, r"\(FP8 tensor cores\) failed")


def test_a_cast_that_cannot_compile_steps_down_to_the_reference(unproven, monkeypatch):
    def launch(*_):
        raise RuntimeError("ptxas fatal")

    monkeypatch.setattr("gpuopt.quant.cast.launcher._launch", launch)
    where, checked = unproven(120)
    assert_steps_down(where, "nvfp4", REFERENCE, "ptxas fatal")
    assert len(checked) == 3


@pytest.mark.gpu
def test_gluon_steps_down_to_plain_triton(unproven, monkeypatch):
    where, checked = unproven(90, gluon=True)
    if where.type != "cuda" or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    break_kernel(monkeypatch, lambda *_: True, "_hopper")
    assert_steps_down(where, "mxfp8", "local (FP8 tensor cores)", "in Gluon failed")
    tensors = problem(where, 4096, 2048, 1024)
    assert_results(run(*tensors, "mxfp8"), *tensors, "mxfp8-local")
    assert [way.gluon for way in checked] == [True, False]


@pytest.mark.gpu
def test_hopper_really_refuses_blackwells_scaled_mm(cuda, monkeypatch):
    if describe(cuda).capability != 90:
        pytest.skip("needs Hopper")
    monkeypatch.setitem(devices._known, cuda, Device(100, 132, scaled_mm=True, is_proven=False))
    assert_steps_down(cuda, "mxfp8", NATIVE, "CUBLAS_STATUS_NOT_SUPPORTED")


def test_scaled_mm_in_groups_steps_down_to_our_grouped_kernel(unproven, monkeypatch):
    break_torch(monkeypatch, "scaled_grouped_mm")
    where, _ = unproven(100)
    x, weights, offsets, _, dy = experts.grouped_problem(where, (9,), 128, 128)
    with pytest.warns(RuntimeWarning, match=r"Experts .* run as local \(FP8 tensor cores\), grouped, because native"):
        found = experts.run_grouped(x, weights, offsets, None, dy, "mxfp8")
    expected = experts.run_grouped(x, weights, offsets, None, dy, Recipe(path="reference"))
    assert all(relative_error(*pair) < 4e-3 for pair in zip(found[:3], expected, strict=False))


def test_our_grouped_kernel_steps_down_to_bf16(unproven, monkeypatch):
    break_kernel(monkeypatch, lambda device, _: device.has_fp8)
    layer, tensors = make(unproven(89)[0], 9, experts=2, recipe="mxfp8")
    with pytest.warns(RuntimeWarning, match=r"run as local \(bf16 tensor cores\), grouped, because local \(FP8"):
        found = experts.step(layer, *tensors)
    layer.recipe = Recipe(folded="local", path="reference")
    assert all(relative_error(found[name], value) < 6e-3 for name, value in experts.step(layer, *tensors).items())


def test_the_heads_backward_steps_down_too(unproven, monkeypatch):
    break_kernel(monkeypatch, lambda device, _: device.has_fp8)
    where, _ = unproven(89)
    x, weight, _, _ = (tensor.requires_grad_() for tensor in problem(where, 9, 32, 16))
    target = torch.arange(9, device=where)
    with pytest.warns(RuntimeWarning, match="run as local .bf16"):
        losses = [gpuopt.linear_cross_entropy(x, weight, target, fp8_backward=each) for each in (True, False)]
    assert relative_error(*(torch.autograd.grad(loss, weight)[0] for loss in losses)) < 0.08


def test_a_sound_path_is_checked_once_and_leaves_no_trace(unproven):
    where, checked = unproven(89)
    x, weight, _, _ = problem(where, 9, 32, 16)
    states = lambda: [torch.get_rng_state(), *[torch.cuda.get_rng_state() for _ in range(x.is_cuda)]]  # noqa: E731
    before = states()
    with (
        warnings.catch_warnings(),
        torch.autocast(where.type, torch.float16),
        FlopCounterMode(display=False) as counter,
    ):
        warnings.filterwarnings("error", "gpuopt: ")
        gpuopt.mx_linear(x, weight)
    gpuopt.mx_linear(x, weight, recipe=Recipe(requantize_weight=True))
    assert len(checked) == 1 and counter.get_total_flops() == 2 * 9 * 32 * 16
    assert_same(states(), before)


def test_a_proven_card_is_not_checked(unproven, monkeypatch):
    where, checked = unproven(90)
    monkeypatch.setitem(devices._known, where, Device(90, 2))
    assert "path=exact (bf16 tensor cores)" in repr(gpuopt.MXLinear(8, 8, device=where, recipe=Recipe(path="bf16")))
    assert not checked


def test_it_runs_while_a_graph_is_traced_and_not_inside_it(unproven, monkeypatch):
    break_kernel(monkeypatch, lambda device, _: device.has_fp8)
    where, checked = unproven(89)
    layer, counts = gpuopt.MXLinear(32, 16, device=where), []
    x, target = problem(where, 9, 32, dtype=torch.float32)[0], torch.arange(9, device=where)

    def loss(x):
        return gpuopt.linear_cross_entropy(layer(x), layer.weight[:, :16], target, fp8_backward=True)

    with pytest.warns(RuntimeWarning):
        found = torch.compile(loss, fullgraph=True, backend=lambda graph, _: counts.append(len(checked)) or graph)(x)
    assert counts == [len(checked)] == [4]
    assert_same(*(torch.autograd.grad(each, layer.weight) for each in (found, loss(x))))


def test_both_faults_are_told(unproven, monkeypatch):
    break_torch(monkeypatch, raises=True)
    break_kernel(monkeypatch, lambda _, encoding: encoding.swizzled)
    assert_steps_down(unproven(120)[0], "mxfp8", BF16, "Y has a relative error of 1,.*; and .* no kernel image")


def test_scaled_mm_is_checked_on_a_proven_card_too(unproven, monkeypatch):
    break_torch(monkeypatch, raises=True)
    where, checked = unproven(90)
    monkeypatch.setitem(devices._known, where, Device(90, 2))
    assert_steps_down(where, Recipe.named("fp8-block", path="scaled_mm"), "exact (FP8 tensor cores)", "no kernel image")
    assert len(checked) == 1


def test_auto_and_the_experts_report_follow_a_step_down(unproven, monkeypatch):
    break_kernel(monkeypatch, lambda *_: True)
    where, _ = unproven(89)
    with pytest.warns(RuntimeWarning):
        layer = torch.nn.Linear(2048, 2048, device=where)
        assert gpuopt.convert(layer, "auto", include_head=True).converted == {"": "high precision"}
        report = gpuopt.report(gpuopt.MXExperts(2, 8, 8, device=where))
    assert report.converted[""].endswith("one expert at a time, which is slow") and "Experts in recipe" in str(report)


def test_threads_get_one_verdict(unproven):
    where, checked = unproven(89)
    with ThreadPoolExecutor(3) as threads:
        found = set(threads.map(lambda _: products.device_for(where, Recipe()), range(3)))
    assert len(found) == len(checked) == 1


def test_a_graph_that_was_cached_for_another_verdict_is_not_used(unproven, monkeypatch):
    """The cache goes by the graph's code."""
    codes = []
    for is_broken in (False, True):
        where, _ = unproven(100)
        for name in ("scaled_mm", "scaled_grouped_mm") * is_broken:
            break_torch(monkeypatch, name, raises=True)
        x, weights, offsets, _, _ = experts.grouped_problem(where, (2,), 16, 16)
        torch.compiler.reset()
        for function, arguments in (
            (gpuopt.mx_linear, (x, weights[0])),
            (gpuopt.mx_grouped_linear, (x, weights, offsets)),
        ):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                torch.compile(function, fullgraph=True, backend=lambda g, _: codes.append(g.code) or g)(*arguments)
    assert len(set(codes)) == 4


@pytest.mark.gpu
def test_it_may_wait_for_the_device_where_nothing_else_may(cuda, monkeypatch):
    monkeypatch.setitem(devices._known, cuda, replace(describe(cuda), is_proven=False))
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert not products.device_for(cuda, Recipe()).slowdowns and torch.cuda.get_sync_debug_mode() == 2
    finally:
        torch.cuda.set_sync_debug_mode(0)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")])
def test_running_out_of_memory_is_no_verdict(unproven, monkeypatch, error):
    def launch(*_):
        raise error

    layer = gpuopt.MXLinear(8, 8, device=unproven(89)[0])
    with monkeypatch.context() as patch, pytest.raises(type(error)):
        patch.setattr("gpuopt.quant.cast.launcher._launch", launch)
        repr(layer)
    assert "path=local (FP8 tensor cores)" in repr(layer)


@pytest.mark.gpu
def test_a_first_use_in_a_capture_takes_the_plainest_kernels(cuda, monkeypatch):
    tensors, graph, card = problem(cuda), torch.cuda.CUDAGraph(), describe(cuda)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        expected = run(*tensors, Recipe(path="bf16"))
        monkeypatch.setitem(devices._known, cuda, replace(card, is_proven=False))
        monkeypatch.delattr(first_use.FirstUse, "_fault")
        with pytest.warns(RuntimeWarning, match="inside a CUDA graph capture"), torch.cuda.graph(graph, stream=stream):
            found = run(*tensors, "mxfp8")
        graph.replay()
        assert_same(found, expected)


@pytest.mark.parametrize("configs", ["FOLDED", "BLOCK_FP8"])
def test_its_sizes_reach_hoppers_own_kernels(configs):
    (M, K, N), card = products.SIZES, Device(90, first_use._SMS, gluon=True)
    for sizes in ((1, M, N, K), (1, N, K, M)):
        assert launcher.choose_matmul(card, [sizes], getattr(launcher, configs), True, True)[0].gluon
