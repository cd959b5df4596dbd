"""`python -m gpuopt check`."""

import runpy
import sys

import pytest

from gpuopt.check.cases import GPU_SIZES
from gpuopt.quant.linear import passes
from gpuopt.quant.recipe import RECIPES
from gpuopt.runtime.device import Device, describe


def command(monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", ["gpuopt", *arguments])
    with pytest.raises(SystemExit) as exit:
        runpy.run_module("gpuopt", run_name="__main__")
    return exit.value.code, "".join(capsys.readouterr())


def test_passes_and_names_each_recipes_path(device, monkeypatch, capsys):
    code, output = command(monkeypatch, capsys, "check", "--device", str(device))
    assert code == 0 and f"All {46 if describe(device).gluon else 44} checks passed" in output, output
    assert all(f"\n{name}: " in output for name in RECIPES) and "torch 2." in output


def test_a_wrong_row_and_a_kernel_that_raises_each_fail_it(monkeypatch, capsys):
    def spoiled(device, products, matmul=passes.matmul):
        for product in products:
            if product.a.encoding.format.name == "nvfp4":
                raise RuntimeError("no such instruction")
            matmul(device, [product])
            if product.a.encoding.format.block == 128 and product.out.itemsize == 2:  # the reference's are float32
                product.out[-1] *= 1.03

    monkeypatch.setattr(passes, "matmul", spoiled)
    code, output = command(monkeypatch, capsys, "check", "--device", "cpu")
    assert code == 1 and "3 of 44 checks FAILED" in output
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
    launcher, (M, K, N) = pytest.importorskip("gpuopt.quant.matmul.launcher"), GPU_SIZES
    configs = launcher.FOLDED if folded else launcher.BLOCK_FP8
    for sizes in ((1, M, N, K), (1, N, K, M)):
        assert launcher.choose_matmul(Device(90, sms, gluon=True), [sizes], configs, True, True)[0].gluon
