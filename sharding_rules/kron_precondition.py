"""Two mode products for each factor. Linear in `grad`, so a pending sum passes through."""

from collections.abc import Sequence

import torch

from shardopt import ops
from shardopt.sharding_rules import modes
from shardopt.sharding_rules.layout import Layout, common_batch
from shardopt.sharding_rules.sharded import Sharded


def plan_factor(factor: Layout, grad: Layout, dim: int, batch_dims: int) -> Layout:
    if len(factor.cuts) == batch_dims + 1:
        return Layout((*grad.cuts[:batch_dims], grad.cuts[dim]))
    layout = modes.matrix_layout(factor, grad, dim)
    # With the columns that match its shard, a rank needs one all-reduce between Q and Qᵀ.
    return layout if any(layout.cuts[-2:]) else layout.with_cuts(-1, grad.cuts[dim])


def _upper(factor: Sharded) -> Sharded:
    indices = Sharded.of(torch.arange(factor.shape[-1], device=factor.local.device), factor.mesh)
    rows, cols = (indices.to(Layout((chain,))).local for chain in factor.layout.cuts[-2:])
    return factor.holding(factor.local.where(rows.unsqueeze(-1) <= cols, 0))


def kron_precondition(grad: Sharded, factors: Sequence[Sharded]) -> Sharded:
    batch_dims = grad.ndim - len(factors)
    batch = common_batch([grad.layout, *(factor.layout for factor in factors)], batch_dims)
    layout = grad.layout.within(batch).linear()
    result = grad.to(layout)

    # The factors that need no communication go in one call, with ones in place of the others.
    local, spread = [], {}
    for dim, given in enumerate(factors, batch_dims):
        factor = given.to(plan_factor(given.layout, layout, dim, batch_dims))
        if factor.ndim == batch_dims + 2 and any(factor.layout.cuts[-2:]):
            spread[dim] = _upper(factor)
            sizes = result.local.shape
            local.append(factor.local.new_ones((*sizes[:batch_dims], sizes[dim])))
        else:
            local.append(factor.local)
    result = result.holding(ops.kron_precondition(result.local, local))
    for dim, factor in spread.items():
        result = modes.multiply(factor, result, dim, layout)
        result = modes.multiply(factor.transposed(), result, dim, layout)
    return result.to(grad.layout.linear().keeping(batch))
