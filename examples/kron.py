"""PSGD Kron for one matrix, in ordinary Python on the ops. It takes plain tensors or DTensors.

The learning rate is a 0-dim tensor, so torch.compile(kron.step, fullgraph=True) compiles once.
"""

import torch
from torch import Tensor

from shardopt import ops


class Kron:
    def __init__(self, weight: Tensor, beta: float = 0.9, precond_lr: float = 0.1) -> None:
        self.weight, self.beta, self.precond_lr = weight.detach(), beta, precond_lr
        self.exp_avg = torch.zeros_like(weight)
        # Plain tensors beside DTensors are the same on every rank.
        self.factors = [
            torch.eye(n, dtype=weight.dtype, device=weight.device) for n in weight.shape
        ]

    def step(self, grad: Tensor, probe: Tensor, lr: Tensor) -> None:
        """`probe` is standard normal noise of the weight's shape, from a seed that ranks share."""
        self.exp_avg.lerp_(grad, 1 - self.beta)
        ops.kron_update_(self.factors, self.exp_avg, probe, self.precond_lr)
        self.weight -= lr * ops.kron_precondition(self.exp_avg, self.factors)
