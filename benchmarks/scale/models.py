"""Parameters and gradients on a mesh, made without any collective."""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard

Shape = tuple[int, ...]


def mesh_with(replicas: int = 1) -> DeviceMesh:
    """Of all the ranks, as FSDP2 has it, or with replicas, as HSDP has."""
    size = dist.get_world_size()
    return init_device_mesh("cpu", (replicas, size // replicas) if replicas > 1 else (size,))


def sharded(shape: Shape, mesh: DeviceMesh, dtype: torch.dtype = torch.float32) -> Tensor:
    """Random rows, cut along the mesh's last dimension."""
    rows = -(-shape[0] // mesh.size(-1))
    own = len(range(shape[0])[mesh.get_local_rank(mesh.ndim - 1) * rows :][:rows])
    placements = [*[Replicate()] * (mesh.ndim - 1), Shard(0)]
    strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
    local = torch.randn(own, *shape[1:], dtype=dtype)
    return DTensor.from_local(local, mesh, placements, shape=torch.Size(shape), stride=strides)


def parameters(
    shapes: Sequence[Shape], mesh: DeviceMesh, dtype: torch.dtype = torch.float32
) -> list[nn.Parameter]:
    """With gradients."""
    params = [nn.Parameter(sharded(shape, mesh, dtype)) for shape in shapes]
    for param in params:
        param.grad = param.detach().clone()
    return params
