"""Times and memory of competing functions."""

import platform
import re
import statistics
import time
from collections.abc import Callable, Sequence
from itertools import accumulate
from pathlib import Path

import torch
from torch.profiler import profile

Call = Callable[[], object]
MIN_ROUNDS = 5
MIN_SAMPLE_SECONDS = 0.005


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def _seconds(call: Call, repeats: int) -> float:
    start = now()
    for _ in range(repeats):
        call()
    return (now() - start) / repeats


def interleaved_seconds(calls: Sequence[Call], budget: float) -> list[float]:
    """Median times, from rounds of one sample each, so that a noisy machine slows all alike."""
    warm = min(_seconds(call, 1) for call in (*calls, *calls))
    repeats = max(1, round(MIN_SAMPLE_SECONDS / warm))
    samples: list[list[float]] = [[] for _ in calls]
    deadline = time.perf_counter() + budget
    while len(samples[0]) < MIN_ROUNDS or time.perf_counter() < deadline:
        for call, own in zip(calls, samples, strict=True):
            own.append(_seconds(call, repeats))
    return [statistics.median(own) for own in samples]


def peak_bytes(call: Call, device: torch.device) -> int:
    """The most tensor memory that the call holds at once, its results included."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # the profiler sees only this thread's allocations
    with profile(profile_memory=True) as profiler:
        call()
    torch.set_num_threads(threads)
    assert profiler.profiler is not None
    assert profiler.profiler.kineto_results is not None
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return int(max(accumulate(changes, initial=0)))


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    name = model[1] if model else platform.processor()
    return f"{name}, {torch.backends.cpu.get_cpu_capability()}, torch {torch.__version__}"
