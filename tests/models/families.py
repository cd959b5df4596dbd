"""Tiny models of transformers' own classes, with a batch for each."""

import pytest
import torch

from tests.models.zoo import loss_of

_DECODER = dict(hidden_size=48, intermediate_size=72, num_hidden_layers=2, num_attention_heads=3, vocab_size=61)
_GROUPED = dict(_DECODER, num_key_value_heads=1, head_dim=16, pad_token_id=0, bos_token_id=1, eos_token_id=2)
_T5 = dict(d_model=48, d_ff=72, d_kv=16, num_layers=2, num_heads=3, vocab_size=61, decoder_start_token_id=0)
FAMILIES = {
    **{name: (f"{name}ForCausalLM", _GROUPED) for name in ("Llama", "Mistral", "Qwen2", "Qwen3", "Gemma", "Gemma2")},
    "Gemma3": ("Gemma3ForCausalLM", _GROUPED),
    "Olmo2": ("Olmo2ForCausalLM", _GROUPED),
    "GPT2": ("GPT2LMHeadModel", dict(n_embd=48, n_layer=2, n_head=3, vocab_size=61, bos_token_id=1, eos_token_id=2)),
    "Bert": ("BertForSequenceClassification", _DECODER),
    "ViT": ("ViTForImageClassification", dict(_DECODER, image_size=12, patch_size=4)),
    "T5": ("T5ForConditionalGeneration", _T5),
    "T5, gated": ("T5ForConditionalGeneration", dict(_T5, feed_forward_proj="gated-gelu")),
}


def make(family, device="cpu", dtype=torch.float32, **changes):
    """Norms get weights of their own, or a misplaced one would not show."""
    name, options = FAMILIES[family]
    kind = getattr(pytest.importorskip("transformers"), name)
    torch.manual_seed(0)
    model = kind(kind.config_class(**options | changes))
    for name, parameter in model.named_parameters():
        if "norm" in name.lower():
            parameter.data += 0.3 * torch.randn(parameter.shape)
    tokens = torch.randint(3, 61, (2, 19)).to(device)  # every device gets the same batch
    # One class for both samples, or their gradients nearly cancel and leave little but the rounding.
    batch = {"input_ids": tokens, "labels": torch.ones_like(tokens[:, 0]) if family in ("Bert", "ViT") else tokens}
    if family == "ViT":
        batch = {"pixel_values": torch.randn(2, 3, 12, 12).to(device, dtype), "labels": batch["labels"]}
    return model.to(device, dtype).train(), batch


def results_of(model, loss):
    """The loss, and each parameter's gradient by its name. Sharded ones are gathered."""
    named = getattr(model, "_orig_mod", model).named_parameters()  # under torch.compile's wrapper
    grads = {name: parameter.grad for name, parameter in named if parameter.grad is not None}
    whole = {name: grad.full_tensor() if hasattr(grad, "full_tensor") else grad.clone() for name, grad in grads.items()}
    return {"loss": loss.detach(), **whole}


def step(model, batch):
    """The results of a forward and a backward, with the same dropout each time."""
    model.zero_grad()
    torch.manual_seed(1)
    loss = loss_of(model(**batch))
    loss.backward()
    return results_of(model, loss)


def all_gradients(results):
    return torch.cat([grad.flatten().double() for name, grad in results.items() if name != "loss"])


def assert_near(found, expected, *, loss, gradient):
    """The loss and each gradient on its own: the norm of the error, over that of the true value, is within the limit.

    A gradient's error must also not lie along the gradient for more than half of the limit. Rounding points in every
    direction, so this shows a wrong factor that the limit alone would let through.
    """
    assert found.keys() == expected.keys()
    noise = 1e-8 * all_gradients(expected).norm()  # softmax ignores a key's bias, whose gradient is rounding alone
    for name in expected:
        true = expected[name].double()
        error, size = found[name].double() - true, true.norm()
        if name == "loss":
            assert error.abs() <= loss * size, f"the loss is off by {error / size:.2g}"
            continue
        assert error.norm() <= gradient * size + noise, f"{name} is off by {error.norm() / size:.2g}"
        along = (error * true).sum().abs() / size if size else 0
        assert along <= gradient / 2 * size + noise, f"{name} is scaled wrongly by {along / size:.2g}"


def fused_nodes(loss):
    """How many fused nodes the graph holds."""
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    specs = [function.node.spec for function in seen if hasattr(function, "node")]
    return sum(spec.projections > 1 or spec.norm is not None for spec in specs)
