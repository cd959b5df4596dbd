"""Which arithmetic and which tensor cores a recipe gets on a device."""

from dataclasses import dataclass

from gpuopt.quant.recipe import Recipe
from gpuopt.runtime.device import Device


@dataclass(frozen=True)
class Path:
    folded: bool
    decoded: bool  # operands are multiplied as bfloat16 values, not as codes
    kernels: bool

    def __str__(self) -> str:
        engine = f"{'bf16' if self.decoded else 'FP8'} tensor cores" if self.kernels else "PyTorch reference"
        return f"{'folded' if self.folded else 'exact'} ({engine})"


def choose_path(device: Device, recipe: Recipe) -> Path:
    """Hopper and Ada have FP8 tensor cores that take no block scales, so they fold unless told not to."""
    folded = device.capability in (89, 90) if recipe.folded is None else recipe.folded
    multiplies_codes = folded and (device.has_fp8 or not device.has_kernels)
    return Path(folded, decoded=not multiplies_codes, kernels=device.has_kernels)
