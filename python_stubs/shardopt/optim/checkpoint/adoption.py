"""Fills a new state with another optimizer's moments, which have the shapes of their weights."""

import dataclasses
import math
import warnings
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardopt.distributed import checkpoint, groups, holders
from shardopt.distributed.boxes import Box
from shardopt.distributed.checkpoint import ShardedState
from shardopt.distributed.holders import Holders
from shardopt.distributed.plan import Unit
from shardopt.distributed.weights import Weight, from_tensor
from shardopt.optim import entries
from shardopt.optim.checkpoint.format import refusal
from shardopt.optim.engines.protocol import Context
from shardopt.optim.plan import Plan

# So many steps since a refresh that the next step has one, whatever the interval.
OVERDUE = 2**40


class Moment(NamedTuple):
    parts: Mapping[Box, Tensor]  # those that this rank has
    scale: float = 1.0


class Uptake(NamedTuple):
    """How an algorithm takes AdamW's moments, besides as its `exp_avg` and `exp_avg_sq`."""

    momentum: str | None = None  # the state that takes the first moment as it is
    idle_steps: int = 0  # at the start of a run, which its bias corrections do not count


class Offer(NamedTuple):
    """What a rank tells the others of a weight's source. Under FSDP1 it may have none."""

    boxes: Mapping[str, list[Box]]
    scales: Mapping[str, float]
    step: int


class Source(NamedTuple):
    moments: Mapping[str, Moment]  # by the name of our state that each may become
    step: int

    def offer(self) -> Offer:
        boxes = {name: list(own.parts) for name, own in self.moments.items()}
        return Offer(boxes, {name: own.scale for name, own in self.moments.items()}, self.step)


def parts_of(tensor: Tensor, name: str, weight: Weight) -> dict[Box, Tensor]:
    """Of a whole tensor, a DTensor, a ShardedTensor, or a tensor like the flat parameter."""
    if tuple(tensor.shape) != weight.shape:
        if not (weight.is_flattened and tensor.shape == weight.param.shape):
            shape = tuple(tensor.shape)
            raise refusal(f"{name} of {weight.label} has the shape {shape}, not {weight.shape}")
        held = dataclasses.replace(weight, param=tensor)
    elif hasattr(tensor, "local_shards"):
        shards = ((own.metadata.shard_offsets, own.tensor) for own in tensor.local_shards())
        return {Box(tuple(start), tuple(own.shape)): own for start, own in shards if own.numel()}
    else:
        held = from_tensor(tensor if isinstance(tensor, DTensor) else tensor.detach())
    return dict(zip((piece.box for piece in held.pieces), held.values(), strict=True))


def _collect(
    weight: Weight, moment: Moment, held: Holders, wanted: Holders, out: Mapping[Box, Tensor]
) -> None:
    """Collective."""
    local = {box: part.to(weight.state_dtype) for box, part in moment.parts.items()}
    checkpoint.move(
        ShardedState(weight.shape, weight.state_dtype, held, local), wanted, out, weight
    )
    for tensor in out.values():
        tensor.mul_(moment.scale)


def _fill_matrices(
    weight: Weight, units: Sequence[Unit], moment: Moment, held: Holders, state: ShardedState
) -> None:
    me, whole = weight.ranks.index(groups.my_rank()), Box.whole(weight.shape)
    # A matrix that is not one box of the weight is cut from the whole.
    around = {unit: unit.box if type(unit.box) is Box else whole for unit in units}
    wanted = holders.from_pieces(
        {around[unit] for unit in units if unit.owner == rank} for rank in range(len(weight.ranks))
    )
    out = {
        box: torch.empty(box.size, dtype=weight.state_dtype, device=weight.device)
        for box, owners in wanted.items()
        if me in owners
    }
    _collect(weight, moment, held, wanted, out)
    for unit, start in zip(
        units, accumulate((u.box.numel for u in units), initial=0), strict=False
    ):
        if unit.owner == me:
            matrix = unit.box.of(out[around[unit]], around[unit])
            state.local[Box((start,), (unit.box.numel,))].copy_(matrix.flatten())


def _fill_shards(weight: Weight, moment: Moment, held: Holders, state: ShardedState) -> None:
    wanted, out = state.holders, state.local
    if not weight.shape:  # whose state has one dimension
        wanted = dict(zip([Box.whole(())], wanted.values(), strict=False))
        out = dict(zip([Box.whole(())], (own.view(()) for own in out.values()), strict=False))
    _collect(weight, moment, held, wanted, out)


def _check(weight: Weight, offers: Sequence[Offer]) -> None:
    if len(steps := {offer.step for offer in offers if offer.boxes}) > 1:
        raise refusal(f"the ranks have {weight.label} from the steps {sorted(steps)}")
    for name in {name for offer in offers for name in offer.boxes}:
        distinct = {box for offer in offers for box in offer.boxes.get(name, ())}
        if sum(box.numel for box in distinct) != math.prod(weight.shape):
            raise refusal(
                f"the ranks' shards do not make up the whole state of {weight.label}; give every "
                "rank its own file, or load the checkpoint with torch.distributed.checkpoint"
            )


def _fill_weight(
    weight: Weight,
    units: Sequence[Unit],
    source: Source,
    offers: Sequence[Offer],
    states: Mapping[str, ShardedState],
) -> list[str]:
    """Returns the names of the state that it has filled. Collective."""
    scales = {name: scale for offer in offers for name, scale in offer.scales.items()}
    shape = (math.prod(weight.shape),)
    names = [
        name for name in states if name in scales and (states[name].shape == shape or not units)
    ]
    for name in names:
        moment = Moment(source.moments.get(name, Moment({})).parts, scales[name])
        held = holders.from_pieces(offer.boxes.get(name, ()) for offer in offers)
        if units:
            _fill_matrices(weight, units, moment, held, states[name])
        else:
            _fill_shards(weight, moment, held, states[name])
    return names


def fill(plan: Plan, context: Context, sources: Mapping[Weight, Source], uptake: Uptake) -> None:
    """`context.state` is new. Collective."""
    engine, state = plan.engine, context.state
    given = {weight: sources.get(weight, Source({}, 0)) for weight in plan.planned}
    told = engine.roster.gather({weight: source.offer() for weight, source in given.items()})
    with engine.roster.all_or_none():
        engine.allocate(context)
        for weight, offers in told.items():
            _check(weight, offers)
    exported, unfilled = engine.export(context), []
    for weight in engine.roster.in_order():
        units, states, offers = engine.roster.units[weight], exported[weight][1], told[weight]
        filled = _fill_weight(weight, units, given[weight], offers, states)
        step = max(offer.step for offer in offers)
        if not units:
            entries.get(state, weight, "step").fill_(step)
        elif "exp_avg" in filled:  # its bias correction goes on, while its schedule starts
            entries.get(state, weight, "since_refresh").fill_(OVERDUE)
            for counts in states["counts"].local.values():
                counts[0] = step + uptake.idle_steps
        elif step and not filled:
            unfilled.append(weight.label)
    if unfilled:
        warnings.warn(
            f"{unfilled[0]} and the other matrices start without momentum. To keep it, set the "
            "algorithm's momentum_state to the name of a state that has the matrix's shape.",
            stacklevel=2,
        )
