"""Whole optimizer steps, against other libraries. Writes steps.json, steps.md and steps.svg."""

import argparse
import contextlib
import json
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import partial
from importlib import metadata
from pathlib import Path

import torch

from benchmarks import measure
from benchmarks.steps import plot, sections, table
from benchmarks.steps.contenders import PEERS, ours
from benchmarks.steps.race import Race
from benchmarks.steps.results import Comparison
from benchmarks.steps.screenings import Screenings
from benchmarks.steps.task import ALGORITHMS, MATMUL_PRECISIONS, Task
from benchmarks.steps.workloads import WORKLOADS
from shardopt.check.pool import Pools

# Each section's workloads, unless --workloads says otherwise.
CPU_PLAN = {
    "peers": ["gpt2", "small", "resnet50"],
    "patched": ["gpt2", "small"],
    "ranks": ["gpt2"],
    "scaling": ["gpt2", "small"],
}
CUDA_PLAN = {**CPU_PLAN, "peers": ["gpt2", "llama", "small", "resnet50"]}
PATCHED_ALGORITHMS = ["soap"]  # the one whose products the patch replaces
CPU_LAYERS = {"ranks": 2}  # otherwise 1, whose four matrices two ranks cannot share evenly


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.steps", description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, default=Path("build/steps"), help="the directory for the results")
    add("--sections", nargs="+", choices=CPU_PLAN, help="default: all on a CPU, peers on CUDA")
    add("--workloads", nargs="+", choices=WORKLOADS)
    add("--algorithms", nargs="+", choices=ALGORITHMS)
    add("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    add("--device", choices=("cpu", "cuda"), default="cpu")
    add("--precision", choices=MATMUL_PRECISIONS, default="fp32", help="of products, on CUDA")
    add("--threads", type=int, default=1)
    add("--layers", type=int, help="ResNet-50: for each stage. Default: 1 on a CPU")
    add("--max-side", type=int, help="the longest to precondition. Default: 2048, 8192 on CUDA")
    add("--seconds", type=float, default=3, help="time more periods until this has passed")
    add("--patience", type=float, default=300, help="seconds for a contender to start, or to step")
    add("--eager", action="store_true", help="compile nothing: quicker, but unfair to the peers")
    add("--max-unrolled", type=int, default=64, help="the most matrices for a whole-step compile")
    add("--reuse-screening", action="store_true", help="of the peers, from the last run in --out")
    add("--clock", choices=("wall", "cpu"), default="wall", help="cpu suits a busy machine")
    options = parser.parse_args(arguments)
    on_cpu = options.device == "cpu"
    if on_cpu and options.precision != "fp32":
        parser.error("--precision needs --device cuda: a CPU is measured in fp32")
    if not on_cpu and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and torch finds none")
    if options.clock == "cpu" and not (on_cpu and options.threads == 1):
        parser.error("--clock cpu needs --device cpu and --threads 1")
    for name in ("threads", "layers", "max_side", "patience"):
        if (value := getattr(options, name)) is not None and value <= 0:
            parser.error(f"--{name.replace('_', '-')} must be positive")
    options.sections = options.sections or (list(CPU_PLAN) if on_cpu else ["peers"])
    options.max_side = options.max_side or (2048 if on_cpu else 8192)
    return options


def comparisons(options: argparse.Namespace, race: Race, pools: Pools) -> Iterator[Comparison]:
    on_cpu = options.device == "cpu"
    measures: dict[str, Callable[[Race, str, Task], sections.Outcome]] = {
        "peers": partial(sections.against_peers, libraries=options.peers),
        "patched": sections.patched_heavyball,
        "ranks": partial(sections.two_ranks, pools=pools),
        "scaling": sections.scaling,
    }
    shared = ("device", "precision", "threads", "max_side", "clock")
    for section in options.sections:
        layers = options.layers or CPU_LAYERS.get(section, 1 if on_cpu else None)
        usual = PATCHED_ALGORITHMS if section == "patched" else ALGORITHMS
        for name in options.workloads or (CPU_PLAN if on_cpu else CUDA_PLAN)[section]:
            task = Task(WORKLOADS[name](layers), **{key: getattr(options, key) for key in shared})
            for algorithm in options.algorithms or usual:
                if (section, algorithm) == ("patched", "shampoo"):
                    continue  # HeavyBall has none
                title = task.workload.title
                print(f"{section}: {ALGORITHMS[algorithm]}, {title}", file=sys.stderr, flush=True)
                yield Comparison(
                    section, name, title, algorithm, *measures[section](race, algorithm, task)
                )


def _versions() -> dict[str, str]:
    versions = {}
    for library in (ours.LIBRARY, *PEERS):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    return versions


def write(options: argparse.Namespace, rows: Sequence[Comparison], seconds: float) -> None:
    hardware = measure.hardware(torch.device(options.device))
    threads = f"{options.threads} thread{'s' * (options.threads > 1)}"
    caption = f"{hardware}, {options.precision}, {threads}"
    about = {"hardware": hardware, "versions": _versions(), "options": vars(options)}
    record = {**about, "seconds": seconds, "comparisons": list(map(asdict, rows))}
    limits = f"Sides up to {options.max_side}, refreshed every {Task.period} steps."
    versions = ", ".join(map(" ".join, _versions().items()))
    head = f"# Optimizer steps\n\n{caption}. {limits} {versions}."
    files = {
        "steps.json": json.dumps(record, indent=1, default=str),
        "steps.md": "\n\n".join([head, table.summary(rows), table.details(rows)]) + "\n",
        "steps.svg": plot.speed_ups(rows, caption),
    }
    for name, text in files.items():
        (options.out / name).write_text(text, encoding="utf-8")


def main(arguments: Sequence[str] | None = None) -> int:
    """Fails if ours could not be measured. A peer's failure is only reported."""
    options = parse(arguments)
    options.out.mkdir(parents=True, exist_ok=True)
    log = options.out / "steps.log"
    log.write_text("")
    machine = f"{measure.hardware(torch.device(options.device))}, {_versions()}"
    screenings = Screenings(options.out / "screenings.json", machine, options.reuse_screening)
    race = Race(
        log, options.seconds, options.patience, not options.eager, options.max_unrolled, screenings
    )
    rows, start = [], time.monotonic()
    with contextlib.closing(Pools()) as pools:
        for row in comparisons(options, race, pools):
            rows.append(row)
            write(options, rows, time.monotonic() - start)  # an interrupted run keeps its rows
    print(f"{table.summary(rows)}\n\nEvery contender is in {options.out / 'steps.md'}.")
    entries = (entry for row in rows for entry in row.entries if entry.library == ours.LIBRARY)
    failures = {entry.status for entry in entries if entry.status.startswith("failed")}
    for failure in failures:
        print(f"shardopt {failure}; see {log}", file=sys.stderr)
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
