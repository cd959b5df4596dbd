"""Exports of SmolLM2-135M-Instruct's first two blocks. GPUOPT_TEST_BLOCKS=30 takes the whole model."""

import copy
import os
import textwrap

import pytest
import torch

import gpuopt
from tests.models.io.checkpoints import COMPRESSED, assert_read_back, frozen, frozen_in, logits, read_back
from tests.oracle import relative_error
from tests.quant.test_real_tensors import MODEL


@pytest.fixture(scope="module")
def pretrained():
    transformers, blocks = pytest.importorskip("transformers"), int(os.environ.get("GPUOPT_TEST_BLOCKS", 2))
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, num_hidden_layers=blocks)
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    except OSError as error:
        pytest.skip(f"cannot load {MODEL}: {error}")
    return model, tokenizer(textwrap.TextWrapper.__doc__, return_tensors="pt").input_ids[:, :32]


@pytest.mark.filterwarnings("ignore:load this export with dtype")
@pytest.mark.parametrize("format", COMPRESSED)
def test_compressed_tensors_reads_it(pretrained, tmp_path, format):
    """In float32, where rounding hides nothing. The reader rounds NVFP4's weights to bfloat16 even so."""
    pytest.importorskip("compressed_tensors")
    model, tokens = frozen(copy.deepcopy(pretrained[0]), format), pretrained[1]
    gpuopt.export(model, tmp_path)
    assert_read_back(read_back(model, tmp_path, dequantize=True), model, 5e-3 if format == "nvfp4" else 1e-5, tokens)


def test_the_bitnet_loader_reads_it(pretrained, tmp_path):
    """A last bit can flip an activation's rounding, which later blocks amplify. So each layer is checked alone too."""
    model, tokens = copy.deepcopy(pretrained[0]), pretrained[1]
    gpuopt.convert(model, "bitnet", fuse=False)
    gpuopt.export(frozen(model, "ternary"), tmp_path)
    theirs, errors = read_back(model, tmp_path), []
    assert_read_back(theirs, model, 0.05, tokens)
    for name, layer in frozen_in(model).items():
        other = theirs.get_submodule(name)
        layer.register_forward_hook(lambda _, args, y, other=other: errors.append(relative_error(other(*args), y)))
    logits(model, tokens)
    assert max(errors) < 1e-5
