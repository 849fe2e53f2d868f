"""Screens many candidates briefly, and times the few that could win."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from benchmarks.steps import timing
from benchmarks.steps.fairness import Judge
from benchmarks.steps.results import Entry
from benchmarks.steps.runner import Gemm, Runner
from benchmarks.steps.screenings import Screenings
from benchmarks.steps.task import Candidate, Task
from benchmarks.steps.worker import Worker, WorkerError

# The screening refreshes every other step, so that a few steps show both kinds.
SHORT_PERIOD = 2
STEPS_THROUGH_REFRESH = 3
SCREENING_SECONDS = 0.5
CLOSE = 1.15  # a candidate within this of the best is timed in full too
MAX_FINALISTS = 2
HOPELESS = 2.0
# For an eager peer that does other work. Without bf16 instructions, one step can take minutes.
UNLIKE_PATIENCE = 10.0


class Contender(NamedTuple):
    candidate: Candidate
    task: Task
    entry: Entry


def enter(candidate: Candidate, task: Task) -> Contender:
    return Contender(candidate, task, Entry(candidate.library, candidate.settings))


@contextmanager
def _noting_failure(entry: Entry) -> Iterator[None]:
    try:
        yield
    except WorkerError as error:
        entry.status = str(error)


def _time(contender: Contender) -> float:
    return contender.entry.screening or float("inf")


def _is_hopeless(entry: Entry, earlier: Sequence[Contender]) -> bool:
    """Only ever one that is not like for like: the others all get their chance."""
    best = min((_time(c) for c in earlier if not c.entry.differences), default=float("inf"))
    same = entry.library, entry.differences
    kin = [_time(c) for c in earlier if (c.entry.library, c.entry.differences) == same]
    return bool(entry.differences) and min(kin, default=0) > HOPELESS * best


def finalists(screened: Sequence[Contender]) -> list[Contender]:
    """The fastest that do our work, and one that does not if it may be faster still."""
    ranked = sorted((c for c in screened if c.entry.screening), key=_time)
    alike = [c for c in ranked if not c.entry.differences]
    unlike = [c for c in ranked if c.entry.differences]
    cutoff = CLOSE * _time(alike[0]) if alike else float("inf")
    chosen = [c for c in alike[:MAX_FINALISTS] + unlike[:1] if _time(c) <= cutoff]
    for contender in chosen:
        contender.entry.status = "measured"
    return chosen


@dataclass
class Race:
    log: Path
    seconds: float
    patience: float
    compile: bool
    max_unrolled: int
    screenings: Screenings
    _verdicts: dict[tuple[str, str], Entry] = field(default_factory=dict)

    def _runner(self, candidate: Candidate, task: Task) -> Worker:
        return Worker(self.log, self.patience, Runner, candidate, task)

    def _judge(self, algorithm: str, candidates: Iterable[Candidate], task: Task) -> None:
        new = [each for each in candidates if (algorithm, each.name) not in self._verdicts]
        for _, members in groupby(new, attrgetter("library")):
            with Worker(self.log, self.patience, Judge, task) as judge:
                for each in members:
                    entry = self._verdicts[algorithm, each.name] = Entry(
                        each.library, each.settings
                    )
                    with _noting_failure(entry):
                        entry.cosine, entry.differences = judge.call("verdict", algorithm, each)

    def _ruled_out(self, candidate: Candidate, task: Task) -> str | None:
        if candidate.compiled and not self.compile:
            return "not run: --eager"
        if candidate.unrolled and len(task.workload.shapes) > self.max_unrolled:
            return "not run: too many matrices to compile code for each (--max-unrolled)"
        return None

    def _screen_new(
        self, algorithm: str, candidate: Candidate, task: Task, earlier: Sequence[Contender]
    ) -> Entry:
        if reason := self._ruled_out(candidate, task):
            return Entry(candidate.library, candidate.settings, reason)
        entry = replace(self._verdicts[algorithm, candidate.name])
        if _is_hopeless(entry, earlier):
            entry.status = "not run: far behind at its other settings"
        elif entry.cosine is not None:
            self._estimate(Contender(candidate, task, entry))
        return entry

    def _estimate(self, contender: Contender) -> None:
        candidate, task, entry = contender
        short = replace(task, workload=task.workload.for_screening(), period=SHORT_PERIOD)
        steps = STEPS_THROUGH_REFRESH if candidate.periodic else 1
        hurried = entry.differences and not candidate.compiled and task.device == "cpu"
        patience = min(self.patience, UNLIKE_PATIENCE) if hurried else self.patience
        with _noting_failure(entry), Worker(self.log, patience, Runner, candidate, short) as worker:
            if candidate.compiled:  # some compile again once their counters have changed
                entry.start_up = worker.call("start", steps + SHORT_PERIOD)
            else:
                entry.screening_peak = worker.call("start_for_peak", steps)
            worker.call("settle")
            rounds: list[list[float]] = []
            while sum(map(sum, rounds)) < min(SCREENING_SECONDS, self.seconds) or not rounds:
                count = SHORT_PERIOD if candidate.periodic else 1
                rounds.append(sorted(worker.call("step") for _ in range(count)))
            worker.call("verify")
            if candidate.compiled:
                entry.screening_peak = worker.call("start_for_peak", steps)
            steady, refresh = min(each[0] for each in rounds), min(each[-1] for each in rounds)
            entry.screening = steady + (refresh - steady) / task.period
            entry.status = "screened out"
            if short.workload == task.workload:
                entry.peak = entry.screening_peak

    def screen(
        self, algorithm: str, candidates: Sequence[Candidate], task: Task
    ) -> list[Contender]:
        """Gives each an estimate of its time, or a status that says why it has none."""
        known = [self.screenings.get(algorithm, candidate, task) for candidate in candidates]
        new = (c for c, entry in zip(candidates, known, strict=True) if entry is None)
        self._judge(algorithm, (c for c in new if not self._ruled_out(c, task)), task)
        screened: list[Contender] = []
        for candidate, entry in zip(candidates, known, strict=True):
            if entry is None or self._ruled_out(candidate, task):
                entry = self._screen_new(algorithm, candidate, task, screened)
                if entry.cosine is not None:
                    self.screenings.put(algorithm, candidate, task, entry)
            outcome = f"{entry.screening * 1e3:.4g} ms" if entry.screening else entry.status
            print(f"  {candidate.name}: {outcome}", file=sys.stderr, flush=True)
            screened.append(Contender(candidate, task, entry))
        return screened

    def weigh(self, contenders: Iterable[Contender]) -> None:
        """Peak memory, from construction through a refresh, for those that have none yet."""
        for candidate, task, entry in contenders:
            if entry.peak is not None:
                continue
            steps = STEPS_THROUGH_REFRESH if candidate.periodic else 1
            short = replace(task, period=SHORT_PERIOD)
            with _noting_failure(entry), self._runner(candidate, short) as worker:
                if candidate.compiled:
                    worker.call("start", steps)
                entry.peak = worker.call("start_for_peak", steps)

    def time(
        self, contenders: Sequence[Contender], gemm: Entry | None = None, warm_up: int = 0
    ) -> None:
        """By default the warm-up is a period and a step, which takes each through a refresh."""
        task = contenders[0].task
        lanes: list[timing.Lane] = []
        workers = []
        with ExitStack() as stack:
            for candidate, own_task, entry in contenders:
                worker = stack.enter_context(self._runner(candidate, own_task))
                steps = task.period + 1 if candidate.periodic else SHORT_PERIOD
                with _noting_failure(entry):
                    worker.call("start", 0)
                    for _ in range(warm_up or steps + SHORT_PERIOD * candidate.compiled):
                        worker.call("step")
                    worker.call("settle")
                    lanes.append((entry, partial(worker.call, "step")))
                    workers.append((entry, worker))
            if gemm is not None:
                products = stack.enter_context(Worker(self.log, self.patience, Gemm, task))
                lanes.append((gemm, partial(products.call, "step")))
            periodic = any(contender.candidate.periodic for contender in contenders)
            period = task.period if periodic else timing.STEPS_WITHOUT_REFRESH
            timing.interleave(lanes, period, self.seconds)
            for entry, worker in workers:
                mean, entry.mean = entry.mean, None  # a run that went wrong has no time
                if mean is not None:
                    with _noting_failure(entry):
                        worker.call("verify")
                        entry.mean = mean
