from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.optim import Optimizer

from benchmarks.steps.task import BETAS, LR, MUON_MOMENTUM, WEIGHT_DECAY, Candidate, Task

LIBRARY = "torch"


def with_compiled_step(optimizer: Optimizer, dynamic: bool | None = None) -> Optimizer:
    optimizer.step = torch.compile(optimizer.step, dynamic=dynamic)  # type: ignore[assignment,method-assign]
    return optimizer


def _adamw(params: list[Tensor], _task: Task) -> Optimizer:
    return torch.optim.AdamW(params, LR, BETAS, weight_decay=WEIGHT_DECAY, fused=True)


def _muon(params: list[Tensor], _task: Task, compiled: bool) -> Optimizer:
    optimizer = torch.optim.Muon(params, LR, WEIGHT_DECAY, MUON_MOMENTUM)
    return with_compiled_step(optimizer) if compiled else optimizer


ADAMW = Candidate(LIBRARY, "fused AdamW", _adamw, periodic=False)


def candidates(algorithm: str, _task: Task) -> Iterator[Candidate]:
    if algorithm == "muon":
        for mode, compiled in (("eager", False), ("compiled", True)):
            build = partial(_muon, compiled=compiled)
            yield Candidate(LIBRARY, mode, build, compiled, unrolled=compiled, periodic=False)
