"""Tiny models of many families, none of which gpuopt knows by name."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

SIZES = dict(hidden_size=64, intermediate_size=96, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2)
TEXT = dict(SIZES, head_dim=16, vocab_size=64, pad_token_id=0, bos_token_id=1, eos_token_id=2)
_EXPERTS = dict(num_experts_per_tok=2, moe_intermediate_size=32)
_LATENT = dict(q_lora_rank=32, kv_lora_rank=32, qk_rope_head_dim=8, qk_nope_head_dim=8, v_head_dim=16, head_dim=8)
_DELTA = dict(linear_key_head_dim=16, linear_value_head_dim=16, linear_num_key_heads=2, linear_num_value_heads=4)
CHANGES = {
    "deepseek_v3": dict(
        _LATENT, **_EXPERTS, num_key_value_heads=4, n_routed_experts=4, n_group=1, topk_group=1, first_k_dense_replace=1
    ),
    "falcon": dict(head_dim=None),
    "gemma3_text": dict(final_logit_softcapping=0.5),
    "gemma4_text": dict(global_head_dim=16, vocab_size_per_layer_input=64, hidden_size_per_layer_input=16),
    "glm4_moe": dict(_EXPERTS, n_routed_experts=4, first_k_dense_replace=1),
    "gpt_oss": dict(num_local_experts=4, num_experts_per_tok=2),
    "gptj": dict(rotary_dim=8),
    "granite": dict(logits_scaling=3.0, residual_multiplier=0.5),
    "hunyuan_v1_moe": dict(num_experts=4, moe_topk=2),
    "jamba": dict(attn_layer_period=2, attn_layer_offset=1, num_experts=2, use_mamba_kernels=False, mamba_dt_rank=8),
    "mixtral": dict(num_local_experts=4, output_router_logits=True),
    "opt": dict(ffn_dim=96, word_embed_proj_dim=64),
    "qwen2_moe": dict(_EXPERTS, num_experts=4, shared_expert_intermediate_size=48),
    "qwen3_5_moe_text": dict(
        _DELTA, **_EXPERTS, num_experts=4, shared_expert_intermediate_size=32, layer_types=["full_attention"] * 2
    ),
    "qwen3_5_text": dict(_DELTA, layer_types=["linear_attention", "full_attention"]),
    "qwen3_moe": dict(_EXPERTS, num_experts=4, output_router_logits=True),
}


def causal(family, **changes):
    transformers = pytest.importorskip("transformers")
    options = {key: value for key, value in (TEXT | CHANGES.get(family, {}) | changes).items() if value is not None}
    tokens = torch.randint(3, 60, (2, 12))
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **options))
    return model, {"input_ids": tokens, "labels": tokens}


def qwen3_vl():
    transformers = pytest.importorskip("transformers")
    rope = dict(rope_type="default", rope_theta=1e4, mrope_section=[4, 2, 2])
    vision = dict(depth=2, hidden_size=32, intermediate_size=48, num_heads=2, out_hidden_size=64, patch_size=2)
    config = transformers.Qwen3VLConfig(
        text_config=dict(TEXT, rope_parameters=rope),
        vision_config=dict(vision, num_position_embeddings=16, deepstack_visual_indexes=[0]),
        **dict(image_token_id=63, video_token_id=62, vision_start_token_id=61),
    )
    tokens = torch.cat((torch.tensor([[61, 63, 63, 63, 63]]), torch.randint(3, 60, (1, 14))), 1)
    image = dict(pixel_values=torch.randn(16, 24), image_grid_thw=torch.tensor([[1, 4, 4]]))
    batch = dict(image, input_ids=tokens, labels=tokens, mm_token_type_ids=(tokens == 63).int())
    return transformers.Qwen3VLForConditionalGeneration(config), batch


def gemma3():
    transformers = pytest.importorskip("transformers")
    vision = dict(SIZES, num_hidden_layers=1, image_size=8, patch_size=4)
    config = transformers.Gemma3Config(
        text_config=TEXT, vision_config=vision, mm_tokens_per_image=4, image_token_index=63
    )
    tokens = torch.randint(3, 60, (2, 12))
    return transformers.Gemma3ForConditionalGeneration(config), {"input_ids": tokens, "labels": tokens}


def timm_vit():
    vit = pytest.importorskip("timm.models.vision_transformer").VisionTransformer
    return vit(img_size=12, patch_size=4, num_classes=5, embed_dim=48, depth=2, num_heads=3), {
        "x": torch.randn(2, 3, 12, 12)
    }


def diffusers_dit():
    sizes = dict(num_attention_heads=2, attention_head_dim=16, in_channels=4, num_layers=2, sample_size=8)
    batch = dict(
        hidden_states=torch.randn(2, 4, 8, 8), timestep=torch.tensor([3, 7]), class_labels=torch.tensor([1, 2])
    )
    return pytest.importorskip("diffusers").DiTTransformer2DModel(**sizes), batch


class Norm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.eps, self.gain = 1e-5, nn.Parameter(torch.ones(width))

    def forward(self, x):
        return (x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + self.eps)).type_as(x) * self.gain


class Block(nn.Module):
    """All in one forward, with q, k and v in one layer, and gate and up in another."""

    def __init__(self, width=48, hidden=80):
        super().__init__()
        self.first, self.second = Norm(width), nn.Parameter(torch.ones(width))
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.wide, self.narrow = nn.Linear(width, 2 * hidden), nn.Linear(hidden, width)

    def forward(self, x, cos, sin):
        def rotate(heads):
            low, high = heads.chunk(2, dim=-1)
            return cos * heads + sin * torch.cat([-high, low], dim=-1)

        q, k, v = (part.unflatten(-1, (-1, 16)).transpose(1, 2) for part in self.qkv(self.first(x)).chunk(3, dim=-1))
        attended = F.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        up, gate = self.wide(F.rms_norm(x, x.shape[-1:], self.second)).chunk(2, dim=-1)
        return self.narrow(up * F.silu(gate)) + x


class Decoder(nn.Module):
    """Hand-written, with its head registered first."""

    def __init__(self):
        super().__init__()
        self.out, self.table, self.blocks = nn.Linear(48, 64), nn.Embedding(64, 48), nn.ModuleList([Block(), Block()])
        self.register_buffer("angles", torch.outer(torch.arange(32), torch.rand(8)).repeat(1, 2))

    def forward(self, tokens, targets=None):
        x, angles = self.table(tokens), self.angles[: tokens.shape[1]]
        for block in self.blocks:
            x = block(x, angles.cos(), angles.sin())
        logits = 4 * torch.tanh(self.out(x) / 5)
        loss = None if targets is None else F.cross_entropy(logits[:, :-1].reshape(-1, 64), targets[:, 1:].flatten())
        return logits, loss


def hand_written():
    tokens = torch.randint(64, (2, 12))
    return Decoder(), {"tokens": tokens, "targets": tokens}


OTHERS = {each.__name__: each for each in (qwen3_vl, gemma3, timm_vit, diffusers_dit, hand_written)}


def build(family, **changes):
    """A model, a batch, and the options that `convert` needs. Norms get weights of their own."""
    torch.manual_seed(0)
    model, batch = OTHERS[family]() if family in OTHERS else causal(family, **changes)
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1 and any(word in name for word in ("norm", "gain", "second")):
            parameter.data += 0.3 * torch.randn(parameter.shape)
    return model.train(), batch, {} if "labels" in batch else {"example_inputs": batch}


def loss_of(output):
    if isinstance(output, tuple):
        return output[1]
    if isinstance(output, torch.Tensor) or "loss" not in output:
        return getattr(output, "sample", output).sin().mean()
    return output.loss
