from torch import Tensor

from shardopt.reference._unfolding import in_state_dtype, unfold


def gram_ema_(factor: Tensor, grad: Tensor, dim: int, weight: Tensor | float) -> None:
    rows = unfold(in_state_dtype(grad), factor.ndim - 2, dim % grad.ndim)
    factor.lerp_(rows @ rows.mT, float(weight))
