"""A decomposition needs its matrix whole. The refresh's power step runs on the factor's shards."""

import torch

from shardopt import ops
from shardopt.sharding_rules import modes
from shardopt.sharding_rules.layout import Layout, common_batch
from shardopt.sharding_rules.sharded import Sharded


def eigenbasis(factor: Sharded, previous: Sharded | None) -> tuple[Sharded, Sharded]:
    given = [argument.layout for argument in (factor, previous) if argument is not None]
    batch = common_batch(given, factor.ndim - 2)
    whole = Layout.whole(factor.ndim, batch)
    shards = factor.layout.within(batch).reduced()
    if previous is not None and shards != whole:
        previous = previous.to(whole)
        power = modes.multiply(factor.to(shards), previous, factor.ndim - 2, whole).to(whole)
        basis, order = torch.ops.shardopt_local.eigenbasis_from_power(power.local, previous.local)
    else:
        start = None if previous is None else previous.to(whole).local
        basis, order = ops.eigenbasis(factor.to(whole).local, start)

    target = factor.layout.reduced().keeping(batch)
    orders = Sharded(order, factor.shape[:-1], Layout(whole.cuts[:-1]), factor.mesh)
    return (
        Sharded(basis, factor.shape, whole, factor.mesh).to(target),
        orders.whole(target.cuts[:-2]),
    )
