"""What is trained, and one run of it."""

import argparse
import functools
import sys
import sysconfig
import time
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR

from examples import train

PLAIN = argparse.Namespace(layout="fsdp2", patch=True)  # on plain weights, it adds no arguments
SEARCH_SEED, NEW_SEEDS = 0, (1, 2, 3)
SEED_STRIDE = 10**6  # more than any run's steps, so that no two seeds share a batch


class Texts(NamedTuple):
    train: Tensor
    search: Tensor
    test: Tensor | None


def _tensor(text: bytes) -> Tensor:
    return torch.frombuffer(bytearray(text), dtype=torch.uint8)


@functools.cache
def _example_texts() -> Texts:
    return Texts(*train.split(train.read_text(None)), None)


@functools.cache
def _library_texts() -> Texts:
    """Python's top-level modules. Whole files are held out, so no passage is cut in two."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    search, test = files[::10], files[5::10]
    rest = [file for file in files if file not in search + test]
    parts = (b"".join(map(Path.read_bytes, part)) for part in (rest, search, test))
    return Texts(*map(_tensor, parts))


class Job(NamedTuple):
    """The example itself, or a longer run on more text, clipped as long runs usually are."""

    steps: int
    is_example: bool = False

    @property
    def texts(self) -> Texts:
        return _example_texts() if self.is_example else _library_texts()

    @property
    def batches(self) -> int:
        """How many a loss on held-out text is the mean of."""
        return train.VALIDATION_BATCHES * (1 if self.is_example else 3)


class Run:
    """The seed decides the first weights and the batches, alike for every optimizer."""

    def __init__(self, job: Job, name: str, settings: train.Settings, seed: int) -> None:
        torch.manual_seed(seed)
        self.job, self.model = job, train.Transformer()
        fastest = {"fused": True} if name == "adamw" and not job.is_example else {}
        self.optimizer = train.make_optimizer(name, settings, self.model, PLAIN, **fastest)
        self.scheduler = LambdaLR(self.optimizer, lambda step: train.schedule(step, job.steps))
        self.first_batch = seed * SEED_STRIDE + train.VALIDATION_BATCHES
        self.steps, self.seconds, self.optimizer_seconds = 0, 0.0, 0.0

    def step(self) -> None:
        start = time.perf_counter()
        self.steps += 1
        self.model(train.windows(self.job.texts.train, self.first_batch + self.steps)).backward()
        if not self.job.is_example:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0, foreach=True)
        self.optimizer_seconds += train.timed_step(self.optimizer, torch.device("cpu"))
        self.scheduler.step()
        self.model.zero_grad()
        self.seconds += time.perf_counter() - start

    def finish(self) -> "Run":
        while self.steps < self.job.steps:
            self.step()
        return self

    @torch.no_grad()
    def loss(self, text: Tensor) -> float:
        losses = [self.model(train.windows(text, seed)) for seed in range(self.job.batches)]
        return torch.stack(losses).mean().item()


def search_loss(job: Job, name: str, settings: train.Settings) -> float:
    loss = Run(job, name, settings, SEARCH_SEED).finish().loss(job.texts.search)
    print(f"{job.steps} steps of {name} ({settings}): {loss:.4f}", file=sys.stderr, flush=True)
    return loss
