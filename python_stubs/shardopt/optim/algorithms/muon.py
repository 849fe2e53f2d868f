import math
from typing import Annotated, Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from typing_extensions import Unpack

from shardopt.distributed.boxes import Shape
from shardopt.optim.algorithm import Cost, Cutting
from shardopt.optim.algorithms.fused import FusedAlgorithm
from shardopt.optim.matrix_optimizer import MatrixOptimizer, ReadingOptions
from shardopt.optim.options import DECAY, CommonOptions, count, one_of
from shardopt.optim.parameters.groups import Params


class MuonOptions(CommonOptions):
    momentum: Annotated[float, DECAY]
    nesterov: bool
    ns_steps: Annotated[int, count(1)]
    adjust_lr_fn: Annotated[str | None, one_of(None, "original", "match_rms_adamw")]


class MuonAlgorithm(FusedAlgorithm):
    name, typed_options = "muon", MuonOptions
    group_only = ("merge_dims",)

    def cutting(self, options: Any) -> Cutting:
        return Cutting(merge_dims=options.get("merge_dims", True))

    def tensors(self, shape: Shape, options: MuonOptions) -> dict[str, Shape]:
        return {"momentum_buffer": shape}

    def cost(self, shape: Shape, options: Any) -> Cost:
        """Each run of steps makes a Gram matrix, works on that alone, and multiplies once."""
        sides, steps = shape[-2:], options["ns_steps"]
        short = min(sides)
        runs = math.ceil(steps / torch.ops.shardopt_local.newton_schulz_steps_per_gram(*sides))
        return Cost(3 * runs * short * math.prod(shape) + (4 * steps - 3 * runs) * short**3)

    def numbers(self, options: MuonOptions) -> dict[str, float]:
        return {
            "momentum": options["momentum"],
            "nesterov": options["nesterov"],
            "ns_steps": options["ns_steps"],
            "match_rms_adamw": options["adjust_lr_fn"] == "match_rms_adamw",
        }


class Muon(MatrixOptimizer):
    """Momentum, orthogonalised (Jordan et al. 2024), with option names from torch.optim.Muon.

    `betas` and `eps` are for the weights that go to AdamW. docs/optimizers.md lists the options.
    """

    algorithm = MuonAlgorithm.name

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        *,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
        seed: int = 0,
        precision: str = "auto",
        model: nn.Module | None = None,
        group: ProcessGroup | None = None,
        **reading: Unpack[ReadingOptions],
    ) -> None:
        options = MuonOptions(
            lr=lr,
            weight_decay=weight_decay,
            momentum=momentum,
            nesterov=nesterov,
            ns_steps=ns_steps,
            adjust_lr_fn=adjust_lr_fn,
            betas=betas,
            eps=eps,
            seed=seed,
        )
        algorithm = MuonAlgorithm(options, precision)
        super().__init__(params, algorithm, model=model, group=group, **reading)
