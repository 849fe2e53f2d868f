"""What this rank sends and receives for one bucket, and where each part lies in the buffers."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shardopt.distributed.boxes import Box
from shardopt.distributed.plan import Unit

# For one weight: each distinct piece, and the ranks that hold it, as indices into its ranks.
Holders = Mapping[Box, Sequence[int]]


def aligned(size: int, to: int = 8) -> int:
    return -(-size // to) * to


def typed(buffer: Tensor, offset: int, dtype: torch.dtype, box: Box) -> Tensor:
    return buffer[offset : offset + box.numel * dtype.itemsize].view(dtype).view(box.size)


class Transfer(NamedTuple):
    unit: Unit
    box: Box
    peer: int
    channel: int
    piece: int  # of this rank's pieces of the weight; −1 on the owner's side


class Parcel:
    """One side of one all-to-all: for each peer a header, and then its transfers."""

    def __init__(self, transfers: Sequence[Transfer], ranks: int, header: int) -> None:
        self.transfers = sorted(transfers, key=lambda transfer: transfer.peer)
        self.header = header
        self.sizes = [aligned(header)] * ranks
        self.offsets = []
        for transfer in self.transfers:
            self.offsets.append(self.sizes[transfer.peer])
            itemsize = transfer.unit.weight.state_dtype.itemsize
            self.sizes[transfer.peer] += aligned(transfer.box.numel * itemsize)

    def bind(self, memory: Tensor) -> None:
        self.buffer = memory[: sum(self.sizes)]
        by_peer = self.buffer.split(self.sizes)
        self.headers = [part[: self.header] for part in by_peer]
        self.parts = [
            (t, typed(by_peer[t.peer], offset, t.unit.weight.state_dtype, t.box))
            for t, offset in zip(self.transfers, self.offsets, strict=True)
        ]


class Routes:
    """The four parcels of a bucket. What a rank both holds and owns passes through none."""

    def __init__(
        self,
        units: Sequence[Unit],
        holders: Mapping[str, Holders],
        me: int,
        channels: int,
        ranks: int,
        headers: tuple[int, int],
    ) -> None:
        self.owned = [unit for unit in units if unit.owner == me]
        self.own: list[Transfer] = []
        to_owner: list[Transfer] = []
        from_shard: list[Transfer] = []
        to_shard: list[Transfer] = []
        from_owner: list[Transfer] = []
        for unit in units:
            pieces = holders[unit.weight.name]
            mine = {piece.box: index for index, piece in enumerate(unit.weight.pieces)}
            for piece in sorted(pieces if unit.owner == me else mine):
                box, replicas = piece.overlap(unit.box), pieces[piece]
                if box is None:
                    continue
                # One replica sends: the owner if it can, and otherwise they take turns.
                sender = (
                    unit.owner if unit.owner in replicas else replicas[unit.owner % len(replicas)]
                )
                inbound = range(channels)
                if unit.owner != me:
                    if sender == me:
                        to_owner += [
                            Transfer(unit, box, unit.owner, c, mine[piece]) for c in inbound
                        ]
                    from_owner.append(Transfer(unit, box, unit.owner, 0, mine[piece]))
                    continue
                if sender == me:
                    self.own += [Transfer(unit, box, me, c, mine[piece]) for c in inbound]
                else:
                    from_shard += [Transfer(unit, box, sender, c, -1) for c in inbound]
                to_shard += [Transfer(unit, box, peer, 0, -1) for peer in replicas if peer != me]
        self.to_owner, self.from_shard = (
            Parcel(t, ranks, headers[0]) for t in (to_owner, from_shard)
        )
        self.to_shard, self.from_owner = (
            Parcel(t, ranks, headers[1]) for t in (to_shard, from_owner)
        )
