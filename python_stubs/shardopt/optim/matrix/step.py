"""Starts a step in ops/plan, and answers what that asks of Python."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardopt.distributed import devices, native, overlap
from shardopt.distributed.exchange import Exchange
from shardopt.distributed.native import CLASSES
from shardopt.distributed.presence import Presence
from shardopt.distributed.views import Views
from shardopt.distributed.weights import Weight
from shardopt.optim.algorithm import Algorithm
from shardopt.optim.batch import NO_REFRESH, Batch, Descent
from shardopt.optim.engine import Gradients
from shardopt.optim.matrix.clock import Clock
from shardopt.optim.matrix.replays import Replays
from shardopt.optim.matrix.tables import Tables
from shardopt.optim.options import Group
from shardopt.optim.python_step import step_in_python
from shardopt.optim.seeds import seed_for
from shardopt.optim.usable import check_usable

# A GPU is asked at least this often whether anything has gone wrong.
STEPS_BETWEEN_READS = 100


@dataclass
class History:
    """What outlasts a plan that is extended."""

    steps: int = 0  # that were not replays
    has_trained: bool = False  # some step has had a rate or a gradient
    replays: Replays | None = None
    # The counters before the last step, of the weights that may have taken no part in it.
    unsettled: list[tuple[Presence, dict[Clock, tuple[Weight, int, int]]]] = field(
        default_factory=list
    )

    def rewinder(self, plan: native.Object) -> Callable[[], None]:
        """Returns what puts a `StepPlan`'s clocks back as they are now."""
        steps, before = self.steps, plan.counters()

        def rewind() -> None:
            self.sync_counters()
            self.steps = steps
            plan.rewind(before)

        return rewind

    def sync_counters(self) -> None:
        """Takes back the last step of each weight that had no gradient, and counts the replays."""
        for presence, counters in self.unsettled:
            absent = set(presence.absentees())
            for clock, (weight, step, since_refresh) in counters.items():
                if weight in absent and clock.step == step + 1:  # or else the user has set it
                    clock.step, clock.since_refresh = step, since_refresh
        self.unsettled = []
        if self.replays:
            self.replays.count_replays()


class Settings(NamedTuple):
    """Each variant's options, for Python and for C++."""

    options: Sequence[Group]
    variants: Sequence[native.Object]


def cannot_capture(cause: str) -> RuntimeError:
    return RuntimeError(f"cannot capture this optimizer in a CUDA graph: {cause}")


class Step:
    def __init__(
        self,
        algorithm: Algorithm,
        tables: Tables,
        history: History,
        settings: Settings,
        tensors: Sequence[Tensor],
        values: Views,
        grads: Gradients,
        waits: bool,
    ) -> None:
        """Does what may raise on one rank alone, while all can still refuse the step."""
        assert tables.built is not None
        self.algorithm, self.tables, self.built = algorithm, tables, tables.built
        self.history, (self.options, self.variants) = history, settings
        self.grads, self.waits, self.exchange_set = grads, waits, tables.exchange_set
        self.replays = replays = history.replays if tables.batched_device else None
        self.capture = replays if replays and devices.is_capturing(replays.count.device) else None
        self.is_time = (history.steps + 1) % STEPS_BETWEEN_READS == 0 and not self.capture
        self.values = values
        native.HOSTS[id(self)] = self
        with self.exchange_set.passing(self.values, grads):
            if not self.capture:
                if not self.exchange_set.are_usable(self.values, grads):
                    check_usable(self.values, grads)
                history.sync_counters()
            self._steps = {exchange: self._start(exchange, tensors) for exchange in self.built}

    def _start(self, exchange: Exchange, tensors: Sequence[Tensor]) -> native.Object:
        table, numbering = self.built[exchange], exchange.numbering
        state = [*table.empties, *map(tensors.__getitem__, table.state)]
        idle = numbering.positions.keys() & self.grads.missing if exchange.group is None else ()
        timing = (self.capture.count, self.capture.known) if self.capture else (None, 0)
        return CLASSES.Step(
            *(table.plan, self.variants, numbering.pieces(self.values), state),
            *(list(map(numbering.positions.get, idle)), id(self), self.is_time, *timing),
        )

    def run(self) -> None:
        history, replays, overlapped = self.history, self.replays, self.exchange_set.overlapped
        try:
            with self.exchange_set.passing(self.values, self.grads):
                if self.capture:
                    self._begin_capture(self.capture)
                if self.tables.meter:
                    self.tables.meter.record(self.grads, self.options)
                if overlapped:  # those of the last step, since this one will not be over
                    self._report_alarms()
                self.exchange_set.run([self.grads], self, also_alone=False)
                for exchange in self.built:
                    if not exchange.is_needed:
                        self._run_alone(exchange)
        finally:  # what goes on must not keep them alive
            self.values = self.grads = Views({}, [], frozenset())
            self._steps = {}
            if overlapped:
                overlap.start_stages(overlapped)
        history.steps += not self.capture
        if replays and not self.capture:
            if replays.has_graphs:
                history.sync_counters()
            plans = (table.plan for table in self.built.values())
            replays.after_eager_step(min(p.steps_before_refresh(self.variants) for p in plans))
        if not overlapped:
            self._report_alarms()

    def _report_alarms(self) -> None:
        for alarms in self.tables.alarms.values():
            is_read = self.is_time or alarms.is_on_host
            if is_read and torch.any(alarms.flags, out=alarms.is_any_raised):
                alarms.report()

    def _begin_capture(self, replays: Replays) -> None:
        records = self.tables.records.values()
        used = {record.kind.group for record in records if record.matrices}
        schedules = [self.algorithm.schedule(self.options[variant]) for variant in used]
        causes = {
            "with stagger=True every step refreshes": any(timing.stagger for timing in schedules),
            "its refreshes follow a schedule; give it a fixed rate": any(
                callable(timing.interval) for timing in schedules
            ),
            "its parameters are on several devices": len(self.tables.alarms) > 1,
            "a parameter has no gradient here": bool(self.grads.missing),
            "its last step lacked a gradient here; warm it up with them all": bool(
                self.history.unsettled
            ),
            "it reads its first steps' results; warm it up more": self.waits,
            "its preconditioners have not started; warm it up more": not all(
                table.plan.has_started(self.variants) for table in self.built.values()
            ),
        }
        if cause := next((text for text, holds in causes.items() if holds), None):
            raise cannot_capture(cause)
        replays.capture(record.clock for record in records)

    def begin(
        self, exchange: Exchange, idle: set[Weight], presence: Presence | None
    ) -> native.Object:
        step, table, veto = self._steps[exchange], self.built[exchange], self.exchange_set.veto
        place_of, params = exchange.numbering.positions.__getitem__, table.params
        if presence:
            clocks = ((weight, self.tables.records[weight].clock) for weight in presence.unsure)
            before = {c: (weight, c.step, c.since_refresh) for weight, c in clocks}
            self.history.unsettled.append((presence, before))
        if veto.checks and not self.capture:
            veto.undo_with(self.history.rewinder(table.plan))
        if idle:
            params = [weight.param for weight in exchange.weights if weight not in idle]
        torch.autograd.graph.increment_version(params)
        unsure = (list(map(place_of, presence.unsure)), presence.absent) if presence else ([], None)
        grads = exchange.numbering.pieces(self.grads)
        step.begin(grads, list(map(place_of, idle)), veto.flag, *unsure)
        return step.as_job()

    def _run_alone(self, exchange: Exchange) -> None:
        """Steps what no other rank shares, straight from the gradients and through no buffer."""
        idle = exchange.numbering.positions.keys() & self.grads.missing
        self.begin(exchange, idle | self.built[exchange].hollow, None)
        self._steps[exchange].run_alone(exchange.numbering.pieces(self.grads))

    # C++ calls the rest.

    def interval_at(self, variant: int, step: int) -> list[int]:
        return [self.algorithm.schedule(self.options[variant]).steps_at(step)]

    def _seed_of(self, number: int, index: int) -> int:
        call = self.tables.calls[number]
        unit = call.units[index]
        clock, seed = self.tables.records[unit.weight].clock, self.options[call.kind.group]["seed"]
        return seed_for(seed, clock.stream, clock.step, unit.box.start)

    def refresh_seeds(self, number: int, due: Sequence[int]) -> list[int]:
        seeds = [NO_REFRESH] * len(self.tables.calls[number].units)
        for index in due:
            seeds[index] = self._seed_of(number, index)
        return seeds

    def _batch(self, number: int, *given: Any) -> Batch:
        state, counts, grads, outs, descent, rounding_seeds, refused = given
        call = self.tables.calls[number]
        return Batch(
            stacks=call.stacks,
            state=state,
            counts=counts,
            faults=call.monitor.faults,
            measures=self.tables.measures_of(number),
            grads=grads,
            outs=outs,
            descent=Descent(*descent) if descent else None,
            options=self.options[call.kind.group],
            batched=call.batched,
            seed_of=partial(self._seed_of, number),
            labels=call.labels,
            rounding_seeds=rounding_seeds,
            refused=refused,
        )

    def update(self, *batch: Any) -> None:
        step_in_python(self.algorithm, self._batch(*batch))

    def review(
        self, batch: tuple[Any, ...], before: list[int], now: list[int], seeds: list[int]
    ) -> list[int]:
        """Returns whether some of the call's matrices are still to be examined."""
        call = self.tables.calls[batch[0]]
        call.monitor.report(before, now, self.algorithm.name)
        call.examine(self.algorithm, self._batch(*batch), seeds, self.is_time)
        return [int(bool(call.monitor.suspects))]
