import pytest
import torch

from shardopt.ops import kron_precondition, kron_update_
from tests.support.samples import covariance, kron_factor, randn


def test_the_factors_learn_to_whiten(device):
    colour = covariance(6).to(device)
    factors = [torch.eye(6).double().to(device), torch.ones(400).double().to(device)]
    for _ in range(300):
        kron_update_(factors, colour @ randn(6, 400).to(device), randn(6, 400).to(device), 0.05)
    white = kron_precondition(colour @ randn(6, 400).to(device), factors)
    assert torch.linalg.cond(colour @ colour) > 60
    assert torch.linalg.cond(white @ white.T) < 2


def test_zeros_leave_the_factors_as_they_are(device):
    factors = [torch.eye(3, device=device), torch.ones(4, device=device)]
    zeros = torch.zeros(3, 4, device=device)
    kron_update_(factors, zeros, zeros, 0.1)
    assert torch.equal(factors[0].cpu(), torch.eye(3))
    assert factors[1].eq(1).all()


def test_the_lower_triangle_is_neither_read_nor_written(device):
    clean, grad = kron_factor((), 40, diagonal=False).to(device), randn(40).to(device)
    dirty = clean + torch.full_like(clean, torch.nan).tril(-1)
    for factor in (clean, dirty):
        kron_update_([factor], grad, grad.flip(0), 0.1)
    assert torch.equal(dirty.triu(), clean)
    assert dirty.isnan().sum() == 40 * 39 // 2


def test_one_factor_given_twice_is_refused():
    factor = torch.eye(3)
    with pytest.raises(RuntimeError, match=r"factors\[0\] is written but overlaps factors\[1\]"):
        kron_update_([factor, factor], torch.ones(3, 3), torch.ones(3, 3), 0.1)
    assert torch.equal(factor, torch.eye(3))
