"""The ops that came before the node's, which exported programs hold, as calls of the present ones.

In their lists an empty uint8 tensor stands for None.
"""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import torch

from gpuopt.quant.linear.op import OPTIONS, read_spec, run_backward, run_forward
from gpuopt.quant.linear.spec import Gradients, Spec
from gpuopt.quant.recipe import from_text
from gpuopt.runtime.autograd import placeholders
from gpuopt.runtime.library import define_adapter
from gpuopt.runtime.plan import Tensors

Tensor = torch.Tensor
_SPEC = f"str recipe, ScalarType dtype, {OPTIONS}"


def _present(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    return {name: value for name, value in pairs if value is not None}


def _each(name: str, values: Sequence[Any]) -> list[tuple[str, Any]]:
    return [(f"{index}.{name}", value) for index, value in enumerate(values)]


def _columns(name: str, data: Tensor | None, scale: Tensor | None) -> list[tuple[str, Any]]:
    return [(name, data)] if scale is None else [(f"{name}.columns", data), (f"{name}.columns.scale", scale)]


def _forward(spec: Spec, inputs: Tensors, copied: Sequence[bool], between: Sequence[str]) -> list[Tensor]:
    sources = ["x", *(f"{index}.weight" for index in range(spec.projections))]
    made = run_forward(spec, [name for name, wanted in zip(sources, copied, strict=True) if wanted], inputs)
    results = [made.pop(f"{index}.y") for index in spec.results]
    others = [*between, *(f"{name}.columns{part}" for name in sources for part in ("", ".scale"))]
    return results + placeholders(inputs["x"], [made.get(name) for name in others])


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, *arguments: Any) -> tuple[Tensor, ...]:
    recipe, dtype, copy_x, copy_weight, *seed = arguments  # the dispatcher leaves out a default
    inputs = _present([("x", x), ("0.weight", weight), ("0.bias", bias), *_each("seed", seed)])
    return tuple(_forward(Spec(from_text(recipe), dtype), inputs, (copy_x, copy_weight), ()))


def _linear_backward(dy: Tensor, *arguments: Any) -> list[Tensor]:
    x, weight, (recipe, in_features), dtypes, seed = (arguments[i:j] for i, j in pairwise((0, 2, 4, 6, 9, 10)))
    tensors = _present([("0.dy", dy), *_columns("x", *x), *_columns("0.weight", *weight), *_each("seed", seed)])
    wanted = _present(zip(("x", "0.weight", "0.bias"), dtypes, strict=True))
    gradients = Gradients(((dy.shape[-1], in_features),), tuple(wanted.items()))
    return list(run_backward(Spec(from_text(recipe), dy.dtype), gradients, tensors).values())


def _fused(x: Tensor, norm_weight: Tensor | None, weights: Sequence[Tensor], *arguments: Any) -> list[Tensor]:
    biases, seeds, reused, copied, recipe, dtype, *rest = arguments
    pairs = [("x", x), ("norm.weight", norm_weight), *_each("weight", weights), *_each("seed", seeds)]
    pairs += _each("bias", [bias if bias.is_floating_point() else None for bias in biases])
    for place, part in enumerate(("rows", "rows.scale", "columns", "columns.scale")):
        pairs += _each(f"weight.{part}", reused[place::4])
    return _forward(read_spec(recipe, dtype, len(weights), *rest), _present(pairs), copied, ("rstd", "0.y", "1.y"))


def _fused_backward(dys: Sequence[Any], saved: Sequence[Any], features: Sequence[int], *arguments: Any) -> list[Tensor]:
    dtypes, recipe, dtype, *rest = arguments
    spec = read_spec(recipe, dtype, len(features) // 2, *rest)
    pairs = [*zip([f"{index}.dy" for index in spec.results], dys, strict=True), *_columns("x", *saved[:2])]
    pairs += [*zip(("norm.weight", "rstd", "0.y", "1.y"), saved[2:6], strict=True), *_each("seed", saved[8::3])]
    for index in range(spec.projections):
        pairs += _columns(f"{index}.weight", *saved[6 + 3 * index : 8 + 3 * index])
    names = [
        "x",
        "norm.weight",
        *(f"{index}.{kind}" for kind in ("weight", "bias") for index in range(spec.projections)),
    ]
    wanted = _present(zip(names, [getattr(torch, name[6:], None) for name in dtypes.split()], strict=True))
    gradients = Gradients(tuple(zip(features[::2], features[1::2], strict=True)), tuple(wanted.items()))
    return list(run_backward(spec, gradients, _present(pairs)).values())


define_adapter(
    "mx_linear.v1(Tensor x, Tensor weight, Tensor? bias, str recipe, ScalarType dtype, bool copy_x, bool copy_weight, "
    "Tensor? seed=None) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _linear,
)
define_adapter(
    "mx_linear_backward.v1(Tensor dy, Tensor? x_data, Tensor? x_scale, Tensor? w_data, Tensor? w_scale, str recipe, "
    "SymInt in_features, ScalarType? x_dtype, ScalarType? w_dtype, ScalarType? bias_dtype, Tensor? seed=None)"
    " -> Tensor[]",
    _linear_backward,
)
define_adapter(
    "mx_fused.v1(Tensor x, Tensor? norm_weight, Tensor[] weights, Tensor[] biases, Tensor[] seeds, Tensor[] reused, "
    f"bool[] copied, {_SPEC}) -> Tensor[]",
    _fused,
)
define_adapter(
    f"mx_fused_backward.v1(Tensor?[] dys, Tensor?[] saved, SymInt[] features, str dtypes, {_SPEC}) -> Tensor[]",
    _fused_backward,
)
