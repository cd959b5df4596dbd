"""Small frozen models for the tests that write them to disk, and ways to compare what is there."""

import json
import warnings
from contextlib import contextmanager

import pytest
import torch

import gpuopt
from gpuopt.nn.frozen import FrozenLinear
from tests.models.families import make
from tests.oracle import assert_same, relative_error

TOKENS = torch.arange(3, 14)[None]
COMPRESSED = ["mxfp8", "mxfp4", "nvfp4", "fp8-128x128"]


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
    with torch.compiler.set_stance("force_eager"):  # transformers would compile its BitNet layer
        return model(tokens.to(next(model.parameters()).device)).logits


def read_back(model, directory, dequantize=False, **options):
    """What transformers makes of the model's export, in which it must find every tensor and no other."""
    transformers = pytest.importorskip("transformers")
    is_ternary = any(layer.format == "ternary" for layer in frozen_in(model).values())
    pytest.importorskip("accelerate" if is_ternary else "compressed_tensors")
    if dequantize:
        options["quantization_config"] = transformers.CompressedTensorsConfig(dequantize=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "You passed `quantization_config`")
        theirs, problems = type(model).from_pretrained(directory, output_loading_info=True, **options)
    assert not any(problems.values()), problems
    return theirs


def frozen_in(model):
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, FrozenLinear)}


def assert_read_back(theirs, ours, limit, tokens=TOKENS):
    """The logits within `limit`, and the same tensors, but for the rounding of a scale that is stored inverted."""
    assert relative_error(logits(theirs, tokens), logits(ours, tokens).cpu()) <= limit  # a first call decompresses
    for name, parameter in ours.named_parameters():
        assert_same(theirs.state_dict()[name], parameter.detach().cpu())
    for name, layer in frozen_in(ours).items():
        other = theirs.get_submodule(name)
        found, allowed = other.weight.detach(), 2**-7 if layer.format == "nvfp4" else 0
        if layer.format == "ternary":
            unpack = pytest.importorskip("transformers.integrations.bitnet").unpack_weights
            with torch.compiler.set_stance("force_eager"):
                found = unpack(found, other.weight_scale.dtype) / other.weight_scale
            allowed = 2 * torch.finfo(found.dtype).eps
        torch.testing.assert_close(found, layer.dequantize(found.dtype).cpu(), rtol=allowed, atol=0)


def quantization_config(directory):
    return json.loads((directory / "config.json").read_text())["quantization_config"]


@contextmanager
def no_room(size):
    """Writes fail as they do on a full disk, once a file has this size."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def contents(directory):
    """Every file's bytes and every folder, hidden or not."""
    return {str(path.relative_to(directory)): path.is_dir() or path.read_bytes() for path in directory.rglob("*")}
