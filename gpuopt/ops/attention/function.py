"""`attention`: checking the arguments, and bringing them to the shapes and the dtype that the op takes."""

import math

import torch
import torch.nn.functional as F

from gpuopt.ops.attention.op import attend
from gpuopt.runtime.autocast import in_one_dtype
from gpuopt.runtime.checks import NUMBERS, broadcasts, check_companion, check_flag, check_float_tensor
from gpuopt.runtime.library import refuse_transforms

Tensor = torch.Tensor
_pytorchs = F.scaled_dot_product_attention  # bound now, since a user may put ours in its place
_WIDEST = 256
_LEAST_SCALE = 2.0**-64  # the op divides by it


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`F.scaled_dot_product_attention`, in memory that is linear in length, and with gradients that repeat bit for bit.

    Besides its inputs it saves the output and one float32 for each row. A call with a mask, with dropout, or with a
    head size over 256 is passed on to PyTorch's.
    """
    dropout = _number("dropout_p", dropout_p)
    if not 0 <= dropout <= 1:
        raise ValueError(f"dropout_p must be from 0 to 1; got {dropout_p!r}")
    if attn_mask is not None or dropout > 0 or _lacks_a_kernel(key) or _lacks_a_kernel(value):
        return _pytorchs(query, key, value, attn_mask, dropout, is_causal, scale=scale, enable_gqa=enable_gqa)

    check_float_tensor("query", query)
    check_companion("key", key, "query", query)
    check_companion("value", value, "query", query)
    check_flag("is_causal", is_causal)
    check_flag("enable_gqa", enable_gqa)
    scale = None if scale is None else _number("scale", scale)
    leading = _leading_shape(query, key, value, enable_gqa)
    refuse_transforms("attention")
    query, key, value = in_one_dtype(query, key, value, ("query", "key", "value"))
    if scale is not None and scale < 0:
        query, scale = -query, -scale
    if scale is not None and scale < _LEAST_SCALE:
        query, scale = query * (scale / _LEAST_SCALE), _LEAST_SCALE

    batch, heads = leading[:-1], leading[-1] if leading else 1
    shared = _heads(key) if _heads(key) == _heads(value) else heads
    inputs = _as_heads(query, batch, heads), _as_heads(key, batch, shared), _as_heads(value, batch, shared)
    out = attend(*inputs, is_causal, scale)[0]
    return out if len(leading) == 2 else out.view(*leading, *out.shape[2:])


def _number(argument: str, value: float | Tensor) -> float:
    """Like PyTorch, this takes a tensor of one value too. A size is such a tensor under `torch.jit.trace`."""
    if not (isinstance(value, NUMBERS) or (isinstance(value, Tensor) and value.dim() == 0 and not value.requires_grad)):
        raise TypeError(f"{argument} must be a number; got {value!r}")
    return float(value)


def _lacks_a_kernel(x: Tensor) -> bool:
    return isinstance(x, Tensor) and x.dim() > 0 and not 0 < x.size(-1) <= _WIDEST


def _heads(x: Tensor) -> int:
    return x.shape[-3] if x.dim() > 2 else 1


def _as_heads(x: Tensor, batch: tuple[int, ...], heads: int) -> Tensor:
    """x as [batch, head, token, width]."""
    if _heads(x) not in (1, heads):
        x = x.repeat_interleave(heads // _heads(x), -3)
    if len(batch) == 1 and x.shape[:-2] == (*batch, heads):
        return x
    return x.expand(*batch, heads, *x.shape[-2:]).reshape(math.prod(batch), heads, *x.shape[-2:])


def _leading_shape(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> tuple[int, ...]:
    """The result's dimensions before its last two. Raises unless the three go together."""
    problem = None
    shapes: list[tuple[int, ...]] = [x.shape[:-2] for x in (query, key, value)]
    if min(query.dim(), key.dim(), value.dim()) < 2 + enable_gqa:
        problem = f"each have {2 + enable_gqa} dimensions or more"
    elif query.shape[-1] != key.shape[-1] or key.shape[-2] != value.shape[-2]:
        problem = "be [..., L, E], [..., S, E] and [..., S, Ev]"
    elif enable_gqa:
        heads = _heads(query)
        if any(_heads(x) != heads and (_heads(x) == 0 or heads % _heads(x)) for x in (key, value)):
            problem = "have numbers of heads that divide the query's"
        shapes = [(*shape[:-1], heads) for shape in shapes]
    if problem is None:
        if shapes[0] == shapes[1] == shapes[2]:
            return shapes[0]
        if all(broadcasts(shapes[index - 1], shapes[index]) for index in range(3)):
            return torch.broadcast_shapes(*shapes)
        problem = "have leading dimensions that broadcast (for grouped heads, pass enable_gqa=True)"
    given = f"{list(query.shape)}, {list(key.shape)} and {list(value.shape)}"
    raise ValueError(f"query, key and value must {problem}; got shapes {given}")
