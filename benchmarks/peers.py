"""The plain PyTorch that SOAP, Shampoo, PSGD and Muon libraries run, with its waste left out.

Each function is the usual sequence of torch calls, in its fastest form that we know of: products
fused with their sums, no copies, and batched calls for batches. They take matrices only.
"""

import torch
from torch import Tensor

from shardopt._coefficients import MUON

LINEAR, CUBIC, QUINTIC = MUON


def _add_product(base: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float = 1) -> Tensor:
    return (torch.addmm if a.ndim == 2 else torch.baddbmm)(base, a, b, beta=beta, alpha=alpha)


def gram_ema_(factor: Tensor, grad: Tensor, dim: int, weight: float) -> None:
    rows = grad.float() if dim % grad.ndim == grad.ndim - 2 else grad.float().mT
    add = factor.addmm_ if factor.ndim == 2 else factor.baddbmm_
    add(rows, rows.mT, beta=1 - weight, alpha=weight)


def project(x: Tensor, bases: list[Tensor]) -> Tensor:
    return bases[0].mT @ x @ bases[1]


def eigenbasis(factor: Tensor, previous: Tensor | None = None) -> Tensor:
    if previous is None:
        vectors: Tensor = torch.linalg.eigh(factor).eigenvectors
        return vectors.flip(-1)
    power = factor @ previous
    order = (previous * power).sum(-2, keepdim=True).argsort(descending=True)
    basis: Tensor = torch.linalg.qr(power.gather(-1, order.expand_as(power))).Q
    return basis


def _norm_lower_bound(matrix: Tensor) -> Tensor:
    peak = matrix.amax((-2, -1), keepdim=True)
    matrix = matrix.div_(peak)
    longest = torch.linalg.vector_norm(matrix, dim=-1, keepdim=True).argmax(-2, keepdim=True)
    once = matrix.take_along_dim(longest, -2) @ matrix
    twice = once.div_(once.norm(dim=-1, keepdim=True)) @ matrix
    bound: Tensor = peak * twice.norm(dim=-1, keepdim=True)
    return bound


def kron_update_(factors: list[Tensor], grad: Tensor, probe: Tensor, lr: float) -> None:
    left, right = factors
    a = left @ grad @ right.mT
    b = torch.linalg.solve_triangular(left.mT, probe, upper=False)
    b = torch.linalg.solve_triangular(right, b, upper=True, left=False)
    for factor, rows_a, rows_b in ((left, a, b), (right, a.mT, b.mT)):
        aa, bb = rows_a @ rows_a.mT, rows_b @ rows_b.mT
        step = (aa - bb).triu_().mul_(lr / _norm_lower_bound(aa.add_(bb)))
        factor.sub_(step @ factor)


def kron_precondition(grad: Tensor, factors: list[Tensor]) -> Tensor:
    left, right = factors
    return left.mT @ left @ grad @ right.mT @ right


def inverse_root(factor: Tensor, root: float, eps: float) -> Tensor:
    values, vectors = torch.linalg.eigh(factor)
    powers = values.clamp_(min=0).add_(eps).pow_(-1 / root)
    result: Tensor = (vectors * powers.unsqueeze(-2)) @ vectors.mT
    return result


def newton_schulz(x: Tensor, steps: int = 5) -> Tensor:
    if x.shape[-2] > x.shape[-1]:
        return newton_schulz(x.mT, steps).mT
    x = x / x.norm(dim=(-2, -1), keepdim=True)
    for _ in range(steps):
        gram = x @ x.mT
        x = _add_product(x, _add_product(gram, gram, gram, CUBIC, QUINTIC), x, LINEAR)
    return x
