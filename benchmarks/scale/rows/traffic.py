"""Buffers and bytes sent, with replicas and with 16-bit gradients."""

import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

import shardopt
from benchmarks.scale import counting, models
from benchmarks.scale.bench import MIB, Bench, Build, Row

SHAPES = [(512, 512)] * 36
MODEL_BYTES = 4 * sum(map(math.prod, SHAPES))


class Traffic(NamedTuple):
    buffers: float
    sent: float
    owned: float  # what this rank's own matrices weigh


def count(
    shapes: Sequence[models.Shape], replicas: int, dtype: torch.dtype, options: dict[str, Any]
) -> Traffic:
    """In MiB, for a steady step of Muon."""
    warnings.simplefilter("ignore")  # the fake process group delivers nonsense
    params = models.parameters(shapes, models.mesh_with(replicas), dtype)
    before = counting.live_tensors()
    optimizer = shardopt.optim.Muon(params, ns_steps=1, **options)
    optimizer.step()
    with counting.Wire() as wire:
        optimizer.step()
    momenta = tree_leaves([own.get("momentum_buffer", []) for own in optimizer.state.values()])
    owned = sum(momentum.nbytes for momentum in momenta)
    return Traffic(counting.buffer_bytes(optimizer, before) / MIB, wire.sent / MIB, owned / MIB)


def _replicas(bench: Bench, name: str, shards: int, replicas: int) -> Iterator[Row]:
    def measure(build: Build) -> tuple[float, float, float, float]:
        few, many = (
            build.on_fake_ranks(shards * n, count, SHAPES, n, torch.float32, {})
            for n in (2, replicas)
        )
        least = MODEL_BYTES / MIB / shards + many.owned
        return many.buffers, many.buffers / few.buffers, many.sent, many.sent / least

    ours, baseline = bench.both(measure)
    rows = [
        ("an owner's buffers", "MiB", ""),
        ("those over 2 replicas'", "×", "1.25"),
        ("an owner sends", "MiB", ""),
        ("that over its shard and matrices", "×", "2"),
    ]
    for index, (what, unit, target) in enumerate(rows):
        earlier = baseline[index] if baseline else None
        yield Row(f"{name}, 36 MiB: {what}", unit, ours[index], earlier, target=target)


def _sixteen_bits(bench: Bench) -> Iterator[Row]:
    def sent(build: Build, dtype: torch.dtype, **options: Any) -> float:
        return max(own.sent for own in build.on_ranks(2, count, SHAPES, 1, dtype, options))

    ours, baseline = bench.both(lambda build: sent(build, torch.bfloat16))
    yield Row("2 real ranks, bf16 gradients: sent", "MiB", ours, baseline, target="ratio 0.75")
    ours = sent(bench.ours, torch.bfloat16, communication_dtype=torch.bfloat16)
    yield Row("The same with communication_dtype", "MiB", ours, baseline, target="ratio 0.55")


def rows(bench: Bench) -> Iterator[Row]:
    yield from _replicas(bench, "512 fake replicas", 1, 512)
    yield from _replicas(bench, "8 shards × 128 fake replicas", 8, 128)
    yield from _sixteen_bits(bench)
