"""One mode product for each basis. Linear in `x`, so a pending sum passes through."""

from collections.abc import Sequence

from shardopt import ops
from shardopt.sharding_rules import modes
from shardopt.sharding_rules.layout import Layout, common_batch
from shardopt.sharding_rules.sharded import Sharded


def plan_mode(matrix: Layout, x: Layout, dim: int) -> Layout:
    layout = modes.matrix_layout(matrix, x, dim)
    # With a whole basis a rank computes its own rows from the gathered dimension. That moves as
    # much as a reduce-scatter of partial products would, and rounds as one device does.
    return layout if any(layout.cuts[-2:]) else layout.with_cuts(-2, x.cuts[dim])


def project(x: Sharded, bases: Sequence[Sharded | None], back: bool) -> Sharded:
    batch_dims = x.ndim - len(bases)
    matrices = {
        dim: basis if back else basis.transposed()
        for dim, basis in enumerate(bases, batch_dims)
        if basis is not None
    }
    batched = [matrix.layout for matrix in matrices.values() if matrix.ndim > 2]
    batch = common_batch([x.layout, *batched], batch_dims)
    layout = x.layout.within(batch).linear()
    matrices = {dim: m.to(plan_mode(m.layout, layout, dim)) for dim, m in matrices.items()}

    result = x.to(layout)
    if any(any(matrix.layout.cuts[-2:]) for matrix in matrices.values()):
        for dim, matrix in matrices.items():
            result = modes.multiply(matrix, result, dim, layout)
    else:
        local = [matrices[d].local if d in matrices else None for d in range(batch_dims, x.ndim)]
        result = result.holding(ops.project(result.local, local, back=True))
    return result.to(x.layout.linear().keeping(batch))
