"""The comparison with AdamW is fair: one budget, enclosed bests, and text held out."""

import argparse
import json
import math

import pytest
import torch

from benchmarks import drift
from benchmarks.training import __main__ as command
from benchmarks.training import jobs, report, search
from benchmarks.training.trial import Outcome, crossing, trial
from examples import train
from examples.train import Point, Settings
from tests.support import ranks


def bowls(bottoms):
    def height(settings, bottom):
        return math.log2(settings.lr / bottom.lr) ** 2 + abs(settings.momentum - bottom.momentum)

    return lambda proposals: {name: height(each, bottoms[name]) for name, each in proposals.items()}


def test_the_search_finds_each_bottom_and_gives_everyone_the_hardest_ones_budget():
    bottoms = {"near": search.START, "far": Settings(0.08, 0.5)}
    found = search.search(list(bottoms), bowls(bottoms), least_runs=5)
    assert {name: search.best(losses) for name, losses in found.items()} == bottoms
    assert len(found["near"]) == len(found["far"]) > 5
    assert {(0.04, 0.5), (0.16, 0.5), (0.08, 0.3), (0.08, 0.7)} <= found["far"].keys()


def test_a_best_on_the_edge_is_an_error():
    with pytest.raises(ValueError, match="edge"):
        search.search(["edge"], bowls({"edge": Settings(0.01, 0.99)}), least_runs=5)


def test_a_run_that_diverged_is_never_the_best():
    assert search.best({Settings(1, 0.9): math.nan, search.START: 9.0}) == search.START


def test_the_time_to_adamws_best_is_interpolated_and_a_miss_is_said():
    def outcome(seconds_a_step, *losses):
        steps = range(0, 100 * len(losses), 100)
        curve = [
            Point(s, loss, 0, s * seconds_a_step) for s, loss in zip(steps, losses, strict=True)
        ]
        return Outcome(curve, 1, 0.0)

    seed = {
        "adamw": outcome(0.1, 5, 3, 2, 2.5),  # its best is not its last
        "muon": outcome(0.2, 5, 1, 0.5, 0.5),
        "kron": outcome(0.1, 5, 4, 3, 2.1),
    }
    assert crossing(seed["muon"].curve, "loss", 2) == (75, 2, 0, 15)
    *_, adamw, muon, kron = report.outcomes([seed, seed]).splitlines()
    assert "| 200 ± 0 | 20.0 ± 0.0 | 1.00 ± 0.00 |" in adamw
    assert "| 75 ± 0 | 15.0 ± 0.0 | 0.75 ± 0.00 |" in muon
    assert "0 of 2 seeds got there" in kron


def test_no_passage_of_the_test_text_was_trained_or_searched_on():
    training, searched, test = (text.numpy().tobytes() for text in jobs.Job(1).texts)
    passages = [test[start : start + 1000] for start in range(0, len(test) - 1000, 10_000)]
    assert len(passages) > 20
    assert not any(passage in text for passage in passages for text in (training, searched))


def the_examples_loss(name, steps):
    options = argparse.Namespace(layout="ddp", checkpoint=None, steps=steps, every=steps)
    data = train.Data(train.read_text(None), 1, torch.device("cpu"))
    return train.train(name, train.TUNED[name], data, options).curve[-1].loss


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_the_example_is_tuned_on_the_run_that_it_makes(name):
    job = jobs.Job(4, is_example=True)
    run = jobs.Run(job, name, train.TUNED[name], jobs.SEARCH_SEED).finish()
    (wanted,) = ranks.run(1, the_examples_loss, name, job.steps)
    assert run.loss(job.texts.search) == pytest.approx(wanted, abs=1e-4)


def test_taking_turns_changes_no_loss():
    job, tuned = jobs.Job(2), {"adamw": search.START, "muon": search.START}
    for name, outcome in trial(job, tuned, seed=1).items():
        alone = jobs.Run(job, name, tuned[name], seed=1).finish()
        assert outcome.curve[-1].loss == alone.loss(job.texts.test)


@pytest.mark.full
def test_the_command_writes_its_tables_and_plot(tmp_path):
    job = "--parts comparison --optimizers muon --steps 20 --runs 5"
    command.main([*job.split(), "--out", str(tmp_path)])
    results = json.loads((tmp_path / "training.json").read_text("utf-8"))
    assert len(results["search"]["adamw"]) == len(results["search"]["muon"]) >= 5
    assert len({seed["muon"][0][-1][1] for seed in results["trials"]}) == 3  # the final losses
    assert "Share of AdamW's time" in (tmp_path / "training.md").read_text("utf-8")
    assert (tmp_path / "training.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.full
def test_soap_drifts_between_layouts_unless_it_is_given_the_same_gradients():
    own, given, _ = ranks.run(2, drift.drift, "soap", drift.EARLY)[0]
    assert own > 1e-4
    assert given == 0
