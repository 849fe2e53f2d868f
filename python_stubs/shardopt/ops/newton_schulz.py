import torch
from torch import Tensor


def newton_schulz(x: Tensor, steps: int = 5) -> Tensor:
    """Muon's orthogonalisation of each matrix in the last two dimensions, whatever its scale."""
    result: Tensor = torch.ops.shardopt.newton_schulz.default(x, steps)
    return result
