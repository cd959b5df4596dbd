"""`gpuopt.matmul` beside cuBLAS, in kernel time."""

import statistics
from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F

import gpuopt
from benchmarks.measure import Row, Work, checked_error, kernel_seconds, label, random_matrix

# Tokens x in x out, from layers of GPT-2, BERT-large, TinyLlama, Llama 3 8B and 70B, and Llama 2's output head.
LAYERS = [
    (16384, 768, 2304),
    (16384, 768, 3072),
    (16384, 3072, 768),
    (16384, 1024, 4096),
    (8192, 2048, 5632),
    (8192, 4096, 1024),
    (8192, 4096, 4096),
    (8192, 4096, 6144),
    (8192, 4096, 14336),
    (8192, 14336, 4096),
    (4096, 8192, 8192),
    (4096, 4096, 32000),
]


def _rates(a: torch.Tensor, b: torch.Tensor) -> tuple[float, float]:
    """TFLOP/s of ours and of cuBLAS."""
    works = {"gpuopt": partial(gpuopt.matmul, a, b), "cuBLAS": partial(torch.matmul, a, b)}
    true = a[..., -256:, :].double() @ b.double()
    for name, work in works.items():
        checked_error(name, work()[..., -256:, :], true, 1e-2)
    ours, theirs = (2 * a.numel() * b.shape[-1] / time / 1e12 for time in kernel_seconds(works, 45).values())
    return ours, theirs


def _cell(ours: float, theirs: float) -> str:
    return f"{ours:.0f} / {theirs:.0f} = {ours / theirs:.2f}"


def _products(tokens: int, inner: int, outer: int, dtype: torch.dtype) -> dict[str, tuple[float, float]]:
    x, weight, dy = (random_matrix(*shape).to(dtype) for shape in ((tokens, inner), (outer, inner), (tokens, outer)))
    return {"Y = X W^T": _rates(x, weight.T), "dX = dY W": _rates(dy, weight), "dW = dY^T X": _rates(dy.T, x)}


def tiled() -> Iterator[Row]:
    """The three products of a bf16 Linear, tokens x in x out: TFLOP/s of gpuopt / of cuBLAS = their ratio."""
    results = [_products(*shape, torch.bfloat16) for shape in LAYERS]
    for shape, rates in zip(LAYERS, results, strict=True):
        yield {"shape": label(shape), **{product: _cell(*pair) for product, pair in rates.items()}}
    ratios = {product: [rates[product][0] / rates[product][1] for rates in results] for product in results[0]}
    for name, summary in (("geometric mean", statistics.geometric_mean), ("lowest", min)):
        yield {"shape": name, **{product: f"{summary(found):.3f}" for product, found in ratios.items()}}


def tiled_edges() -> Iterator[Row]:
    """Awkward bf16 products, M x N x K: TFLOP/s of gpuopt / of cuBLAS = their ratio."""
    for name, batch, (M, N, K) in [
        ("one full wave of 132 tiles", (), (4224, 1024, 8192)),
        ("a row more", (), (4225, 1024, 8192)),
        ("small output, long K", (), (256, 256, 65536)),
        ("small", (), (1024, 1024, 1024)),
        ("few rows", (), (16, 4096, 4096)),
        ("a batch of 64", (64,), (1024, 1024, 128)),
        ("unaligned rows", (), (4096, 4097, 4099)),
    ]:
        a, b = (torch.randn(*batch, rows, K, device="cuda", dtype=torch.bfloat16) for rows in (M, N))
        yield {"case": name, "shape": label((M, N, K)), "TFLOP/s": _cell(*_rates(a, b.mT))}


def tiled_float32() -> Iterator[Row]:
    """The three products at 4096x4096x4096 in float32: TFLOP/s of gpuopt / of cuBLAS = their ratio."""
    for name, precision in (("TF32", "high"), ("float32", "highest")):  # which leaves PyTorch's default
        torch.set_float32_matmul_precision(precision)
        rates = _products(4096, 4096, 4096, torch.float32)
        yield {"precision": name, **{product: _cell(*pair) for product, pair in rates.items()}}


def epilogue() -> Iterator[Row]:
    """Matmul + bias + GELU at 16384x1024x4096, tokens x in x out. With autograd, the GELU's input is written too."""
    x, weight, bias = random_matrix(16384, 1024), random_matrix(4096, 1024) / 32, random_matrix(1, 4096)[0]

    def eager(x: torch.Tensor) -> torch.Tensor:
        return F.gelu(F.linear(x, weight, bias))

    true = F.gelu(F.linear(x.float(), weight.float(), bias.float()))
    for training in (False, True):
        torch.compiler.reset()
        x.requires_grad_(training)
        works: dict[str, Work] = {
            "gpuopt": partial(gpuopt.matmul, x, weight.T, bias, activation="gelu"),
            "eager": partial(eager, x),
            "torch.compile": partial(torch.compile(eager, dynamic=False), x),
        }
        for name, work in works.items():
            checked_error(name, work().detach(), true, 1e-2)
        seconds = kernel_seconds(works)
        for name, found in seconds.items():
            figures = {"us": round(found * 1e6), "x eager": round(seconds["eager"] / found, 2)}
            yield {"autograd": "on" if training else "off", "op": name, **figures}
