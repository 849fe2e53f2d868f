"""What the references share."""

import torch
from torch import Tensor


def in_state_dtype(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def unfold(x: Tensor, batch_dims: int, dim: int) -> Tensor:
    """(*batch, rows, cols), with `dim` as the rows and the other dimensions as the columns."""
    return x.unsqueeze(-1).movedim(dim, batch_dims).flatten(batch_dims + 1)


def multiply_along(matrix: Tensor, x: Tensor, batch_dims: int, dim: int) -> Tensor:
    product = matrix @ unfold(x, batch_dims, dim)
    return product.reshape(x.movedim(dim, batch_dims).shape).movedim(batch_dims, dim)


def as_matrix(factor: Tensor, batch_dims: int) -> Tensor:
    """A Kron factor, triangular or diagonal, written out."""
    return factor.diag_embed() if factor.ndim == batch_dims + 1 else factor.triu()
