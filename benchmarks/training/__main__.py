"""Tunes each optimizer with one budget, then compares them on new seeds and unseen text.

It also tunes the training example. It writes training.json, training.md and training.png.
"""

import argparse
import json
import multiprocessing
import sys
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch

from benchmarks import measure
from benchmarks.training import report, search
from benchmarks.training.jobs import NEW_SEEDS, Job, search_loss
from benchmarks.training.trial import trial
from examples import train

COMPARED = ["muon", "soap", "shampoo", "kron", "heavyball-soap"]
PARTS = ["comparison", "example"]


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training", description=__doc__)
    add, others = parser.add_argument, [name for name in report.LABELS if name != "adamw"]
    add("--out", type=Path, default=Path("build/training"), help="the directory for the results")
    add("--parts", nargs="+", choices=PARTS, default=PARTS)
    add("--optimizers", nargs="+", choices=others, help="AdamW is always there")
    add("--steps", type=train.positive, default=600, help="of each run in the comparison")
    add("--runs", type=train.positive, default=9, help="the least for each optimizer's search")
    add("--workers", type=train.positive, default=2, help="processes, of one thread each")
    options = parser.parse_args(arguments)
    options.compared = ["adamw", *(options.optimizers or COMPARED)]
    options.tuned = ["adamw", *(options.optimizers or others)]
    return options


def tune(pool: Executor, job: Job, names: Sequence[str], runs: int) -> dict[str, search.Losses]:
    def score(proposals: Mapping[str, train.Settings]) -> dict[str, float]:
        losses = pool.map(partial(search_loss, job), proposals, proposals.values())
        return dict(zip(proposals, losses, strict=True))

    return search.search(names, score, runs)


def _listed(found: Mapping[str, search.Losses]) -> dict[str, object]:
    return {
        name: [settings._asdict() | {"loss": loss} for settings, loss in losses.items()]
        for name, losses in found.items()
    }


def main(arguments: Sequence[str] | None = None) -> None:
    options, start = parse(arguments), time.monotonic()
    options.out.mkdir(parents=True, exist_ok=True)
    sections = [f"{measure.hardware(torch.device('cpu'))}, Python {sys.version.split()[0]}"]
    results: dict[str, object] = {"hardware": sections[0]}
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(options.workers, context, torch.set_num_threads, (1,)) as pool:
        if "example" in options.parts:
            found = tune(pool, Job(train.STEPS, is_example=True), options.tuned, options.runs)
            results["example"] = _listed(found)
            sections += ["## The search for the training example", report.searched(found)]
        if "comparison" in options.parts:
            job = Job(options.steps)
            found = tune(pool, job, options.compared, options.runs)
            tuned = {name: search.best(losses) for name, losses in found.items()}
            trials = list(pool.map(partial(trial, job, tuned), NEW_SEEDS))
            results |= {"search": _listed(found), "trials": trials}
            sections += ["## The search for the comparison", report.searched(found)]
            sections += ["## New seeds, on unseen text", report.outcomes(trials)]
            report.plot(trials, options.out / "training.png")
    sections.append(f"It took {(time.monotonic() - start) / 60:.0f} minutes.")
    (options.out / "training.json").write_text(json.dumps(results), encoding="utf-8")
    (options.out / "training.md").write_text("\n\n".join(sections) + "\n", encoding="utf-8")
    print(*sections, sep="\n\n")


if __name__ == "__main__":
    main()
