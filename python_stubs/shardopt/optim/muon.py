import math

from torch import Tensor, nn
from torch.distributed import ProcessGroup

from shardopt.distributed.boxes import Shape
from shardopt.optim._base import MatrixOptimizer
from shardopt.optim._common import Group, Params, options_from
from shardopt.optim._state import Batch, Slot
from shardopt.optim._step import STEPS


def _scale(rows: int, cols: int, adjust_lr_fn: str | None) -> float:
    if adjust_lr_fn == "match_rms_adamw":  # Liu et al. 2025, arXiv:2502.16982
        return 0.2 * math.sqrt(max(rows, cols))
    return math.sqrt(max(1, rows / cols))


class Muon(MatrixOptimizer):
    """Momentum, orthogonalised (Jordan et al. 2024), with option names from torch.optim.Muon.

    `betas` and `eps` are for the weights that go to AdamW. docs/optimizers.md lists the options.
    """

    algorithm = "muon"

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
        model: nn.Module | None = None,
        group: ProcessGroup | None = None,
    ) -> None:
        super().__init__(params, options_from(locals()), model, group)

    def _slots(self, shape: Shape, options: Group) -> dict[str, Slot]:
        return {"momentum_buffer": Slot(shape)}

    def _step_matrices(self, batch: Batch, options: Group) -> list[int]:
        skipped: list[int] = STEPS.muon_step_(
            batch.grads,
            batch.states,
            [_scale(grad.shape[0], grad.shape[1], options["adjust_lr_fn"]) for grad in batch.grads],
            options["momentum"],
            options["nesterov"],
            options["ns_steps"],
        )
        return skipped
