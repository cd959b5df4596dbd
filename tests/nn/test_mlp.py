"""`MXMLP`."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gpuopt
from tests.models.families import fused_nodes
from tests.quant.nodes import assert_same, step


def formula(mlp, x):
    x = x if mlp.norm is None else F.rms_norm(x, (40,), mlp.norm.weight)
    up = F.linear(x, mlp.up_proj.weight, mlp.up_proj.bias)
    hidden = F.gelu(up) if mlp.gate_proj is None else F.gelu(F.linear(x, mlp.gate_proj.weight, mlp.gate_proj.bias)) * up
    return (F.linear(hidden, mlp.down_proj.weight, mlp.down_proj.bias),)


@pytest.mark.parametrize(("gated", "norm"), [(True, gpuopt.RMSNorm), (False, None), (True, nn.RMSNorm)])
def test_follows_its_formula_in_one_node_or_with_a_hook(real_device, gated, norm):
    mlp = gpuopt.MXMLP(40, 72, bias=True, gated=gated, activation="gelu", norm=norm and norm(40)).to(real_device)
    x = torch.randn(3, 11, 40, device=real_device, requires_grad=True)
    found = step(mlp, lambda x: (mlp(x),), x)
    assert fused_nodes(mlp(x)) == 1
    for actual, true in zip(found, step(mlp, lambda x: formula(mlp, x), x), strict=True):
        assert (actual - true).norm() < 0.1 * true.norm()
    with mlp.up_proj.register_forward_hook(lambda *_: None):
        assert fused_nodes(mlp(x)) == 0
        assert_same(step(mlp, lambda x: (mlp(x),), x), found, bits=False)
    with torch.inference_mode():
        assert torch.equal(mlp(x), found[0])


def test_has_llama_s_keys():
    assert list(gpuopt.MXMLP(8, 16, device="meta").state_dict()) == [
        f"{name}_proj.weight" for name in ("gate", "up", "down")
    ]


@pytest.mark.parametrize("options", [{"activation": "tanh"}, {"gated": 1}, {"norm": True}, {"recipe": "fp7"}])
def test_names_a_bad_argument(options):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(options))}"):
        gpuopt.MXMLP(8, 16, **options)


def test_names_a_bad_input():
    with pytest.raises(ValueError, match=r"x must have shape \[\.\.\., 8\]"):
        gpuopt.MXMLP(8, 16)(torch.randn(2, 9))
