"""Training jobs: transformers' models in bf16, in published shapes at full depth, with random weights."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch

Model = Any


@dataclass(frozen=True)
class Job:
    family: str
    sizes: tuple[int, ...]  # hidden, MLP, layers, heads, key-value heads, vocabulary
    batch: tuple[int, int]
    config: dict[str, Any] = field(default_factory=dict)
    checkpoint: bool = False  # each block
    lora: bool = False  # rank 16 on all Linears, with bf16 adapters
    dropout: float = 0.0  # of the adapters. With any, they are float32, as PEFT makes them by default
    optimizer: bool = True  # PyTorch's fused AdamW

    def build(self) -> Model:
        from transformers import AutoConfig, AutoModelForCausalLM

        names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
        sizes = dict(zip((*names, "vocab_size"), self.sizes, strict=True))
        config = AutoConfig.for_model(self.family, **sizes, **self.config, use_cache=False)
        with torch.device("cuda"):
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
        if not self.lora:
            return model
        from peft import LoraConfig, get_peft_model

        lora = LoraConfig(r=16, lora_dropout=self.dropout, target_modules="all-linear")
        return get_peft_model(model, lora, autocast_adapter_dtype=self.dropout > 0).base_model.model

    def tokens(self) -> torch.Tensor:
        return torch.randint(self.sizes[-1], self.batch, device="cuda")


_QWEN3 = dict(head_dim=128, tie_word_embeddings=True)
_EXPERTS = dict(head_dim=128, moe_intermediate_size=768, num_experts=128, num_experts_per_tok=8, norm_topk_prob=True)
_8B = (4096, 14336, 32, 32, 8, 128256)
JOBS = {
    "qwen3-0.6b": Job("qwen3", (1024, 3072, 28, 16, 8, 151936), (8, 2048), _QWEN3),
    "llama-1b": Job("llama", (2048, 8192, 16, 32, 8, 128256), (8, 2048), dict(tie_word_embeddings=True)),
    "qwen3-4b": Job("qwen3", (2560, 9728, 36, 32, 8, 151936), (2, 2048), _QWEN3),
    "llama-8b": Job("llama", _8B, (2, 4096), checkpoint=True),
    "llama-8b-lora": Job("llama", _8B, (2, 2048), lora=True),
    "qwen3-moe": Job("qwen3_moe", (2048, 6144, 6, 32, 4, 151936), (4, 4096), _EXPERTS),
}
LORA_WITH_DROPOUT = replace(JOBS["llama-8b-lora"], dropout=0.05)
ANOTHER_FAMILY = Job("smollm3", (2048, 11008, 36, 16, 4, 128256), (4, 2048), dict(tie_word_embeddings=True))
FOUR_LAYERS = Job("llama", (4096, 14336, 4, 32, 8, 32000), (4, 4096), optimizer=False)
SMALL = Job("llama", (768, 2048, 12, 12, 12, 32000), (16, 1024), optimizer=False)
