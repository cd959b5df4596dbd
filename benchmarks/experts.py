"""A layer of transformers' experts, forward + backward, beside its compiled bf16 `grouped_mm` and Liger-Kernel's."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

import gpuopt
from benchmarks.measure import Row, Work, checked_error, label, peak_bytes, random_matrix, wall_seconds
from benchmarks.model import BASELINE, HAS_TRANSFORMERS
from benchmarks.rows import HAS_LIGER

Tensor = torch.Tensor


class Shape(NamedTuple):
    features: int
    hidden: int
    experts: int
    top_k: int


QWEN3, MIXTRAL = Shape(2048, 768, 128, 8), Shape(4096, 14336, 8, 2)
SWEPT = (Shape(1024, 512, 64, 8), QWEN3, Shape(4096, 1408, 64, 8), MIXTRAL)


def _layer(shape: Shape) -> torch.nn.Module:
    from transformers import AutoConfig
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

    sizes = dict(hidden_size=shape.features, moe_intermediate_size=shape.hidden, num_experts=shape.experts)
    config: Any = AutoConfig.for_model("qwen3_moe", **sizes, experts_implementation="grouped_mm")
    with torch.device("cuda"):
        layer = Qwen3MoeExperts(config).bfloat16()
    for weight in layer.parameters():
        torch.nn.init.normal_(weight, std=0.02)
    return layer


def route(tokens: int, shape: Shape, skew: float) -> tuple[Tensor, Tensor]:
    """Random choices. Shares fall as a power of an expert's rank, so that the busiest has `skew` times the mean."""
    noise, ranks = torch.randn(tokens, shape.experts, device="cuda"), torch.randperm(shape.experts, device="cuda") + 1
    for power in range(400):
        weights, choices = (noise - power / 100 * ranks.log()).topk(shape.top_k)
        if choices.flatten().bincount().max() * shape.experts >= skew * choices.numel():
            break
    return choices, weights.softmax(1).bfloat16()


def _liger(layer: torch.nn.Module, x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
    from liger_kernel.ops import LigerFusedMoEFunction

    return LigerFusedMoEFunction.apply(x, layer.gate_up_proj, layer.down_proj, choices.int(), weights)


def steps(shape: Shape, tokens: int, skew: float = 1.0, liger: bool = False) -> dict[str, Work]:
    """Each contender's forward + backward, checked against the first's."""
    torch.compiler.reset()
    base, x, dy = _layer(shape), random_matrix(tokens, shape.features), random_matrix(tokens, shape.features)
    ours, (choices, weights) = (
        copy.deepcopy(base, {id(each): each for each in base.parameters()}),
        route(tokens, shape, skew),
    )
    gpuopt.convert(ours)
    leaves = [x.requires_grad_(), weights.requires_grad_(), *base.parameters()]

    def step(layer: Callable[..., Tensor]) -> list[Tensor]:
        y = layer(x, choices, weights)
        return [y.detach(), *torch.autograd.grad(y, leaves, dy)]

    layers: dict[str, Any] = {
        BASELINE: torch.compile(base, dynamic=False),
        **({"Liger": partial(_liger, base)} if liger else {}),
        "gpuopt": ours,
    }
    works: dict[str, Work] = {name: partial(step, layer) for name, layer in layers.items()}
    expected = works[BASELINE]()
    for name, work in works.items():
        for found, true in zip(work(), expected, strict=True):
            checked_error(name, found[-4096:, -256:], true[-4096:, -256:], 0.1)
    return works


def experts() -> Iterator[Row]:
    """16384 tokens, in wall-clock time. A shape is features x hidden features x experts x choices.

    Liger-Kernel autotunes for minutes, so it runs on the first shape alone.
    """
    for shape, skew in ((QWEN3, 1), (QWEN3, 8), (MIXTRAL, 1)) if HAS_TRANSFORMERS else ():
        works = steps(shape, 16384, skew, HAS_LIGER and shape == QWEN3)
        seconds = wall_seconds(works)
        for name, found in seconds.items():
            speed = {"ms": round(found * 1e3, 2), f"x {BASELINE}": round(seconds[BASELINE] / found, 2)}
            peak = {"peak GiB": round(peak_bytes(works[name]) / 2**30, 2)}
            yield {"shape": label(shape), "busiest / mean": skew, "contender": name, **speed, **peak}


def experts_break_even() -> Iterator[Row]:
    """Speed against compiled bf16, by the mean number of tokens that an expert gets."""
    for shape in SWEPT if HAS_TRANSFORMERS else ():
        row: Row = {"shape": label(shape)}
        for each in (256, 384, 512, 2048):
            seconds = wall_seconds(steps(shape, each * shape.experts // shape.top_k), 0.05)
            row[str(each)] = round(seconds[BASELINE] / seconds["gpuopt"], 2)
        yield row
