"""NVIDIA's. Its SOAP and PSGD have no refresh period and no limit on a side."""

from collections.abc import Iterator
from functools import partial
from importlib import import_module
from typing import Any

from torch import Tensor

from benchmarks.steps.contenders.torch_optim import with_compiled_step
from benchmarks.steps.task import (
    BETAS,
    LR,
    MATMUL_PRECISIONS,
    MUON_MOMENTUM,
    WEIGHT_DECAY,
    Candidate,
    Task,
)

LIBRARY = "emerging-optimizers"


def _soap(params: list[Tensor], task: Task) -> Any:
    precision = MATMUL_PRECISIONS[task.precision]
    return import_module("emerging_optimizers.soap.soap").SOAP(
        params,
        lr=LR,
        betas=BETAS,
        weight_decay=WEIGHT_DECAY,
        fp32_matmul_prec=precision,
        qr_fp32_matmul_prec=precision,
    )


def _psgd(params: list[Tensor], _task: Task) -> Any:
    return import_module("emerging_optimizers.psgd.psgd").PSGDPro(
        params, lr=LR, weight_decay=WEIGHT_DECAY, damping_noise_scale=1e-9, max_update_rms=1.1
    )


def _muon(params: list[Tensor], task: Task, compiled: bool = False, syrk: bool = False) -> Any:
    optimizer = import_module("emerging_optimizers.orthogonalized_optimizers.muon").Muon(
        params,
        lr=LR,
        momentum=MUON_MOMENTUM,
        weight_decay=WEIGHT_DECAY,
        nesterov=True,
        fp32_matmul_prec=MATMUL_PRECISIONS[task.precision],
        coefficient_type="simple",
        scale_mode="shape_scaling",
        use_syrk=syrk,
    )
    return with_compiled_step(optimizer) if compiled else optimizer


def candidates(algorithm: str, task: Task) -> Iterator[Candidate]:
    candidate = partial(Candidate, LIBRARY, periodic=False)
    if algorithm == "soap":
        yield candidate("eager", _soap)
    if algorithm == "kron":
        yield candidate("PSGDPro, eager", _psgd)
    if algorithm == "muon":
        yield candidate("eager", _muon)
        yield candidate("compiled", partial(_muon, compiled=True), compiled=True, unrolled=True)
        if task.device != "cpu" and task.precision == "bf16":
            yield candidate("Triton syrk", partial(_muon, syrk=True), compiled=True)
