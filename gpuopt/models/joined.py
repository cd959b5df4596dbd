"""The projections that an inference engine joins into one matrix."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn

# Siblings that vLLM joins into one matrix, in its order.
COMMONLY_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("query", "key", "value"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
)
# A released `freeze` gave each of the others its own scale, so `export` must go on taking those.
FUSED_WHEN_SERVED = (*COMMONLY_FUSED, ("wq", "wk", "wv"), ("in_proj_qkv", "in_proj_z"), ("in_proj_b", "in_proj_a"))


def _split_name(name: str) -> tuple[str, str]:
    """That of a layer's parent, and its own. PEFT wraps a layer in place."""
    parent, _, own = name.removesuffix(".base_layer").rpartition(".")
    return parent, own


def fused_when_served(names: Iterable[str], known: Sequence[Sequence[str]] = FUSED_WHEN_SERVED) -> list[list[str]]:
    """The sets of these layers that an inference engine is known to join into one matrix, each in its order."""
    named = {_split_name(name): name for name in names}
    parents = dict.fromkeys(parent for parent, _ in named)
    groups = ([named[parent, own] for own in owns if (parent, own) in named] for parent in parents for owns in known)
    return [group for group in groups if len(group) > 1]


def sharing_a_scale(layers: dict[str, Any], inputs: dict[nn.Module, int]) -> list[list[str]]:
    """The sets of these layers that need one NVFP4 tensor scale, since an engine may join them.

    Beside those that it is known to join, these are any siblings that have the same number in `inputs`.
    """
    group_of: dict[str, object] = {
        name: (_split_name(name)[0], inputs.get(layer, name)) for name, layer in layers.items()
    }
    groups: dict[object, list[str]] = {}
    for name, key in group_of.items():
        groups.setdefault(key, []).append(name)
    for first, *others in fused_when_served(layers):
        for other in others:
            if group_of[other] != group_of[first]:
                groups[group_of[first]] += (moved := groups.pop(group_of[other]))
                group_of |= dict.fromkeys(moved, group_of[first])
    return [group for group in groups.values() if len(group) > 1]
