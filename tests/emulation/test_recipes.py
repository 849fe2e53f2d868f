"""The recipes on the CUDA back end and in 16 bits, against their formulas in fp64."""

import inspect

import pytest
import torch
from torch import nn

from shardopt.optim import SOAP, Muon
from tests.emulation.test_optimizers import TOLERANCES, change, error, gradients, logged_steps
from tests.optim import oracles
from tests.support.selection import crossed

RECIPES = {
    "NorMuon": (Muon, {"normuon": True}),
    "Polar Express": (Muon, {"ns_coefficients": "polar_express"}),
    "DeepSeek-V4": (Muon, {"ns_coefficients": "deepseek_v4", "normuon": True}),
    "KL-SOAP": (SOAP, {"kl": True}),
}
# Polar Express without its safety factor diverges at any precision below fp32.
TABLES = {"polar_express": "polar_express", "deepseek_v4": "deepseek_v4"}
TABLES["no margin"] = oracles.POLAR_EXPRESS


def by_formula(cls, grads, options):
    usual = {name: each.default for name, each in inspect.signature(cls).parameters.items()}
    o = usual | {"precondition_frequency": 3} | options
    oracle = getattr(oracles, cls.__name__.lower())
    return torch.stack(
        [-sum(u for u in oracle(list(own), o) if u is not None) for own in grads.unbind(1)]
    )


@pytest.mark.parametrize("precision", ["auto", "bf16", "tf32", "fp32"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_stack_follows_the_formula(recipe, precision, device):
    cls, options = RECIPES[recipe]
    grads = gradients(cls, 2, (44, 44) if cls is SOAP else (139, 72))
    got = change(cls, grads, device, precision=precision, **options)
    assert error(got, by_formula(cls, grads, options)) < TOLERANCES[precision]


@pytest.mark.parametrize("recipe", RECIPES)
def test_fp64_weights_ignore_the_precision(recipe, gpu):
    cls, options = RECIPES[recipe]
    grads = gradients(cls, 2, (12, 12) if cls is SOAP else (9, 20))
    got = change(cls, grads, gpu, torch.float64, precision="bf16", **options)
    assert error(got, by_formula(cls, grads, options)) < 1e-9


@pytest.mark.filterwarnings("ignore:skipped a step")
@pytest.mark.parametrize("recipe", ["NorMuon", "KL-SOAP"])
def test_a_member_that_sits_a_step_out_keeps_its_state(recipe, gpu):
    cls, options = RECIPES[recipe]
    grads = gradients(cls, 2, (16, 16))
    grads = torch.cat([grads, torch.randn_like(grads[:1])])[: 5 if cls is SOAP else 3]
    weights = [nn.Parameter(torch.zeros(16, 16, device=gpu)) for _ in range(2)]
    optimizer = cls(weights, **options)

    def step(pair):
        for weight, grad in zip(weights, pair, strict=True):
            weight.grad = grad.to(weight)
        optimizer.step()
        name = "eigenvalues_0" if cls is SOAP else "row_mean_sq"
        return [optimizer.state[weight][name].to("cpu", copy=True) for weight in weights]

    before = [step(pair) for pair in grads[:-1]][-1]
    grads[-1, 0, 3, 3] = torch.nan
    after = step(grads[-1])
    assert torch.equal(after[0], before[0])
    assert after[1].isfinite().all()
    assert not torch.equal(after[1], before[1])


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_steady_step_never_stalls_the_host(recipe, emulated):
    cls, options = RECIPES[recipe]
    steady, _ = logged_steps(cls, emulated, **options)
    assert not steady.stalls


def of_low_rank(rows, cols, count):
    """One or two singular values hold nearly all the norm, which is where a table diverges."""
    values = torch.full((count, rows), 1e-3)
    values[:, 0] = torch.linspace(0.3, 1, count)
    values[:, 1] = (1 - values[:, 0] ** 2).sqrt()
    left = torch.linalg.qr(torch.randn(count, rows, rows)).Q
    left[::2] = torch.eye(rows)
    return left * values[:, None] @ torch.linalg.qr(torch.randn(count, cols, rows)).Q.mT


@pytest.mark.parametrize(
    ("table", "precision", "shape"),
    crossed(list(TABLES), ["auto", "bf16", "tf32"], [(4, 16), (64, 96), (64, 64)]),
    ids=str,
)
def test_no_table_diverges_on_gradients_of_low_rank(table, precision, shape, device):
    grads = of_low_rank(*shape, count=24)
    got = change(Muon, grads[None], device, precision=precision, ns_coefficients=TABLES[table])
    values = torch.linspace(0, 1, 10**4, dtype=torch.float64)
    for a, b, c in oracles.triples(TABLES[table]):
        values = a * values + b * values**3 + c * values**5
    assert 0.9 < torch.linalg.matrix_norm(got, 2).max() < 1.25 * values.max()


@pytest.mark.parametrize("precision", ["auto", "bf16"])
@pytest.mark.parametrize(
    ("table", "types"), [("polar_express", {"fp16"}), ("no margin", {"fp32"})], ids=str
)
def test_a_table_gets_the_quickest_products_that_it_bears(table, types, precision, emulated):
    steady, _ = logged_steps(Muon, emulated, precision=precision, ns_coefficients=TABLES[table])
    assert {gemm["type"] for gemm in steady.of("gemm")} == types


@pytest.mark.parametrize("precision", ["auto", "bf16"])
def test_normuon_leaves_dead_neurons_at_zero_and_lifts_faint_ones(precision, device):
    grads = gradients(Muon, 1, (96, 64))
    grads[..., :8, :] = 0
    grads[..., 8:16, :] /= 64
    got = change(Muon, grads, device, precision=precision, normuon=True)
    assert not got[0, :8].any()
    assert error(got, by_formula(Muon, grads, {"normuon": True})) < TOLERANCES[precision]
