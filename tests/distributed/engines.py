"""gpuopt's modules under DDP, FSDP2, and tensor and sequence parallelism, against one process."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

import gpuopt
from tests.distributed.world import assert_near, check, compiled, gradients, grid, share, shared_folder, spread, whole
from tests.oracle import assert_same

WIDTH = 128


class Block(nn.Module):
    def __init__(self, recipe="mxfp8-exact", hidden=192):
        super().__init__()
        self.norm, self.activation = gpuopt.RMSNorm(WIDTH), gpuopt.SwiGLU()
        self.gate, self.up = (gpuopt.MXLinear(WIDTH, hidden, recipe=recipe) for _ in range(2))
        self.down = gpuopt.MXLinear(hidden, WIDTH, recipe=recipe)

    def forward(self, x):
        normed = self.norm(x)
        return x + self.down(self.activation(self.gate(normed), self.up(normed)))


def block(mesh, *arguments):
    return Block(*arguments).to(mesh.device_type)


def batch(mesh, tokens=64):
    return torch.randn(2, tokens, WIDTH, device=mesh.device_type)


def parallelize(model, mesh, local):
    """Sequence parallel around tensor parallel. With `local`, the layers hand each other local tensors."""
    plan = {
        "norm": SequenceParallel(),
        "gate": ColwiseParallel(input_layouts=Shard(1), use_local_output=local),
        "up": ColwiseParallel(input_layouts=Shard(1), use_local_output=local),
        "down": RowwiseParallel(output_layouts=Shard(1), use_local_output=local),
    }
    return parallelize_module(model, mesh, plan)


def shard(model, mesh, **options):
    for module in (model.gate, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def train(model, x, steps=5, optimizer=None):
    """The loss at each step of learning to output zeros."""
    optimizer, losses = optimizer or torch.optim.AdamW(model.parameters(), lr=3e-3), []
    for _ in range(steps):
        loss = whole(model(x)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses)


def assert_same_gradients(model, alone, x, part, scale=1.0, tolerance=5e-3):
    """A last bit that differs can move a value to the next code, so sums in another order need some tolerance."""
    for module, batch, factor in ((alone, x, 1.0), (model, part, scale)):
        module.zero_grad()
        (factor * whole(module(batch)).float().square().sum()).backward()
    found = [parameter.grad for parameter in model.parameters()]
    assert_near(found, [grad.float() for grad in gradients(alone).values()], tolerance)


@check
def ddp_averages_the_gradients(mesh):
    alone, x = block(mesh), batch(mesh)
    model = nn.parallel.DistributedDataParallel(copy.deepcopy(alone))
    for _ in range(2):  # DDP rebuilds its buckets after the first
        assert_same_gradients(model, alone, x, share(x, mesh), mesh.size())


@check
def fsdp_never_uses_a_stale_weight(mesh):
    alone, x = block(mesh, "mxfp8-folded"), batch(mesh)
    model = shard(copy.deepcopy(alone), mesh)
    losses = [train(module, x, 3, torch.optim.SGD(module.parameters(), lr=5.0)) for module in (model, alone)]
    assert losses[0][-1] < 0.99 * losses[0][0]
    assert_near(losses[:1], losses[1:], 1e-4)


@check
def bit_linears_train_under_ddp_and_fsdp_and_refuse_tensor_parallelism(mesh):
    stock = nn.Sequential(nn.Linear(WIDTH, 50), nn.ReLU(), nn.Linear(50, WIDTH)).to(mesh.device_type)
    alone, x = copy.deepcopy(stock), batch(mesh)
    sharded = fully_shard(copy.deepcopy(stock), mesh=mesh)
    for model in (alone, sharded):
        assert len(gpuopt.convert(model, "bitnet", include_head=True).converted) == 2
    for model in (sharded, nn.parallel.DistributedDataParallel(copy.deepcopy(alone))):
        assert_same_gradients(model, alone, x, share(x, mesh), mesh.size())
    for model in (stock, alone):
        parallelize_module(model, mesh, {"0": ColwiseParallel()})
    assert "DTensor" in gpuopt.convert(stock, "bitnet", include_head=True).skipped["0"]
    with pytest.raises(TypeError, match="not under tensor parallelism"):
        alone(x)


@check
def fsdp_starts_on_meta_and_computes_in_bfloat16(mesh):
    alone, x = block(mesh), batch(mesh).bfloat16()
    with torch.device("meta"):
        model = Block()
    shard(model, mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    model.to_empty(device=mesh.device_type)
    set_model_state_dict(model, alone.state_dict(), options=StateDictOptions(full_state_dict=True))
    assert_same_gradients(model, alone.bfloat16(), x, share(x, mesh), mesh.size(), tolerance=2**-7)


@check
def a_distributed_checkpoint_resumes_and_loads_without_gpuopt(mesh):
    x, models = share(batch(mesh), mesh), [shard(block(mesh), mesh) for _ in range(2)]
    first, second = ((model, torch.optim.AdamW(model.parameters())) for model in models)
    train(first[0], x, 2, first[1])
    stock = nn.ModuleDict({"gate": nn.Linear(WIDTH, 192), "norm": nn.RMSNorm(WIDTH)}).to(mesh.device_type)
    with shared_folder() as folder:
        dcp.save(dict(zip(("model", "optimizer"), get_state_dict(*first), strict=True)), checkpoint_id=folder)
        state = dict(zip(("model", "optimizer"), get_state_dict(*second), strict=True))
        dcp.load(state, checkpoint_id=folder)
        dcp.load({"model": stock.state_dict()}, checkpoint_id=folder)
    set_state_dict(*second, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    assert_same(dict(stock.state_dict()), {name: whole(models[0].get_parameter(name)) for name in stock.state_dict()})
    assert_same(train(second[0], x, 2, second[1]), train(first[0], x, 2, first[1]))


@check
def tensor_parallel_training_tracks_one_process(
    mesh, recipes=("mxfp8-folded", "fp8-block", "nvfp4"), hidden=101, tokens=35
):
    """The activations are DTensors, and their shards are uneven and split blocks."""
    x = batch(mesh, tokens)
    for recipe in recipes:
        alone = block(mesh, recipe, hidden)
        model = parallelize(copy.deepcopy(alone), mesh, local=False)
        losses, expected = train(model, spread(x, mesh, Shard(1)).detach()), train(alone, x)
        assert (losses - expected).abs().max() < 0.03 * (expected[0] - expected[-1]), f"{recipe}: {losses}, {expected}"


@check
def tensor_parallelism_compiles_whole(mesh):
    alone, x = block(mesh), batch(mesh)
    model = compiled(parallelize(copy.deepcopy(alone), mesh, local=True), mesh)
    assert_same_gradients(model, alone, x, share(x, mesh, 1))


@check
def fsdp_composes_with_tensor_parallelism(mesh):
    alone, x = block(mesh), batch(mesh)
    for sizes in dict.fromkeys([(1, mesh.size()), (mesh.size(), 1)]):
        both = grid(mesh, *sizes)
        model = shard(parallelize(copy.deepcopy(alone), both["tensor"], local=True), both["data"])
        assert_same_gradients(model, alone, x, share(share(x, both["data"]), both["tensor"], 1), sizes[0])
