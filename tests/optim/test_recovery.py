"""No matrix stops training unseen: after idle stretches, overflows and poisoned state."""

import contextlib
import functools
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard

from shardopt.optim import SOAP, Algorithm, Kron, MatrixOptimizer, Muon, Shampoo
from tests.support import ranks
from tests.support.batching import as_on_a_gpu
from tests.support.placing import gather
from tests.support.selection import sampled
from tests.support.shards import place

SHAPE = (24, 16)


class Adagrad(Algorithm):
    name = "adagrad"

    def state_shapes(self, shape, options):
        return {"sum": shape, "floor": ()}

    def initialize(self, state, options):
        state["floor"].fill_(torch.inf)

    def update(self, grad, state, options, step):
        return grad / (state["sum"].addcmul_(grad, grad).sqrt() + 1e-8)


BUILDERS = {
    "SOAP": functools.partial(SOAP, precondition_frequency=3),
    "KL-SOAP": functools.partial(SOAP, precondition_frequency=3, kl=True),
    "Shampoo": functools.partial(Shampoo, precondition_frequency=3),
    "ungrafted": functools.partial(Shampoo, precondition_frequency=3, grafting=None),
    "Kron": Kron,
    "Muon": Muon,
    "NorMuon": functools.partial(Muon, normuon=True),
    "Adagrad": functools.partial(MatrixOptimizer, algorithm=Adagrad()),
}


class Run:
    def __init__(self, name, shape=SHAPE, device="cpu", **options):
        self.weight = nn.Parameter(torch.zeros(shape, device=device))
        self.optimizer = BUILDERS[name]([("w", self.weight)], lr=1, weight_decay=0, **options)
        self.random = torch.Generator().manual_seed(0)

    @property
    def state(self):
        return self.optimizer.state[self.weight]

    @property
    def stats(self):
        return self.optimizer.stats()["w"]

    def updates(self, steps, scale=1):
        taken = []
        for _ in range(steps):
            grad = scale * torch.randn(self.weight.shape, generator=self.random)
            self.weight.data.zero_()
            self.weight.grad = grad.to(self.weight)
            self.optimizer.step()
            taken.append(-self.weight.detach().cpu())
        return torch.stack(taken)


def rms(updates):
    return updates.square().mean().sqrt().item()


@contextlib.contextmanager
def heard():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        messages = []
        yield messages
    messages += [str(warning.message) for warning in caught]


STRETCHES = {
    "zeros": 0,
    "tiny": 1e-20,
    "subnormal": 1e-41,
    "huge": 1e15,
    "idle rows": (torch.arange(24) < 12)[:, None],
}
# A second moment remembers huge gradients for as long as AdamW's does.
FORGETS_SLOWLY = {"SOAP", "KL-SOAP", "Shampoo", "ungrafted", "Adagrad"}
LONG_RUNS = [
    (name, stretch)
    for name in BUILDERS
    for stretch in STRETCHES
    if stretch != "huge" or name not in FORGETS_SLOWLY
]


@pytest.mark.filterwarnings("ignore:skipped a step", "ignore:started the state")
@pytest.mark.parametrize(
    ("name", "stretch"),
    sampled(LONG_RUNS, ("Kron", "zeros"), ("Kron", "idle rows"), ("ungrafted", "zeros")),
)
def test_it_trains_on_at_its_usual_rate_after_a_long_stretch(name, stretch, one_thread):
    run = Run(name)
    usual = rms(run.updates(50)[-10:])
    run.updates(1500, STRETCHES[stretch])
    after = run.updates(400 if stretch == "huge" else 30)
    assert max(map(rms, after)) < 1.5
    for half in after[-10:].chunk(2, 1):
        assert usual / 8 < rms(half) < 8 * usual


def test_kron_solves_a_problem_after_an_idle_stretch_as_a_new_one_does(one_thread):
    def loss_after(idle_steps):
        run, target = Run("Kron"), torch.randn(SHAPE, generator=torch.Generator().manual_seed(1))
        run.updates(50)
        if idle_steps:
            assert rms(run.updates(idle_steps, 0)[600:]) < 1e-6
        run.weight.data.zero_()
        run.optimizer.param_groups[0]["lr"] = 0.02
        for _ in range(100):
            run.weight.grad = run.weight.detach() - target
            run.optimizer.step()
        assert run.stats["skipped"] == run.stats["failed_refreshes"] == 0
        return rms(run.weight.grad)

    assert loss_after(1500) < 1.5 * loss_after(0) < 0.25  # from 1


def test_one_spike_does_not_restart_krons_factors(one_thread):
    run = Run("Kron", preconditioner_update_probability=1)
    run.updates(510)
    before = run.state["factor_0"].clone()
    run.updates(1, 1e6)
    run.updates(1)
    assert (run.state["factor_0"] - before).norm() < 0.25 * before.norm()


def test_an_idle_matrix_comes_to_rest_under_muon():
    run = Run("Muon", momentum=0.7)
    run.updates(3)
    assert not run.updates(300, 0)[-1].any()


TENSORS = {
    "SOAP": ["exp_avg", "exp_avg_sq", "factor_0", "basis_1"],
    "KL-SOAP": ["exp_avg", "factor_1", "eigenvalues_0"],
    "Shampoo": ["exp_avg", "exp_avg_sq", "factor_1", "root_0"],
    "Kron": ["exp_avg", "factor_0"],
    "Muon": ["momentum_buffer"],
    "NorMuon": ["row_mean_sq"],
}
POISONS = [
    *((name, tensor, torch.nan) for name, own in TENSORS.items() for tensor in own),
    ("SOAP", "exp_avg_sq", torch.inf),
    ("SOAP", "exp_avg_sq", -1e30),
    ("Shampoo", "factor_0", torch.inf),
    ("Kron", "factor_1", 1e30),
    ("Muon", "momentum_buffer", torch.inf),
    ("Adagrad", "sum", torch.nan),
]


@pytest.mark.parametrize(("name", "tensor", "value"), POISONS)
def test_poisoned_state_is_counted_reported_and_started_afresh(name, tensor, value):
    run = Run(name)
    run.updates(4)
    run.state[tensor].view(-1)[0] = value
    with heard() as messages:
        assert run.updates(4).isfinite().all()
    assert sum("started the state of w afresh" in text for text in messages) == 1
    assert not any("gradient is not finite" in text for text in messages)
    assert run.stats["skipped"] + run.stats["failed_refreshes"] > 0
    with heard() as messages:
        assert run.updates(6)[-1].all()
    assert not messages


@pytest.mark.parametrize("name", ["SOAP", "Shampoo", "Muon", "Adagrad"])
def test_a_restarted_matrix_goes_on_as_a_new_one(name):
    options = {"precondition_frequency": 1} if name in ("SOAP", "Shampoo") else {}
    run, new = Run(name, **options), Run(name, **options)
    run.updates(3)
    run.state[TENSORS.get(name, ["sum"])[0]].fill_(torch.nan)
    with pytest.warns(UserWarning, match="afresh"), pytest.warns(match="direction from the alg"):
        assert not run.updates(1).any()
    run.random.manual_seed(0)
    assert torch.equal(run.updates(5), new.updates(5))
    assert run.stats["skipped"] == 1


@pytest.mark.parametrize("name", BUILDERS)
def test_a_gradient_that_is_not_finite_restarts_nothing(name):
    run = Run(name)
    run.updates(3)
    with heard() as messages:
        run.updates(12, torch.nan)
    assert messages == ["skipped a step of w: its gradient is not finite"] * 12
    assert run.state["counts"].tolist() == [3, 12, 0]


@pytest.mark.parametrize("name", ["SOAP", "Muon", "Adagrad"])
def test_a_gpu_counts_at_once_and_restarts_when_it_next_waits(name, gpu):
    run = Run(name, (4, 4), gpu)
    run.updates(4)
    run.state[TENSORS.get(name, ["sum"])[0]].fill_(torch.nan)
    lost = 3 if name == "SOAP" else 96
    with pytest.warns(UserWarning, match="afresh"), pytest.warns(match="direction from the alg"):
        assert not run.updates(lost).any()
    assert run.updates(3)[-1].any()
    assert run.stats["skipped"] == lost


def test_a_sum_that_overflows_in_a_python_algorithm_is_found():
    run = Run("Adagrad", (2, 2))
    with heard() as messages:
        run.updates(100)
    assert not messages  # its `floor` is meant to be infinite
    run.weight.grad = torch.full((2, 2), 5e18)
    with pytest.warns(UserWarning, match="started the state of w afresh"):
        [run.optimizer.step() for _ in range(100)]
    assert run.updates(1).abs().min() > 0.99


def test_finite_state_is_kept_until_a_python_algorithm_has_failed_ten_times_in_a_row():
    run = Run("Adagrad", (2, 2))
    for steps, restarts in [(9, 0), (9, 0), (10, 1)]:
        run.state["sum"].fill_(1)
        run.updates(1)
        run.state["sum"].fill_(-1e6)
        with heard() as messages:
            run.updates(steps)
        assert sum("afresh" in text for text in messages) == restarts


@pytest.mark.parametrize(
    ("tensor", "value"),
    [("exp_avg", torch.inf), ("exp_avg", torch.nan), ("exp_avg_sq", torch.inf), ("exp_avg_sq", -9)],
)
def test_adamw_restarts_a_poisoned_entry_alone(tensor, value, device):
    run, clean = Run("Muon", (40,), device), Run("Muon", (40,), device)
    run.updates(2), clean.updates(2)
    run.state[tensor][7].fill_(value)
    steps = 3 if device.type == "cpu" else 98
    with pytest.warns(UserWarning, match="entries of the state of w afresh") as caught:
        got = run.updates(steps)
    assert len(caught) == run.stats["skipped"] == 1
    assert got[0, 7] == 0 < got[1:, 7].abs().min() < got[:, 7].abs().max() < 2
    others = torch.arange(40) != 7
    assert torch.equal(got[:, others], clean.updates(steps)[:, others])


def poisoned_run(name, batched):
    """The first matrix's state and one entry of a bias's, wherever they are."""
    mesh = DeviceMesh.from_group(dist.group.WORLD, "cpu")
    torch.manual_seed(0)

    def draw(shape):
        return place(torch.randn(shape), mesh, lambda _: [Shard(0)])

    params = [nn.Parameter(draw(shape)) for shape in [(6, 6)] * 4 + [(6,)]]
    with as_on_a_gpu() if batched else contextlib.nullcontext(), heard() as messages:
        optimizer = BUILDERS[name](params, lr=0.1, stagger=True)
        for step in range(10):
            for param in params:
                param.grad = draw(param.shape)
            optimizer.step()
            if step == 3:
                optimizer.state[params[0]]["exp_avg"].fill_(torch.nan)
                optimizer.state[params[4]]["exp_avg"][: dist.get_rank() == 0] = torch.nan
        skips = [own["skipped"] for own in optimizer.stats().values()]
    return [gather(p.detach()) for p in params], skips, sum("started the" in m for m in messages)


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("name", ["SOAP", "Kron"])
def test_every_layout_restarts_alike(name, batched):
    wanted, wanted_skips, restarts = ranks.run(1, poisoned_run, name, batched)[0]
    results = ranks.run(2, poisoned_run, name, batched)
    assert restarts == sum(own for *_, own in results) == 1
    for weights, skips, _ in results:
        torch.testing.assert_close(weights, wanted, rtol=0, atol=1e-5 if batched else 0)
        assert skips == wanted_skips
        assert [count > 0 for count in skips] == [True, False, False, False, True]
