import subprocess
import sys

import pytest
import torch

from shardopt.ops import eigenbasis


def test_the_largest_eigenvalue_comes_first(device):
    factor = torch.tensor([1.0, 3, 2], device=device).diag()
    wanted = torch.eye(3, device=device)[:, [1, 2, 0]]
    basis, order = eigenbasis(factor)
    assert torch.equal(basis.abs(), wanted)
    assert order.tolist() == [0, 1, 2]
    basis, order = eigenbasis(factor, torch.eye(3, device=device))
    assert torch.equal(basis.abs(), wanted)
    assert order.tolist() == [1, 2, 0]


@pytest.mark.parametrize("scale", [0, 1e-20, 1, 1e15])
def test_a_factor_of_rank_one_with_zero_columns_gives_an_orthogonal_basis(scale, device):
    vector = torch.randn(200, device=device) * (torch.rand(200, device=device) < 0.1) * scale
    factor = vector.outer(vector)
    first, _ = eigenbasis(factor)
    for basis in (first, eigenbasis(factor, first)[0]):
        torch.testing.assert_close(basis.T @ basis, torch.eye(200, device=device))


@pytest.mark.parametrize("fault", [torch.inf, torch.nan])
@pytest.mark.parametrize("column", [0, 2])
def test_a_non_finite_matrix_gives_nan_and_spares_the_rest_of_its_batch(fault, column, device):
    factor = torch.eye(4, device=device).repeat(3, 1, 1)
    factor[1, 2, column] = factor[1, column, 2] = fault
    basis, _ = eigenbasis(factor)
    assert basis[1].isnan().all()
    assert basis[[0, 2]].isfinite().all()


REFRESH_ON_FOUR_THREADS = """
import shardopt, torch
torch.set_num_threads(4)
x = torch.randn(4, 700, 700)
shardopt.ops.eigenbasis(x @ x.mT, torch.eye(700).expand_as(x))
"""


def test_a_refresh_on_each_of_several_threads_does_not_hang():
    subprocess.run([sys.executable, "-c", REFRESH_ON_FOUR_THREADS], check=True, timeout=120)
