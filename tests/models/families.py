"""Tiny models of transformers' own classes, with a batch for each."""

import pytest
import torch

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
    tokens = torch.randint(3, 61, (2, 19), device=device)
    batch = {"input_ids": tokens, "labels": tokens[:, 0] % 2 if family in ("Bert", "ViT") else tokens}
    if family == "ViT":
        batch = {"pixel_values": torch.randn(2, 3, 12, 12).to(device, dtype), "labels": batch["labels"]}
    return model.to(device, dtype).train(), batch


def step(model, batch):
    """The loss and the gradients, with the same dropout each time."""
    model.zero_grad()
    torch.manual_seed(1)
    loss = model(**batch).loss
    loss.backward()
    grads = [parameter.grad.flatten().double() for parameter in model.parameters() if parameter.grad is not None]
    return loss.detach(), torch.cat(grads)


def assert_near(found, expected, limit):
    for actual, true in zip(found, expected, strict=True):
        assert (actual - true).norm() <= limit * true.norm(), (actual - true).norm() / true.norm()


def fused_nodes(loss):
    """How many fused nodes the graph holds."""
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return sum("MXFused" in node.name() for node in seen)
