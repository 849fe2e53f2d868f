from collections.abc import Iterator
from functools import partial
from importlib import import_module
from typing import Any

from torch import Tensor

from benchmarks.steps.task import LR, MUON_MOMENTUM, WEIGHT_DECAY, Candidate, Task

LIBRARY = "dion"


def _muon(params: list[Tensor], _task: Task, triton: bool = False) -> Any:
    return import_module("dion").Muon(
        params, lr=LR, mu=MUON_MOMENTUM, weight_decay=WEIGHT_DECAY, nesterov=True, use_triton=triton
    )


def candidates(algorithm: str, task: Task) -> Iterator[Candidate]:
    if algorithm != "muon":
        return
    muon = partial(Candidate, LIBRARY, periodic=False)
    yield muon("eager", _muon)
    yield muon("compiled", _muon, compiled=True)
    if task.device != "cpu":
        yield muon("compiled, Triton", partial(_muon, triton=True), compiled=True)
