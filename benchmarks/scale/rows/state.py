"""The bytes of state, and the time of a step, with `state_dtype` and with Kron's triangles."""

import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

import shardopt
from benchmarks.scale.bench import MIB, Bench, Row
from benchmarks.scale.models import Shape

# A transformer's block of width 256, and a table that goes to AdamW.
BLOCK = [(256, 256)] * 4 + [(1024, 256), (256, 1024)]
TABLE = (1024, 256)
SMALL = [(64, 64)] * 256
CYCLE = 10  # steps, one of which refreshes
KRON = {"preconditioner_update_probability": 1 / CYCLE}
OPTIMIZERS: dict[str, tuple[str, dict[str, Any]]] = {
    "Muon": ("Muon", {}),
    "NorMuon": ("Muon", {"normuon": True}),
    "SOAP": ("SOAP", {}),
    "KL-SOAP": ("SOAP", {"kl": True}),
    "Shampoo": ("Shampoo", {}),
    "Kron": ("Kron", KRON),
}


class Usage(NamedTuple):
    mib: float
    milliseconds: float


def measure(
    name: str, shapes: Sequence[Shape], tables: Sequence[Shape], variants: Sequence[dict[str, Any]]
) -> list[Usage]:
    """The variants take turns. Each step of a cycle is timed twice, and the shorter counts."""
    optimizers = []
    for options in variants:
        matrices, others = (
            [torch.zeros(shape, requires_grad=True) for shape in own] for own in (shapes, tables)
        )
        groups = [{"params": matrices}, {"params": others, "algorithm": "adamw"}]
        optimizers.append(getattr(shardopt.optim, name)(groups[: 1 + bool(tables)], **options))
    times = torch.zeros(3 * CYCLE, len(variants))
    for row in times:
        for index, optimizer in enumerate(optimizers):
            for param in (param for group in optimizer.param_groups for param in group["params"]):
                param.grad = torch.randn_like(param)
            start = time.process_time()
            optimizer.step()
            row[index] = time.process_time() - start
    seconds = times.view(3, CYCLE, -1)[1:].amin(0).mean(0).tolist()
    sizes = [sum(own["state_bytes"] for own in each.stats().values()) for each in optimizers]
    return [Usage(size / MIB, 1000 * own) for size, own in zip(sizes, seconds, strict=True)]


def rows(bench: Bench) -> Iterator[Row]:
    for label, (name, options) in OPTIMIZERS.items():
        variants = [options, options | {"state_dtype": torch.bfloat16}]
        wide, narrow = bench.ours.run(measure, name, BLOCK, [TABLE], variants)
        target = "0.55" if name == "Muon" else "0.6"
        yield Row(f"{label}: state in bf16 over fp32", "×", narrow.mib / wide.mib, target=target)
        yield Row(f"{label}: its step over fp32's", "×", narrow.milliseconds / wide.milliseconds)
    ours, baseline = bench.both(lambda build: build.run(measure, "Kron", SMALL, [], [KRON])[0])
    for index, (what, unit) in enumerate([("state", "MiB"), ("a step", "ms")]):
        earlier = baseline[index] if baseline else None
        yield Row(f"Kron on 256 of 64×64: {what}", unit, ours[index], earlier)
