"""Every private PyTorch name that shardopt uses, so that a new release is checked in one place."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import is_fake
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor.placement_types import _StridedShard as StridedShard
from torch.utils._python_dispatch import _disable_current_modes as untraced
from torch.utils._pytree import tree_map_only

__all__ = ["OpOverload", "StridedShard", "is_fake", "tree_map_only", "untraced"]

# The traceable collectives. Their Python wrappers are renamed between releases; the ops are not.
collectives = torch.ops._c10d_functional


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def local_of(tensor: Tensor) -> Tensor:
    """This rank's part, without the autograd node that `to_local` adds."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def explicit_shard_order(tensor: DTensor) -> tuple[tuple[int, tuple[int, ...]], ...]:
    """(tensor dim, mesh dims) for each dimension that is not cut in the mesh's own order."""
    entries = ((entry.tensor_dim, entry.mesh_dims) for entry in tensor._spec.shard_order or ())
    return tuple((dim, tuple(order)) for dim, order in entries if list(order) != sorted(order))


def make_dtensor(
    local: Tensor, mesh: DeviceMesh, placements: Sequence[Placement], like: Tensor
) -> DTensor:
    """`DTensor.from_local` for use below autograd, with the global shape and strides of `like`."""
    meta = TensorMeta(like.shape, like.stride(), local.dtype)
    return DTensor(local, DTensorSpec(mesh, tuple(placements), meta), requires_grad=False)


def is_fsdp1_parameter(parameter: Tensor) -> bool:
    return getattr(parameter, "_fsdp_flattened", False) or hasattr(parameter, "_is_flat_param")
