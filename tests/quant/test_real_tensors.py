"""The three products on X, W and dY captured from SmolLM2-135M-Instruct.

For a machine that cannot download the model, `python -m tests.quant.test_real_tensors FILE` saves the tensors
and GPUOPT_TEST_CAPTURE=FILE reads them.
"""

import inspect
import os
import sys
import textwrap

import pytest
import torch

from tests.oracle import assert_linear, relative_error, run
from tests.rounding import rounded

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The first block, the last, and the one that makes the model's massive activations.
LAYERS = [
    f"model.layers.{block}.{name}"
    for block in (0, 11, 29)
    for name in ("self_attn.k_proj", "self_attn.o_proj", "mlp.gate_proj", "mlp.down_proj")
]


def capture():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokens = AutoTokenizer.from_pretrained(MODEL)(inspect.getsource(textwrap), return_tensors="pt").input_ids[:, :500]
    seen = {}
    for name in LAYERS:
        model.get_submodule(name).register_forward_hook(lambda _, args, y, name=name: seen.update({name: (args[0], y)}))
    loss = model(tokens, labels=tokens).loss
    grads = torch.autograd.grad(loss, [seen[name][1] for name in LAYERS])
    return {
        name: [tensor.detach().bfloat16() for tensor in (seen[name][0][0], model.get_submodule(name).weight, dy[0])]
        for name, dy in zip(LAYERS, grads, strict=True)
    }


@pytest.fixture(scope="module")
def captured():
    if "GPUOPT_TEST_CAPTURE" in os.environ:
        return torch.load(os.environ["GPUOPT_TEST_CAPTURE"])
    try:
        return capture()
    except (ImportError, OSError) as error:
        pytest.skip(f"cannot load {MODEL}: {error}")


def test_products_on_real_tensors(real_device, captured):
    for name, tensors in captured.items():
        x, weight, dy = (tensor.to(real_device) for tensor in tensors)
        exact = assert_linear(x, weight, None, dy, "mxfp8-exact")
        folded = assert_linear(x, weight, None, dy, "mxfp8-folded")
        local = assert_linear(x, weight, None, dy, "mxfp8-local")
        blocks = run(x, weight, None, dy, "fp8-block")
        true = run(x.double(), weight.double(), None, dy.double(), None, lambda x, w, _, recipe: x @ w.T)
        for product in range(3):
            error = relative_error(exact[product], true[product])
            assert error < 0.1, name
            assert relative_error(folded[product], true[product]) < 1.02 * error, name
            assert relative_error(local[product], true[product]) < 1.02 * error, name
            assert relative_error(blocks[product], true[product]) < 1.02 * error, name


def test_local_scales_are_no_further_from_exact_than_folded_ones(captured):
    for name, (x, weight, dy) in captured.items():
        for a, b in ((x, weight), (dy, weight.T), (dy.T, x.T)):
            exact = rounded(a) @ rounded(b).T
            local, folded = (rounded(a, folded=kind) @ rounded(b, folded=True).T for kind in ("local", True))
            assert relative_error(local, exact) <= 1.001 * relative_error(folded, exact), name


if __name__ == "__main__":
    torch.save(capture(), sys.argv[1])
