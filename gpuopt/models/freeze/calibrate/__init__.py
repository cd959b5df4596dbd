"""The second moments of layers' inputs on calibration batches, a few layers at a time."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from gpuopt.models.discover import features_of
from gpuopt.models.freeze.calibrate.batches import read_batches
from gpuopt.models.freeze.calibrate.passes import CHUNK, Passes
from gpuopt.quant.frozen.quip.precision import full_precision

_GROUP_BYTES = 2**30

# The first of the layers that read the same inputs, and all of them.
Group = dict[nn.Module, list[nn.Module]]


def hessians(
    model: nn.Module, layers: list[nn.Module], calibration: Iterable[Any]
) -> Iterator[tuple[nn.Module, torch.Tensor]]:
    """Yield each layer once, with the float32 mean of x x^T over its inputs, on their device.

    The Hessians of one block are held at a time, and at most 1 GiB of them unless a single one is larger. Layers that
    read the same inputs get the same tensor, so do not write to it. The host holds the batches, and for each batch one
    block's output per stack. The model runs in evaluation mode, and is as it was whenever the caller has control.

    Args:
        model: It must not be changed until the last layer has been yielded.
        layers: Linears and Conv1Ds of the model.
        calibration: Batches. A tensor is the model's only argument, a tuple or a list its arguments, and a mapping its
            keywords. What `attention_mask` marks as padding is left out of inputs that have the mask's shape.

    Raises:
        ValueError: There is no batch, no batch reaches some layer, or an input is not finite. Nothing has been yielded
            by then, unless only the squares overflow.
    """
    layers = list(dict.fromkeys(layers))
    names = {module: name or type(module).__name__ for name, module in model.named_modules()}
    passes = Passes(model, layers, read_batches(calibration))
    with _progress("Tracing", len(passes.records), "batch") as advance:
        passes.trace(lambda layer, rows: _check_finite(names[layer], rows), advance)
    _check_reached([names[layer] for layer in layers if not any(passes.inputs_of(layer))])

    groups = _plan(passes)
    with _progress("Calibrating", len(layers), "layer") as advance:
        for index, group in enumerate(groups):
            means = _measure(passes, list(group), [layer for later in groups[index + 1 : index + 2] for layer in later])
            _check_reached([names[layer] for layer in group if layer not in means])  # a model may choose at random
            for first, sharing in group.items():
                _check_finite(names[first], means[first])
                for layer in sharing:
                    yield layer, means[first]
                    advance()
                del means[first]


def _check_finite(name: str, values: torch.Tensor) -> None:
    if not torch.stack(values.aminmax()).isfinite().all():
        raise ValueError(
            f"calibration must give finite inputs, but those of {name} hold a NaN or an infinity, or overflow when "
            f"squared. Check the batches and the model's dtype, or pass skip=[{name!r}]"
        )


def _check_reached(missed: list[str]) -> None:
    if missed:
        more = f" and {len(missed) - 5} more" if len(missed) > 5 else ""
        raise ValueError(
            f"calibration must reach every layer, but no batch reaches {', '.join(missed[:5])}{more}. "
            f"Add batches that do, or leave such layers out, as in skip=[{missed[0]!r}]"
        )


def _plan(passes: Passes) -> list[Group]:
    """The layers in the order of their first calls, cut where a block ends or their Hessians grow too large."""
    owners = {module: block for stack in passes.stacks for block in stack for module in block.modules()}
    called = dict.fromkeys(layer for record in passes.records for layer in record.checksums)
    blocks: dict[nn.Module | None, dict[object, list[nn.Module]]] = {}
    for layer in called:
        blocks.setdefault(owners.get(layer), {}).setdefault(passes.inputs_of(layer), []).append(layer)
    groups: list[Group] = []
    for block in blocks.values():
        room = -1
        for sharing in block.values():
            size = 4 * features_of(sharing[0])[0] ** 2
            if size > room:
                groups.append({})
                room = _GROUP_BYTES
            groups[-1][sharing[0]] = sharing
            room -= size
    return groups


def _measure(passes: Passes, layers: list[nn.Module], following: list[nn.Module]) -> dict[nn.Module, torch.Tensor]:
    sums: dict[nn.Module, torch.Tensor] = {}
    counts: dict[nn.Module, int] = {}

    def add(layer: nn.Module, rows: torch.Tensor) -> None:
        width = rows.shape[1]
        if layer not in sums:
            sums[layer], counts[layer] = rows.new_zeros(width, width, dtype=torch.float32), 0
        with full_precision(rows):
            for part in rows.split(max(CHUNK // width, 1)):
                wide = part.float()
                sums[layer].addmm_(wide.T, wide)
        counts[layer] += len(rows)

    while not passes.show(layers, following, add):
        sums.clear()
    return {layer: total.div_(counts[layer]) for layer, total in sums.items()}


@contextlib.contextmanager
def _progress(title: str, total: int, unit: str) -> Iterator[Callable[[], object]]:
    """A bar on stderr, and the function that advances it."""
    try:
        from tqdm.auto import tqdm
    except ImportError:
        tqdm = None
    if tqdm is not None:
        with tqdm(desc=title, total=total, unit=unit) as bar:
            yield bar.update
        return
    steps = iter(range(total + 1))

    def advance() -> None:
        done = next(steps)
        print(
            f"\r{title}: [{'#' * (30 * done // max(total, 1)):30}] {done}/{total}", end="", file=sys.stderr, flush=True
        )

    advance()
    try:
        yield advance
    finally:
        print(file=sys.stderr)
