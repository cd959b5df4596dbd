"""`gelu` and `swiglu`: checking the arguments."""

import torch

from gpuopt.ops.activation.op import activate
from gpuopt.ops.activation.reference import ACTIVATIONS
from gpuopt.runtime.checks import check_choice, check_companion, check_dtype, check_float_or_dtensor
from gpuopt.runtime.dtensor import guarded, map_shards
from gpuopt.runtime.library import refuse_transforms

APPROXIMATIONS = {"none": "gelu", "tanh": "gelu-tanh"}


def gelu(input: torch.Tensor, approximate: str = "none", *, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`F.gelu` in one kernel, which saves only its inputs.

    Args:
        approximate: "none" for erf, or "tanh".
        bias: One value for each index of the last dimension, added first, in float32. It may have any float dtype;
            the result has the input's.
    """
    refuse_transforms("gelu")
    spread = check_float_or_dtensor("input", input)
    check_choice("approximate", approximate, APPROXIMATIONS)
    if bias is not None:
        if input.dim() == 0:
            raise ValueError("input must have a dimension for the bias to run along; got a scalar")
        check_companion("bias", bias, "input", input, input.shape[-1:])
    if spread:
        return _on_shards(input, None, bias, APPROXIMATIONS[approximate])
    return activate(input, None, bias, APPROXIMATIONS[approximate])[0]


def swiglu(gate: torch.Tensor, up: torch.Tensor, *, activation: str = "silu") -> torch.Tensor:
    """`F.silu(gate) * up` in one kernel, which saves only its inputs. They must have the same shape and dtype.

    Args:
        activation: What is applied to the gate: "silu", "gelu", "gelu-tanh" or "relu".
    """
    refuse_transforms("swiglu")
    spread = check_float_or_dtensor("gate", gate)
    check_companion("up", up, "gate", gate, gate.shape)
    check_dtype("up", up, "gate", gate)
    check_choice("activation", activation, ACTIVATIONS)
    if spread:
        return _on_shards(gate, up, None, activation)
    return activate(gate, up, None, activation)[0]


def _on_shards(x: torch.Tensor, up: torch.Tensor | None, bias: torch.Tensor | None, kind: str) -> torch.Tensor:
    return guarded(map_shards(activate, (x, up, bias), (kind,))[0], x, up, bias)
