"""What this rank sends and receives for one bucket, and where each part lies in the buffers."""

import functools
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from shardopt.distributed import devices
from shardopt.distributed.boxes import Box
from shardopt.distributed.holders import Holders
from shardopt.distributed.plan import Unit

# NCCL copies 16 bytes at a time only between addresses that are multiples of 16, and otherwise one
# element at a time, which here is a byte (reduceCopy, in its common_kernel.h).
ALIGNMENT = 16
# Every header starts with a signal, an int64.
SIGNAL_BYTES = 8


def aligned(size: int, to: int = ALIGNMENT) -> int:
    return -(-size // to) * to


def typed(buffer: Tensor, offset: int, dtype: torch.dtype, box: Box) -> Tensor:
    return buffer[offset : offset + box.numel * dtype.itemsize].view(dtype).view(box.size)


@functools.lru_cache(maxsize=256)
def _on_device(flags: bytes, device: torch.device) -> Tensor:
    """A rank usually lacks the same gradients in every step."""
    return devices.upload(list(flags), torch.uint8, device)


class Transfer(NamedTuple):
    unit: Unit
    box: Box
    peer: int
    channel: int
    piece: int  # of this rank's pieces of the weight; −1 on the owner's side

    def within(self, pieces: Sequence[Tensor]) -> Tensor:
        """Its part of a view of each of this rank's pieces."""
        return self.box.of(pieces[self.piece], self.unit.weight.pieces[self.piece].box)


class Parcel:
    """One side of one all-to-all: for each peer a signal and some flags, and then its transfers."""

    def __init__(self, transfers: Sequence[Transfer], ranks: int, flags: int) -> None:
        self.transfers = sorted(transfers, key=lambda transfer: transfer.peer)
        self.flag_count = flags
        self.sizes = [aligned(SIGNAL_BYTES + flags)] * ranks
        self.offsets = []
        for transfer in self.transfers:
            self.offsets.append(self.sizes[transfer.peer])
            itemsize = transfer.unit.weight.state_dtype.itemsize
            self.sizes[transfer.peer] += aligned(transfer.box.numel * itemsize)

    def bind(self, memory: Tensor) -> None:
        *starts, total = accumulate(self.sizes, initial=0)
        self.buffer = memory[:total]
        self._words = self.buffer.view(torch.int64)
        firsts = torch.tensor(starts)
        self._signal_places = (firsts // SIGNAL_BYTES).to(memory.device)
        places = firsts[:, None] + SIGNAL_BYTES + torch.arange(self.flag_count)
        self._flag_places = places.flatten().to(memory.device)
        self.parts = [
            typed(memory, starts[t.peer] + offset, t.unit.weight.state_dtype, t.box)
            for t, offset in zip(self.transfers, self.offsets, strict=True)
        ]

    def signals(self) -> Tensor:
        """One for each peer."""
        return self._words.index_select(0, self._signal_places)

    def set_signal(self, value: int, tensors: Sequence[Tensor] = ()) -> None:
        """The bits of the scalar `tensors` are mixed in, on their device."""
        self._words.index_fill_(0, self._signal_places, value)
        for tensor in tensors:
            bits = tensor.to(self.buffer.device, torch.float64).view(1).view(torch.int64)
            self._words.index_add_(0, self._signal_places, bits.expand(len(self.sizes)))

    def flags(self) -> Tensor:
        """A row for each peer."""
        return self.buffer.index_select(0, self._flag_places).view(len(self.sizes), self.flag_count)

    def set_flags(self, values: Sequence[int]) -> None:
        if len(set(values)) < 2:  # the usual case, without a copy from the host
            self.buffer.index_fill_(0, self._flag_places, any(values))
            return
        row = _on_device(bytes(values), self.buffer.device)
        devices.record_use([row])  # the cache may drop it
        self.buffer.index_copy_(0, self._flag_places, row.repeat(len(self.sizes)))


class Routes:
    """The four parcels of a bucket. What a rank both holds and owns passes through none."""

    def __init__(
        self,
        units: Sequence[Unit],
        holders: Mapping[str, Holders],
        me: int,
        channels: int,
        ranks: int,
        flags: int,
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
            known = sorted(pieces if unit.owner == me else mine)
            for piece, box in ((p, part) for p in known for part in unit.box.within(p)):
                replicas = pieces[piece]
                # One replica sends: the owner if it can, or else the one in its part of the mesh.
                nearest = replicas[unit.owner * len(replicas) // ranks]
                sender = unit.owner if unit.owner in replicas else nearest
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
        self.to_owner, self.from_shard = (Parcel(t, ranks, flags) for t in (to_owner, from_shard))
        self.to_shard, self.from_owner = (Parcel(t, ranks, 0) for t in (to_shard, from_owner))
