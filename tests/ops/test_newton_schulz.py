import pytest
import torch
from torch.distributed.tensor import Shard

from shardopt import reference
from shardopt.ops import newton_schulz
from tests.optim import oracles
from tests.support import placing, ranks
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


CUBIC = (1.5, -0.5, 0.0)
TABLES = [
    (CUBIC, None),
    ([oracles.MUON, CUBIC], None),
    ([oracles.MUON, CUBIC], 7),
    (oracles.POLAR_EXPRESS, None),
    ("polar_express", None),
    ("polar_express", 10),
    ("deepseek_v4", None),
]


@pytest.mark.parametrize("shape", [(24, 96), (96, 24), (40, 40)])
@pytest.mark.parametrize(("table", "steps"), TABLES, ids=str)
def test_takes_coefficients_for_each_step(table, steps, shape, device):
    x = torch.randn(shape, dtype=torch.float64)
    wanted = oracles.orthogonalised(x, oracles.triples(table, steps))
    torch.testing.assert_close(reference.newton_schulz(x, steps, table), wanted)
    torch.testing.assert_close(newton_schulz(x.to(device), steps, table).cpu(), wanted)


@pytest.mark.parametrize("decades", [2, 8])
@pytest.mark.parametrize("table", ["polar_express", "deepseek_v4", oracles.POLAR_EXPRESS], ids=str)
def test_a_table_loses_under_three_bits_more_than_with_plain_steps(table, decades, device):
    values = torch.logspace(0, -decades, 96, dtype=torch.float64)
    x = ((basis(96) * values) @ basis(384)[:96]).float().to(device)
    exact = reference.newton_schulz(x.double(), coefficients=table)
    ours, plain = (
        (f(x, coefficients=table) - exact).norm() for f in (newton_schulz, reference.newton_schulz)
    )
    assert ours < 2**3 * plain


def test_coefficients_have_many_spellings():
    x = torch.randn(5, 9)
    for alike in (
        [None, oracles.MUON, list(oracles.MUON), [oracles.MUON], [list(oracles.MUON)] * 5],
        [CUBIC, torch.tensor(CUBIC), torch.tensor([CUBIC] * 5)],
        ["polar_express", "Polar Express", "polar-express", oracles.triples("polar_express")],
        ["deepseek_v4", "DeepSeek-V4", "deepseekv4", oracles.triples("deepseek_v4")],
    ):
        first, *others = (newton_schulz(x, coefficients=each) for each in alike)
        assert all(torch.equal(first, other) for other in others)


def test_coefficients_pass_opcheck_and_compile():
    x = torch.randn(3, 5, 9)
    torch.library.opcheck(torch.ops.shardopt.newton_schulz.coefficients, (x, 3, [*CUBIC]))
    compiled = torch.compile(newton_schulz, fullgraph=True, backend="aot_eager")
    for table in ("polar_express", CUBIC, (2.0, -1.5, 0.5), [oracles.MUON, CUBIC]):
        assert torch.equal(compiled(x, coefficients=table), newton_schulz(x, coefficients=table))


def on_shards():
    torch.manual_seed(0)
    for table, steps in TABLES:
        for shape, dim in [((5, 23), 1), ((23, 5), 0), ((23, 5), 1), ((4, 6, 7), 0)]:
            x = torch.randn(shape, dtype=torch.float64)
            result = newton_schulz(placing.place(x, placing.mesh_of(3), [Shard(dim)]), steps, table)
            assert result.placements == (Shard(dim),)
            wanted = reference.newton_schulz(x, steps, table)
            torch.testing.assert_close(placing.gather(result), wanted)


def test_coefficients_reach_the_sharding_rule():
    ranks.run(3, on_shards)


@pytest.mark.parametrize("numbers", [[], [1.0, 2.0], [1.0, torch.inf, 0.0]], ids=str)
def test_numbers_that_are_no_table_are_refused(numbers):
    with pytest.raises(ValueError, match=r"coefficients is .* but must be"):
        newton_schulz(torch.eye(2), coefficients=numbers)
    with pytest.raises(RuntimeError, match=r"coefficients .* but must"):
        torch.ops.shardopt.newton_schulz(torch.eye(2), 5, numbers)
