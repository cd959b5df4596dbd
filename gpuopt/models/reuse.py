"""`reuse_weights`: quantizing weights once for the steps of a gradient accumulation."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gpuopt.models.survey import check_model
from gpuopt.nn.linear import Quantized


@contextmanager
def reuse_weights(model: nn.Module) -> Iterator[None]:
    """Quantize each converted layer's weight on entry, and multiply by those copies inside, to the same bits.

    The copies are dropped on exit, and as soon as any optimizer steps or a state dict is loaded. Sharded weights, and
    layers that leave a product in high precision, are quantized on every call as usual.

    Raises:
        ValueError: No layer's weight can be reused.
    """
    check_model(model)
    layers = [module for module in model.modules() if isinstance(module, Quantized) and module._can_keep_copies()]
    if not layers:
        raise ValueError(
            "model must have a layer whose weight can be reused: one that is converted, is not sharded and quantizes "
            f"all three products; got a {type(model).__name__} with none"
        )

    def drop(*_: object) -> None:
        for layer in layers:
            layer._drop_copies()

    with ExitStack() as stack:
        stack.callback(drop)
        stack.enter_context(register_optimizer_step_pre_hook(drop))
        for layer in layers:
            layer._keep_copies()
        yield
