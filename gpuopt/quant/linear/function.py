"""`mx_linear` and fused layers: checking the arguments and settling the output dtype."""

from collections.abc import Sequence

import torch

from gpuopt.ops.norm.reference import Form
from gpuopt.quant.linear import released  # noqa: F401
from gpuopt.quant.linear.node import NO_RESIDUAL, Projection, Residual, project
from gpuopt.quant.linear.parallel import parallel_linear
from gpuopt.quant.linear.spec import Scaling, Spec
from gpuopt.quant.recipe import Recipe, get_recipe, quantizes_all
from gpuopt.quant.weight import check_frozen
from gpuopt.runtime.autocast import autocast_dtype
from gpuopt.runtime.checks import check_companion, check_dtype, check_float_or_dtensor, is_dtensor, is_local_float
from gpuopt.runtime.library import refuse_transforms


def mx_linear(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None, *, recipe: str | Recipe = "mxfp8"
) -> torch.Tensor:
    """`F.linear` with the operands of its forward and backward products quantized as `recipe` says.

    The tensors are all local, or all DTensors on one mesh.

    Args:
        x: Input, [..., in_features].
        weight: [out_features, in_features], in high precision. It is quantized afresh on every call.
        bias: [out_features], added in float32.
        recipe: "mxfp8" or "mxfp4", either with "-exact" or "-folded"; "mxfp8-local"; "nvfp4"; "fp8-block"; or a
            `Recipe`.
    """
    return checked_linear(x, Projection(weight, bias, get_recipe(recipe)))


def checked_linear(x: torch.Tensor, layer: Projection) -> torch.Tensor:
    refuse_transforms("mx_linear")
    if not is_dtensor(x):
        return project(_linear_spec, x, [layer])[0]
    _linear_spec(x, [layer])
    return parallel_linear(checked_linear, x, layer)


def _linear_spec(x: torch.Tensor, layers: Sequence[Projection], *_: object) -> Spec:
    (weight, bias, recipe), quantized = layers[0][:3], layers[0].quantized
    if quantized is not None and quantized.format is not None:
        check_frozen(x, list(quantized.parts.values()), bias, quantized.shape)
        return Spec(recipe, autocast_dtype(x) or x.dtype, formats=(quantized.format,))
    check_float_or_dtensor("x", x)
    return Spec(recipe, check_linear(x, weight, bias))  # type: ignore[arg-type]


def check_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.dtype:
    """Require a weight and a bias that fit x. Returns the dtype of the output."""
    autocast = autocast_dtype(x)
    _check_parameter("weight", weight, x, autocast)
    if weight.dim() != 2:
        raise ValueError(f"weight must have shape [out_features, in_features]; got {list(weight.shape)}")
    out_features, in_features = weight.shape
    if x.dim() == 0 or x.shape[-1] != in_features:
        raise ValueError(f"x must have shape [..., {in_features}] to match the weight; got {list(x.shape)}")
    if bias is not None:
        _check_parameter("bias", bias, x, autocast)
        if bias.shape != (out_features,):
            raise ValueError(f"bias must have shape [{out_features}] to match the weight; got {list(bias.shape)}")
    # Under autocast the operands are quantized as they are: rounding them to 16 bits first would only lose.
    return autocast or x.dtype


def _check_parameter(argument: str, value: torch.Tensor, x: torch.Tensor, autocast: torch.dtype | None) -> None:
    check_companion(argument, value, "x", x)
    if autocast is None:
        check_dtype(argument, value, "x", x, ", outside autocast")


def _reads(layer: Projection, device: torch.device, features: int, dtype: torch.dtype | None) -> bool:
    """Whether `mx_linear` would take an input of this width on this device, and of `dtype` if that is given."""
    weight, bias, adapter = layer.weight, layer.bias, layer.adapter
    if weight is None:  # a frozen layer takes any dtype
        if layer.quantized is None or any([part.device != device for part in layer.quantized.parts.values()]):
            return False
    elif any([dtype not in (None, tensor.dtype) for tensor in (weight, bias) if tensor is not None]):
        return False
    for tensor in (weight, bias, *(adapter[:2] if adapter is not None else ())):
        if tensor is not None and not (is_local_float(tensor) and tensor.device == device):
            return False
    shape = tuple(layer.shape)
    if len(shape) != 2 or shape[1] != features or (bias is not None and bias.shape != shape[:1]):
        return False
    return adapter is None or (adapter.a.shape[1:] == shape[1:] and adapter.b.shape == (shape[0], adapter.a.shape[0]))


def _scalings(layers: Sequence[Projection]) -> tuple[Scaling | None, ...]:
    scalings = tuple([None if layer.adapter is None else layer.adapter.scaling for layer in layers])
    return scalings if any([scaling is not None for scaling in scalings]) else ()


def _formats(layers: Sequence[Projection]) -> tuple[str | None, ...]:
    formats = tuple([None if layer.quantized is None else layer.quantized.format for layer in layers])
    return formats if any([format is not None for format in formats]) else ()


def try_fused(
    x: torch.Tensor,
    layers: Sequence[Projection],
    activation: str | None = None,
    form: Form | None = None,
    residual: Residual = NO_RESIDUAL,
) -> Sequence[torch.Tensor] | None:
    """The outputs that `Spec` describes, or None if the layers do not fit together or do not fit x.

    Called one by one they then run, or say what is wrong.
    """
    refuse_transforms("MXLinear")
    return project(_fused_spec, x, layers, activation, form, residual)


def _fused_spec(
    x: torch.Tensor, layers: Sequence[Projection], activation: str | None, form: Form | None, residual: Residual
) -> Spec | None:
    recipe = layers[0].recipe
    if not (quantizes_all(recipe) and is_local_float(x) and x.dim() > 0) or torch.jit.is_tracing():
        return None
    (weight, norm, bias), (use, addend), device = form or (None, None, None), residual, x.device
    for tensor, shape in ((weight, x.shape[-1:]), (bias, x.shape[-1:]), (addend, x.shape)):
        if tensor is not None and not (is_local_float(tensor) and tensor.device == device and tensor.shape == shape):
            return None
    autocast, dtype = autocast_dtype(x), x.dtype if norm is None else norm.dtype
    options = norm, activation, use, addend is not None, _formats(layers), _scalings(layers)
    spec = Spec(recipe, autocast or dtype, len(layers), *options)
    if addend is not None and torch.promote_types(x.dtype, addend.dtype) != x.dtype:
        return None
    if use == "added" and (spec.dtype, layers[-1].shape[0]) != (x.dtype, x.shape[-1]):
        return None
    readers = len(spec.readers)
    for index, layer in enumerate(layers):
        features = x.shape[-1] if index < readers else layers[0].shape[0]
        if not _reads(layer, device, features, None if autocast else dtype):
            return None
        if layer.recipe is not recipe and layer.recipe != recipe:
            return None
    return spec if activation is None or layers[0].shape[0] == layers[readers - 1].shape[0] else None
