"""The steps need only the Gram matrix of the short side, so a cut of the long side can stay."""

from collections.abc import Sequence

import torch

from shardopt._coefficients import MUON
from shardopt.sharding_rules.gram_ema import gram_of
from shardopt.sharding_rules.layout import Layout, mesh_dims_of
from shardopt.sharding_rules.sharded import Sharded

# Nearer to square than this, the Gram matrices are more to send than the matrix itself, and most
# of the work is on them, which every rank repeats.
MIN_ASPECT = 2
LOCAL = torch.ops.shardopt_local


def plan(x: Layout, shape: tuple[int, ...], may_stay_cut: bool = True) -> Layout:
    short, long = (-2, -1) if shape[-2] <= shape[-1] else (-1, -2)
    layout = x.reduced().with_cuts(short, ())
    is_long = 0 < MIN_ASPECT * shape[short] <= shape[long]
    return layout if is_long and may_stay_cut else layout.with_cuts(long, ())


def _scaled_to_unit_peak(x: Sharded, mesh_dims: set[int]) -> torch.Tensor:
    local = x.local.to(torch.promote_types(x.local.dtype, torch.float32))
    peak = local.new_zeros((*local.shape[:-2], 1, 1))
    if local.numel() > 0:
        peak = local.amax((-2, -1), keepdim=True).maximum(-local.amin((-2, -1), keepdim=True))
    whole = Layout.whole(x.ndim, x.layout.cuts[:-2])
    pending = whole.with_partial(dict.fromkeys(mesh_dims, "max"))
    peak = Sharded(peak, (*x.shape[:-2], 1, 1), pending, x.mesh).to(whole).local
    return local / peak.where(peak != 0, 1)


def _on_shards(x: Sharded, runs: Sequence[int], coefficients: list[float]) -> torch.Tensor:
    short = x.ndim - 2 if x.layout.cuts[-1] else x.ndim - 1
    mesh_dims = mesh_dims_of(x.layout.cuts[-2:])
    whole = Layout.whole(x.ndim, x.layout.cuts[:-2])
    local = _scaled_to_unit_peak(x, mesh_dims)
    rest = [*coefficients, *coefficients[-3:] * sum(runs)]
    for index, length in enumerate(runs):
        gram = gram_of(x.holding(local), short, whole.summed_over(mesh_dims)).to(whole).local
        multiplier = LOCAL.newton_schulz_multiplier(gram, rest[: 3 * length], index == 0)
        local, rest = LOCAL.mode_product(local, multiplier, short), rest[3 * length :]
    return local.to(x.local.dtype)


def newton_schulz(x: Sharded, steps: int, coefficients: Sequence[float] = MUON) -> Sharded:
    table = list(coefficients)
    # The products on shards follow torch's TF32 setting, which a table with no margin cannot bear.
    runs, bears_tf32 = LOCAL.newton_schulz_runs(1, MIN_ASPECT, steps, table)
    moved = x.to(plan(x.layout, x.shape, bears_tf32))
    if any(moved.layout.cuts[-2:]):
        local = _on_shards(moved, runs, table)
    else:
        local = torch.ops.shardopt.newton_schulz.coefficients(moved.local, steps, table)
    return moved.holding(local).to(x.layout.reduced())
