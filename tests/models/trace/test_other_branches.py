"""Whatever a forward does with a deferred value, recorded or not, it gets the model's own result."""

import copy

import pytest
import torch
import torch.nn.functional as F

import gpuopt
from gpuopt.nn.deferred.value import Deferred
from tests.models.families import assert_near, fused_nodes, make, results_of, step
from tests.models.trace.forwards import (
    Block,
    Doubled,
    added_in_place,
    added_to_another,
    added_to_itself,
    added_without_a_gradient,
    addend_changed,
    block,
    broadcast,
    changed_by_another_name,
    changed_through_a_view,
    checkpointed,
    data_assigned,
    dropped_out,
    exchanged,
    first_branch_unused,
    gate_changed_afterwards,
    gate_changed_first,
    gate_under_autocast,
    gate_used_twice,
    heads_changed_after_a_view,
    heads_changed_through_a_half,
    hooked_afterwards,
    in_a_dataclass,
    in_half,
    input_changed_afterwards,
    mlp,
    norm_changed_between_layers,
    norm_used_twice,
    only_for_tensors,
    only_in_evaluation,
    output_added_twice,
    output_through_a_function,
    output_used_twice,
    read_without_a_gradient,
    returned_early,
    rotary,
    rotary_of_two_tensors,
    rotary_the_other_way,
    scaled,
    stored,
    sum_changed_first,
    sum_returned,
    sum_used_twice,
    tables_that_train,
    term_changed_afterwards,
    through_a_function,
    through_a_reentrant_checkpoint,
    transposed,
    up_without_a_gradient,
    weight_changed,
    with_other_weights,
)
from tests.watch import Recorder

MLPS = [exchanged, norm_used_twice, gate_used_twice, gate_changed_first, up_without_a_gradient]
MLPS += [read_without_a_gradient, gate_under_autocast, dropped_out, returned_early, checkpointed]
MLPS += [data_assigned, in_a_dataclass, in_half]
BLOCKS = [sum_used_twice, sum_changed_first, output_used_twice, output_added_twice, added_to_another, added_to_itself]
BLOCKS += [broadcast, scaled, first_branch_unused, added_without_a_gradient, term_changed_afterwards, transposed]
ROTARIES = [rotary_the_other_way, rotary_of_two_tensors, heads_changed_through_a_half, heads_changed_after_a_view]
ROTARIES += [tables_that_train]
# PyTorch's own backward refuses these, or ours does.
FORWARD_ONLY = [gate_changed_afterwards, input_changed_afterwards, norm_changed_between_layers, changed_through_a_view]
HIDDEN = [through_a_function, through_a_reentrant_checkpoint, changed_by_another_name, weight_changed]
HIDDEN += [with_other_weights, only_for_tensors]


def converted(recorded, how):
    """Two blocks that run `how`: one that fuses what `recorded` does, and one whose layers are called one by one."""
    model, x = Block(recorded), torch.randn(2, 6, 32)
    plain = copy.deepcopy(model)
    gpuopt.convert(plain, head=(), fuse=False)
    report = gpuopt.convert(model, head=(), example_inputs=(x,))
    model.how = plain.how = how
    return model, plain, x, report


def results(model, x, trains):
    torch.manual_seed(1)
    with torch.set_grad_enabled(trains):
        y = model((x := x.clone().requires_grad_()) * 1)
    y = y["y"][0] if isinstance(y, dict) else getattr(y, "y", y)
    assert type(y) is torch.Tensor
    if not trains:
        return {"loss": y.sum(), "y": y}
    (loss := y.sin().sum()).backward()
    return results_of(model, loss) | {"y": y.detach(), "x": x.grad}


def assert_alike(recorded, how):
    model, plain, x, _ = converted(recorded, how)
    trains = how not in (*FORWARD_ONLY, changed_by_another_name, weight_changed, term_changed_afterwards)
    # A value that is used again after its node has run is computed again, and each part of its dY is quantized apart.
    twice = (mlp, gate_used_twice), (block, output_used_twice), (block, output_added_twice)
    limit = 0.06 if (recorded, how) in twice else 2e-3
    assert_near(results(model, x, trains), results(plain, x, trains), loss=1e-4, gradient=limit)
    return model


@pytest.mark.parametrize(
    ("how", "fused"),
    [
        (mlp, "RMSNorm > 2 Linears > silu > Linear > residual"),
        (rotary, "2 Linears; RMSNorm > rotary"),
        (block, "sum > RMSNorm > 2 Linears > silu > Linear > residual; LayerNorm > Linear"),
        (output_through_a_function, "sum > RMSNorm > 2 Linears > silu > Linear; LayerNorm > Linear"),
        (sum_used_twice, "RMSNorm > 2 Linears > silu > Linear > residual; LayerNorm > Linear"),
    ],
)
def test_the_usual_forwards_fuse(how, fused):
    assert converted(how, how)[-1].fused[""] == fused
    assert_alike(how, how)


@pytest.mark.parametrize("how", [*MLPS, *FORWARD_ONLY, *ROTARIES, *BLOCKS])
def test_a_branch_that_was_not_recorded(how):
    assert_alike(rotary if how in ROTARIES else block if how in BLOCKS else mlp, how)


@pytest.mark.parametrize("how", [*MLPS, *FORWARD_ONLY, *ROTARIES, *HIDDEN, *BLOCKS, output_through_a_function])
def test_a_branch_that_was_recorded(how):
    assert_alike(how, how)


@pytest.mark.parametrize("how", [*HIDDEN, hooked_afterwards])
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_a_use_that_cannot_be_followed_raises_unless_it_was_recorded(how):
    model, _, x, _ = converted(mlp, how)
    with pytest.raises(RuntimeError, match=r"Block\.forward .* fuse=False"):
        model(x.requires_grad_() * 1)


def test_a_block_adds_in_its_nodes_alone():
    """In both directions: each tensor's gradient comes from one node."""
    model, _, x, _ = converted(block, block)
    with Recorder() as recorder:
        model(x.requires_grad_()).backward(torch.ones_like(x))
    assert not [op for op, _ in recorder.calls if op.overloadpacket in (torch.ops.aten.add, torch.ops.aten.add_)]


def test_no_deferred_value_hides_a_tensors_attribute():
    kinds, public = [Deferred], {name for name in dir(torch.Tensor) if not name.startswith("_")}
    for kind in kinds:
        kinds += kind.__subclasses__()
        assert kind is Deferred or public.isdisjoint(vars(kind)), kind


def test_evaluation_is_recorded_too():
    model, plain, x, _ = converted(only_in_evaluation, only_in_evaluation)
    assert_near(results(model.eval(), x, True), results(plain.eval(), x, True), loss=1e-4, gradient=2e-3)


def test_the_gradient_of_a_returned_sum_is_whole_or_refused():
    model, plain, x, _ = converted(sum_returned, sum_returned)
    grads = [
        torch.autograd.grad((outputs := each(x.requires_grad_()))[0].sin().sum(), outputs[1]) for each in (model, plain)
    ]
    torch.testing.assert_close(*grads, rtol=0, atol=1e-3)
    total = converted(block, sum_returned)[0](x)[1]
    with pytest.raises(RuntimeError, match="gradient is now asked for"):
        total.retain_grad()


def test_a_norm_saves_a_copy_of_an_input_that_is_then_added_to():
    model, _, x, _ = converted(added_in_place, added_in_place)
    found, model.how = results(model, x, True), block
    model.zero_grad()
    assert_near(found, results(model, x, True), loss=1e-6, gradient=2e-3)


@pytest.mark.parametrize("how", [block, rotary])
def test_a_strict_export_has_the_same_gradients(how):
    model, plain, x, _ = converted(how, how)
    exported = torch.export.export(model, (x.clone().requires_grad_() * 1,), strict=True).module()
    assert_near(results(exported, x, True), results(plain, x, True), loss=1e-4, gradient=2e-3)


def test_a_compiled_block_passes_its_residual_on_too():
    model, _, x, _ = converted(block, block)
    assert "'passed'" in torch._dynamo.explain(model)(x.requires_grad_()).graphs[0].code


@torch.inference_mode()
@pytest.mark.parametrize(("recorded", "how"), [(mlp, changed_through_a_view), (block, addend_changed)])
def test_a_write_is_followed_where_there_is_no_version_counter(recorded, how):
    model, plain, x, _ = converted(recorded, how)
    torch.testing.assert_close(model(x.clone()), plain(x.clone()))


def test_a_value_that_is_stored_is_a_tensor():
    assert type(assert_alike(stored, stored).last) is torch.Tensor


def test_a_norm_that_is_needed_anyway_is_not_computed_twice():
    assert converted(norm_used_twice, norm_used_twice)[-1].fused[""] == "2 Linears > silu > Linear"


@pytest.mark.parametrize(
    ("child", "forward"),
    [
        ("mlp", lambda self, x: self.down_proj(self.act_fn(self.up_proj(x)) * self.gate_proj(x))),
        ("input_layernorm", lambda self, x: self.weight * F.layer_norm(x, x.shape[-1:])),
        ("mlp.act_fn", lambda self, x: torch.tanh(x)),
    ],
)
@pytest.mark.parametrize("first", [False, True])
def test_a_class_that_is_patched_before_or_after(monkeypatch, child, forward, first):
    model, batch = make("Llama")
    plain = copy.deepcopy(model)
    gpuopt.convert(plain, fuse=False)
    if not first:
        gpuopt.convert(model)
    monkeypatch.setattr(type(plain.model.layers[0].get_submodule(child)), "forward", forward)
    if first:
        gpuopt.convert(model)
    assert_near(step(model, batch), step(plain, batch), loss=1e-6, gradient=2e-3)
    assert fused_nodes(model(**batch).loss) == (2 if child == "mlp" and not first else 4)


def test_a_function_that_is_replaced_afterwards(monkeypatch):
    """As Liger-Kernel replaces the rotary embedding."""
    model, batch = make("Llama")
    gpuopt.convert(plain := copy.deepcopy(model), fuse=False)
    gpuopt.convert(model)
    monkeypatch.setattr(f"{type(model).__module__}.apply_rotary_pos_emb", lambda q, k, *_: (Doubled.apply(q), k))
    assert_near(step(model, batch), step(plain, batch), loss=1e-6, gradient=2e-3)
