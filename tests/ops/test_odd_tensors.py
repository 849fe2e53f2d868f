"""Each tensor of each op, in turn, is one whose values are not simply its storage."""

import contextlib
import random

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.utils._pytree import tree_flatten, tree_unflatten

import shardopt
from tests.support import ranks, samples
from tests.support.odd_tensors import DOUBTFUL, SOUND, UNSOUND, zero_tensor

ERRORS = (RuntimeError, AssertionError, TypeError, ValueError)


def arguments(name):
    args = samples.sample(name, random.Random(1), (), (6, 5))
    if name == "project":
        args[1] = [samples.basis(6), None]
    if name in samples.MUTATING:
        args[-1] = torch.tensor(args[-1])
    return samples.cast(name, args, torch.float32)


def with_each_replaced(name, make):
    for index, leaf in enumerate(tree_flatten(arguments(name))[0]):
        if isinstance(leaf, torch.Tensor):
            leaves, structure = tree_flatten(arguments(name))
            leaves[index] = make(leaves[index])
            yield leaves[index], tree_unflatten(leaves, structure)


def results(name, args):
    return [own.clone() for own in samples.call(shardopt.ops, name, args)]


@pytest.mark.parametrize("name", samples.OPS)
def test_one_that_has_values_gives_the_plain_result(name):
    wanted = results(name, arguments(name))
    for kind, make in (SOUND | DOUBTFUL).items():
        for _, args in with_each_replaced(name, make):
            got = wanted
            with contextlib.suppress(*(ERRORS if kind in DOUBTFUL else ())):
                got = results(name, args)
            assert all(map(torch.equal, got, wanted)), kind


@pytest.mark.parametrize("name", samples.MUTATING)
def test_a_write_leaves_the_source_of_a_lazy_copy_alone(name):
    plain = [leaf for leaf in tree_flatten(arguments(name))[0] if isinstance(leaf, torch.Tensor)]
    copies = with_each_replaced(name, SOUND["copy on write"])
    for (copy, args), before in zip(copies, plain, strict=True):
        results(name, args)
        assert torch.equal(copy.source, before)


@pytest.mark.parametrize("name", samples.OPS)
def test_a_zero_tensor_is_read_as_zeros_and_is_not_written(name):
    plain = with_each_replaced(name, torch.zeros_like)
    for (odd, args), (_, zeros) in zip(with_each_replaced(name, zero_tensor), plain, strict=True):
        if name in samples.MUTATING and any(odd is own for own in tree_flatten(args[0])[0]):
            with pytest.raises(RuntimeError, match="is a zero tensor, which cannot be written"):
                results(name, args)
        else:
            got, wanted = results(name, args), results(name, zeros)
            torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", samples.OPS)
def test_one_that_has_no_values_is_refused(name):
    is_alone = len(list(with_each_replaced(name, torch.clone))) == 1
    for kind, make in UNSOUND.items():
        if is_alone and kind in ("fake", "meta"):
            continue
        pattern = "has no memory" if kind in ("freed", "shrunk", "hollow") else None
        for _, args in with_each_replaced(name, make):
            with pytest.raises(ERRORS, match=pattern):
                getattr(shardopt.ops, name)(*args)


def with_freed_shards():
    mesh = DeviceMesh.from_group(dist.group.WORLD, "cpu")
    x = DTensor.from_local(torch.randn(4, 8), mesh, [Shard(0)])
    x.to_local().untyped_storage().resize_(0)
    with pytest.raises(RuntimeError) as caught:
        shardopt.ops.newton_schulz(x)
    return str(caught.value)


def test_freed_shards_are_refused_before_a_collective_reads_them():
    for message in ranks.run(2, with_freed_shards):
        assert message.startswith("shardopt.newton_schulz: x has no memory")
