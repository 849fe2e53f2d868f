"""Norms of this rank's own tensors, added up in fp64, with no wait for a GPU."""

import math
from collections.abc import Iterator, Sequence
from typing import cast

import torch
from torch import Tensor

from shardopt._torch_private import foreach_norm
from shardopt.distributed import devices

# The entries that are widened to fp64 at a time, where no kernel does so as it reads.
SLICE_ENTRIES = 2**16
ASYNC_SLICE_ENTRIES = 2**22
FUSED_NORMS = (1, 2, math.inf)


def slices(tensor: Tensor, limit: int) -> Iterator[Tensor]:
    """Yields views of at most `limit` entries that cover the tensor."""
    if tensor.numel() <= limit:
        yield tensor
    elif len(tensor) == 1:
        yield from slices(tensor[0], limit)
    else:
        for part in tensor.split(max(1, limit * len(tensor) // tensor.numel())):
            yield from slices(part, limit)


def _in_memory_order(tensor: Tensor) -> Tensor:
    if tensor.is_contiguous():
        return tensor
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))


def joint_norm(tensors: Sequence[Tensor], norm_type: float) -> Tensor:
    """Returns the joint norm of `tensors`. It adds in fp64, so no term overflows or vanishes."""
    is_async, is_plain = (
        devices.is_async_device(tensors[0].device),
        {Tensor} == set(map(type, tensors)),
    )
    if not is_async and is_plain and tensors[0].is_cpu and tensors[0].is_floating_point():
        return cast(Tensor, torch.ops.shardopt_local.total_norm(tensors, norm_type))
    fused: list[Tensor] = []
    sliced: list[Tensor] = []
    for tensor in (_in_memory_order(each) for each in tensors if each.numel()):
        if is_async and norm_type in FUSED_NORMS and tensor.is_contiguous():
            fused.append(tensor)
        else:
            sliced += slices(tensor, ASYNC_SLICE_ENTRIES if is_async else SLICE_ENTRIES)
    norms = [torch.linalg.vector_norm(part, norm_type, dtype=torch.float64) for part in sliced]
    norms += foreach_norm(fused, norm_type, torch.float64) if fused else ()
    stacked = torch.stack(norms) if norms else tensors[0].new_zeros(1, dtype=torch.float64)
    return cast(Tensor, torch.linalg.vector_norm(stacked, norm_type))


def each_norm(tensors: list[Tensor]) -> list[Tensor]:
    """Returns the 2-norm of each tensor. A GPU takes those of one dtype together."""
    found: dict[int, Tensor] = {}
    fused = [t for t in tensors if devices.is_async_device(t.device) and t.is_contiguous()]
    for alike in devices.by_kind(fused).values():
        found.update(zip(map(id, alike), foreach_norm(alike, 2, torch.float64), strict=True))
    return [found[id(each)] if id(each) in found else joint_norm([each], 2) for each in tensors]
