import torch
from torch import Tensor


def eigenbasis(factor: Tensor, previous: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """(basis, order) of a symmetric factor, with the largest eigenvalue's column first.

    With `previous`, this is SOAP's refresh, and column j continues `previous[..., order[j]]`.
    Without it, a full decomposition, and `order` counts up.
    """
    basis, order = torch.ops.shardopt.eigenbasis.default(factor, previous)
    return basis, order
