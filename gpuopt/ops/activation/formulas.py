"""Each activation and its gradient as device functions, on float32. `reference.py` has the same in PyTorch."""

import triton
import triton.language as tl

from gpuopt.ops.maths import exp, normal_cdf, sigmoid

# The tanh form of GELU is x sigmoid(LINEAR x + CUBIC x^3).
_LINEAR = tl.constexpr(1.5957691216057308)
_CUBIC = tl.constexpr(0.07135481627260025)


@triton.jit
def _logit(x: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    return x * (x * x * _CUBIC + _LINEAR) if KIND == "gelu-tanh" else x


@triton.jit
def _share(x: tl.tensor, KIND: tl.constexpr, PRECISE: tl.constexpr) -> tl.tensor:
    """What a smooth activation multiplies x by."""
    return normal_cdf(x, PRECISE) if KIND == "gelu" else sigmoid(_logit(x, KIND), PRECISE)


@triton.jit
def activate(x: tl.tensor, KIND: tl.constexpr, PRECISE: tl.constexpr) -> tl.tensor:
    # ReLU is a select, because a maximum would drop NaN.
    return tl.where(x < 0.0, 0.0, x) if KIND == "relu" else x * _share(x, KIND, PRECISE)


@triton.jit
def activate_backward(dy: tl.tensor, x: tl.tensor, KIND: tl.constexpr, PRECISE: tl.constexpr) -> tl.tensor:
    """The gradient of x."""
    if KIND == "relu":
        dx = tl.where(x <= 0.0, 0.0, dy)
    else:
        share = _share(x, KIND, PRECISE)
        if KIND == "gelu":
            slope = 0.3989422804014327 * exp(-0.5 * x * x, PRECISE)
        else:
            slope = share * (sigmoid(-_logit(x, KIND), True) if PRECISE else 1.0 - share)
            if KIND == "gelu-tanh":
                slope *= x * x * (3 * _CUBIC) + _LINEAR
        dx = dy * (share + x * slope)
    return dx
