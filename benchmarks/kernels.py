"""The casts and the matmuls on their own, in kernel time."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

import gpuopt
from benchmarks.measure import Row, Work, checked_error, kernel_seconds, label, random_matrix
from gpuopt.quant.cast import cast, draw_seed, reference
from gpuopt.quant.dispatch import choose_encodings
from gpuopt.quant.formats import FORMATS
from gpuopt.quant.matmul import multiply_copies
from gpuopt.quant.operand import Encoding, Operand
from gpuopt.quant.recipe import RECIPES
from gpuopt.runtime.device import Device, describe

MXFP8 = FORMATS["mxfp8"]
LOCAL, FOLDED, DECODED = Encoding(MXFP8, local=True), Encoding(MXFP8, folded=True), Encoding(MXFP8, decoded=True)
MATMUL_SHAPES = [(16384, 4096, 4096), (4096, 4096, 16384), (16384, 14336, 4096)]
_multiply = partial(multiply_copies, dtype=torch.bfloat16)


def _casts() -> dict[str, tuple[float, Encoding, Encoding]]:
    """Each cast's bytes for an element, and its two encodings. Those of X and dY are the recipe's own."""
    found = {"mxfp8, local": (4.0, LOCAL, LOCAL), "mxfp8, folded": (6.0, FOLDED, FOLDED)}
    for name, format in FORMATS.items():
        size, encoding = 4.0, Encoding(format, format.scale.roundings[0], for_matmul=False)
        if not format.is_mxfp8:
            scale_bytes = format.scale.dtype.itemsize / format.block / encoding.scale_step
            size = 2 + 2 * format.has_tensor_scale + 2 * (1 / format.element.per_byte + scale_bytes)
        found[name] = (size, encoding, encoding)
    for name in ("mxfp4", "nvfp4"):
        size, copies = found[name][0], choose_encodings(Device(), RECIPES[name])
        for tensor, pair in (("X", (copies.x_rows, copies.x_columns)), ("dY", (copies.dy_rows, copies.dy_columns))):
            rows, columns = (stages.cast for stages in pair)
            assert rows is not None and columns is not None
            found[f"{name}, {tensor}"] = (size, rows, columns)
    return found


def casts() -> Iterator[Row]:
    """Both copies of a bf16 matrix, against a device copy of it."""
    cases = _casts()
    for shape in [(16384, 4096), (16384, 14336), (14336, 4096)]:
        x = random_matrix(*shape)
        device, seed = describe(x.device), draw_seed(x.device)
        works: dict[str, Work] = {"device copy": partial(torch.empty_like(x).copy_, x)}
        for name, (_, rows, columns) in cases.items():
            works[name] = partial(cast, device, x, rows, columns, None, seed)
            for found, expected in zip(works[name]()[:2], cast(Device(), x, rows, columns, None, seed), strict=False):
                assert isinstance(expected, Operand)
                torch.testing.assert_close(found[:2], expected[:2], rtol=0, atol=0)
        works |= {format: partial(gpuopt.quantize_both, x, format) for format in FORMATS}
        seconds = kernel_seconds(works, milliseconds=15)
        rates = {name: cases.get(name, (4,))[0] * x.numel() / time for name, time in seconds.items()}
        for name, rate in rates.items():
            share = round(100 * rate / rates["device copy"], 1)
            yield {"shape": label(shape), "cast": name, "GB/s": round(rate / 1e9), "% of copy": share}


def _rows(x: torch.Tensor, encoding: Encoding) -> Operand:
    copy = cast(describe(x.device), x, encoding, None)[0]
    assert copy is not None
    return copy


def _folded_products(x: torch.Tensor, y: torch.Tensor) -> tuple[dict[str, Work], torch.Tensor]:
    """Ways to multiply the folded copies of x and y, and the first rows of their product in float64."""
    device, a, b = describe(x.device), _rows(x, FOLDED), _rows(y, FOLDED)
    assert a.scale is not None and b.scale is not None
    codes = (a.data.view(torch.float8_e4m3fn), b.data.view(torch.float8_e4m3fn).T)
    vendor = partial(torch._scaled_mm, *codes, a.scale[:, None], b.scale[None], out_dtype=torch.bfloat16)
    works: dict[str, Work] = {
        "folded": partial(_multiply, device, a, b),
        "folded, plain Triton": partial(_multiply, replace(device, gluon=False), a, b),
        "_scaled_mm rowwise": partial(vendor, use_fast_accum=False),
        "_scaled_mm rowwise, fast accum": partial(vendor, use_fast_accum=True),
    }
    return works, (codes[0][:256].double() @ codes[1].double()) * a.scale[:256, None] * b.scale


def swizzled_casts() -> Iterator[Row]:
    """Both copies at 16384x4096 with the scales that `scaled_mm` reads, against the same with plain ones."""
    x = random_matrix(16384, 4096)
    device, seed = describe(x.device), draw_seed(x.device)
    for name, tensor in [("mxfp8", "x"), *itertools.product(("mxfp4", "nvfp4"), ("x", "w", "dy"))]:
        copies = choose_encodings(Device(100), RECIPES[name])
        pair = [getattr(copies, f"{tensor}_{axis}").cast for axis in ("rows", "columns")]
        layouts = {"plain": [replace(each, swizzled=False) for each in pair], "swizzled": pair}
        seconds = kernel_seconds(
            {key: partial(cast, device, x, a, b, None, seed) for key, (a, b) in layouts.items()}, 30
        )
        times = {f"{key} us": round(found * 1e6, 1) for key, found in seconds.items()}
        yield {"cast": f"{name}, {tensor}", **times, "ratio": round(seconds["swizzled"] / seconds["plain"], 3)}


def matmuls() -> Iterator[Row]:
    """M x N x K with a bf16 result."""
    for M, N, K in MATMUL_SHAPES:
        x, y = random_matrix(M, K), random_matrix(N, K)
        device, a, b = describe(x.device), _rows(x, DECODED), _rows(y, DECODED)
        works, true = _folded_products(x, y) if device.has_fp8 else ({}, a.data[:256].double() @ b.data.double().T)
        if device.has_fp8:
            works["local"] = partial(_multiply, device, _rows(x, LOCAL), _rows(y, FOLDED))
        works["exact"] = partial(_multiply, device, a, b)
        works["exact, plain Triton"] = partial(_multiply, replace(device, gluon=False), a, b)
        works["cuBLAS bf16, exact's operands"] = partial(torch.mm, a.data, b.data.T)
        errors = {name: checked_error(name, work()[:256], true, 1e-2) for name, work in works.items()}
        for name, seconds in kernel_seconds(works).items():
            rate = round(2 * M * N * K / seconds / 1e12)
            yield {"shape": label((M, N, K)), "kernel": name, "TFLOP/s": rate, "error": float(f"{errors[name]:.1e}")}


def block_matmuls() -> Iterator[Row]:
    """Block FP8, M x N x K with a bf16 result: 1x128 by each format of the second operand."""
    for (M, N, K), format in itertools.product(MATMUL_SHAPES, ("fp8-128x128", "fp8-1x128")):
        x, y = random_matrix(M, K), random_matrix(N, K)
        device, a, b = describe(x.device), _rows(x, Encoding(FORMATS["fp8-1x128"])), _rows(y, Encoding(FORMATS[format]))
        true = reference.values_of(a)[:256].double() @ reference.values_of(b).double().T
        cards = {"gpuopt": device, "plain Triton": replace(device, gluon=False)}
        works = {name: partial(_multiply, card, a, b) for name, card in cards.items()}
        for name, work in works.items():
            checked_error(name, work()[:256], true, 4e-3)
        rates = {name: round(2 * M * N * K / seconds / 1e12) for name, seconds in kernel_seconds(works).items()}
        yield {"shape": label((M, N, K)), "format": format, **rates}


def accumulation() -> Iterator[Row]:
    """Error of FP8 products against float64, on operands drawn from N(mean, 1). Rounding to bf16 makes 2e-3 of it."""
    if not describe(torch.device("cuda", torch.cuda.current_device())).has_fp8:
        return
    for K in (4096, 16384, 65536):
        for mean in (0, 1, 3):
            works, true = _folded_products(random_matrix(2048, K) + mean, random_matrix(2048, K) + mean)
            limits = {name: 4e-3 if name.startswith("folded") else 1.0 for name in works}
            errors = {name: checked_error(name, work()[:256], true, limits[name]) for name, work in works.items()}
            yield {"K": K, "mean": mean, **{name: float(f"{error:.1e}") for name, error in errors.items()}}
