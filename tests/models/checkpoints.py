"""Small frozen models for the tests that write them to disk, and ways to compare what is there."""

import pytest
import torch

import gpuopt
from tests.models.families import make

TOKENS = torch.arange(3, 14)[None]


def decoder(family="Llama", device="cpu", dtype=torch.bfloat16, **changes):
    """With widths that every layout holds, one of which needs padding and has two of block FP8's tiles."""
    sizes = dict(hidden_size=64, intermediate_size=160, num_attention_heads=4, num_hidden_layers=1, vocab_size=64)
    model = make(family, device, dtype, **sizes | changes)[0].eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.1)
    return model


def built(name, **options):
    """Any other class of transformers."""
    kind = getattr(pytest.importorskip("transformers"), name)
    sizes = dict(hidden_size=64, intermediate_size=96, num_attention_heads=2, num_hidden_layers=1, vocab_size=64)
    return kind._from_config(kind.config_class(**sizes | options), dtype=torch.bfloat16).eval()


def frozen(model, format, **options):
    gpuopt.freeze(model, format, **options)
    return model


@torch.no_grad()
def logits(model, tokens=TOKENS):
    return model(tokens.to(next(model.parameters()).device)).logits


def contents(directory):
    """Every file's bytes and every folder, hidden or not."""
    return {str(path.relative_to(directory)): path.is_dir() or path.read_bytes() for path in directory.rglob("*")}
