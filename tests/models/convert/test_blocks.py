"""Blocks of plain PyTorch and of transformers: fusing them, keeping them and checkpointing them."""

import copy
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils import checkpoint as checkpoints

import gpuopt
from tests import oracle
from tests.models import families
from tests.models.stacks import block, run, saved_elements, stack
from tests.quant.nodes import assert_same


def test_a_sequential_fuses_its_runs():
    model, x = stack(), torch.randn(20, 16, requires_grad=True)
    report = gpuopt.convert(model, include_head=True)
    assert report.fused["1"] == "RMSNorm > Linear > gelu > Linear" and report.fused[""] == "RMSNorm > Linear"
    assert type(model[4]) is gpuopt.RMSNorm and type(model[1][2]) is gpuopt.GELU
    found = run(model, x)
    assert families.fused_nodes(model(x)) == 4 and type(model[1][1:]) is nn.Sequential
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert families.fused_nodes(model(x)) == 0
        assert_same(run(model, x), found)
    with pytest.raises(ValueError, match="must end in normalized_shape"):
        model[1](x)


def test_fuse_false_and_skip_leave_norms_and_activations_alone():
    model = stack()
    assert not gpuopt.convert(copy.deepcopy(model), fuse=False).fused
    gpuopt.convert(model, skip="2")
    assert [type(layer) for layer in model[2]] == [type(layer) for layer in block()] and type(model[2]) is nn.Sequential
    mixed = nn.ModuleList([stack(), block().double()])
    assert set(gpuopt.convert(mixed).unfused.values()) >= {"the model holds float64"}
    assert mixed[1](torch.randn(2, 32).double()).dtype == torch.float64


def test_keeps_the_first_and_last_blocks_of_each_stack():
    report = gpuopt.convert(stack(4), keep_first=1, keep_last=2)
    assert list(report.converted) == ["0", "2.1", "2.3"]
    assert (report.skipped["1.1"], report.skipped["3.3"]) == ("keep_first=1", "keep_last=2")
    names = gpuopt.convert(families.make("T5")[0], keep_last=1).converted
    assert {name[:15] for name in names} == {"encoder.block.0", "decoder.block.0"}
    names = gpuopt.convert(nn.Transformer(32, 2, 2, 2, 48, batch_first=True), keep_first=1, include_head=True).converted
    assert {name[:16] for name in names} == {"encoder.layers.1", "decoder.layers.1"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep_last": 1}, "need blocks"),
        ({"checkpoint": True}, "need blocks"),
        ({"keep_first": -1}, "keep_first must be an integer"),
        ({"fuse": "no"}, "fuse must be True or False"),
        ({"fused_loss": True}, "fused_loss needs a model"),
        ({"fused_loss": True, "include_head": True}, "include_head must be False"),
    ],
)
def test_a_refused_option_changes_nothing(options, message):
    model = block()
    with pytest.raises((TypeError, ValueError), match=message):
        gpuopt.convert(model, **options)
    assert [type(module) for module in model.modules()] == [type(module) for module in block().modules()]


@pytest.mark.parametrize("recipe", ["mxfp8", "nvfp4"])
def test_checkpointing_gives_the_same_gradients(real_device, recipe):
    model, x = stack().to(real_device), torch.randn(40, 16, device=real_device, requires_grad=True)
    each_block = copy.deepcopy(model)
    gpuopt.convert(model, recipe)
    gpuopt.convert(each_block, recipe, checkpoint=True)
    expected = run(model, x)
    assert_same(run(each_block, x), expected)
    assert saved_elements(each_block, x) < saved_elements(model, x) / 2

    def keeping_ours(_, op, *args, **kwargs):
        return op.namespace == "gpuopt"

    contexts = [partial(checkpoints.create_selective_checkpoint_contexts, policy) for policy in (keeping_ours, [])]
    modes = [{"use_reentrant": True}, *({"use_reentrant": False, "context_fn": context} for context in contexts)]
    for mode in ({"use_reentrant": False}, *modes):
        assert_same(run(model, x, partial(checkpoints.checkpoint, model, **mode)), expected)


def test_checkpointed_blocks_compile_pickle_and_revert():
    model, x = stack().eval(), torch.randn(40, 16, requires_grad=True)
    kinds = [type(module) for module in model.modules()]
    gpuopt.convert(model, checkpoint=True)
    model = pickle.loads(pickle.dumps(model)).train()
    assert_same(run(model, x, torch.compile(model, fullgraph=True, backend="aot_eager")), run(model, x))
    gpuopt.revert(model)
    assert [type(module) for module in model.modules()] == kinds


@pytest.mark.parametrize("family", ["Llama", "GPT2"])
def test_checkpoints_a_transformers_model_that_has_a_cache(family):
    model, batch = families.make(family, use_cache=True)
    gpuopt.convert(model)
    expected, saved = families.step(model, batch), saved_elements(model, **batch)
    gpuopt.revert(model)
    gpuopt.convert(model, checkpoint=True)
    oracle.assert_same(families.step(model, batch), expected)
    assert saved_elements(model, **batch) < saved / 2
    gpuopt.revert(model)
    assert saved_elements(model, **batch) > saved and not model.get_input_embeddings()._forward_hooks


def test_checkpoints_torch_s_transformer_and_reverts_its_fast_path():
    model, x = nn.Transformer(32, 2, 2, 2, 48, batch_first=True), torch.randn(2, 9, 32, requires_grad=True)
    plain, forward = copy.deepcopy(model), lambda model, x: model(x, x, tgt_mask=torch.ones(9, 9).triu(1).bool())
    gpuopt.convert(plain)
    gpuopt.convert(model, checkpoint=True)
    assert_same(*(run(each, x, partial(forward, each)) for each in (model, plain)))
    gpuopt.revert(model)
    assert model.encoder.use_nested_tensor and not any(module._forward_pre_hooks for module in model.modules())


def test_revert_leaves_what_was_built_by_hand_and_refuses_a_parametrization():
    model = nn.ModuleList([gpuopt.MXLinear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)])
    gpuopt.convert(model, include_head=True)
    nn.utils.parametrizations.weight_norm(model[2])
    with pytest.raises(ValueError, match="got one on '2'"):
        gpuopt.revert(model)
    assert type(model[1]) is gpuopt.MXLinear
    nn.utils.parametrize.remove_parametrizations(model[2], "weight")
    gpuopt.revert(model)
    assert [type(layer) for layer in model] == [gpuopt.MXLinear, nn.Linear, nn.Linear]
