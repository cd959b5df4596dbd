"""Argument checks. Each names the argument, its value and what is allowed."""

import numbers
from collections.abc import Collection, Sequence
from typing import Any

import torch

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
NUMBERS = (float, int, numbers.Real, torch.SymInt, torch.SymFloat)  # the first two are much quicker to test


def check_choice(argument: str, value: object, allowed: Collection[str]) -> None:
    if not isinstance(value, str) or value not in allowed:
        raise ValueError(f"{argument} must be one of {', '.join(map(repr, allowed))}; got {value!r}")


def check_flag(argument: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{argument} must be True or False; got {value!r}")


def check_switch(argument: str, value: object) -> None:
    """A flag for which 0, 1, None and NumPy's booleans have always served too."""
    if value not in (True, False, None):
        check_flag(argument, value)


def check_dequantized_dtype(dtype: object) -> None:
    if dtype not in (*FLOAT_DTYPES, torch.float64):
        raise TypeError(f"dtype must be bfloat16, float16, float32 or float64; got {dtype}")


def broadcasts(a: Sequence[int], b: Sequence[int]) -> bool:
    return all(m == n or m == 1 or n == 1 for m, n in zip(a[::-1], b[::-1], strict=False))


def is_dtensor(value: object) -> bool:
    """By name, since importing DTensor is slow and some builds lack it."""
    return type(value).__name__ == "DTensor"


def is_local_float(value: object) -> bool:
    """Whether `check_float_tensor` would pass."""
    if not isinstance(value, torch.Tensor) or value.dtype not in FLOAT_DTYPES:
        return False
    return not value.is_nested and value.layout == torch.strided and not is_dtensor(value)


def check_float_or_dtensor(argument: str, value: object) -> bool:
    """Require a dense tensor of a dtype that the kernels read. Returns whether it is a DTensor."""
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{argument} must be a torch.Tensor; got {type(value).__name__}")
    if value.dtype not in FLOAT_DTYPES:
        raise TypeError(f"{argument} must be bfloat16, float16 or float32; got {value.dtype}")
    if value.is_nested or value.layout != torch.strided:
        nested = "a nested tensor (for nn.TransformerEncoder, set use_nested_tensor=False)"
        kind = nested if value.is_nested else value.layout
        raise TypeError(f"{argument} must be a dense tensor; got {kind}")
    return is_dtensor(value)


def check_float_tensor(argument: str, value: object) -> None:
    """Require a dense, local tensor of a dtype that the kernels read."""
    if check_float_or_dtensor(argument, value):
        raise TypeError(
            f"{argument} must be a local tensor; got a DTensor, which this op does not take. "
            "Pass its to_local() or its full_tensor()"
        )


def _check_same_mesh(argument: str, value: Any, of: str, main: Any) -> None:
    """Require a DTensor's companion to be one too. PyTorch does not guess how a local tensor is placed either."""
    if not is_dtensor(main):
        raise TypeError(f"{argument} must be a local tensor, as {of} is; got a DTensor")
    if not is_dtensor(value):
        raise TypeError(f"{argument} must be a DTensor, as {of} is; got a local tensor")
    if value.device_mesh != main.device_mesh:
        raise ValueError(f"{argument} must be on the mesh of {of}, {main.device_mesh}; got {value.device_mesh}")


def check_companion(
    argument: str, value: torch.Tensor, of: str, main: torch.Tensor, shape: tuple[int, ...] | None = None
) -> None:
    """Require a tensor that a kernel can read beside `main`, the argument called `of`, and of `shape` if given."""
    if check_float_or_dtensor(argument, value) or is_dtensor(main):
        _check_same_mesh(argument, value, of, main)
    if value.device != main.device:
        raise ValueError(f"{argument} must be on the device of {of}, {main.device}; got {value.device}")
    if shape is not None and value.shape != shape:
        raise ValueError(f"{argument} must have shape {list(shape)}; got {list(value.shape)}")


def check_dtype(argument: str, value: torch.Tensor, of: str, main: torch.Tensor, when: str = "") -> None:
    if value.dtype != main.dtype:
        raise TypeError(f"{argument} must have the dtype of {of}, {main.dtype}{when}; got {value.dtype}")
