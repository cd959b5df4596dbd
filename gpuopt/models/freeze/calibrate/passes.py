"""Showing some layers their inputs without running the whole model each time.

A first pass runs everything, and notes a checksum of each layer's every input. Later passes take two shortcuts: they
stop after the last call that is wanted, and earlier blocks hand back a saved output and compute nothing. No
assumption about the model makes those safe. The checksums do: a shortcut that changes one bit of an input is given up.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from gpuopt.models.discover import find_stacks
from gpuopt.models.freeze.calibrate.batches import Batch, copy_to, find_decoder, tokens_of
from gpuopt.models.preserve import keep_values, modules_preserved
from gpuopt.runtime.compat import tree_leaves

Observer = Callable[[nn.Module, torch.Tensor], None]
CHUNK = 2**24  # elements of an input that are widened at once
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class _Stop(BaseException):
    """Ends a forward. It is no `Exception`, which a model might catch."""


def _checksum(rows: torch.Tensor) -> int:
    generator = torch.Generator().manual_seed(0)
    multipliers = torch.randint(2**62, rows.shape[1:], generator=generator, device="cpu").to(rows.device) | 1
    parts = rows.view(_INTEGERS[rows.element_size()]).split(max(CHUNK // rows.shape[1], 1))
    return hash((rows.dtype, rows.shape, *torch.cat([(part * multipliers).sum(1) for part in parts]).tolist()))


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """The modes, hooks, attributes, buffers and generators are put back, and the parameters that a forward may write.

    `preserved` would copy every weight, in every pass.
    """
    with torch.no_grad(), modules_preserved(model) as undo:
        for module in model.modules():
            for parameter in module.parameters(recurse=False):
                if parameter.ndim < 2 or getattr(module, "max_norm", None) is not None:
                    keep_values(undo, parameter)
        for buffer in model.buffers():
            keep_values(undo, buffer)
        model.eval()
        yield


@dataclass
class _Record:
    """What is known about one batch. Stacks of blocks go by their number."""

    batch: Batch
    checksums: dict[nn.Module, list[int]] = field(default_factory=dict)
    blocks_before: dict[nn.Module, list[int]] = field(default_factory=dict)  # a layer's first call, for each stack
    saved: dict[int, tuple[int, Any]] = field(default_factory=dict)  # n, and `_save` of a stack's nth output

    def blocks_before_any(self, layers: Sequence[nn.Module]) -> dict[int, int]:
        counts = [self.blocks_before[layer] for layer in layers if layer in self.blocks_before]
        return dict(enumerate(map(min, zip(*counts, strict=True))))


class _Forward:
    """One call of the model. This one runs to the end, and shows `read` every layer's input."""

    def __init__(self, record: _Record, read: Observer, stacks: int) -> None:
        self.record, self.read, self.finished = record, read, [0] * stacks
        self.masks = [record.batch.masks(in_decoder) for in_decoder in (False, True)]

    def layer(self, layer: nn.Module, x: torch.Tensor, in_decoder: bool) -> None:
        rows = tokens_of(x, self.masks[in_decoder])
        if rows.numel():
            self.see(layer, rows)

    def see(self, layer: nn.Module, rows: torch.Tensor) -> None:
        self.read(layer, rows)

    def block(self, stack: int, compute: Callable[[], Any]) -> Any:
        output = compute()
        self.finished[stack] += 1
        return output


class _Tracing(_Forward):
    def see(self, layer: nn.Module, rows: torch.Tensor) -> None:
        self.read(layer, rows)
        self.record.checksums.setdefault(layer, []).append(_checksum(rows))
        self.record.blocks_before.setdefault(layer, self.finished.copy())


class _Shortened(_Forward):
    """Stops once it has seen these layers' traced inputs, which empties `expected`, or at the first that differs."""

    def __init__(self, record: _Record, read: Observer, stacks: int, layers: Sequence[nn.Module]) -> None:
        super().__init__(record, read, stacks)
        self.expected = {layer: record.checksums[layer][::-1] for layer in layers if layer in record.checksums}
        self.replayed: dict[int, tuple[int, Any]] = {}
        self.to_save: dict[int, int] = {}
        self.fillers: dict[int, Any] = {}

    def plan_replay(self, following: Sequence[nn.Module]) -> None:
        """Skip what was saved, and run on until the output is saved that the following layers start from."""
        limits = self.record.blocks_before_any(list(self.expected))
        self.replayed = {stack: saved for stack, saved in self.record.saved.items() if saved[0] <= limits[stack]}
        for stack, count in self.record.blocks_before_any(following).items():
            if count > self.replayed.get(stack, (0,))[0]:
                self.to_save[stack] = count

    def see(self, layer: nn.Module, rows: torch.Tensor) -> None:
        if layer in self.expected:
            if _checksum(rows) != self.expected[layer][-1]:
                raise _Stop
            self.read(layer, rows)
            self.expected[layer].pop()
            if not self.expected[layer]:
                del self.expected[layer]
            self._stop_if_done()

    def block(self, stack: int, compute: Callable[[], Any]) -> Any:
        count, saved = self.replayed.get(stack, (0, None))
        if self.finished[stack] < count:
            self.finished[stack] += 1
            # Only the last has to be right. It is a fresh copy, as the model may have written to the others.
            if stack not in self.fillers or self.finished[stack] == count:
                self.fillers[stack] = saved()
            return self.fillers[stack]
        output = super().block(stack, compute)
        if self.to_save.get(stack) == self.finished[stack]:
            del self.to_save[stack]
            if (saved := _save(output)) is not None:
                self.record.saved[stack] = self.finished[stack], saved
            self._stop_if_done()
        return output

    def _stop_if_done(self) -> None:
        if not self.expected and not self.to_save:
            raise _Stop


def _save(output: Any) -> Callable[[], Any] | None:
    """A function that gives copies of the output. None if it holds an object, such as a cache, of unknown size."""
    leaves = tree_leaves(output)
    devices = {leaf.device for leaf in leaves if isinstance(leaf, torch.Tensor)}
    if len(devices) != 1 or not all(isinstance(leaf, torch.Tensor | int | float | None) for leaf in leaves):
        return None
    return partial(copy_to, copy_to(output, "cpu"), devices.pop())


class Passes:
    """Runs a model on its batches. Between calls of these methods the model is as it was given."""

    def __init__(self, model: nn.Module, layers: Sequence[nn.Module], batches: list[Batch]) -> None:
        self.model, self.layers, self.stacks = model, layers, find_stacks(model)
        self.records = [_Record(batch) for batch in batches]
        self._decoder = find_decoder(model, batches)
        self._shortcuts = ["replay", "stop"] if self.stacks else ["stop"]

    def trace(self, read: Observer, after_batch: Callable[[], object]) -> None:
        with self._watching() as run:
            for record in self.records:
                run(_Tracing(record, read, len(self.stacks)))
                after_batch()

    def inputs_of(self, layer: nn.Module) -> tuple[tuple[int, ...], ...]:
        """The checksums, batch by batch. They are equal for layers that read the same."""
        return tuple(tuple(record.checksums.get(layer, ())) for record in self.records)

    def show(self, layers: Sequence[nn.Module], following: Sequence[nn.Module], read: Observer) -> bool:
        """Pass every input of these layers to `read`. After False, forget what it was passed and call this again."""

        def read_wanted(layer: nn.Module, rows: torch.Tensor) -> None:
            if layer in layers:
                read(layer, rows)

        with self._watching() as run:
            for record in self.records:
                if not self._shortcuts:
                    run(_Forward(record, read_wanted, len(self.stacks)))
                elif not self._run_shortened(run, _Shortened(record, read, len(self.stacks), layers), following):
                    del self._shortcuts[0]
                    for other in self.records:
                        other.saved.clear()
                    return False
        return True

    def _run_shortened(self, run: Callable[..., None], forward: _Shortened, following: Sequence[nn.Module]) -> bool:
        if not forward.expected:
            return True
        if "replay" in self._shortcuts:
            forward.plan_replay(following)
        try:
            run(forward)
        except _Stop:
            pass
        except torch.OutOfMemoryError:
            raise
        except Exception:  # if the shortcut is not to blame, the whole forward will raise it again
            return False
        return not forward.expected

    @contextlib.contextmanager
    def _watching(self) -> Iterator[Callable[[_Forward], None]]:
        current: list[_Forward] = []

        def run(forward: _Forward) -> None:
            current[:] = [forward]
            forward.record.batch.run(self.model)

        def on_layer(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            current[0].layer(layer, (*args, *kwargs.values())[0], layer in self._decoder)

        def on_block(stack: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            return current[0].block(stack, partial(forward, *args, **kwargs))

        with _evaluating(self.model):
            # Every layer in every pass: a hook makes a fused module call its children, which may round otherwise.
            for layer in self.layers:
                layer.register_forward_pre_hook(on_layer, with_kwargs=True)
            numbers = {block: number for number, stack in enumerate(self.stacks) for block in stack}
            for block, number in numbers.items():
                vars(block)["forward"] = partial(on_block, number, block.forward)
            yield run
