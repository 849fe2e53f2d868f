"""State that is not plain data either resumes exactly, or is refused by the save."""

import enum
import io
import itertools
import random
from collections import defaultdict, deque
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn

import shardopt
from shardopt.optim.engines.foreign.packing import KIND, Unpacker


class Mode(enum.Enum):
    UP, DOWN = 1, -1


@dataclass(slots=True)
class Average:
    param: torch.Tensor
    trace: torch.Tensor
    mode: Mode


class Pair(NamedTuple):
    first: Average
    again: Average


def averaged(pair, param):
    assert pair.first is pair.again
    assert pair.first.param is param
    pair.first.mode = Mode(-pair.first.mode.value)
    return pair.again.trace.lerp_(param.grad, 0.5) * pair.first.mode.value


def summed(history, param):
    history.append(param.grad.clone())
    return sum(history)


def counted(counts, param):
    counts[param] += 1
    return counts[param]


def wrapped(inner, param):
    inner.step()
    return 0


# How each is made from a parameter, and how it changes and gives a direction in each step.
KEPT = {
    "objects": (lambda p: Pair(*[Average(p, torch.zeros_like(p), Mode.UP)] * 2), averaged),
    "deque": (lambda p: deque(maxlen=3), summed),
    "by parameter": (lambda p: defaultdict(int), counted),
    "array": (lambda p: np.ones(1, np.float32), lambda a, p: float(np.add(a, 0.1, out=a)[0])),
    "generator": (lambda p: torch.Generator(), lambda g, p: torch.randn(p.shape, generator=g)),
    "random": (lambda p: [random.Random(1)], lambda r, p: r[0].random()),
    "numpy": (lambda p: np.random.default_rng(1), lambda g, p: g.random()),
    "optimizer": (lambda p: torch.optim.Adam([p], lr=0.1), wrapped),
    "function": (lambda p: lambda: 1, lambda f, p: f()),
    "stranger": (lambda p: Fraction(1, 3), lambda f, p: float(f)),
    "iterator": (lambda p: itertools.count(), lambda i, p: next(i)),
}


class Keeping(torch.optim.Optimizer):
    def __init__(self, params, kind, place):
        super().__init__(params, {})
        self.kind, self.place = kind, place
        if place != "state":
            self.holder()["kept"] = KEPT[kind][0](self.param_groups[0]["params"][0])

    def holder(self):
        group = self.param_groups[0]
        if self.place == "state":
            return self.state[group["params"][0]]
        return group if self.place == "group" else vars(self)

    @torch.no_grad()
    def step(self):
        (param,), (make, use) = self.param_groups[0]["params"], KEPT[self.kind]
        if "kept" not in self.holder():
            self.holder()["kept"] = make(param)
        param -= 0.1 * use(self.holder()["kept"], param)


def run(make, kind, place, resumed_at=None):
    torch.manual_seed(0)
    weight = nn.Parameter(torch.randn(3))
    optimizer = make([weight], kind, place)
    for step in range(8):
        if step == resumed_at:
            file = io.BytesIO()
            torch.save(optimizer.state_dict(), file)
            optimizer = make([weight], kind, place)
            optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        weight.grad = torch.randn(3)
        optimizer.step()
    return weight.detach()


@pytest.mark.parametrize(
    ("kind", "place"),
    [
        *((kind, "state") for kind in list(KEPT)[:7]),
        *((kind, "attribute") for kind in list(KEPT)[:10]),
    ],
)
def test_it_resumes_exactly(kind, place):
    assert torch.equal(run(shardopt.distribute(Keeping), kind, place, 5), run(Keeping, kind, place))


@pytest.mark.parametrize(
    ("kind", "place"), [("function", "state"), ("stranger", "state"), ("iterator", "attribute")]
)
def test_or_else_the_save_refuses(kind, place):
    with pytest.raises(TypeError, match=r"parameter 0 could never be loaded.*Keeping keeps"):
        run(shardopt.distribute(Keeping), kind, place, 5)


def test_a_load_makes_no_object_of_another_package():
    weight = nn.Parameter(torch.ones(1))
    unpacker = Unpacker(Keeping([weight], "deque", "state"), [weight])
    with pytest.raises(ValueError, match="no class of this optimizer's package"):
        unpacker.unpack(None, {KIND: "object", "contents": ["fractions:Fraction", {}]})
