import math
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.distributed import ProcessGroup
from typing_extensions import Unpack

from shardopt.distributed.boxes import Shape
from shardopt.optim.algorithm import Cost, Cutting
from shardopt.optim.algorithms import factors
from shardopt.optim.algorithms.fused import FusedAlgorithm
from shardopt.optim.matrix_optimizer import MatrixOptimizer, ReadingOptions
from shardopt.optim.parameters.groups import Params
from shardopt.optim.schedule import Schedule


class SoapOptions(factors.FactorOptions):
    normalize_grads: bool
    correct_bias: bool


class SoapAlgorithm(FusedAlgorithm):
    name, typed_options = "soap", SoapOptions

    def cutting(self, options: Any) -> Cutting:
        return factors.cutting(options)

    def tensors(self, shape: Shape, options: SoapOptions) -> dict[str, Shape]:
        return {"exp_avg": shape, "exp_avg_sq": shape} | factors.tensors(shape, options, "basis")

    def initialize(self, state: dict[str, Tensor], options: Any) -> None:
        factors.start_as_identities(state, "basis")

    def schedule(self, options: Any) -> Schedule:
        interval = options["precondition_frequency"]
        return Schedule(interval, steady_from=1, refreshes_first=True, stagger=self.stagger)

    def cost(self, shape: Shape, options: Any) -> Cost:
        entries, sides = math.prod(shape), factors.sides(shape, options)
        # For each side, half a product for its factor and two for the rotations.
        refresh = sum((2 + factors.QR_PER_CUBE) * side**3 + 4 * side * entries for side in sides)
        return Cost(5 * entries * sum(sides), refresh)

    def numbers(self, options: SoapOptions) -> dict[str, float]:
        return factors.numbers(options) | {
            "correct_bias": options["correct_bias"],
            "normalize_grads": options["normalize_grads"],
        }


class SOAP(MatrixOptimizer):
    """Adam in the eigenbasis of Shampoo's factors (Vyas et al. 2024, arXiv:2409.11321).

    A matrix's first gradient only starts its basis. docs/optimizers.md lists the options.
    """

    algorithm = SoapAlgorithm.name

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 3e-3,
        betas: tuple[float, float] = (0.95, 0.95),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        precondition_frequency: int | Callable[[int], int] = 10,
        *,
        shampoo_beta: float = -1,
        max_precond_dim: int = 10000,
        blocking: bool = False,
        one_sided: bool = False,
        merge_dims: bool = False,
        precondition_1d: bool = False,
        normalize_grads: bool = False,
        correct_bias: bool = True,
        seed: int = 0,
        precision: str = "auto",
        stagger: bool = False,
        model: nn.Module | None = None,
        group: ProcessGroup | None = None,
        **reading: Unpack[ReadingOptions],
    ) -> None:
        options = SoapOptions(
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            precondition_frequency=precondition_frequency,
            shampoo_beta=shampoo_beta,
            max_precond_dim=max_precond_dim,
            blocking=blocking,
            one_sided=one_sided,
            merge_dims=merge_dims,
            precondition_1d=precondition_1d,
            normalize_grads=normalize_grads,
            correct_bias=correct_bias,
            seed=seed,
        )
        algorithm = SoapAlgorithm(options, precision, stagger)
        super().__init__(params, algorithm, model=model, group=group, **reading)
