"""Telling a model's output heads and routers by what becomes of their outputs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from gpuopt.models import discover, hf
from gpuopt.models.trace.inputs import runs_of
from gpuopt.models.trace.twin import Inputs, Twin
from gpuopt.runtime.compat import tree_leaves

Tensor = torch.Tensor
_MIXES = ("mm", "bmm", "addmm", "baddbmm", "convolution", "_grouped_mm")
_CHOOSES = ("topk", "sort", "argmax", "max", "multinomial")


class Roles(NamedTuple):
    heads: list[nn.Module]
    routers: set[nn.Module]
    is_guess: bool  # the head is only the last Linear
    inputs: dict[nn.Module, int]  # of each Linear that was called: a number, which those that read one tensor share


def _is_choice(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.int32, torch.int64)


class _Origins:
    """Follows each Linear's output until a product mixes it with others or it is added to a residual."""

    def __init__(self, model: nn.Module, linears: discover.Linears) -> None:
        mixtures = [module for module in model.modules() if any(map(discover.is_experts, module.children()))]
        self.beside_experts = {child for mixture in mixtures for child in mixture.children()}
        self.linears, self.routers = linears, set[nn.Module]()
        self.inputs: dict[nn.Module, int] = {}  # as in `Roles`
        self.spent = set[nn.Module]()  # another layer has read their outputs
        self.found: dict[int, tuple[Tensor, frozenset[nn.Module]]] = {}  # of each tensor that follows from an input

    def of(self, values: Any) -> frozenset[nn.Module]:
        return frozenset().union(*(self.found[id(x)][1] for x in tree_leaves(values) if id(x) in self.found))

    def mark(self, values: Any, origins: frozenset[nn.Module]) -> None:
        self.found |= {id(x): (x, origins) for x in tree_leaves(values) if isinstance(x, Tensor)}

    def call(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self.mark([x for x in tree_leaves((args, kwargs)) if id(x) not in self.found], frozenset())
        read = self.of((args, kwargs)) if module in self.linears else frozenset()
        output = forward(*args, **kwargs)
        if module in self.beside_experts and any(_is_choice(x) for x in tree_leaves(output)):
            self.routers |= self.linears.keys() & module.modules()  # however deep it is, or if it calls none
        if module in self.linears:
            self.spent |= read
            self.inputs.setdefault(module, id(tree_leaves((args, kwargs))[0]))  # `found` keeps the tensor alive
            self.mark(output, frozenset({module}))
        return output

    def watch(self, op: Any, tensors: list[Tensor], result: Any) -> None:
        name, origins = op.overloadpacket.__name__, self.of(tensors)
        followed = [x for x in tensors if id(x) in self.found]
        if not followed:
            return
        # A maximum over anything but the features pools, and chooses nothing.
        is_by_token = isinstance(result, tuple) and result[0].shape in (
            tensors[0].shape[:-1],
            (*tensors[0].shape[:-1], 1),
        )
        if name in _CHOOSES and (name != "max" or is_by_token):
            self.routers |= origins
        if name == "mul" and len(followed) == 2 and result.dim() > 1 and result.shape[-1] > 1:
            gates = self.of([x for x in followed if x.shape[-1:] == (1,)])  # one number that weighs a whole token
            self.routers |= {gate for gate in gates if discover.features_of(gate)[1] == 1}
        addends = [x for x in followed if name in ("add", "add_") and result.dim() > 1 and x.shape == result.shape]
        is_residual = len(addends) == 2 and not all(self.of(x) - self.spent for x in addends)  # and not two heads
        mixes = name in _MIXES or "attention" in name or name.startswith("index_add")
        self.mark(result, frozenset() if mixes or is_residual else origins)


def find_roles(model: nn.Module, linears: discover.Linears, inputs: Inputs | None = None, named: Any = None) -> Roles:
    """Heads are those `named`; else recorded, if a recording covers the model; else `discover.guess_heads`'s.

    Raises:
        ValueError: `inputs` are given, and the forward fails on them before it calls any Linear.
    """
    origins, heads, covered = _Origins(model, linears), set[nn.Module](), set[nn.Module]()
    for part, example in runs_of(model, inputs).items():
        outputs, error = (twin := Twin(origins.call, origins.watch)).run(part, example)
        twin.close()
        if inputs is not None and error is not None and not origins.inputs:
            raise ValueError(f"example_inputs must be arguments of the model's forward, which raised {error}")
        finals = tree_leaves([hf.final_outputs(output) for output in outputs])
        if any(id(x) in origins.found for x in finals):
            heads |= origins.of(finals)
            covered |= set(part.modules())
    heads = (heads - origins.spent or heads) | hf.declared_heads(model)
    candidates = [linear for linear, names in linears.items() if not hf.is_adapter(names)]
    if named is not None:
        matched = discover.match_patterns("head", named, model, linears)
        found, is_guess = [linear for linear in candidates if linear in matched], False
    else:
        found, is_guess = discover.guess_heads(model, candidates)
        if len(candidates) > 1 and covered.issuperset(candidates):
            unseen = set(found) - origins.inputs.keys()  # the recording says nothing of these
            found, is_guess = [each for each in candidates if each in heads | unseen], is_guess and bool(unseen)
    return Roles(found, origins.routers - set(found), is_guess, origins.inputs)


def sensitive_layers(
    model: nn.Module, linears: discover.Linears, roles: Roles, include: Any, include_head: bool, verb: str
) -> dict[nn.Module, str]:
    """The layers that stay in high precision unless they are asked for, each with its reason."""
    reasons = dict.fromkeys(
        hf.kept_in_float32(model) & linears.keys(), f"the model keeps it in float32 (include= {verb} it)"
    )
    reasons |= dict.fromkeys(roles.routers, f"a router (include= {verb} it)")
    asked = discover.match_patterns("include", include, model, linears)
    reasons = {layer: reason for layer, reason in reasons.items() if layer not in asked}
    return reasons | (
        {} if include_head else dict.fromkeys(roles.heads, f"the output head (include_head=True {verb} it)")
    )
