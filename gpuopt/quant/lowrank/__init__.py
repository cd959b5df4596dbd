"""The thin products of low-rank adapters, and their dropout masks, by kernel or by reference as the device allows."""

from collections.abc import Sequence
from functools import partial

from gpuopt.quant.cast.request import Cast, Step
from gpuopt.quant.lowrank.request import Sum, Thin
from gpuopt.runtime.device import Device, backend_of

backend = backend_of(__package__)


def with_thin(device: Device, cast: Cast, products: Sequence[Sequence[Thin]]) -> tuple[list[Step], list[Sum]]:
    """Steps that make a cast, and these products of each of its targets. The products are done once the sums are."""
    if not any(products):
        return [cast], []
    steps: list[Step] = []
    if any(copies.is_wanted for copies in cast.targets) and not backend(device).makes_copies(cast):
        steps, cast = [cast], cast.without_copies()
    sums = [[backend(device).room(device, cast, thin) for thin in each] for each in products]
    steps.append(partial(backend(device).multiply, device, cast, products, sums))
    return steps, [each for group in sums for each in group]
