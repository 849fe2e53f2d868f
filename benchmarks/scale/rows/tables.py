"""What a rank holds besides state and data, for many parameters on many ranks."""

import gc
import tracemalloc
import warnings
from collections.abc import Iterator

import torch

import shardopt
from benchmarks.scale import counting, models
from benchmarks.scale.bench import MIB, Bench, Row

SHAPE = 1024, 2


def tensors(count: int) -> float:
    warnings.simplefilter("ignore")  # the fake process group delivers nonsense
    params = models.parameters([SHAPE] * count, models.mesh_with())
    before = counting.live_tensors()
    optimizer = shardopt.optim.Muon(params)
    optimizer.step()
    return counting.buffer_bytes(optimizer, before) / MIB


def objects(count: int, is_ours: bool) -> float:
    """In KiB for each parameter."""
    params = models.parameters([SHAPE] * count, models.mesh_with())
    make = shardopt.optim.Muon if is_ours else torch.optim.AdamW
    make(params[:1]).step()  # which imports and caches what it needs
    tracemalloc.start()
    optimizer = make(params)
    optimizer.step()
    gc.collect()
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return size / 2**10 / count


def rows(bench: Bench) -> Iterator[Row]:
    ours, baseline = bench.both(lambda build: build.on_fake_ranks(1024, tensors, 15000))
    yield Row("15,000 tiny parameters, 1,024 fake ranks: buffers", "MiB", ours, baseline)
    for size in (128, 1024):
        ours, baseline = bench.both(lambda b, n=size: b.on_fake_ranks(n, objects, 1024, True))  # type: ignore[misc]
        adamw = bench.ours.on_fake_ranks(size, objects, 1024, False)
        name = f"Python's memory for each parameter, {size:,} fake ranks"
        yield Row(name, "KiB", ours, baseline, adamw)
