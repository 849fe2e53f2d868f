"""SOAP for one matrix, in ordinary Python on the ops. It takes plain tensors or DTensors.

Numbers that change are 0-dim tensors, so torch.compile(soap.step, fullgraph=True) makes one graph
with the refresh and one without, whatever the learning rate.
"""

import torch
from torch import Tensor

from shardopt import ops


class Soap:
    def __init__(self, weight: Tensor, beta: float = 0.95, eps: float = 1e-8) -> None:
        self.weight, self.beta, self.eps = weight.detach(), beta, eps
        self.exp_avg, self.exp_avg_sq = torch.zeros_like(weight), torch.zeros_like(weight)
        # Plain tensors beside DTensors are the same on every rank.
        self.bases = [torch.eye(n, dtype=weight.dtype, device=weight.device) for n in weight.shape]
        self.factors = [torch.zeros_like(basis) for basis in self.bases]
        self.count = torch.zeros((), dtype=weight.dtype)

    def step(self, grad: Tensor, lr: Tensor, refresh: bool) -> None:
        self.count += 1
        self.exp_avg.lerp_(grad, 1 - self.beta)
        self.exp_avg_sq.lerp_(ops.project(grad, self.bases).square(), 1 - self.beta)
        direction = ops.project(self.exp_avg, self.bases) / (self.exp_avg_sq.sqrt() + self.eps)
        step_size = lr / (1 - self.beta**self.count).sqrt()
        self.weight -= step_size * ops.project(direction, self.bases, back=True)

        for dim, (factor, basis) in enumerate(zip(self.factors, self.bases, strict=True)):
            ops.gram_ema_(factor, grad, dim, 1 - self.beta)
            if refresh:
                fresh, order = ops.eigenbasis(factor, basis)
                basis.copy_(fresh)
                # The second moment follows its columns. A permutation is a basis too.
                permutation: list[Tensor | None] = [None] * grad.ndim
                permutation[dim] = torch.eye(len(order)).to(basis)[:, order]
                self.exp_avg_sq.copy_(ops.project(self.exp_avg_sq, permutation))
