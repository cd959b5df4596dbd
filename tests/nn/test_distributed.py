"""`MXLinear` under DDP, FSDP2 and tensor parallelism, on two gloo processes."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from gpuopt import MXLinear, convert


def make(layer):
    return nn.Sequential(layer(64, 96), nn.ReLU(), layer(96, 32))


def shard(model, mesh):
    for module in (model[0], model):
        fully_shard(module, mesh=mesh)
    return model


def train_sharded_beside_whole(mesh):
    whole = make(MXLinear)
    sharded = shard(copy.deepcopy(whole), mesh)
    for _ in range(3):
        x, saved = torch.randn(40, 64, requires_grad=True), []
        with torch.autograd.graph.saved_tensors_hooks(lambda t, saved=saved: saved.append(t.shape) or t, lambda t: t):
            y = sharded(x)
        assert (96, 64) in saved and (64, 96) not in saved  # the weight itself, which FSDP frees, and no copy of it
        assert torch.equal(y, whole(x))
        for model, output in ((sharded, y), (whole, whole(x))):
            output.square().mean().backward()
            torch.optim.SGD(model.parameters(), lr=0.5).step()
            model.zero_grad()
    return sharded, whole


def worker(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (2,))
    sharded, whole = train_sharded_beside_whole(mesh)

    dcp.save(sharded.state_dict(), checkpoint_id=folder / "checkpoint")
    for layer in (MXLinear, nn.Linear):
        state = shard(make(layer), mesh).state_dict()
        dcp.load(state, checkpoint_id=folder / "checkpoint")
        torch.testing.assert_close({key: value.full_tensor() for key, value in state.items()}, dict(whole.state_dict()))

    with pytest.raises(TypeError, match="got a DTensor"):
        parallelize_module(MXLinear(64, 96), mesh, ColwiseParallel())(torch.randn(8, 64))
    with pytest.raises(ValueError, match="tensor subclass"):
        convert(parallelize_module(nn.Linear(64, 96), mesh, ColwiseParallel()))
    assert list(convert(shard(make(nn.Linear), mesh), include_head=True).converted) == ["2"]

    batches = torch.randn(2, 32, 64)
    expected = torch.autograd.grad(sum(whole(batch).sum() for batch in batches) / 2, whole[0].weight)
    replicated = nn.parallel.DistributedDataParallel(whole)
    replicated(batches[rank]).sum().backward()
    torch.testing.assert_close(whole[0].weight.grad, expected[0])
    dist.destroy_process_group()


@pytest.mark.skipif(not dist.is_available(), reason="this torch has no distributed package")
def test_data_parallelism_tracks_one_process_and_tensor_parallelism_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(worker, args=(tmp_path,), nprocs=2)
