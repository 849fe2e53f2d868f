"""How this rank's state lies in memory. It follows from the plan alone, and holds no tensor.

A weight's matrices of one size are a segment, which has one tensor in `optimizer.state` for each
name. Equal segments are a pool, whose tensors of one name lie end to end in a column. So a stack of
matrices from many weights is a view, and needs no copy.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, groupby
from typing import NamedTuple

import torch
from torch import Tensor

from shardopt.distributed import devices
from shardopt.distributed.boxes import Box, Shape
from shardopt.distributed.plan import Unit
from shardopt.distributed.routes import UNIT_ALIGNMENT, aligned
from shardopt.distributed.weights import Weight
from shardopt.optim.cutting import Matrix
from shardopt.optim.forms import Form

MOMENTS = ("exp_avg", "exp_avg_sq")
# The most that one tensor of a stack holds: six factors of side 8,192. A refresh is many small
# launches for each stack, so a GPU wants few stacks.
STACK_BYTES = 3 * 2**29
# State in bf16 is widened a stack at a time. So that this does not cost what was saved, equal
# matrices make this many stacks, unless those would hold less than the bytes below.
NARROW_STACKS = 4
LEAST_NARROW_STACK_BYTES = 2**20


class Kind(NamedTuple):
    """What one call of a fused op has in common."""

    group: int  # of the engine's variants
    device: torch.device
    dtype: torch.dtype  # that is computed in
    is_narrow: bool = False  # its state is stored in bf16


class Place(NamedTuple):
    """One tensor of `optimizer.state`."""

    weight: Weight
    name: str
    first: int  # of its column's members
    members: int


@dataclass(eq=False)
class Column:
    """Some members of one shape, in one allocation."""

    shape: Shape
    dtype: torch.dtype
    device: torch.device
    places: list[Place]
    padded: bool = False  # so that each member is aligned alike, as in the exchange
    form: Form | None = None  # of a matrix's tensor
    pitch: int = field(init=False)

    def __post_init__(self) -> None:
        self.strides = tuple(Box.whole(self.shape).first_and_strides(self.shape)[1:])
        self.members = sum(place.members for place in self.places)
        self.pitch = math.prod(self.shape)
        if self.padded and self.members > 1:
            self.pitch = aligned(self.pitch, UNIT_ALIGNMENT // self.dtype.itemsize)

    def window(self, first: int, members: int | None) -> tuple[Shape, Shape, int]:
        """Returns the arguments of `as_strided` for a stack, or with None, for a lone member."""
        if members is None:
            return self.shape, self.strides, first * self.pitch
        return (members, *self.shape), (self.pitch, *self.strides), first * self.pitch

    def window_of(self, place: Place) -> tuple[Shape, Shape, int]:
        return self.window(place.first, None if place.members == 1 else place.members)


class Segment(NamedTuple):
    weight: Weight
    suffix: str  # of its names, if the weight has an earlier segment here
    units: list[Unit]


@dataclass(eq=False)
class Pool:
    matrix: Matrix
    kind: Kind
    segments: list[Segment]
    stack_size: int
    columns: dict[str, Column]  # for the names that are not empty

    def __post_init__(self) -> None:
        self.units = [unit for segment in self.segments for unit in segment.units]


class Shelf(NamedTuple):
    """Pools whose matrices may be stepped in one call, and the counts of them all."""

    kind: Kind
    pools: list[Pool]
    counts: Column


class Moments(NamedTuple):
    """AdamW's state for the pieces that this rank holds of a weight."""

    pieces: list[dict[str, Column]]
    skipped: Column

    def of_pieces(self, name: str, entry: Mapping[str, Tensor]) -> list[Tensor]:
        """Returns one of `MOMENTS` for each piece, from the weight's entry in the state."""
        return [entry[columns[name].places[0].name] for columns in self.pieces]


def _suffix(index: int) -> str:
    return f".{index}" if index else ""


def _places(segments: Sequence[Segment], name: str) -> list[Place]:
    starts = accumulate((len(segment.units) for segment in segments), initial=0)
    pairs = zip(segments, starts, strict=False)
    return [Place(s.weight, name + s.suffix, start, len(s.units)) for s, start in pairs]


def segments_of(weight: Weight, owned: Iterable[Unit]) -> list[Segment]:
    by_size = defaultdict(list)
    for unit in owned:
        by_size[unit.box.size].append(unit)
    return [Segment(weight, _suffix(i), units) for i, units in enumerate(by_size.values())]


def _pools(matrix: Matrix, kind: Kind, alike: Sequence[Segment], limit: int) -> Iterator[Pool]:
    # The largest may be a factor, and a refresh needs several times that.
    largest = max(map(math.prod, (matrix.shape, *matrix.state.values())))
    size = max(1, limit // (largest * kind.dtype.itemsize))
    if kind.is_narrow:
        share = sum(len(segment.units) for segment in alike) // NARROW_STACKS
        size = min(size, max(1, share, LEAST_NARROW_STACK_BYTES // (largest * kind.dtype.itemsize)))
    runs: list[list[Segment]] = []
    room = 0
    for segment in alike:
        if len(segment.units) > room:
            runs.append([])
            room = size
        runs[-1].append(segment)
        room -= len(segment.units)
    for run in runs:
        columns = {
            name: Column(
                form.stored_shape, form.dtype, kind.device, _places(run, name), size == 1, form
            )
            for name, form in matrix.forms.items()
            if all(form.shape)
        }
        yield Pool(matrix, kind, run, size, columns)


def shelve(
    kind: Kind, segments: Iterable[Segment], matrices: Mapping[Unit, Matrix], cpu_stack_bytes: int
) -> Shelf:
    def likeness(segment: Segment) -> tuple[int, Shape]:
        # Largest first, so that the scratch memory of the first serves the rest.
        return -segment.units[0].nbytes, matrices[segment.units[0]].shape

    limit = STACK_BYTES if devices.is_async_device(kind.device) else cpu_stack_bytes
    ordered = sorted(segments, key=likeness)
    pools: list[Pool] = []
    for _, run in groupby(ordered, likeness):
        alike = list(run)
        pools += _pools(matrices[alike[0].units[0]], kind, alike, limit)
    return Shelf(kind, pools, Column((3,), torch.int64, kind.device, _places(ordered, "counts")))


def moments_of(weight: Weight, stored: torch.dtype) -> Moments:
    def column(name: str, shape: Shape, dtype: torch.dtype) -> Column:
        return Column(shape, dtype, weight.device, [Place(weight, name, 0, 1)])

    pieces = [
        {name: column(name + _suffix(i), piece.box.size, stored) for name in MOMENTS}
        for i, piece in enumerate(weight.pieces)
    ]
    return Moments(pieces, column("skipped_entries", (), torch.int64))
