"""`reuse_weights`: quantizing weights once for the steps of a gradient accumulation."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gpuopt.models.discover import check_model
from gpuopt.nn.recipe import WithRecipe, sample_of
from gpuopt.runtime.compat import disable_dynamo


@contextmanager
def reuse_weights(model: nn.Module) -> Iterator[None]:
    """Quantize each converted layer's weight on entry, and multiply by those copies inside, to the same bits.

    The copies are dropped on exit, and as soon as any optimizer steps or a state dict is loaded. Sharded weights, and
    layers that leave a product in high precision, are quantized on every call as usual. Change weights in no other way
    inside: a write through `.data` goes unseen until the end, and so does any write if the model is compiled.

    Raises:
        ValueError: No layer's weight can be reused.
        RuntimeError: On exit or before the step, a weight is found to differ from its copies.
    """
    check_model(model)
    layers = [module for module in model.modules() if isinstance(module, WithRecipe) and module._can_keep_copies()]
    if not layers:
        raise ValueError(
            "model must have a layer whose weight can be reused: one that is converted, is neither frozen nor sharded, "
            f"and quantizes all three products, which a BitLinear does not; got a {type(model).__name__} with none"
        )

    def remaining() -> list[WithRecipe]:
        """`revert`, `freeze` and `load` take a layer's copies away with its class."""
        return [layer for layer in layers if isinstance(layer, WithRecipe)]

    def drop() -> None:
        for layer in remaining():
            layer._drop_copies()

    def finish(*_: object) -> None:
        changed = _have_changed(remaining())
        drop()
        if changed:
            raise RuntimeError(
                "a weight was changed inside reuse_weights, so results since then may have come from its old value. "
                "Change weights outside it, or by a torch.optim optimizer"
            )

    with ExitStack() as stack:
        stack.callback(drop)
        stack.enter_context(register_optimizer_step_pre_hook(finish))
        with torch.inference_mode(False):
            for layer in layers:
                layer._keep_copies()
        yield
        finish()


@disable_dynamo
def _have_changed(layers: list[WithRecipe]) -> bool:
    """Comparing values waits for the device, which a CUDA graph's capture forbids."""
    kept = [
        (each, getattr(layer, name)) for layer in layers if layer._copies for name, each in layer._copies.of.items()
    ]
    if not all(copies.matches(weight) for copies, weight in kept):
        return True
    if not kept or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
        return False
    pairs = [(copies.sample, sample_of(weight)) for copies, weight in kept]
    then, now = (torch.cat([part.to(kept[0][1].device) for part in parts]) for parts in zip(*pairs, strict=True))
    return not torch.equal(then.view(torch.uint8), now.view(torch.uint8))
