"""Fusing the output head of a Hugging Face causal language model with its loss.

The model's own forward still runs, on a proxy whose head makes no logits and hands its input to the loss.
"""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from gpuopt.models.convert.patching import Patch, Proxy, patch
from gpuopt.models.discover import own_class
from gpuopt.models.hf import SOFTCAPS, causal_name, has_stock_loss
from gpuopt.nn.fusion import has_own_forward, is_unobserved
from gpuopt.quant.head.function import linear_cross_entropy
from gpuopt.runtime.checks import FLOAT_DTYPES
from gpuopt.runtime.memory import PLAIN_TYPES

Tensor = torch.Tensor


class _HeadAndLoss:
    """Replaces a model's `lm_head` and `loss_function` during one forward."""

    def __init__(self, head: nn.Linear, softcap: float | None, fp8_backward: bool) -> None:
        self.head, self.softcap, self.fp8_backward = head, softcap, fp8_backward

    def keep(self, hidden: Tensor) -> None:
        self.hidden = hidden

    def loss(
        self,
        logits: None,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **_: Any,
    ) -> Tensor:
        if shift_labels is None:
            shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
        return linear_cross_entropy(
            self.hidden.flatten(0, -2),
            self.head.weight,
            shift_labels.flatten().to(self.hidden.device),
            bias=self.head.bias,
            ignore_index=ignore_index,
            softcap=self.softcap,
            num_items_in_batch=num_items_in_batch,
            fp8_backward=self.fp8_backward,
        )


class FusedLossPatch(Patch):
    _labels_position: int
    _softcaps: bool
    _fp8_backward = False  # which older pickles lack

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        labels = args[self._labels_position] if len(args) > self._labels_position else kwargs.get("labels")
        if labels is None or not _can_bypass(self):
            return self._original.forward(self, *args, **kwargs)
        softcap = self.config.final_logit_softcapping if self._softcaps else None
        fused = _HeadAndLoss(self.lm_head, softcap, self._fp8_backward)
        config = Proxy(self.config, final_logit_softcapping=None)
        proxy = Proxy(self, lm_head=fused.keep, loss_function=fused.loss, config=config)
        output = self._original.forward(proxy, *args, **kwargs)
        # transformers leaves None out of a tuple, which would put the cache where the logits are looked for.
        return (output[0], None, *output[1:]) if isinstance(output, tuple) else output


def _can_bypass(model: Any) -> bool:
    """Whether the head and the loss are the stock ones. Either can be changed at any time, so each call asks."""
    head = model.lm_head
    if type(head) is not nn.Linear or not is_unobserved(head):
        return False
    for tensor in (head.weight, head.bias):
        if tensor is not None and (type(tensor) not in PLAIN_TYPES or tensor.dtype not in FLOAT_DTYPES):
            return False
    return has_stock_loss(model)


def _known_class(module: nn.Module) -> str | None:
    if isinstance(module, Patch):
        return causal_name(module._original)
    return None if has_own_forward(module) else causal_name(own_class(module))


def find_causal_models(model: nn.Module) -> list[nn.Module]:
    """The modules in `model`, itself included, that `fuse_loss` takes. Raises if there are none."""
    found = [module for module in model.modules() if _known_class(module)]
    if not found:
        raise ValueError(
            f"fused_loss needs a model that is or contains one of transformers' {', '.join(SOFTCAPS)}, with its "
            f"forward not overridden, patched or wrapped; got {type(model).__name__}. Other models can call "
            "gpuopt.linear_cross_entropy themselves"
        )
    return found


def fuse_loss(module: Any, fp8_backward: bool) -> None:
    """Make a module from `find_causal_models` return its loss and no logits when it is given labels."""
    if not isinstance(module, FusedLossPatch):
        position = list(inspect.signature(module.forward).parameters).index("labels")
        softcaps = SOFTCAPS[_known_class(module) or ""]
        patch(module, FusedLossPatch, _labels_position=position, _softcaps=softcaps, _fp8_backward=False)
    module._fp8_backward = fp8_backward
