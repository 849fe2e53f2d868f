"""Roles and rules under DeepSpeed, where one flat parameter holds many weights."""

from contextlib import nullcontext

import pytest
import torch

from shardopt.optim import Muon
from tests.distributed.test_roles import RULES
from tests.frameworks.deepspeed import runs
from tests.optim.test_reading_models import TOKENS, WIDTH, linear, transformer
from tests.support import ranks

CASES = [(2, False), (3, True)]


def structured():
    tables = {"where": torch.ones(1, 5, WIDTH), "experts": torch.ones(3, 4, WIDTH)}
    model = transformer(**tables, tied=linear(TOKENS), extra=linear(TOKENS), value=linear(1))
    model.tied.weight = model.a.weight
    return model, Muon([{"params": model.parameters()}], roles=model, rules=RULES)


def described(stage, zero_init):
    config = runs.Run(stage=stage).full_config()
    with runs.as_under_torchrun() as deepspeed:
        with deepspeed.zero.Init(config_dict_or_path=config) if zero_init else nullcontext():
            model, optimizer = structured()
        before = str(optimizer.describe())
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        optimizer.stats()  # which plans for the flat parameters
        after = str(optimizer.describe())
        assert "algorithm: adamw for" in repr(optimizer)
        engine.destroy()
        return before, after


@pytest.mark.parametrize(("stage", "zero_init"), CASES)
def test_the_description_is_that_of_one_process(stage, zero_init):
    wanted = str(structured()[1].describe())
    assert ranks.run(2, described, stage, zero_init) == [(wanted, wanted)] * 2


def ruled():
    model = runs.Model()
    rules = {"odd.*": {"use_muon": False, "betas": (0.5, 0.6)}, "row.*": {"lr": 0.03}}
    return model, Muon(model, lr=0.01, adamw_lr=0.002, rules=rules)


def trained(stage):
    run = runs.Run(stage=stage)
    with runs.as_under_torchrun() as deepspeed:
        model, optimizer = ruled()
        engine, *_ = deepspeed.initialize(
            model=model,
            optimizer=optimizer,
            lr_scheduler=runs.torch_scheduler,
            config=run.full_config(),
        )
        runs.advance(engine, run, range(runs.STEPS))
        weights = runs.weights_of(deepspeed, model)
        engine.destroy()
        return weights


def trained_alone():
    model, optimizer = ruled()
    scheduler = runs.torch_scheduler(optimizer)
    for step in range(runs.STEPS):
        model(step).backward()
        optimizer.step()
        scheduler.step()
        model.zero_grad()
    return {name: param.detach() for name, param in model.named_parameters()}


@pytest.mark.parametrize("stage", [2, 3])
def test_rules_and_rates_give_the_weights_of_one_process(stage):
    (wanted,) = ranks.run(1, trained_alone)
    for weights in ranks.run(2, trained, stage):
        torch.testing.assert_close(weights, wanted, rtol=0, atol=0)
