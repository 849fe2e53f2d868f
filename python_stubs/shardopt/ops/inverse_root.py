import torch
from torch import Tensor


def inverse_root(factor: Tensor, root: float, eps: float) -> Tensor:
    """(factor + eps·I)^(−1/root), for a positive semi-definite factor, (*batch, d, d)."""
    result: Tensor = torch.ops.shardopt.inverse_root.default(factor, root, eps)
    return result
