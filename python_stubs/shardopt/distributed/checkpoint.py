"""Moves state between where the optimizer keeps it and the Shard(0) DTensors of a checkpoint.

The same keys and global shapes on every rank are what make all of PyTorch's ways of saving work.
A plain tensor on its owner alone would be taken for a replica, and silently lost.
"""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from shardopt._torch_private import local_of, make_dtensor
from shardopt.distributed import devices, groups
from shardopt.distributed.boxes import Box, Shape
from shardopt.distributed.holders import Holders
from shardopt.distributed.weights import Weight
from shardopt.sharding_rules.layout import Cut


class ShardedState(NamedTuple):
    """One tensor of a weight's state, as the ranks hold it between them."""

    shape: Shape
    dtype: torch.dtype
    holders: Holders
    local: Mapping[Box, Tensor]


def _chunks(shape: Shape, ranks: int) -> list[Box]:
    spans = (Cut(0, ranks).spans(shape[0], rank)[0] for rank in range(ranks))
    return [Box((s.start, *[0] * len(shape[1:])), (len(s), *shape[1:])) for s in spans]


def _chunk_holders(chunks: list[Box]) -> Holders:
    return {chunk: [rank] for rank, chunk in enumerate(chunks) if chunk.numel}


def move(source: ShardedState, wanted: Holders, out: Mapping[Box, Tensor], weight: Weight) -> None:
    """Fills `out`, this rank's boxes of `wanted`, in one all-to-all."""
    me, count = weight.ranks.index(groups.my_rank()), len(weight.ranks)
    devices.record_use([*source.local.values(), *out.values()])
    outgoing: list[list[Tensor]] = [[] for _ in range(count)]
    incoming: list[list[Tensor]] = [[] for _ in range(count)]
    for held, holders in sorted(source.holders.items()):
        for target in sorted(wanted if me in holders else out):
            box = held.overlap(target)
            for receiver in wanted[target] if box else ():
                sender = receiver if receiver in holders else holders[0]
                if box and sender == me:
                    outgoing[receiver].append(box.of(source.local[held], held).flatten())
                if box and receiver == me:
                    incoming[sender].append(box.of(out[target], target))
    nothing = torch.empty(0, dtype=source.dtype, device=weight.collective_device)
    received = sent = torch.cat(
        [nothing, *(p.to(weight.collective_device) for own in outgoing for p in own)]
    )
    if count > 1:
        sizes = [[sum(map(Tensor.numel, own)) for own in side] for side in (incoming, outgoing)]
        received = nothing.new_empty(sum(sizes[0]))
        dist.all_to_all_single(received, sent, sizes[0], sizes[1], groups.group_for(weight.ranks))
    targets = [part for own in incoming for part in own]
    for part, values in zip(targets, received.split([p.numel() for p in targets]), strict=False):
        part.copy_(values.view(part.shape))


@functools.lru_cache(maxsize=16)
def _mesh(group: dist.ProcessGroup, device_type: str) -> DeviceMesh:
    return DeviceMesh.from_group(group, device_type)


def export(state: ShardedState, weight: Weight) -> Tensor:
    """A copy, so that neither a later step nor a failed load can touch the other. Collective."""
    chunks = _chunks(state.shape, len(weight.ranks))
    mine = chunks[weight.ranks.index(groups.my_rank())]
    local = torch.zeros(mine.size, dtype=state.dtype, device=weight.collective_device)
    move(state, _chunk_holders(chunks), {mine: local} if mine.numel else {}, weight)
    if len(weight.ranks) == 1:
        return local
    mesh = _mesh(groups.group_for(weight.ranks), weight.collective_device.type)
    return make_dtensor(local, mesh, [Shard(0)], torch.empty(state.shape, device="meta"))


def mismatch(saved: object, state: ShardedState, weight: Weight) -> str | None:
    """Why `saved` cannot be restored, if it cannot."""
    if not isinstance(saved, Tensor):
        return "is missing"
    if tuple(saved.shape) != state.shape or saved.dtype != state.dtype:
        return f"is {saved.dtype} {tuple(saved.shape)} but must be {state.dtype} {state.shape}"
    if isinstance(saved, DTensor):
        ranks, here = tuple(saved.device_mesh.mesh.flatten().tolist()), groups.my_rank()
        if ranks != weight.ranks or tuple(saved.placements) != (Shard(0),):
            return (
                f"is one rank's shard of ranks {ranks}, but the parameter is on {weight.ranks}; "
                "to change the layout, use torch.distributed.checkpoint or a full state dict"
            )
        coordinate = saved.device_mesh.get_coordinate()
        if coordinate is None or ranks[coordinate[0]] != here:
            return "is another rank's shard; each rank must load the file that it saved"
    return None


def restore(saved: Tensor, state: ShardedState, weight: Weight, out: Mapping[Box, Tensor]) -> None:
    """Fills `out` from a whole tensor, or, collectively, from what `export` made."""
    if not isinstance(saved, DTensor):
        for box, tensor in out.items():
            tensor.copy_(box.of(saved))
        return
    chunks = _chunks(state.shape, len(weight.ranks))
    local = {chunks[weight.ranks.index(groups.my_rank())]: local_of(saved)}
    source = ShardedState(state.shape, state.dtype, _chunk_holders(chunks), local)
    move(source, state.holders, out, weight)
