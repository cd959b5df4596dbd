"""The names in a checkpoint. As it saves, transformers renames some families' tensors, and splits or joins others."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import nn

from gpuopt.models.io.state import modules_of, some

Tensor = torch.Tensor


class StoredNames(NamedTuple):
    frozen: dict[str, str]  # for each frozen layer's name in the model
    matrices: list[str]  # of all else that an engine could take for a Linear, such as experts and their router
    rearranged: list[str]  # of the modules of any kind whose weights are split or joined
    experts: list[str]  # of the modules that hold experts, in the model and in the checkpoint


def as_stored(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    try:
        from transformers.core_model_loading import revert_weight_conversion
    except ImportError as error:
        raise ImportError('gpuopt.export needs transformers 5: pip install "transformers>=5"') from error
    return revert_weight_conversion(model, dict(state))


def stored_names(model: Any, state: dict[str, Tensor], parts: dict[str, dict[str, Tensor]]) -> StoredNames:
    """Found by having transformers convert blanks. Raises if it would do more to a frozen layer than rename it."""
    blanks = {name: torch.empty_like(tensor, device="meta") for name, tensor in state.items()}
    problem = f"model cannot be exported: as it saves a {type(model).__name__}, transformers rearranges the weights of"
    try:
        stored = as_stored(model, blanks)
    except (LookupError, RuntimeError, ValueError) as error:
        raise ValueError(f"{problem} frozen layers") from error
    places = {id(tensor): name for name, tensor in stored.items()}
    renamed = {name: places[id(blank)] for name, blank in blanks.items() if id(blank) in places}

    frozen, refused = {}, []
    for name, keys in parts.items():
        found = [renamed.get(f"{name}.{key}", "") for key in keys]
        frozen[name] = found[0].rpartition(".")[0]
        if found != [f"{frozen[name]}.{key}" for key in keys]:
            refused.append(name)
    if refused:
        raise ValueError(f"{problem} {some(refused)}. Skip them when freezing")

    tables = [name for name, module in modules_of(model) if isinstance(module, nn.Embedding)]
    known, whole = {renamed.get(f"{name}.weight") for name in (*parts, *tables)}, set(renamed.values())
    weights = {name: it for name, it in stored.items() if name.endswith(".weight") and name not in known}
    return StoredNames(
        frozen,
        [name.removesuffix(".weight") for name, it in weights.items() if it.dim() == 2],
        [name.removesuffix(".weight") for name in weights if name not in whole],
        experts_holding((*state, *stored)),
    )


def experts_holding(names: Iterable[str]) -> list[str]:
    """The modules called "experts" that these tensors or layers lie in."""
    return list(dict.fromkeys(found[0] for name in names if (found := re.match(r".*\.experts(?=\.)", name))))
