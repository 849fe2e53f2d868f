import torch
from torch import Tensor


def inverse_root(factor: Tensor, root: float, eps: float) -> Tensor:
    values, vectors = torch.linalg.eigh(factor)
    powers = (values.clamp(min=0) + eps) ** (-1 / root)
    result: Tensor = (vectors * powers.unsqueeze(-2)) @ vectors.mT
    return result
