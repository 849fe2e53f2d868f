"""Chooses each unit's owner and bucket. Pure, so every rank reaches the same plan."""

from collections.abc import Sequence
from dataclasses import dataclass

from shardopt.distributed.boxes import Box
from shardopt.distributed.weights import Weight

# What one owner receives in one all-to-all, unless a single unit is larger.
BUCKET_BYTES = 32 * 2**20


@dataclass(eq=False)
class Unit:
    """A part of a weight that one rank works on whole. It follows from global shapes alone."""

    weight: Weight
    box: Box
    flops: float
    state_bytes: float
    owner: int = -1  # an index into the weight's ranks

    @property
    def key(self) -> tuple[str, Box]:
        return self.weight.name, self.box

    @property
    def wire_bytes(self) -> int:
        return self.box.numel * self.weight.state_dtype.itemsize


def preconditioning_flops(box: Box, sides: Sequence[int]) -> float:
    """A step's products along each side, and that side's share of a refresh."""
    return sum(side * (box.numel + side**2 / 4) for side in sides)


def assign_owners(units: Sequence[Unit], ranks: int) -> None:
    """Gives each unit without an owner, largest first, to the rank that it leaves least loaded.

    A rank's load is its share of the time or of the memory, whichever is greater.
    """
    all_flops = sum(unit.flops for unit in units) or 1
    all_bytes = sum(unit.state_bytes for unit in units) or 1
    shares = {unit: (unit.flops / all_flops, unit.state_bytes / all_bytes) for unit in units}
    time, memory = [0.0] * ranks, [0.0] * ranks
    for unit in sorted(units, key=lambda unit: (unit.owner < 0, -max(shares[unit]), unit.key)):
        own_time, own_memory = shares[unit]
        if unit.owner < 0:
            loads = [max(t + own_time, m + own_memory) for t, m in zip(time, memory, strict=True)]
            unit.owner = loads.index(min(loads))
        time[unit.owner] += own_time
        memory[unit.owner] += own_memory


def fill_buckets(units: Sequence[Unit], ranks: int, channels: int) -> list[list[Unit]]:
    """Every owner has about as much in each bucket, so that none waits for another."""
    buckets: list[list[Unit]] = [[]]
    current, filled = [0] * ranks, [0] * ranks
    for unit in sorted(units, key=lambda unit: (-unit.wire_bytes, unit.key)):
        size, owner = channels * unit.wire_bytes, unit.owner
        if filled[owner] and filled[owner] + size > BUCKET_BYTES:
            current[owner], filled[owner] = current[owner] + 1, 0
        if current[owner] == len(buckets):
            buckets.append([])
        buckets[current[owner]].append(unit)
        filled[owner] += size
    return buckets
