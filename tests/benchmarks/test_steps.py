import json
from dataclasses import replace
from functools import partial
from xml.etree import ElementTree

import pytest
import torch

from benchmarks.steps import workloads
from benchmarks.steps.__main__ import main
from benchmarks.steps.contenders import PEERS, torch_optim
from benchmarks.steps.fairness import Judge
from benchmarks.steps.race import Contender, finalists
from benchmarks.steps.results import Entry
from benchmarks.steps.screenings import Screenings
from benchmarks.steps.task import Task

TASK = Task(workloads.tiny(None), threads=torch.get_num_threads())


def first(library, algorithm):
    return next(PEERS[library](algorithm, TASK))


def build_with(build, changes, params, task):
    return build(params, replace(task, **changes))


def differences(algorithm, candidate, **changes):
    changed = replace(candidate, build=partial(build_with, candidate.build, changes))
    with torch.random.fork_rng(devices=[]):
        return " ".join(Judge(TASK).verdict(algorithm, changed).differences)


def test_the_workloads_have_the_models_sizes():
    def size(workload):
        return sum(rows * columns for rows, columns in workload.shapes)

    assert size(workloads.gpt2(None)) == 12 * 12 * 768**2
    assert size(workloads.llama(16)) == 973_078_528
    # torchvision's count, less the head and the batch norms
    assert size(workloads.resnet50(None)) == 25_557_032 - 2_049_000 - 53_120
    assert len(workloads.small(None).shapes) == 256
    assert workloads.soap_flops(((8, 8),), max_side=8) == 5 * 2 * 8**3


@pytest.mark.parametrize("algorithm", ["soap", "shampoo", "kron"])
def test_a_peer_that_does_our_work_is_like_for_like(algorithm):
    assert not differences(algorithm, first("pytorch-optimizer", algorithm))


def test_other_work_is_flagged():
    soap = first("pytorch-optimizer", "soap")
    assert "does not refresh once" in differences("soap", soap, period=5)
    assert "no limit on a side" in differences("soap", soap, max_side=100)
    assert "cosine" in differences("shampoo", torch_optim.ADAMW)


def test_a_faster_unlike_peer_does_not_displace_the_like_for_like_ones():
    screened = [
        Contender(None, TASK, Entry("peer", name, screening=seconds, differences=flags))
        for name, seconds, flags in [
            ("slow", 3, ()),
            ("close", 2.1, ()),
            ("best", 2, ()),
            ("bf16", 1, ("it multiplies in bf16",)),
            ("broken", None, ()),
        ]
    ]
    assert [each.entry.settings for each in finalists(screened)] == ["best", "close", "bf16"]


def test_the_command_accounts_for_every_peer(tmp_path):
    arguments = "--sections peers --workloads tiny --algorithms muon --eager --seconds 0"
    peers = ["pytorch-optimizer", "torch", "dion"]
    assert main([*arguments.split(), "--out", str(tmp_path), "--peers", *peers]) == 0

    (row,) = json.loads((tmp_path / "steps.json").read_text())["comparisons"]
    entries = {f"{entry['library']}: {entry['settings']}": entry for entry in row["entries"]}
    ours, rival = entries["shardopt: default"], entries[row["rival"]]
    assert rival["library"] == "pytorch-optimizer"
    assert row["figures"]["speed_up"] == rival["mean"] / ours["mean"]
    momentum_bytes = 4 * sum(rows * columns for rows, columns in TASK.workload.shapes)
    assert min(ours["peak"], rival["peak"]) > momentum_bytes
    assert 2 <= entries["torch: fused AdamW"]["peak"] / momentum_bytes < 2.1
    assert entries["torch: eager"]["differences"] == ["it multiplies in bf16"]
    dion = entries["dion: eager"]
    assert dion["screening"] or dion["status"] == "unavailable: No module named 'dion'"

    report = (tmp_path / "steps.md").read_text(encoding="utf-8")
    assert all(f"| {name} |" in report for name in entries)
    labels = "".join(ElementTree.parse(tmp_path / "steps.svg").getroot().itertext())
    assert f"{row['figures']['speed_up']:.2f}× pytorch-optimizer" in labels


def test_a_screening_is_reused_only_on_request_and_for_the_same_work(tmp_path):
    path, peer = tmp_path / "screenings.json", first("torch", "muon")
    entry = Entry("torch", "eager", screening=0.5, differences=("it multiplies in bf16",))
    Screenings(path, "here", reuse=False).put("muon", peer, TASK, entry)

    assert Screenings(path, "here", reuse=True).get("muon", peer, TASK) == entry
    assert not Screenings(path, "here", reuse=False).get("muon", peer, TASK)
    assert not Screenings(path, "there", reuse=True).get("muon", peer, TASK)
    assert not Screenings(path, "here", reuse=True).get("muon", peer, replace(TASK, max_side=8))
