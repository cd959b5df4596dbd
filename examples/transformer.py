"""A byte-level transformer in plain PyTorch. It knows nothing of gpuopt, and is given its norm and activation."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn

HEAD_SIZE = 64
VOCABULARY = 256
Maker = Callable[..., nn.Module]


def rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    """Rotary position embedding."""
    first, second = x.chunk(2, dim=-1)
    return torch.addcmul(x * cos.to(x.dtype), torch.cat((-second, first), dim=-1), sin.to(x.dtype))


class Block(nn.Module):
    def __init__(self, width: int, norm: Maker, activation: Maker) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = norm(width), norm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.activation = activation()
        self.down = nn.Linear(4 * width, width, bias=False)

    def forward(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, -1, HEAD_SIZE)).unbind(2)
        q, k, v = (part.transpose(1, 2) for part in (rotate(q, cos, sin), rotate(k, cos, sin), v))
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(self.activation(self.up(self.mlp_norm(x))))


class Transformer(nn.Module):
    cos: torch.Tensor
    sin: torch.Tensor

    def __init__(self, width: int, depth: int, context: int, norm: Maker, activation: Maker) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList(Block(width, norm, activation) for _ in range(depth))
        self.norm = norm(width)
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        frequencies = 10_000 ** -(torch.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)
        angles = torch.outer(torch.arange(context), frequencies).repeat(1, 2)[:, None]
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", angles.sin(), persistent=False)

    def forward(self, sequences: torch.Tensor) -> torch.Tensor:
        """The mean loss, in nats, of predicting each byte of [batch, context + 1] from those before it."""
        x = self.embed(sequences[:, :-1])
        for block in self.blocks:
            x = block(x, self.cos, self.sin)
        return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1).float(), sequences[:, 1:].flatten())
