from collections.abc import Sequence

import torch
from torch import Tensor


def kron_precondition(grad: Tensor, factors: Sequence[Tensor]) -> Tensor:
    """For a matrix Q₀ᵀQ₀ G Q₁ᵀQ₁, with the factors of `kron_update_`."""
    result: Tensor = torch.ops.shardopt.kron_precondition.default(grad, list(factors))
    return result
