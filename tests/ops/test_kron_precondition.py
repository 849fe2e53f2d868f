import pytest
import torch

from shardopt.ops import kron_precondition
from tests.support.samples import randn


def test_a_matrix_with_a_triangular_and_a_diagonal_factor(device):
    grad, left, right = (t.to(device) for t in (randn(5, 8), randn(5, 5), randn(8)))
    wanted = left.triu().T @ left.triu() @ grad * right**2
    torch.testing.assert_close(kron_precondition(grad, [left, right]), wanted)


def test_a_factor_must_have_the_batch_dimensions():
    with pytest.raises(RuntimeError, match=r"must be \[2, 3, 3\] \(triangular\) or \[2, 3\]"):
        kron_precondition(torch.ones(2, 3), [torch.eye(3)])
