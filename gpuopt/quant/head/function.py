"""`linear_cross_entropy`: checking the arguments, flattening the tokens, and dividing by their count."""

import math
import numbers

import torch

from gpuopt.ops.cross_entropy.op import head_loss
from gpuopt.quant.head.backward import quantized_head_loss
from gpuopt.runtime.autocast import in_one_dtype
from gpuopt.runtime.checks import NUMBERS, check_choice, check_companion, check_flag, check_float_tensor
from gpuopt.runtime.library import is_training, refuse_transforms
from gpuopt.runtime.memory import as_matrix

Tensor = torch.Tensor
_INDEX_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_INTEGERS = (int, numbers.Integral, torch.SymInt)


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    num_items_in_batch: float | Tensor | None = None,
    chunk_size: int | None = None,
    fp8_backward: bool = False,
) -> Tensor:
    """`F.cross_entropy(F.linear(x, weight, bias).float(), target)`, with the logits of one chunk of tokens at a time.

    The result is float32. A target that is neither a class nor `ignore_index` makes the loss and the gradients NaN.

    Args:
        x: [..., features].
        weight: [classes, features].
        target: Class indices, of shape [...].
        softcap: If given, the logits become `softcap * tanh(logits / softcap)`.
        num_items_in_batch: What the mean divides by, in place of the number of targets that are not ignored.
        chunk_size: The most tokens in a chunk. By default it is chosen for speed.
        fp8_backward: Compute the gradients of x and the weight as the recipe "mxfp8-local" does. The loss is unchanged.
    """
    refuse_transforms("linear_cross_entropy")
    _check_tensors(x, weight, bias, target)
    _check_options(ignore_index, label_smoothing, softcap, chunk_size)
    check_choice("reduction", reduction, ("mean", "sum", "none"))
    check_flag("fp8_backward", fp8_backward)
    if num_items_in_batch is not None:
        _check_count(num_items_in_batch, reduction)
    x, weight, bias = in_one_dtype(x, weight, bias, ("x", "weight", "bias"))

    summed, labels = reduction != "none", target.reshape(-1).long()
    early = [summed and is_training() and value is not None and value.requires_grad for value in (x, weight, bias)]
    loss = int(ignore_index), float(label_smoothing), None if softcap is None else float(softcap)
    op = quantized_head_loss if fp8_backward else head_loss
    result = op(as_matrix(x), weight, bias, labels, *loss, chunk_size and int(chunk_size), summed, *early)[0]
    if reduction != "mean":
        return result if summed else result.view(target.shape)
    count = (labels != ignore_index).sum() if num_items_in_batch is None else num_items_in_batch
    if isinstance(count, Tensor):  # a CPU scalar divides as it is, where copying it over would wait for the device
        count = count.reshape(()).to(count.device if count.is_cpu else x.device, torch.float32)
    return result / count


def _check_tensors(x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor) -> None:
    check_float_tensor("x", x)
    check_companion("weight", weight, "x", x)
    if x.dim() == 0 or weight.dim() != 2 or weight.shape[1] != x.shape[-1]:
        shapes = f"{list(x.shape)} and {list(weight.shape)}"
        raise ValueError(f"x and weight must have shapes [..., features] and [classes, features]; got {shapes}")
    if bias is not None:
        check_companion("bias", bias, "x", x, weight.shape[:1])
    if not isinstance(target, Tensor) or target.dtype not in _INDEX_DTYPES:
        found = target.dtype if isinstance(target, Tensor) else type(target).__name__
        raise TypeError(f"target must be a tensor of integer class indices; got {found}")
    if target.device != x.device:
        raise ValueError(f"target must be on the device of x, {x.device}; got {target.device}")
    if target.shape != x.shape[:-1]:
        raise ValueError(f"target must have shape {list(x.shape[:-1])}; got {list(target.shape)}")


def _check_type(argument: str, value: object, kinds: tuple[type, ...], allowed: str) -> None:
    if isinstance(value, bool) or not isinstance(value, kinds):
        raise TypeError(f"{argument} must be {allowed}; got {value!r}")


def _check_options(ignore_index: int, label_smoothing: float, softcap: float | None, chunk_size: int | None) -> None:
    _check_type("ignore_index", ignore_index, _INTEGERS, "an int")
    _check_type("label_smoothing", label_smoothing, NUMBERS, "a number")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1; got {label_smoothing}")
    if softcap is not None:
        _check_type("softcap", softcap, NUMBERS, "None or a number")
        if not 0 < softcap < math.inf:
            raise ValueError(f"softcap must be None, or positive and finite; got {softcap}")
    if chunk_size is not None:
        _check_type("chunk_size", chunk_size, _INTEGERS, "None or an int")
        if chunk_size < 1:
            raise ValueError(f"chunk_size must be None or at least 1; got {chunk_size}")


def _check_count(count: float | Tensor, reduction: str) -> None:
    if reduction != "mean":
        raise ValueError(f"reduction must be 'mean' where num_items_in_batch is given; got {reduction!r}")
    if not isinstance(count, Tensor):
        _check_type("num_items_in_batch", count, NUMBERS, "None, a number or a tensor")
    elif count.numel() != 1:
        raise ValueError(f"num_items_in_batch must have one element; got shape {list(count.shape)}")
