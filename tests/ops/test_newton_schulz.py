import pytest
import torch

from shardopt import reference
from shardopt.ops import newton_schulz
from tests.support.samples import basis


@pytest.mark.parametrize("shape", [(24, 96), (96, 24), (40, 40)])
def test_agrees_with_the_polynomial_on_the_singular_values(shape, device):
    x = torch.randn(shape, dtype=torch.float64, device=device)
    u, values, vt = torch.linalg.svd(x / x.norm(), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    torch.testing.assert_close(newton_schulz(x), (u * values) @ vt)


def test_each_matrix_has_its_own_norm_and_its_scale_does_not_matter(device):
    x = torch.randn(6, 20, device=device)
    scales = torch.tensor([2.0**-110, 1, 2.0**120, 0], device=device)
    tiny, plain, huge, zero = newton_schulz(x * scales[:, None, None])
    assert torch.equal(tiny, plain)
    assert torch.equal(huge, plain)
    assert zero.eq(0).all()


@pytest.mark.parametrize("decades", [2, 4, 8])
def test_an_ill_conditioned_matrix_is_about_as_accurate_as_with_plain_steps(decades, device):
    values = torch.logspace(0, -decades, 96, dtype=torch.float64)
    x = ((basis(96) * values) @ basis(384)[:96]).float().to(device)
    exact = reference.newton_schulz(x.double())
    ours, plain = ((f(x) - exact).norm() for f in (newton_schulz, reference.newton_schulz))
    assert ours < 4 * plain


def test_negative_steps_are_refused():
    with pytest.raises(RuntimeError, match="steps is -1"):
        newton_schulz(torch.eye(2), -1)
