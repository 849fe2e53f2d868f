"""HeavyBall 3, as it is and under `shardopt.patch`. It has no plain Shampoo."""

from collections.abc import Iterator
from functools import partial
from importlib import import_module
from importlib.metadata import version
from typing import Any

from torch import Tensor

import shardopt
from benchmarks.steps.task import (
    BETAS,
    LR,
    MUON_MOMENTUM,
    OWN_PRECISION,
    WEIGHT_DECAY,
    Candidate,
    Task,
    UnavailableError,
)

LIBRARY = "heavyball"
PATCHED = "patched heavyball"
# Kron's cache is used only once the default schedule has fallen below a half, whatever the rate.
LATE_STEP = 4000


def _build(algorithm: str, params: list[Tensor], task: Task, mode: str, **extra: Any) -> Any:
    if not version("heavyball").startswith("3."):
        raise UnavailableError(f"needs 3.x, but {version('heavyball')} is installed")
    library = import_module("heavyball")
    if mode == "eager":
        vars(library.utils)["compile_mode"] = None
    if task.precision == OWN_PRECISION and task.device != "cpu":
        library.utils.set_torch()  # TF32. Its optimizers leave this call to the user.
    if extra.pop("patched"):
        shardopt.patch(library)
    extra |= {"lr": LR, "weight_decay": WEIGHT_DECAY, "compile_step": mode == "compile_step"}
    # It refreshes when a running sum of the rate passes a whole number, and ten 0.1s fall short.
    period = task.period - 1e-9
    if algorithm == "soap":
        limits = {"precondition_frequency": period, "max_precond_dim": task.max_side}
        return library.SOAP(params, betas=BETAS, merge_dims=False, **limits, **extra)
    if algorithm == "muon":
        return library.Muon(params, betas=(MUON_MOMENTUM, 0.99), heavyball_momentum=True, **extra)
    optimizer = library.PSGDKron(
        params,
        preconditioner_update_probability=1 / period,
        max_size_triangular=task.max_side,
        precond_init_scale=1.0,
        update_clipping=library.utils.rmsnorm_clip_,
        store_triu_as_line=not extra["cached"],
        **extra,
    )
    optimizer.param_groups[0]["step_count"] = LATE_STEP
    return optimizer


def candidates(algorithm: str, _task: Task, patched: bool = False) -> Iterator[Candidate]:
    def candidate(mode: str, batched: bool, cached: bool = True) -> Candidate:
        variant = "batched" if batched else "one by one"
        build = partial(_build, algorithm, mode=mode, patched=patched, multi_tensor=batched)
        if algorithm == "kron":
            variant += ", cached" if cached else ", packed factors"
            build = partial(build, cached=cached)
        unrolled = mode == "compile_step"  # one by one too: its graphs depend on id(param)
        library = PATCHED if patched else LIBRARY
        label, periodic = f"{mode}, {variant}", algorithm != "muon"
        return Candidate(library, label, build, mode != "eager", unrolled, periodic, variant)

    if algorithm == "shampoo":
        return
    for mode in ("eager", "compiled", "compile_step"):
        yield candidate(mode, batched=False)
        yield candidate(mode, batched=True)
    if algorithm == "kron":
        yield candidate("eager", batched=False, cached=False)
        yield candidate("compiled", batched=False, cached=False)
