"""One step's traffic among one set of ranks. It knows no algorithm.

    shards --all-to-all--> whole units on their owners --work--> results --all-to-all--> shards

While the owners work on one bucket, the next is arriving and the last is going back.
"""

import enum
import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from shardopt._torch_private import assert_on_device
from shardopt.distributed import agreement, devices, groups, plan
from shardopt.distributed.agreement import Report, StepError, Terms
from shardopt.distributed.holders import Holders
from shardopt.distributed.plan import Unit
from shardopt.distributed.presence import Presence
from shardopt.distributed.routes import Parcel, Routes, Transfer, aligned, typed
from shardopt.distributed.weights import Weight

BUCKETS_IN_FLIGHT = 3
# Vendor libraries round differently at different alignments, so every unit gets the same.
UNIT_ALIGNMENT = 64

# For each channel, a view of each of this rank's pieces of a weight. None stands for zeros.
Inputs = Sequence[Sequence[Tensor] | None]

# The first signal of a rank that is not stepping. Otherwise it is the digest of its options.
HALT = 0
REFUSED_ON_A_GPU = (
    "the optimizer step was refused on a rank, or its options, such as lr, differ between the ranks"
)


class Status(enum.IntFlag):
    """What an owner tells all the ranks along with its results."""

    NONE = 0
    FAILED = 1
    CONSUMED_GRADIENTS = 2


class Job(Protocol):
    waits: bool  # if not, a GPU is never waited for to read the other ranks' flags and statuses

    def begin(self, active: Sequence[Weight], presence: Presence | None = None) -> None:
        """Learns which weights take part: those whose first channel is present on any rank.

        With a `presence`, some of them may not. Their results must be NaN if so.
        """

    def work(self, units: Mapping[Unit, Sequence[Tensor]]) -> Status:
        """Gets each channel of each unit whole, and leaves the result in the first."""

    def deliver(self, results: Sequence[tuple[Transfer, Tensor]]) -> None:
        """Takes the results for boxes of this rank's pieces."""


class Outcome:
    """After a failure the others are waiting, so this rank finishes the round before it raises."""

    def __init__(self) -> None:
        self.status = Status.NONE
        self.failure: Exception | None = None

    def attempt(self, action: Callable[..., Status | None], *args: Any) -> None:
        try:
            if self.failure is None:
                self.status |= action(*args) or Status.NONE
        except Exception as error:
            self.failure, self.status = error, self.status | Status.FAILED


class Views(NamedTuple):
    """Where a bucket's transfers lie in the whole units."""

    own: list[Tensor]
    from_shard: list[Tensor]
    to_shard: list[Tensor]


class Exchange:
    def __init__(
        self,
        like: Weight,
        weights: Sequence[Weight],
        units: Sequence[Unit],
        holders: Mapping[str, Holders],
        channels: int,
    ) -> None:
        """`like` has the ranks and the devices of the weights, of which there may be none."""
        self.weights = sorted(weights, key=lambda weight: weight.name)
        self.positions = {weight: index for index, weight in enumerate(self.weights)}
        self.ranks, self.device, self.wire = like.ranks, like.device, like.collective_device
        self.group = groups.group_for(self.ranks) if len(self.ranks) > 1 else None
        # On the fake process group, nothing that arrives means anything.
        self._is_dry_run = self.group is not None and dist.get_backend(self.group) == "fake"
        self.has_units = bool(units)
        count, me = len(self.ranks), self.ranks.index(groups.my_rank())
        limit = plan.bucket_bytes(self.device) // channels
        # The first bucket also carries a byte for each weight: whether this rank has an input.
        self.buckets = [
            Routes(bucket, holders, me, channels, count, 0 if index else len(weights))
            for index, bucket in enumerate(plan.fill_buckets(units, count, limit))
        ]
        self.channels = channels
        self.has_buffers = False
        self.terms = Terms()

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
        def padded(unit: Unit) -> int:
            return aligned(unit.nbytes, UNIT_ALIGNMENT)

        size = channels * max(sum(map(padded, routes.owned)) for routes in self.buckets)
        memory = torch.empty(size, dtype=torch.uint8, device=device)
        self.wholes: dict[Unit, list[Tensor]] = {}
        for routes in self.buckets:
            offset = 0
            for unit in routes.owned:
                starts = range(offset, offset + channels * padded(unit), padded(unit))
                dtype = unit.weight.state_dtype
                self.wholes[unit] = [typed(memory, start, dtype, unit.box) for start in starts]
                offset = starts.stop

    @torch.inference_mode(False)
    def _allocate(self) -> None:
        def in_wholes(transfers: Sequence[Transfer]) -> list[Tensor]:
            return [t.box.of(self.wholes[t.unit][t.channel], t.unit.box) for t in transfers]

        self._allocate_parcels(self.wire)
        self._allocate_units(self.device, self.channels)
        self.views = {
            r: Views(*map(in_wholes, (r.own, r.from_shard.transfers, r.to_shard.transfers)))
            for r in self.buckets
        }
        self.has_buffers = True

    def _start(self, send: Parcel, receive: Parcel) -> dist.Work | None:
        if self.group is None:
            return None
        work: dist.Work | None = dist.all_to_all_single(
            receive.buffer, send.buffer, receive.sizes, send.sizes, self.group, async_op=True
        )
        return work

    def _send_inputs(self, routes: Routes, inputs: Mapping[Weight, Inputs]) -> dist.Work | None:
        _copy(routes.to_owner.parts, _read(routes.to_owner.transfers, inputs))
        return self._start(routes.to_owner, routes.from_shard)

    def _work(
        self, routes: Routes, inputs: Mapping[Weight, Inputs], active: set[Weight], job: Job
    ) -> Status:
        views = self.views[routes]
        _copy(views.from_shard + views.own, routes.from_shard.parts + _read(routes.own, inputs))
        status = job.work(
            {unit: self.wholes[unit] for unit in routes.owned if unit.weight in active}
        )
        _copy(routes.to_shard.parts, views.to_shard)
        return status

    def _statuses(self, routes: Routes, waits: bool) -> list[int]:
        """Each rank's, if they are read."""
        reads = self.group is not None and self._reads_headers(waits)
        return routes.from_owner.signals().tolist() if reads else []

    def _deliver(self, routes: Routes, active: set[Weight], job: Job) -> None:
        if self.group is None:
            return
        parcel, statuses = routes.from_owner, self._statuses(routes, job.waits)
        if not (statuses or self._is_dry_run):
            assert_on_device(parcel.signals().eq(0).all(), "the optimizer step failed on a rank")
        bad = {peer for peer, status in enumerate(statuses) if status & Status.FAILED}
        results = zip(parcel.transfers, parcel.parts, strict=True)
        job.deliver([(t, r) for t, r in results if t.unit.weight in active and t.peer not in bad])

    def _reads_headers(self, waits: bool) -> bool:
        return not self._is_dry_run and (waits or not devices.is_batched(self.device))

    def _hear_of_failure(self, own: Exception | None) -> RuntimeError:
        """Collective, once every rank has read that one failed."""
        is_shown = isinstance(own, StepError)
        told = groups.gather(self.ranks, own and (f": {own}" if is_shown else "; see its error"))
        rank, cause = next(pair for pair in zip(self.ranks, told, strict=True) if pair[1])
        return StepError(f"the optimizer step failed on rank {rank}{cause}")

    def _confer(self, own: Report) -> None:
        """Collective, once every rank has read that not all are taking the same step."""
        reports = dict(zip(self.ranks, groups.gather(self.ranks, own), strict=True))
        agreement.check_reports(reports)
        if not any(report.actions for report in reports.values()):
            raise StepError("the ranks' optimizers are out of step; give each the same calls")

    def halt(self, report: Report, waits: bool) -> None:
        """In place of `run`. If the others may not go on, all raise before they change anything."""
        if not self.has_buffers:
            self._allocate()
        first = self.buckets[0]
        first.to_owner.set_signal(HALT)
        _wait(self._start(first.to_owner, first.from_shard))
        if self._is_dry_run or devices.is_capturing(self.device):
            return
        if self._reads_headers(waits) or first.from_shard.signals().eq(HALT).all():
            self._confer(report)
        elif report.actions:  # the others learn of it on their GPUs
            raise agreement.disunited(next(iter(report.actions)), [groups.my_rank()], "another")

    def _send_first(
        self, inputs: Mapping[Weight, Inputs], present: Sequence[bool], reads: bool
    ) -> dist.Work | None:
        """Again, if some ranks had stopped for a change that concerns none of the others."""
        first, terms = self.buckets[0], self.terms
        while True:
            first.to_owner.set_signal(terms.digest, terms.tensors)
            first.to_owner.set_flags(present)
            arriving = self._send_inputs(first, inputs)
            if not reads:
                return arriving
            _wait(arriving)
            if len(set(first.from_shard.signals().tolist())) == 1:
                return arriving
            self._confer(Report(options=terms.spelled_out()))

    def _open(
        self, inputs: Mapping[Weight, Inputs], waits: bool, agree: bool
    ) -> tuple[list[Weight], Presence | None, dist.Work | None]:
        """Sends the first bucket. Returns the weights that take part."""
        present = [inputs[weight][0] is not None for weight in self.weights]
        heard, arriving, presence = self.buckets[0].from_shard, None, None
        if self.group is not None and agree:
            reads = self._reads_headers(waits)
            arriving = self._send_first(inputs, present, reads)
            if reads:
                present = heard.flags().amax(0).tolist()
            elif not self._is_dry_run:
                _wait(arriving)  # the stream does, so that a refused step changes nothing
                signals = heard.signals()
                assert_on_device(signals.eq(signals[0]).all(), REFUSED_ON_A_GPU)
                if not all(present):
                    unsure = {weight for weight in self.weights if inputs[weight][0] is None}
                    presence = Presence(self.positions, unsure, heard.flags())
                    present = [True] * len(present)
        return list(itertools.compress(self.weights, present)), presence, arriving

    def run(self, inputs: Mapping[Weight, Inputs], job: Job, agree: bool = True) -> Status:
        """Collective. Without `agree`, ranks that have no units to exchange send nothing at all."""
        if not self.has_buffers:
            self._allocate()
        taking_part, presence, arriving = self._open(inputs, job.waits, agree or self.has_units)
        if not self.has_units:
            job.begin(taking_part, presence)
            _wait(arriving)
            return Status.NONE

        active, outcome = set(taking_part), Outcome()
        outcome.attempt(job.begin, taking_part, presence)
        returning: tuple[Routes, dist.Work | None] | None = None
        for index, routes in enumerate(self.buckets):
            _wait(arriving)
            if index + 1 < len(self.buckets):
                arriving = self._send_inputs(self.buckets[index + 1], inputs)
            outcome.attempt(self._work, routes, inputs, active, job)
            routes.to_shard.set_signal(int(outcome.status))
            sent = routes, self._start(routes.to_shard, routes.from_owner)
            own = zip(routes.own, self.views[routes].own, strict=True)
            results = [(t, r) for t, r in own if t.channel == 0 and t.unit.weight in active]
            outcome.attempt(job.deliver, results)
            if returning:
                _wait(returning[1])
                outcome.attempt(self._deliver, returning[0], active, job)
            returning = sent
        assert returning is not None
        _wait(returning[1])
        outcome.attempt(self._deliver, returning[0], active, job)
        return self._close(returning[0], outcome, job.waits)

    def _close(self, last: Routes, outcome: Outcome, waits: bool) -> Status:
        told = Status(functools.reduce(operator.or_, self._statuses(last, waits), 0))
        if told & Status.FAILED:
            heard = self._hear_of_failure(outcome.failure)
            raise outcome.failure or heard
        if outcome.failure is not None:
            raise outcome.failure
        return outcome.status | told


def _wait(work: dist.Work | None) -> None:
    if work is not None:
        work.wait()


def _read(transfers: Sequence[Transfer], inputs: Mapping[Weight, Inputs]) -> list[Tensor]:
    parts = []
    for transfer in transfers:
        weight = transfer.unit.weight
        if (views := inputs[weight][transfer.channel]) is None:
            like: Any = {"dtype": weight.state_dtype, "device": weight.device}
            parts.append(torch.zeros(transfer.box.size, **like))
        else:
            parts.append(transfer.within(views))
    return parts


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if targets:
        torch.ops.shardopt_local.copy_parts_(targets, sources)
