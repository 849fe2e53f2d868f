import itertools
import random

import pytest
import torch
from torch.distributed.tensor import Partial, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from shardopt.sharding_rules import moves
from shardopt.sharding_rules.layout import Cut, from_placements, to_placements
from tests.support.placing import random_placements


def test_fsdp_over_tensor_parallelism_cuts_the_tensor_parallel_shard():
    placements = (_StridedShard(0, split_factor=2), Shard(0))
    layout = from_placements(placements, 1, (4, 2))
    assert layout.cuts == ((Cut(1, 2), Cut(0, 4)),)
    assert tuple(to_placements(layout, 2)) == placements
    # Nine rows are 5 + 4 for the two columns of ranks, and then 2 + 2 + 1 + 0 and 1 + 1 + 1 + 1.
    sizes = [layout.local_shape([9], at)[0] for at in itertools.product(range(4), range(2))]
    assert sizes == [2, 1, 2, 1, 1, 1, 0, 1]


@pytest.mark.parametrize("size", range(14))
def test_a_strided_cut_is_that_of_dtensor(size):
    for ranks, groups in itertools.product([2, 3, 4], [2, 3]):
        placement = _StridedShard(0, split_factor=groups)
        parts, _ = placement._split_tensor(torch.arange(size), ranks, with_padding=False)
        for rank, part in enumerate(parts):
            assert [*itertools.chain(*Cut(0, ranks, groups).spans(size, rank))] == part.tolist()


def test_an_unknown_placement_is_refused():
    class Masked(Partial):
        pass

    with pytest.raises(ValueError, match="redistribute it"):
        from_placements((Masked("min"),), 7, (2,))


def test_every_plan_arrives_with_few_collectives():
    rng, mesh = random.Random(0), (2, 3, 2)
    for _ in range(3000):
        source, target = (
            from_placements(tuple(random_placements(rng, 3, mesh) or [Shard(0)] * 3), 3, mesh)
            for _ in range(2)
        )
        plan = moves.plan(source, target)
        assert (plan[-1].after if plan else source) == target
        collectives = [move for move in plan if move.kind not in ("slice", "embed", "spread")]
        assert len({move.mesh_dim for move in collectives}) == len(collectives)
