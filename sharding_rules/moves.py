"""Plans the way from one layout to another, one mesh dimension at a time. Pure.

DTensor's own `redistribute` is not used because what it can do with strided, uneven and Partial
placements, and in how many collectives, changes with the release and the back end.
"""

import functools
from typing import Literal, NamedTuple

from shardopt.sharding_rules.layout import LINEAR_REDUCTIONS, Cut, Layout

Kind = Literal["slice", "reduce_scatter", "all_to_all", "all_reduce", "gather", "embed", "spread"]


class Split(NamedTuple):
    dim: int
    cut: Cut


class Move(NamedTuple):
    kind: Kind
    mesh_dim: int
    after: Layout
    undone: Split | None = None
    made: Split | None = None


def _next_move(now: Layout, target: Layout) -> Move:
    ready: dict[int, Split] = {}  # cuts of the target that can be made next
    surplus: dict[int, Split] = {}  # last cuts of chains that have left the target's way
    for dim, (have, want) in enumerate(zip(now.cuts, target.cuts, strict=True)):
        if have != want[: len(have)]:
            surplus[have[-1].mesh_dim] = Split(dim, have[-1])
        elif have != want:
            ready[want[len(have)].mesh_dim] = Split(dim, want[len(have)])
    pending, wanted = dict(now.partial), dict(target.partial)

    def move(kind: Kind, mesh_dim: int, made: Split | None = None) -> Move:
        after = now.with_partial({m: op for m, op in now.partial if m != mesh_dim})
        undone = surplus.get(mesh_dim)
        if undone:
            after = after.with_cuts(undone.dim, after.cuts[undone.dim][:-1])
        if made:
            after = after.with_cuts(made.dim, (*after.cuts[made.dim], made.cut))
        if kind in ("embed", "spread"):
            reduction = "sum" if kind == "embed" else wanted[mesh_dim]
            after = after.with_partial(dict(after.partial) | {mesh_dim: reduction})
        return Move(kind, mesh_dim, after, undone, made)

    # Moves that shrink the local tensor come first, and those that grow it last.
    for mesh_dim, split in ready.items():
        if mesh_dim not in now.mesh_dims:
            return move("slice", mesh_dim, split)
    for mesh_dim, split in ready.items():
        if mesh_dim in pending:
            return move("reduce_scatter", mesh_dim, split)
        if mesh_dim in surplus:
            return move("all_to_all", mesh_dim, split)
    for mesh_dim, reduction in pending.items():
        goal = wanted.get(mesh_dim)
        if (reduction, goal) == ("sum", "avg"):
            return move("spread", mesh_dim)
        if reduction != goal and (goal or mesh_dim not in target.mesh_dims):
            return move("all_reduce", mesh_dim)
    if surplus:
        mesh_dim = min(surplus, key=lambda m: m in target.mesh_dims)
        return move("embed" if wanted.get(mesh_dim) in LINEAR_REDUCTIONS else "gather", mesh_dim)
    return move("spread", min(wanted.keys() - pending.keys()))


@functools.cache
def plan(source: Layout, target: Layout) -> tuple[Move, ...]:
    if source == target:
        return ()
    move = _next_move(source, target)
    return (move, *plan(move.after, target))
