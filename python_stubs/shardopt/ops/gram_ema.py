import torch
from torch import Tensor


def gram_ema_(factor: Tensor, grad: Tensor, dim: int, weight: Tensor | float) -> None:
    """factor ← lerp(factor, G Gᵀ, weight), where G is `grad` with `dim` as its rows.

    `factor` is symmetric, (*batch, d, d). Under torch.compile, pass a changing `weight` as a 0-dim
    tensor: a changing number recompiles.
    """
    op = torch.ops.shardopt.gram_ema_
    (op.default if isinstance(weight, Tensor) else op.Scalar)(factor, grad, dim, weight)
