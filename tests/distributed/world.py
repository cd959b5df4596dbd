"""What every distributed check uses. A check takes a 1-D mesh, and runs in each of its processes."""

import tempfile
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, distribute_tensor

from tests.oracle import relative_error

CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


def whole(value):
    """The full tensor of a DTensor, or a local tensor as it is."""
    return value.full_tensor() if isinstance(value, DTensor) else value


def spread(tensor, mesh, placement):
    """A leaf DTensor of a tensor that every process has. A partial one is held in equal parts."""
    if isinstance(placement, Partial):
        return DTensor.from_local(tensor / mesh.size(), mesh, [placement]).requires_grad_()
    return distribute_tensor(tensor.detach(), mesh, [placement], src_data_rank=None).requires_grad_()


def differentiate(function, tensors, dy, mesh=None, placements=None):
    """The results of a function and the gradients of its tensors, on DTensors if there is a mesh."""
    if mesh is None:
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    else:
        leaves = [spread(tensor, mesh, placement) for tensor, placement in zip(tensors, placements, strict=True)]
    results = function(*leaves)
    results = results if isinstance(results, tuple) else (results,)
    return *results, *torch.autograd.grad([whole(result) for result in results], leaves, [dy] * len(results))


def assert_near(actual, expected, tolerance, label=""):
    """Two sequences of tensors, or two dicts of them, have the same shapes and dtypes, and nearly the same values."""
    names = list(expected) if isinstance(expected, dict) else range(len(expected))
    assert len(actual) == len(expected) > 0
    for name in names:
        found, wanted = whole(actual[name]).detach(), expected[name].detach()
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype), f"{label} {name}"
        error = relative_error(found, wanted)
        assert error <= tolerance, f"{label} {name}: the relative error is {error:.3g}"


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def grid(mesh, data, tensor):
    """The same processes as a 2-D mesh."""
    return init_device_mesh(mesh.device_type, (data, tensor), mesh_dim_names=("data", "tensor"))


def share(batch, mesh, dim=0):
    """This process's part of a batch."""
    return batch.chunk(mesh.size(), dim)[mesh.get_local_rank()]


def compiled(model, mesh, **options):
    """Inductor's CPU backend would spend most of the time in the C++ compiler."""
    backend = "inductor" if mesh.device_type == "cuda" else "aot_eager"
    return torch.compile(model, fullgraph=True, backend=backend, **options)


@contextmanager
def shared_folder():
    with tempfile.TemporaryDirectory() as own:
        folders = [own]
        dist.broadcast_object_list(folders)
        yield folders[0]
        dist.barrier()
