"""The same gradients give the same weights, bit for bit, on every layout."""

import functools
from unittest import mock

import pytest
import torch

from shardopt.distributed import plan
from shardopt.tools.check.layouts import LAYOUTS
from shardopt.tools.check.model import Spec
from shardopt.tools.check.pool import Pools
from tests.support import ranks
from tests.support.selection import sampled
from tests.support.training import OURS, PATCHED, SPECS, assert_same, train

# Three ranks cut the most unevenly. The checkpoint tests run each layout at its smallest size.
EVERY = [
    (name, size)
    for name, layout in LAYOUTS.items()
    for size in layout.world_sizes
    if size <= 4 and (size == 3 or 3 not in layout.world_sizes or name in ("fsdp2", "fsdp1"))
]


@functools.cache
def alone(run, name, **options):
    return run(1, train, name, None, **options)[0]


@pytest.mark.parametrize(("layout", "size"), sampled(EVERY, ("fsdp1-tp", 4)))
def test_every_optimizer_gives_its_one_process_weights(layout, size, run):
    # One class of each HeavyBall, in turn: they are the slow part.
    for name in (*OURS, *list(PATCHED)[size % 2 :: 2]):
        options = {"groups": name in OURS and "flat" not in layout}
        wanted = alone(ranks.beside(run, layout), name, **options)
        assert_same(run(size, train, name, layout, **options), wanted, name)


@pytest.mark.full
def test_hsdp_with_tensor_parallelism_and_no_trivial_axis():
    pools = Pools()
    try:
        results = pools.run(8, train, "SOAP", "hsdp-tp", groups=True)
    finally:
        pools.close()
    assert_same(results, alone(ranks.run, "SOAP", groups=True))


@pytest.mark.parametrize("name", [*OURS, *PATCHED])
def test_the_comparison_can_fail(name, run):
    start, end = (alone(run, name, steps=steps) for steps in (0, 8))
    assert not any(torch.equal(start[key], end[key]) for key in start)


@pytest.mark.parametrize(
    ("layout", "size"), sampled([("fsdp2", 3), ("fsdp2-tp", 4), ("fsdp1-tp", 4)], ("fsdp2", 3))
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_other_dtypes_and_stochastic_rounding(layout, size, dtype, run):
    for name in OURS:
        got, wanted = run(size, train, name, layout, dtype=dtype), alone(run, name, dtype=dtype)
        assert_same(got, wanted)


@pytest.mark.parametrize("name", sampled([*OURS, "0.18:ForeachPSGDKron"], "SOAP"))
def test_more_ranks_than_matrices(name, run):
    specs = {"only": Spec((5, 8))}
    wanted = run(1, train, name, None, specs=specs)[0]
    for layout in ("fsdp2", "fsdp1", "ddp"):
        assert_same(run(4, train, name, layout, specs=specs), wanted)


def train_in_small_buckets(*args, **kwargs):
    with mock.patch.multiple(plan, BUCKET_BYTES=64, BATCHED_BUCKET_BYTES=64):
        return train(*args, **kwargs)


@pytest.mark.parametrize(
    ("layout", "size"), sampled([("fsdp2", 2), ("hsdp", 4), (None, 1)], ("fsdp2", 2), (None, 1))
)
def test_many_buckets_share_their_buffers_safely(layout, size, run):
    for name in ("Shampoo", "3:SOAP"):
        assert_same(run(size, train_in_small_buckets, name, layout), alone(run, name))


def train_on_two_threads(*args, **kwargs):
    torch.set_num_threads(2)
    try:
        return train(*args, steps=5, specs=SPECS | {"big": Spec((300, 260))}, **kwargs)
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize("name", OURS)
def test_with_threads_across_and_inside_matrices(name):
    options = {key: 512 for key in OURS[name] if key.startswith("max_")}
    wanted = ranks.run(1, train_on_two_threads, name, None, **options)[0]
    assert_same(ranks.run(2, train_on_two_threads, name, "fsdp2", **options), wanted)
