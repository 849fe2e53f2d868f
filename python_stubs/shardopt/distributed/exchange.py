"""One step's traffic among one set of ranks. It knows no algorithm.

    shards --all-to-all--> whole units on their owners --work--> results --all-to-all--> shards

While the owners work on one bucket, the next is arriving and the last is going back.
"""

import enum
from collections.abc import Mapping, Sequence
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from shardopt.distributed import groups, plan
from shardopt.distributed.boxes import Box
from shardopt.distributed.plan import Unit
from shardopt.distributed.routes import Holders, Parcel, Routes, Transfer, aligned, typed
from shardopt.distributed.weights import Weight

BUCKETS_IN_FLIGHT = 3
# Vendor libraries round differently at different alignments, so every unit gets the same.
UNIT_ALIGNMENT = 64

# For each channel, a view of each of this rank's pieces of a weight. None stands for zeros.
Inputs = Sequence[Sequence[Tensor] | None]


class Note(enum.IntFlag):
    """What an owner tells all the ranks along with its results."""

    NONE = 0
    FAILED = 1
    CONSUMED_GRADIENTS = 2


class Job(Protocol):
    def begin(self, active: Sequence[Weight]) -> None:
        """Learns which weights take part: those whose first channel is present on any rank."""

    def work(self, units: Mapping[Unit, Sequence[Tensor]]) -> Note:
        """Gets each channel of each unit whole, and leaves the result in the first."""

    def deliver(self, weight: Weight, piece: int, box: Box, result: Tensor) -> None:
        """Takes the result for a box of one of this rank's pieces."""


class Exchange:
    def __init__(
        self,
        weights: Sequence[Weight],
        units: Sequence[Unit],
        holders: Mapping[str, Holders],
        channels: int,
    ) -> None:
        self.weights = sorted(weights, key=lambda weight: weight.name)
        self.ranks = weights[0].ranks
        self.group = groups.group_for(self.ranks) if len(self.ranks) > 1 else None
        self.has_units = bool(units)
        count, me = len(self.ranks), self.ranks.index(groups.my_rank())
        # The first bucket also carries a byte for each weight: whether this rank has an input.
        self.buckets = [
            Routes(bucket, holders, me, channels, count, (0 if index else len(weights), 1))
            for index, bucket in enumerate(plan.fill_buckets(units, count, channels))
        ]
        self._allocate_parcels(weights[0].wire)
        self._allocate_units(weights[0].param.device, channels)

    def _allocate_parcels(self, device: torch.device) -> None:
        for slot in range(min(BUCKETS_IN_FLIGHT, len(self.buckets))):
            sharing = self.buckets[slot::BUCKETS_IN_FLIGHT]
            shard_side = [p for routes in sharing for p in (routes.to_owner, routes.from_owner)]
            owner_side = [p for routes in sharing for p in (routes.from_shard, routes.to_shard)]
            for parcels in (shard_side, owner_side):
                size = max(sum(parcel.sizes) for parcel in parcels)
                memory = torch.zeros(size, dtype=torch.uint8, device=device)
                for parcel in parcels:
                    parcel.bind(memory)

    def _allocate_units(self, device: torch.device, channels: int) -> None:
        def room(unit: Unit) -> int:
            return aligned(unit.wire_bytes, UNIT_ALIGNMENT)

        size = channels * max(sum(map(room, routes.owned)) for routes in self.buckets)
        memory = torch.empty(size, dtype=torch.uint8, device=device)
        self.wholes: dict[Unit, list[Tensor]] = {}
        for routes in self.buckets:
            offset = 0
            for unit in routes.owned:
                starts = range(offset, offset + channels * room(unit), room(unit))
                dtype = unit.weight.state_dtype
                self.wholes[unit] = [typed(memory, start, dtype, unit.box) for start in starts]
                offset = starts.stop

    def _in_whole(self, transfer: Transfer) -> Tensor:
        return transfer.box.of(self.wholes[transfer.unit][transfer.channel], transfer.unit.box)

    def _start(self, send: Parcel, receive: Parcel) -> dist.Work | None:
        if self.group is None:
            return None
        work: dist.Work | None = dist.all_to_all_single(
            receive.buffer, send.buffer, receive.sizes, send.sizes, self.group, async_op=True
        )
        return work

    def _send_inputs(self, routes: Routes, inputs: Mapping[Weight, Inputs]) -> dist.Work | None:
        for transfer, part in routes.to_owner.parts:
            _read(part, transfer, inputs)
        return self._start(routes.to_owner, routes.from_shard)

    def _work(
        self, routes: Routes, inputs: Mapping[Weight, Inputs], active: set[Weight], job: Job
    ) -> Note:
        for transfer, part in routes.from_shard.parts:
            self._in_whole(transfer).copy_(part)
        for transfer in routes.own:
            _read(self._in_whole(transfer), transfer, inputs)
        note = job.work({unit: self.wholes[unit] for unit in routes.owned if unit.weight in active})
        for transfer, part in routes.to_shard.parts:
            part.copy_(self._in_whole(transfer))
        return note

    def _deliver(
        self, routes: Routes, work: dist.Work | None, active: set[Weight], job: Job
    ) -> list[int]:
        """Returns each rank's note."""
        _wait(work)
        notes: list[int] = torch.cat(routes.from_owner.headers).tolist()
        for transfer, part in routes.from_owner.parts:
            if transfer.unit.weight in active and not notes[transfer.peer] & Note.FAILED:
                job.deliver(transfer.unit.weight, transfer.piece, transfer.box, part)
        return notes

    def run(self, inputs: Mapping[Weight, Inputs], job: Job, agree: bool = True) -> Note:
        """Collective. Without `agree`, ranks that have no units to exchange send nothing at all."""
        present = [inputs[weight][0] is not None for weight in self.weights]
        first, arriving = self.buckets[0], None
        if self.group is not None and (self.has_units or agree):
            flags = torch.tensor(present, dtype=torch.uint8).to(first.to_owner.buffer.device)
            for header in first.to_owner.headers:
                header.copy_(flags)
            _wait(self._send_inputs(first, inputs))
            present = torch.stack(first.from_shard.headers).any(0).tolist()
        taking_part = [weight for weight, flag in zip(self.weights, present, strict=True) if flag]
        job.begin(taking_part)
        if not self.has_units:
            return Note.NONE

        active, note = set(taking_part), Note.NONE
        failure: Exception | None = None
        returning: tuple[Routes, dist.Work | None] | None = None
        notes: list[int] = []
        for index, routes in enumerate(self.buckets):
            _wait(arriving)
            if index + 1 < len(self.buckets):
                arriving = self._send_inputs(self.buckets[index + 1], inputs)
            if failure is None:
                try:
                    note |= self._work(routes, inputs, active, job)
                except Exception as error:  # the others are waiting: finish the round, then raise
                    failure, note = error, note | Note.FAILED
            for header in routes.to_shard.headers:
                header.fill_(note)
            sent = routes, self._start(routes.to_shard, routes.from_owner)
            for transfer in routes.own if failure is None else ():
                if transfer.channel == 0 and transfer.unit.weight in active:
                    result = self._in_whole(transfer)
                    job.deliver(transfer.unit.weight, transfer.piece, transfer.box, result)
            if returning:
                self._deliver(*returning, active, job)
            returning = sent
        if returning and self.group is not None:
            notes = self._deliver(*returning, active, job)

        if failure is not None:
            raise failure
        for rank, other in zip(self.ranks, notes, strict=False):
            if other & Note.FAILED:
                raise RuntimeError(f"the optimizer step failed on rank {rank}; see its error")
            note |= Note(other)
        return note


def _wait(work: dist.Work | None) -> None:
    if work is not None:
        work.wait()


def _read(out: Tensor, transfer: Transfer, inputs: Mapping[Weight, Inputs]) -> None:
    weight = transfer.unit.weight
    views = inputs[weight][transfer.channel]
    if views is None:
        out.zero_()
    else:
        out.copy_(transfer.box.of(views[transfer.piece], weight.pieces[transfer.piece].box))
