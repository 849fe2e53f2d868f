import pytest
import torch

from shardopt.ops import project
from tests.support.samples import basis, randn


def test_a_matrix_goes_there_and_back(device):
    x, left, right = (t.to(device) for t in (randn(5, 8), basis(5), basis(8)))
    rotated = project(x, [left, right])
    torch.testing.assert_close(rotated, left.T @ x @ right)
    torch.testing.assert_close(project(rotated, [left, right], back=True), x)


def test_a_16_bit_gradient_comes_out_in_fp32(device):
    x = torch.randn(3, 4, device=device).bfloat16()
    assert project(x, [None, torch.eye(4, device=device)]).dtype == torch.float32
    assert project(x, []).dtype == torch.float32


def test_a_scalar_is_copied():
    assert project(torch.tensor(3.0), []).item() == 3


def test_more_bases_than_dimensions_are_refused():
    with pytest.raises(RuntimeError, match=r"got 2 bases but x has shape \[3\]"):
        project(torch.ones(3), [None, torch.eye(3)])
