import pytest
import torch

from shardopt.ops import inverse_root
from tests.support.samples import covariance


def test_its_power_is_the_inverse(device):
    factor, eye = covariance(9).to(device), torch.eye(9, device=device, dtype=torch.float64)
    root = inverse_root(factor, 4, 0.25)
    assert torch.equal(root, root.T)
    torch.testing.assert_close(root.matrix_power(4) @ (factor + 0.25 * eye), eye)


def test_a_singular_factor_with_a_tiny_eps_stays_finite(device):
    grad = torch.randn(50, 2, device=device)
    assert inverse_root(grad @ grad.T, 4, 1e-12).isfinite().all()


@pytest.mark.parametrize(("root", "eps", "name"), [(0, 0, "root"), (-2, 0, "root"), (2, -1, "eps")])
def test_bad_numbers_are_named(root, eps, name):
    with pytest.raises(RuntimeError, match=f"{name} is "):
        inverse_root(torch.eye(2), root, eps)
