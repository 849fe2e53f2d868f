from collections.abc import Sequence

import torch
from torch import Tensor


def project(x: Tensor, bases: Sequence[Tensor | None], back: bool = False) -> Tensor:
    """Rotates the last dimensions of `x`: for a matrix Q₀ᵀ X Q₁, and with `back`, Q₀ X Q₁ᵀ.

    Each basis is (*batch, d, d), or (d, d) for the whole batch, or None to leave that dimension.
    """
    result: Tensor = torch.ops.shardopt.project.default(x, list(bases), back)
    return result
