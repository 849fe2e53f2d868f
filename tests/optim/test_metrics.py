"""`metrics()` against what the gradients were, and how the weights were seen to move."""

import math

import pytest
import torch
from torch import nn

from shardopt.optim import Muon
from shardopt.tools.check import layouts
from shardopt.tools.check.model import gradient, whole_weights
from tests.distributed.test_overlap import Run, whole_weights_now
from tests.optim import test_replays
from tests.support import ranks
from tests.support.selection import sampled
from tests.support.training import CLASSES, Training, assert_same

pytestmark = pytest.mark.filterwarnings("ignore:skipped a step")
DECAY = 0.1


def rms(tensor):
    return tensor.double().square().mean().sqrt().item()


def seen(before, after, grad, lr):
    update = after.double() - before.double() * (1 - lr * DECAY)
    return {"update_rms": rms(update), "grad_rms": rms(grad), "weight_rms": rms(after), "lr": lr}


def assert_agree(metrics, wanted, rel=1e-4):
    """An update is a hundredth of its weight, whose rounding hides its last digits."""
    assert metrics.keys() == wanted.keys()
    for name, own in wanted.items():
        assert metrics[name] == pytest.approx(own, rel=rel, abs=0), name


def watch(name, layout, **options):
    """Checks every step of a run with a schedule, and returns its weights."""
    training = Training(CLASSES[name], name, layout, adamw_lr=0.01, **options)
    optimizer, after = training.optimizer, whole_weights(training.model)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    optimizer.metrics()
    for step in range(5):
        before, after = after, training.run([step])
        scheduler.step()
        wanted = {}
        for key, weight in after.items():
            lr = (0.02 if options.get("groups") and "experts" in key else 0.01) * 0.9**step
            wanted[key] = seen(before[key], weight, gradient(key[:-7], weight.shape, step), lr)
            if options.get("groups") and "odd" in key:  # it has no decay
                wanted[key]["update_rms"] = rms(weight - before[key])
            if name == "SOAP" and step == 0 and torch.equal(weight, before[key]):
                wanted[key]["update_rms"] = 0  # it only starts, and so does not decay either
        metrics = {key.removeprefix("module."): own for key, own in optimizer.metrics().items()}
        assert_agree(metrics, wanted)
    return after


@pytest.mark.parametrize("name", CLASSES)
def test_they_are_those_of_the_last_step(name):
    watch(name, None, groups=True)


@pytest.mark.parametrize("name", CLASSES)
def test_on_a_gpu_too_and_the_weights_are_as_without_them(name, run_on_gpus):
    assert_same(run_on_gpus(2, watch, name, "fsdp2"), run_on_gpus(2, unwatched, name, "fsdp2")[0])


def unwatched(name, layout):
    training = Training(CLASSES[name], name, layout, adamw_lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(training.optimizer, 0.9)
    for step in range(5):
        weights = training.run([step])
        scheduler.step()
    return weights


@pytest.mark.parametrize(
    "layout", sampled(list(layouts.LAYOUTS), "ddp", "hsdp", "fsdp2-tp", "fsdp1-flat", "pipeline")
)
def test_every_rank_has_the_whole_weights(layout):
    ranks.run(4, watch, "Muon", layout)


def small(device, cls=Muon, **options):
    params = {"matrix": torch.randn(16, 24), "vector": torch.randn(40), "scalar": torch.randn(())}
    params = {name: nn.Parameter(value.to(device)) for name, value in params.items()}
    options = {"lr": 0.01, "weight_decay": DECAY, "adamw_lr": 0.003} | options
    return params, cls(params.items(), **options)


def step(params, optimizer, **grads):
    """Returns what each weight's metrics should be. Gradients that are not given are drawn."""
    before = {name: param.detach().cpu().clone() for name, param in params.items()}
    for name, param in params.items():
        grad = grads.get(name, torch.randn(param.shape))
        param.grad = grad if grad is None else grad.to(param)
    optimizer.step()
    return {
        name: seen(before[name], p.detach().cpu(), p.grad.cpu(), 0.01 if p.ndim > 1 else 0.003)
        for name, p in params.items()
        if p.grad is not None
    }


@pytest.mark.parametrize(
    ("options", "rel"),
    [({"eps": 0.5}, 1e-4), ({"betas": (0.5, 0.6)}, 1e-4), ({"state_dtype": torch.bfloat16}, 2**-7)],
)
def test_adamws_update_follows_its_options(options, rel, device):
    params, optimizer = small(device, **options)
    optimizer.metrics()
    for _ in range(3):
        wanted = step(params, optimizer)
        assert_agree(optimizer.metrics(), wanted, rel)


def test_no_step_is_on_record_before_the_first_call_or_after_a_load(device):
    params, optimizer = small(device)
    wanted = step(params, optimizer)
    unknown = {"update_rms": math.nan, "grad_rms": math.nan}
    for _ in range(2):
        for name, own in optimizer.metrics().items():
            assert own == pytest.approx(wanted[name] | unknown, nan_ok=True)
        wanted = step(params, optimizer)
        assert_agree(optimizer.metrics(), wanted)
        optimizer.load_state_dict(optimizer.state_dict())


def test_a_frozen_weight_has_none_until_it_is_trained():
    params, _ = small("cpu")
    frozen = params["vector"].requires_grad_(False)
    optimizer = Muon(params.items(), lr=0.01, weight_decay=DECAY, adamw_lr=0.003)
    assert optimizer.metrics().keys() == {"matrix", "scalar"}
    wanted = step(params, optimizer, vector=None)
    assert_agree(optimizer.metrics(), wanted)
    frozen.requires_grad_(True)
    wanted = step(params, optimizer)
    assert_agree(optimizer.metrics(), wanted)


def test_recording_may_begin_on_the_meta_device():
    model = nn.Linear(8, 8, device="meta")
    optimizer = Muon(model, lr=0.01, weight_decay=DECAY, adamw_lr=0.003)
    assert math.isnan(optimizer.metrics()["weight"]["weight_rms"])
    model.to_empty(device="cpu").reset_parameters()
    wanted = step(dict(model.named_parameters()), optimizer)
    assert_agree(optimizer.metrics(), wanted)


def test_a_new_group_is_recorded_from_its_first_step():
    params, optimizer = small("cpu")
    optimizer.metrics()
    step(params, optimizer)
    params["later"] = nn.Parameter(torch.randn(8, 8))
    optimizer.add_param_group({"params": [("later", params["later"])]})
    wanted = step(params, optimizer)
    assert_agree(optimizer.metrics(), wanted)


@pytest.mark.parametrize("name", ["Muon", "NorMuon"])
def test_a_weight_that_sits_a_step_out_has_no_update(name, device):
    params, optimizer = small(device, CLASSES[name])
    optimizer.metrics()
    step(params, optimizer)
    step(params, optimizer, matrix=None, vector=None)
    metrics = optimizer.metrics()
    for key in ("matrix", "vector"):
        assert (metrics[key]["update_rms"], metrics[key]["grad_rms"]) == (0, 0)
    bad = {key: torch.full(params[key].shape, math.inf) for key in ("matrix", "vector")}
    step(params, optimizer, **bad)
    metrics = optimizer.metrics()
    assert (metrics["matrix"]["update_rms"], metrics["matrix"]["grad_rms"]) == (0, math.inf)
    assert math.isnan(metrics["vector"]["update_rms"])
    assert metrics["vector"]["grad_rms"] == math.inf


def without_some_gradients():
    training = Training(Muon, "Muon", "fsdp2")
    training.optimizer.metrics()
    training.run(range(2))
    training.model(2).backward()
    training.model.row.weight.grad = training.model.bias.weight.grad = None
    training.optimizer.step()
    return training.optimizer.metrics()


def test_so_it_is_where_only_the_device_knows_that_no_rank_had_a_gradient(run_on_gpus):
    for metrics in run_on_gpus(2, without_some_gradients):
        for name, own in metrics.items():
            is_absent = name in ("row.weight", "bias.weight")
            assert (own["update_rms"] == 0, own["grad_rms"] == 0) == (is_absent, is_absent), name


def overlapped():
    run = Run(True, adamw_lr=0.01)
    run.optimizer.metrics()
    for index in range(4):
        before = whole_weights_now(run)
        run.loss().backward()
        nn.utils.clip_grad_norm_(run.model.parameters(), 0.1)
        grads = {name: param.grad.full_tensor() for name, param in run.model.named_parameters()}
        run.step()
        metrics, after = run.optimizer.metrics(), whole_weights_now(run)
        lr = 0.01 * 0.8**index
        assert_agree(metrics, {n: seen(before[n], after[n], grads[n].cpu(), lr) for n in grads})


def test_they_wait_for_an_overlapped_step(run):
    run(2, overlapped)


def test_a_graph_records_its_replays(gpu):
    def metrics(replaying):
        _, optimizer = test_replays.build(Muon, gpu)
        optimizer.metrics()
        test_replays.run_steps(optimizer, torch.Tensor.normal_, replaying)
        optimizer.param_groups[0]["lr"].zero_()  # as a scheduler would, for the next step
        return optimizer.metrics()

    replayed = metrics(True)
    assert replayed == metrics(False)
    assert replayed["parameter 0"]["lr"] == pytest.approx(0.1 / 15)


def test_a_graph_that_records_nothing_is_refused_and_still_runs(gpu):
    _, optimizer = test_replays.build(Muon, gpu)
    optimizer.step()
    graph = test_replays.capture(optimizer, gpu)
    with pytest.raises(RuntimeError, match=r"Call metrics\(\) once before"):
        optimizer.metrics()
    graph.replay()
    assert optimizer.state_dict()["state"]
