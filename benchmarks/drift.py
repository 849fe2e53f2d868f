"""How far the training example under FSDP2 drifts from one process, and why."""

import argparse
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim.lr_scheduler import LambdaLR

from benchmarks.loss import NAMES
from benchmarks.training.jobs import PLAIN
from examples import train
from tests.support import ranks

EARLY = 6


class Drift(NamedTuple):
    own: float  # the largest difference in a weight, when each run computes its own gradients
    given: float  # the same, when the one process is given the sharded run's gradients
    losses: tuple[float, float]  # the sharded run's and the one process's


def _whole(tensor: Tensor | None) -> Tensor:
    return cast(DTensor, tensor).full_tensor()


def _largest_difference(sharded: nn.Module, plain: nn.Module) -> float:
    pairs = zip(sharded.parameters(), plain.parameters(), strict=True)
    return max((_whole(a) - b).abs().max().item() for a, b in pairs)


def drift(name: str, steps: int) -> Drift:
    cpu, models = torch.device("cpu"), []
    for _ in range(3):
        torch.manual_seed(0)
        models.append(train.Transformer())
    sharded, own, given = models
    train.parallelize(sharded, "fsdp2", cpu)
    optimizers = [train.make_optimizer(name, train.TUNED[name], each, PLAIN) for each in models]
    schedulers = [LambdaLR(each, lambda at: train.schedule(at, train.STEPS)) for each in optimizers]
    data = train.Data(train.read_text(None), 1, cpu)
    for step in range(1, steps + 1):
        seed = train.VALIDATION_BATCHES + step
        data.loss(sharded, data.train, seed).backward()
        own(train.windows(data.train, seed)).backward()
        for source, target in zip(sharded.parameters(), given.parameters(), strict=True):
            target.grad = _whole(source.grad)
        for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
    differences = _largest_difference(sharded, own), _largest_difference(sharded, given)
    return Drift(*differences, (data.validation_loss(sharded), data.validation_loss(own)))


def main() -> None:
    argparse.ArgumentParser("python -m benchmarks.drift", description=__doc__).parse_args()
    for name, steps in *((name, EARLY) for name in NAMES), ("soap", train.STEPS):
        own, given, losses = ranks.run(2, drift, name, steps)[0]
        print(
            f"{NAMES[name]}, {steps} steps: weights differ by {own:.1e}, or by {given:g} given the "
            f"same gradients. The losses are {losses[0]:.3f} and {losses[1]:.3f}."
        )


if __name__ == "__main__":
    main()
