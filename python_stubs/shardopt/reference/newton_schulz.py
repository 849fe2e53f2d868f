import torch
from torch import Tensor

from shardopt.reference._unfolding import in_state_dtype

# From Muon (Jordan et al. 2024).
LINEAR, CUBIC, QUINTIC = 3.4445, -4.7750, 2.0315


def newton_schulz(x: Tensor, steps: int = 5) -> Tensor:
    if x.shape[-2] > x.shape[-1]:
        return newton_schulz(x.mT, steps).mT
    if x.numel() == 0:
        return x.clone()
    y = in_state_dtype(x)
    for order in (torch.inf, 2):  # by the largest entry first, so that the squares fit the dtype
        norm = torch.linalg.vector_norm(y, order, dim=(-2, -1), keepdim=True)
        y = y / norm.where(norm != 0, 1)
    for _ in range(steps):
        gram = y @ y.mT
        y = LINEAR * y + (CUBIC * gram + QUINTIC * gram @ gram) @ y
    return y.to(x.dtype)
