"""One seed of the final runs, scored on the text that the search did not see."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from benchmarks.training.jobs import Job, Run
from examples.train import Point, Settings

GOAL = 0.6  # of AdamW's time
POINTS = 20


class Outcome(NamedTuple):
    curve: list[Point]
    short_steps: int  # as many as took GOAL of AdamW's time
    short_loss: float  # of a run whose schedule ends there


def crossing(curve: Sequence[Point], field: str, value: float) -> Point | None:
    """Where a field of the curve first passes the value, between the two nearest points."""
    for before, after in pairwise(curve):
        start, end = getattr(before, field), getattr(after, field)
        if start != end and min(start, end) <= value <= max(start, end):
            share = (value - start) / (end - start)
            step, *rest = (a + share * (b - a) for a, b in zip(before, after, strict=True))
            return Point(round(step), *rest)
    return None


def trial(job: Job, tuned: Mapping[str, Settings], seed: int) -> dict[str, Outcome]:
    """The optimizers take turns, a step each, so that a noisy machine slows all alike."""
    text = job.texts.test
    assert text is not None
    runs = {name: Run(job, name, settings, seed) for name, settings in tuned.items()}
    curves = {name: [Point(0, run.loss(text), 0, 0)] for name, run in runs.items()}
    for step in range(1, job.steps + 1):
        for name, run in runs.items():
            run.step()
            if step % max(1, job.steps // POINTS) == 0 or step == job.steps:
                curves[name].append(Point(step, run.loss(text), run.optimizer_seconds, run.seconds))

    def outcome(name: str) -> Outcome:
        spent = crossing(curves[name], "seconds", GOAL * runs["adamw"].seconds)
        steps = max(1, spent.step) if spent else job.steps
        short = Run(job._replace(steps=steps), name, tuned[name], seed).finish()
        return Outcome(curves[name], steps, short.loss(text))

    return {name: outcome(name) for name in tuned}
