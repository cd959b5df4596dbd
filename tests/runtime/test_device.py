"""What each card gets on each Triton release, and the reason that is given where that is less than it could."""

from types import SimpleNamespace

import pytest
import torch

import gpuopt
from gpuopt import Recipe
from gpuopt.quant.dispatch import describe_paths
from gpuopt.runtime import device

pytest.importorskip("triton")
BY_TORCH, NATIVE = "native (block-scaled tensor cores, by scaled_mm)", "native (block-scaled tensor cores)"
BF16, REFERENCE = "exact (bf16 tensor cores)", "exact (PyTorch reference)"


def card(monkeypatch, capability, release):
    monkeypatch.setattr(device, "triton_release", lambda: release)
    return device.describe_gpu(capability, 100)


@pytest.mark.parametrize(
    ("capability", "release", "kibibytes", "mxfp4", "odd", "reason"),
    [
        (100, (3, 6), 227, BY_TORCH, NATIVE, None),
        (103, (3, 6), 227, BY_TORCH, NATIVE, None),
        (110, (3, 7), 227, NATIVE, NATIVE, None),
        (120, (3, 6), 99, NATIVE, NATIVE, None),
        (121, (3, 7), 99, BF16, BF16, "Triton 3.7 has no block-scaled instruction for sm_121, as 3.8 and later have"),
        (121, (3, 8), 99, NATIVE, NATIVE, None),
    ],
)
def test_blackwell_and_scaled_mm(monkeypatch, capability, release, kibibytes, mxfp4, odd, reason):
    gpu = card(monkeypatch, capability, release)
    assert [describe_paths(gpu, Recipe.named(name)) for name in ("mxfp8", "nvfp4", "mxfp4")] == [BY_TORCH] * 2 + [mxfp4]
    assert describe_paths(gpu, Recipe(), (17, 17)) == odd and gpu.shared_bytes == kibibytes * 1024
    assert [each.startswith(reason) for each in gpu.slowdowns] == [True] * bool(reason)


@pytest.mark.parametrize(("capability", "reason"), [(110, "Triton 3.6 cannot compile for sm_110"), (75, "is sm_75")])
def test_a_card_with_no_kernels_trains_and_is_told_why(monkeypatch, capability, reason):
    monkeypatch.setitem(device._known, torch.device("cpu"), card(monkeypatch, capability, (3, 6)))
    report = gpuopt.convert(layer := torch.nn.Linear(8, 4), include_head=True)
    layer(torch.ones(3, 8)).sum().backward()
    assert layer.weight.grad.eq(3).all() and report.converted == {"": REFERENCE}
    for text in map(str, (report, gpuopt.freeze(layer, "mxfp8", include_head=True))):
        assert reason in text and "nothing is faster" in text


def test_rocm_is_told_that_nothing_is_faster(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(major=9, minor=4))
    assert not device._inspect(torch.device("cuda", 0)).has_kernels
    assert "no kernels for ROCm, so every op runs as its PyTorch reference, and nothing is faster" in str(
        gpuopt.convert(torch.nn.Linear(4, 4))
    )


def test_only_what_has_been_run_is_proven(monkeypatch):
    pairs = [(capability, (3, minor)) for capability in (80, 89, 90, 100, 120, 130) for minor in range(6, 11)]
    assert [pair for pair in pairs if card(monkeypatch, *pair).is_proven] == [(90, (3, 6)), (90, (3, 9))]
