"""A deep copy of a sharded optimizer is among the same ranks, and goes on by itself."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Replicate, Shard

import shardopt
from tests.support import ranks
from tests.support.placing import gather, mesh_of, place


def original_and_copy(placement):
    torch.manual_seed(0)
    mesh = mesh_of(dist.get_world_size())

    def randn(shape):
        whole = torch.randn(shape)
        return place(whole, mesh, [placement]) if placement else whole

    def step(*optimizers):
        grads = [randn(param.shape) for param in params]
        for each in optimizers:
            for param, grad in zip(each.param_groups[0]["params"], grads, strict=True):
                param.grad = grad.clone()
            each.step()

    params = [nn.Parameter(randn(shape)) for shape in [(6, 4), (4, 6), (6,)]]
    group = None if placement else dist.group.WORLD
    optimizer = shardopt.optim.SOAP(params, precondition_frequency=2, group=group)
    for _ in range(3):
        step(optimizer)
    twin = copy.deepcopy(optimizer)
    for _ in range(3):
        step(optimizer, twin)
    copies = twin.param_groups[0]["params"]
    assert not set(params) & set(copies)
    return [
        [gather(p.detach()) if placement else p.detach() for p in own] for own in (params, copies)
    ]


@pytest.mark.parametrize(
    ("size", "placement"),
    [(2, Shard(0)), (2, None), pytest.param(4, Replicate(), marks=pytest.mark.full)],
    ids=["shards", "group", "many_replicas"],
)
def test_a_copy_of_a_sharded_optimizer_goes_on_alike(size, placement):
    for original, twin in ranks.run(size, original_and_copy, placement):
        torch.testing.assert_close(twin, original, rtol=0, atol=0)
