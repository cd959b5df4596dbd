"""A converted mixture of transformers under FSDP2 and under its own expert parallelism, against one process."""

import copy

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

import gpuopt
from tests.distributed.world import assert_near, check, gradients, share, shared_folder, whole
from tests.oracle import relative_error

# Sums in another order move a few values to the next FP8 code. Experts left in high precision err by 0.05.
TOLERANCE = 0.02


def mixture(mesh):
    sizes = dict(hidden_size=64, moe_intermediate_size=64, num_attention_heads=4, num_key_value_heads=2, head_dim=16)
    config = Qwen3MoeConfig(vocab_size=32, num_hidden_layers=1, num_experts=6, num_experts_per_tok=2, **sizes)
    return Qwen3MoeForCausalLM(config).to(mesh.device_type), torch.randint(32, (2, 40), device=mesh.device_type)


def converted(model):
    assert list(gpuopt.convert(model, "mxfp8-local", skip="*.self_attn").converted) == ["model.layers.0.mlp.experts"]
    return model


def step(model, tokens):
    model.zero_grad()
    model.train()(tokens, labels=tokens, use_cache=False).loss.backward()
    return {name: whole(grad).clone() for name, grad in gradients(model).items()}


@check
def sharded_experts_match_one_process(mesh):
    model, tokens = mixture(mesh)
    expected = step(converted(copy.deepcopy(model)), tokens)
    for converts_first in (True, False):
        sharded = converted(copy.deepcopy(model)) if converts_first else copy.deepcopy(model)
        for module in (sharded.model.layers[0].mlp.experts, sharded.model.layers[0], sharded):
            fully_shard(module, mesh=mesh)
        assert_near(step(sharded if converts_first else converted(sharded), share(tokens, mesh)), expected, TOLERANCE)


@check
def expert_parallelism_matches_one_process(mesh):
    from transformers.distributed import DistributedConfig

    (model, tokens), name = mixture(mesh), "model.layers.0.mlp.experts.down_proj"
    plain, expected = step(model, tokens), step(converted(copy.deepcopy(model)), tokens)
    assert relative_error(plain[name], expected[name]) > 2 * TOLERANCE
    with shared_folder() as folder:
        model.save_pretrained(folder)
        dist.barrier()
        # With the second, tokens travel and their weights are applied afterwards, so the activation rounds otherwise.
        for way, tolerance in (("all_reduce", TOLERANCE), ("all_to_all", 0.08)):
            config = DistributedConfig(tp_size=mesh.size(), ep_size=mesh.size(), ep_implementation=way)
            spread = converted(type(model).from_pretrained(folder, distributed_config=config))
            assert spread.get_parameter(name).to_local().shape[0] == 6 // mesh.size()
            assert_near(found := step(spread, tokens), expected, tolerance, way)
            assert relative_error(found[name], plain[name]) > 2 * TOLERANCE
            spread.model.layers[0].mlp.experts.recipe = gpuopt.Recipe(forward=None, input_grad=None, weight_grad=None)
            assert_near(step(spread, tokens), plain, 1e-4, way)
            gpuopt.revert(spread)
            assert_near(step(spread, tokens), plain, 1e-4, way)
