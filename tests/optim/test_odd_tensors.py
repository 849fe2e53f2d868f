"""Weights, gradients and state whose values are not simply their storage."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard

from shardopt.optim import SOAP, Muon
from tests.support import ranks
from tests.support.odd_tensors import (
    DOUBTFUL,
    SOUND,
    UNSOUND,
    resized,
    two_tensors,
    zero_tensor,
)
from tests.support.shards import place
from tests.support.training import CLASSES

SHAPES = {"first": (4, 4), "matrix": (4, 4), "bias": (4,)}
NAMES = ["matrix", "bias"]
ALGORITHMS = ["SOAP", "NorMuon"]


def same(tensor):
    return tensor


class Run:
    def __init__(self, algorithm, name, weight=same):
        torch.manual_seed(0)
        self.params = {own: torch.randn(shape) for own, shape in SHAPES.items()}
        self.params[name] = self.odd = weight(self.params[name])
        self.optimizer = CLASSES[algorithm](list(self.params.items()), lr=0.1)

    def step(self, grad=same):
        for param in self.params.values():
            param.grad = (grad if param is self.odd else same)(torch.randn(param.shape))
        self.optimizer.step()
        return [param.clone() for param in self.params.values()]

    def replace_state(self, make):
        state = self.optimizer.state[self.odd]
        key = next(key for key, own in state.items() if own is not None and own.ndim)
        state[key] = make(state[key])

    def assert_refused(self, pattern, grad=same):
        first = self.params["first"]
        before = first.clone(), int(self.optimizer.state[first].get("step", 0))
        with pytest.raises((RuntimeError, ValueError), match=pattern):
            self.step(grad)
        assert torch.equal(first, before[0])
        assert self.optimizer.state[first]["step"] == before[1]


def trained(algorithm, name, weight=same, grad=same, state=same):
    run = Run(algorithm, name, weight)
    run.step(grad), run.step(grad)
    run.replace_state(state)
    return run.step(grad)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_those_that_have_values_give_the_plain_result(algorithm, name):
    wanted = trained(algorithm, name)
    for kind, make in SOUND.items():
        for role in ("weight", "grad", "state"):
            got = trained(algorithm, name, **{role: make})
            assert all(map(torch.equal, got, wanted)), (kind, role)
    for role in ("grad", "state"):
        got, wanted = (
            trained(algorithm, name, **{role: f}) for f in (zero_tensor, torch.zeros_like)
        )
        assert all(map(torch.equal, got, wanted)), role


GRADIENTS = {
    **{kind: UNSOUND[kind] for kind in ("freed", "shrunk", "hollow", "fake", "sparse")},
    "functional": DOUBTFUL["functional"],
    "two tensors": two_tensors,
}


@pytest.mark.parametrize("name", NAMES)
def test_a_gradient_without_values_is_refused_by_name(name):
    run = Run("SOAP", name)
    run.step()
    for make in GRADIENTS.values():
        run.assert_refused(name, make)


@pytest.mark.parametrize("name", NAMES)
def test_state_without_values_is_refused_by_name(name):
    for make in (*UNSOUND.values(), two_tensors):
        if make is not UNSOUND["conjugate view"]:  # which is converted, as any dtype is
            run = Run("SOAP", name)
            run.step()
            run.replace_state(make)
            run.assert_refused(f"for {name} that")


@torch.inference_mode()
def for_inference(tensor):
    return tensor.clone()


WEIGHTS = {
    "has no memory": lambda tensor: resized(tensor, 0.5),
    "overlaps itself": lambda tensor: tensor[:1].expand(tensor.shape),
    "is a zero tensor": zero_tensor,
    "is an inference tensor": for_inference,
    "is a TwoTensor that cannot be stepped": two_tensors,
}


@pytest.mark.parametrize("name", NAMES)
def test_a_weight_that_cannot_be_written_is_refused_by_name(name):
    for cause, make in WEIGHTS.items():
        Run("SOAP", name, make).assert_refused(f"{name} {cause}")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_weight_without_a_gradient_needs_no_memory(algorithm, dtype):
    def final(share):
        torch.manual_seed(0)
        params = [nn.Parameter(torch.ones(4, 4, dtype=dtype)) for _ in range(2)]
        optimizer = CLASSES[algorithm]([{"params": params, "split": (0, [2, 2])}], lr=0.1)
        params[0].untyped_storage().resize_(share * params[0].nbytes)
        params[1].grad = torch.randn_like(params[1])
        optimizer.step(), optimizer.step()
        return params[1]

    assert torch.equal(final(0), final(1))
    assert (final(0) != 1).any()


def test_many_lazy_copies_of_one_weight_are_stepped_apart():
    source = torch.randn(16, 16)
    lazy, plain = (
        [nn.Parameter(f(source)) for _ in range(32)] for f in (torch._lazy_clone, torch.clone)
    )
    before = source.clone()
    for a, b in zip(lazy, plain, strict=True):
        a.grad = b.grad = torch.randn(16, 16)
    Muon(lazy).step(), Muon(plain).step()
    assert all(map(torch.equal, lazy, plain))
    assert torch.equal(source, before)


def freed_on_one_rank(what):
    mesh = DeviceMesh.from_group(dist.group.WORLD, "cpu")
    weight = nn.Parameter(place(torch.ones(4, 4), mesh, lambda _: [Shard(0)]))
    weight.grad = torch.ones_like(weight)
    optimizer = SOAP([("w", weight)])
    optimizer.step()
    if dist.get_rank() == 1:
        (weight.grad if what == "gradient" else weight)._local_tensor.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError) as caught:
        optimizer.step()
    return str(caught.value), int(optimizer.state[weight]["step"])


@pytest.mark.parametrize("what", ["weight", "gradient"])
def test_every_rank_hears_of_one_ranks_freed_storage(what):
    for message, steps in ranks.run(2, freed_on_one_rank, what):
        assert "w has no memory" in message
        assert steps == 1
