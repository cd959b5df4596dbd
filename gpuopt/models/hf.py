"""What is known about the classes of transformers and of PyTorch. Classes go by name, so nothing is imported."""

from typing import Any, NamedTuple

from torch import nn

from gpuopt.nn.activation import GELU
from gpuopt.nn.fusion import Patched
from gpuopt.ops.activation.function import APPROXIMATIONS


class Reader(NamedTuple):
    """The children that a module applies to its input: side by side, or as an MLP around the `activation` child."""

    layers: tuple[str, ...]
    activation: str | None = None


_DECODERS = ("Llama", "Mistral", "Qwen2", "Qwen3", "Gemma", "Gemma2", "Gemma3")
_QKV = Reader(("q_proj", "k_proj", "v_proj"))

READERS = {
    **{f"{family}Attention": _QKV for family in (*_DECODERS, "ViT")},
    **{f"{family}MLP": Reader(("gate_proj", "up_proj", "down_proj"), "act_fn") for family in _DECODERS},
    **dict.fromkeys(("BertSelfAttention", "ViTSelfAttention"), Reader(("query", "key", "value"))),
    "GPT2MLP": Reader(("c_fc", "c_proj"), "act"),
    "ViTMLP": Reader(("fc1", "fc2"), "activation_fn"),
    "T5Attention": Reader(("q", "k", "v")),
    # T5's MLPs have dropout before their last layer.
    "T5DenseActDense": Reader(("wi",)),
    "T5DenseGatedActDense": Reader(("wi_0", "wi_1")),
}
CROSS_ATTENTION = "EncDecAttention"  # T5's name for an attention whose keys come from another input

# For each block, the norms whose result goes to one child and nowhere else, each with that child.
BLOCKS = {
    **{
        f"{family}DecoderLayer": {
            "input_layernorm": "self_attn",
            "pre_feedforward_layernorm" if family in ("Gemma2", "Gemma3") else "post_attention_layernorm": "mlp",
        }
        for family in _DECODERS
    },
    "T5LayerSelfAttention": {"layer_norm": "SelfAttention"},
    "T5LayerFF": {"layer_norm": "DenseReluDense"},
}

# Siblings that vLLM joins into one matrix.
FUSED_WHEN_SERVED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("query", "key", "value"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
)

_TANH_FORMS = ("GELUTanh", "PytorchGELUTanh", "NewGELUActivation", "FastGELUActivation", "AccurateGELUActivation")
_ACTIVATIONS = {"GELUActivation": "gelu", "SiLUActivation": "silu", **dict.fromkeys(_TANH_FORMS, "gelu-tanh")}


def transformers_name(module: Any) -> str | None:
    """The name of the module's class, if transformers defines it. A user's subclass has another module."""
    defined = module._original if isinstance(module, Patched) else type(module)
    return defined.__name__ if defined.__module__.startswith("transformers.") else None


def activation_of(module: Any) -> str | None:
    """Which of gpuopt's activations the module computes, if any."""
    if type(module) in (nn.GELU, GELU):
        return APPROXIMATIONS.get(module.approximate)
    if type(module) in (nn.SiLU, nn.ReLU):
        return "silu" if type(module) is nn.SiLU else "relu"
    return _ACTIVATIONS.get(transformers_name(module) or "")


def is_pretrained(module: nn.Module) -> bool:
    return any(base.__name__ == "PreTrainedModel" for base in type(module).mro())
