"""Calibration batches: calling a model on them again and again, and telling their tokens from their padding."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from gpuopt.runtime.compat import tree_map

_DECODER_INPUTS = ("decoder_input_ids", "decoder_inputs_embeds", "labels")


def copy_to(tree: Any, device: torch.device | str) -> Any:
    """A copy that a model may write to, as it does to a KV cache."""

    def one(leaf: Any) -> Any:
        return leaf.detach().to(device, copy=True) if isinstance(leaf, torch.Tensor) else copy.deepcopy(leaf)

    return tree_map(one, tree)


class Batch:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __init__(self, batch: object, borrow: bool) -> None:
        arguments: tuple[tuple[Any, ...], dict[str, Any]]
        if isinstance(batch, Mapping):
            arguments = (), dict(batch)
        elif isinstance(batch, torch.Tensor | tuple | list):
            arguments = (batch,) if isinstance(batch, torch.Tensor) else tuple(batch), {}
        else:
            raise TypeError(
                "calibration must hold tensors, tuples of arguments or mappings of keyword arguments; "
                f"got a {type(batch).__name__}"
            )
        self.args, self.kwargs = arguments if borrow else copy_to(arguments, "cpu")

    def run(self, model: nn.Module) -> None:
        args, kwargs = copy_to((self.args, self.kwargs), next(model.parameters()).device)
        model(*args, **kwargs)

    def _mask(self, name: str) -> torch.Tensor | None:
        """Only a [batch, tokens] mask with 0 for padding is understood. An additive one has 0 for tokens."""
        mask = self.kwargs.get(name)
        if not isinstance(mask, torch.Tensor) or mask.ndim != 2 or (mask < 0).any() or not mask.any():
            return None
        return mask.cpu() != 0

    def masks(self, in_decoder: bool) -> list[torch.Tensor]:
        """The masks of the sequences that a layer may be reading: in a decoder, its own and the encoder's."""
        source, target = self._mask("attention_mask"), self._mask("decoder_attention_mask")
        if in_decoder and target is None:
            given = [self.kwargs[name] for name in _DECODER_INPUTS if isinstance(self.kwargs.get(name), torch.Tensor)]
            if not given:
                return []
            target = torch.ones(given[0].shape[:2], dtype=torch.bool, device="cpu")
        if in_decoder and source is None:
            return []
        return [mask for mask in (source, target if in_decoder else None) if mask is not None]


def read_batches(calibration: Iterable[Any]) -> list[Batch]:
    """Batches from anything but a list or a tuple are copied to the host, since a generator may reuse its buffers."""
    if isinstance(calibration, torch.Tensor | Mapping | str) or not isinstance(calibration, Iterable):
        raise TypeError(
            f"calibration must be an iterable of batches, such as [batch]; got a {type(calibration).__name__}"
        )
    batches = [Batch(batch, borrow=isinstance(calibration, list | tuple)) for batch in calibration]
    if not batches:
        raise ValueError("calibration must hold at least one batch; it is empty, or a generator that is used up")
    return batches


def find_decoder(model: Any, batches: list[Batch]) -> set[nn.Module]:
    """The modules of an encoder-decoder that are not known to be its encoder's. Empty for any other model."""
    declared = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    if not declared and not any(name.startswith("decoder_") for batch in batches for name in batch.kwargs):
        return set()
    encoder = model.get_encoder() if declared and hasattr(model, "get_encoder") else None
    return set(model.modules()) - set(() if encoder is None or encoder is model else encoder.modules())


def tokens_of(x: torch.Tensor, masks: list[torch.Tensor]) -> torch.Tensor:
    """A layer's input as rows, without those that are padding by every mask of its shape."""
    if x.is_nested:
        return torch.cat([part.reshape(-1, part.shape[-1]) for part in x.unbind()])
    fitting = [mask for mask in masks if mask.shape == x.shape[:-1]]
    if fitting and not (kept := torch.stack(fitting).any(0)).all():
        return x[kept.to(x.device)]
    return x.reshape(x.shape[:-1].numel(), x.shape[-1])
