"""A decomposition needs its matrix whole."""

from shardopt import ops
from shardopt.sharding_rules.sharded import Sharded


def inverse_root(factor: Sharded, root: float, eps: float) -> Sharded:
    whole = factor.whole(factor.layout.cuts[:-2])
    return whole.holding(ops.inverse_root(whole.local, root, eps)).to(factor.layout.reduced())
