"""Interleaved timing, so that a noisy machine slows all contenders alike."""

import time
from collections.abc import Callable, Sequence

from benchmarks.steps.results import Entry
from benchmarks.steps.worker import WorkerError

Lane = tuple[Entry, Callable[[], float]]
STEPS_WITHOUT_REFRESH = 3  # stand for a period where all steps cost the same


def interleave(lanes: Sequence[Lane], period: int, seconds: float) -> None:
    """Steps each in turn, for whole periods: one, and more until `seconds` have passed."""
    samples: dict[int, list[float]] = {index: [] for index in range(len(lanes))}
    deadline = time.monotonic() + seconds
    while samples:
        for _ in range(period):
            for index in list(samples):
                entry, step = lanes[index]
                try:
                    samples[index].append(step())
                except WorkerError as error:
                    entry.status = str(error)
                    del samples[index]
        if time.monotonic() >= deadline:
            break
    for index, steps in samples.items():
        lanes[index][0].record(steps, period)
