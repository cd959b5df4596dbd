"""Settling which of a device's paths a recipe takes, and proving that path where it has never been run.

A path is a `Device` with some of its abilities switched off, so all that chooses a kernel or a layout follows it. The
choice lasts as long as the process: backward must find the copies as forward laid them out.
"""

import functools
import re
import textwrap
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import torch

from gpuopt.quant.recipe import Recipe, from_text, quantizes_none, recipe_label
from gpuopt.runtime.compat import run_when_traced
from gpuopt.runtime.device import Device, describe, variant

Tensor = torch.Tensor
Problem = Callable[[Device, torch.device, Recipe], dict[str, Tensor]]  # gives the same results wherever it runs
LIMIT = 0.01  # of the error in any row or column. Rounding to bfloat16 makes 0.002
_CPU, REFERENCE = torch.device("cpu"), Device()
_SMS = 2  # so few that a small problem gets the kernels of a large one
_CAPTURING = "its first use was inside a CUDA graph capture, where it cannot be checked"
_settling = threading.RLock()


class Mismatch(Exception):
    """A result is not what its reference gives."""


def random_values(generator: torch.Generator, *shape: int) -> Tensor:
    """In bfloat16, on the CPU. Each row and column has its own size, so that a misplaced scale shows."""
    options = {"generator": generator, "dtype": torch.float32}
    rows, columns = (torch.rand(size, **options) + 0.3 for size in ((*shape[:-1], 1), shape[-1:]))  # type: ignore[call-overload]
    return (torch.randn(shape, **options) * rows * columns).bfloat16()  # type: ignore[call-overload]


def compare(names: Sequence[str], found: Sequence[Tensor], true: Sequence[Tensor], limit: float) -> float:
    """The worst relative error in a row or a column. One that should be zero must be."""
    worst = 0.0
    for name, actual, expected in zip(names, found, true, strict=True):
        error, expected = actual.cpu().double() - expected, expected.double()
        lines = [error.norm(dim=dim) / expected.norm(dim=dim).clamp(min=1e-300) for dim in range(error.dim())]
        relative = torch.cat([each.flatten() for each in lines]).max().item()
        if not relative <= limit:
            raise Mismatch(f"{name} has a relative error of {relative:.2g}, over the limit of {limit}")
        worst = max(worst, relative)
    return worst


def own_kernels(device: Device, path: str | None) -> list[Device]:
    """The ways to run gpuopt's own kernels, from the one that `path` names down to the reference."""
    device = variant(device, scaled_mm=False)
    ways = [device, plain := variant(device, gluon=False)]
    ways += [variant(plain, dot_scaled=False)] * device.has_block_scaling
    ways += [variant(plain, dot_scaled=False, fp8=False)] * device.has_fp8
    ways = [way for way in dict.fromkeys(ways) if path != "bf16" or not way.has_fp8]
    return [*(ways if path != "reference" else []), REFERENCE]


class FirstUse:
    """Call it with a tensor's device and a recipe, for the `Device` to run that recipe by.

    Args:
        subject: What the paths are of, for a warning.
        problem: Multiplies a small odd-shaped problem, forward and backward.
        path_of: Names the path that a device gives to a recipe.
    """

    def __init__(self, subject: str, problem: Problem, path_of: Callable[[Device, Recipe], str]) -> None:
        self._subject, self._problem, self._path_of = subject, problem, path_of
        self._settled = functools.cache(self._settle)
        self._known = functools.cache(self._look_up)

    def __call__(self, where: torch.device, recipe: Recipe) -> Device:
        device = describe(where)
        return device if device.is_proven and recipe.path is None else self._known(device, where, recipe)

    def _look_up(self, device: Device, where: torch.device, recipe: Recipe) -> Device:
        """An op is not told `requantize_weight`, and must get the path that an eager call gets."""
        if not device.has_kernels or quantizes_none(recipe):
            return device
        with _settling:
            return self._settled(device, where, replace(recipe, requantize_weight=None))

    def _settle(self, device: Device, where: torch.device, recipe: Recipe) -> Device:
        """`scaled_mm` is tried last, since it leaves some shapes to the way that has been settled on.

        It is never proven, since what it has depends on how PyTorch was built.
        """
        faults = dict[str, str]()  # the first path that had each
        is_capturing = where.type == "cuda" and torch.cuda.is_current_stream_capturing()

        def passes(way: Device) -> bool:
            if (way.is_proven and not way.scaled_mm) or (is_capturing and not way.has_fp8 and not way.scaled_mm):
                return True
            if fault := _CAPTURING if is_capturing else self._fault(way, where, recipe):
                faults.setdefault(fault, self._path_of(way, recipe) + " in Gluon" * (way.gluon and not way.scaled_mm))
            return not fault

        chosen = next(filter(passes, own_kernels(device, recipe.path)))
        by_torch = variant(chosen, scaled_mm=True)
        is_wanted = device.scaled_mm if recipe.path is None else recipe.path == "scaled_mm"
        if is_wanted and self._path_of(by_torch, recipe) != self._path_of(chosen, recipe) and passes(by_torch):
            chosen = by_torch
        if not faults:
            return chosen
        path, name = self._path_of(chosen, recipe), recipe_label(recipe)
        causes = "; and ".join(f"{failed} failed: {fault}" for fault, failed in faults.items())
        message = f"{self._subject} in recipe {name} on {where} run as {path}, because {causes}"
        warnings.warn(f"gpuopt: {message}", RuntimeWarning, stacklevel=2)
        return replace(chosen, slowdowns=(*device.slowdowns, message))

    def _fault(self, device: Device, where: torch.device, recipe: Recipe) -> str | None:
        """What is wrong with this path, if anything.

        It runs in a thread of its own, which no caller's autocast, dispatch mode, fake mode or profiler reaches.
        """

        def check() -> None:
            found = self._problem(variant(device, sms=_SMS), where, recipe)
            expected = self._problem(REFERENCE, _CPU, recipe)
            compare(list(found), list(found.values()), list(expected.values()), LIMIT)

        with _synchronizing(where), ThreadPoolExecutor(1) as thread:
            error = thread.submit(check).exception()
        while error is not None and error.__cause__ is not None:  # Triton wraps it once for each device function
            error = error.__cause__
        if error is None:
            return None
        text = f"{type(error).__name__}: {error}"
        if re.search("out ?of ?memory|ALLOC_FAILED", text, re.IGNORECASE):  # which says nothing of the path
            raise error
        return textwrap.shorten(text, 400)


@contextmanager
def _synchronizing(where: torch.device) -> Iterator[None]:
    """Lifts any ban on waiting for the device, which holds for all threads."""
    mode = torch.cuda.get_sync_debug_mode() if where.type == "cuda" else 0
    with ExitStack() as stack:
        if mode:
            torch.cuda.set_sync_debug_mode(0)
            stack.callback(torch.cuda.set_sync_debug_mode, mode)
        yield


def with_verdict(settle: Callable[[torch.device, Recipe], Device]) -> Callable[[torch.device, str], str]:
    """Gives a recipe's text for an op, marked if the device that `settle` gives has stepped down.

    The sizes of an op's outputs follow the path, and the compiler's disk cache knows only its arguments.
    """

    @run_when_traced
    def marked(where: torch.device, text: str) -> str:
        device = settle(where, from_text(text))
        abilities = device.has_kernels, device.scaled_mm, device.has_block_scaling, device.has_fp8
        return text + f",{''.join(str(int(each)) for each in abilities)}" * bool(device.slowdowns)

    return marked
