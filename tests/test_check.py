"""`python -m gpuopt check`."""

import runpy
import sys

import pytest
import torch

from gpuopt.check import GPU_SIZES
from gpuopt.quant.linear import products
from gpuopt.quant.recipe import RECIPES
from gpuopt.runtime.device import Device


def command(monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", ["gpuopt", *arguments])
    with pytest.raises(SystemExit) as exit:
        runpy.run_module("gpuopt", run_name="__main__")
    return exit.value.code, "".join(capsys.readouterr())


def test_passes_and_names_each_recipes_path(device, monkeypatch, capsys):
    code, output = command(monkeypatch, capsys, "check", "--device", str(device))
    assert code == 0 and "All 37 checks passed" in output, output
    assert all(f"\n{name}: " in output for name in RECIPES) and "torch 2." in output


def test_a_wrong_row_and_a_kernel_that_raises_each_fail_it(monkeypatch, capsys):
    def spoiled(device, a, b, shape, dtype, *bias, matmul=products.matmul):
        if a.encoding.format.name == "nvfp4":
            raise RuntimeError("no such instruction")
        out = matmul(device, a, b, shape, dtype, *bias)
        if a.encoding.format.block == 128 and dtype.itemsize == 2:  # the reference's results are float32
            out[-1] *= 1.03
        return out

    monkeypatch.setattr(products, "matmul", spoiled)
    code, output = command(monkeypatch, capsys, "check", "--device", "cpu")
    assert code == 1 and "3 of 37 checks FAILED" in output
    assert "RuntimeError: no such instruction" in output and "Y has a relative error of 0.03" in output


@pytest.mark.parametrize(
    "arguments", [(), ("check", "--device", "cuda:99"), ("check", "--device", "gpu"), ("check", "--device", "meta")]
)
def test_bad_arguments(monkeypatch, capsys, arguments):
    code, output = command(monkeypatch, capsys, *arguments)
    assert code == 2 and "error:" in output


@pytest.mark.parametrize("sms", [114, 132])
@pytest.mark.parametrize("folded", [False, True])
def test_its_sizes_reach_hoppers_own_kernels(sms, folded):
    choose = pytest.importorskip("gpuopt.quant.matmul.launcher").choose_matmul
    (M, K, N), card = GPU_SIZES, Device(90, sms, gluon=True)
    assert all(choose(card, *sizes, torch.bfloat16, folded).gluon for sizes in ((M, N, K), (N, K, M)))
