"""What an optimizer keeps for one weight, and how that is laid out in a checkpoint."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shardopt.distributed.boxes import Box, Shape
from shardopt.distributed.checkpoint import Spread
from shardopt.distributed.holders import Holders
from shardopt.distributed.plan import Unit
from shardopt.distributed.weights import Weight

MOMENTS = ("exp_avg", "exp_avg_sq")


class Slot(NamedTuple):
    """One tensor of a matrix's state. It starts as `fill`, on the diagonal only if `square`."""

    shape: Shape
    fill: float = 0
    square: bool = False
    integer: bool = False

    def dtype(self, weight: Weight) -> torch.dtype:
        return torch.int64 if self.integer else weight.state_dtype

    def make(self, weight: Weight) -> Tensor:
        tensor = torch.zeros(self.shape, dtype=self.dtype(weight), device=weight.param.device)
        (tensor.diagonal() if self.square else tensor).fill_(self.fill)
        return tensor


# Steps taken, steps skipped and failed refreshes. The fused step counts them on the device.
COUNTS = Slot((3,), integer=True)


class WeightState:
    """The state of the matrices that this rank owns, or else AdamW's for the pieces it holds."""

    def __init__(
        self, weight: Weight, slots: Mapping[Unit, dict[str, Slot]], owned: Sequence[Unit]
    ) -> None:
        self.weight, self.slots = weight, slots
        # Every rank keeps these three. `stream` names the weight's random numbers.
        self.step, self.since_refresh, self.stream = 0, 0, weight.name
        self.matrices = {u: {n: slot.make(weight) for n, slot in slots[u].items()} for u in owned}
        self.moments = [
            {name: Slot(piece.box.size).make(weight) for name in MOMENTS}
            for piece in (() if slots else weight.pieces)
        ]
        self.skipped_entries = torch.zeros((), dtype=torch.int64, device=weight.param.device)

    def by_name(self) -> dict[str, list[Tensor]]:
        """This rank's tensors, under every name that any rank has."""
        used = (n for own in self.slots.values() for n, slot in own.items() if all(slot.shape))
        held = [*self.matrices.values(), *self.moments]
        return {name: [own[name] for own in held] for name in (used if self.slots else MOMENTS)}

    def spreads(self, holders: Holders) -> dict[str, Spread]:
        """AdamW's moments have the weight's shape. Matrices' tensors lie end to end, flattened."""
        weight, spreads = self.weight, {}
        for name, tensors in self.by_name().items():
            if not self.slots:
                local = dict(zip((piece.box for piece in weight.pieces), tensors, strict=True))
                spread = Spread(weight.shape, weight.state_dtype, holders, local)
                spreads[name] = spread if weight.shape else _as_vector(spread)
                continue
            owners, local, length = {}, {}, 0
            for unit, slots in self.slots.items():
                box = Box((length,), (math.prod(slots[name].shape),))
                length += box.numel
                if box.numel:
                    owners[box] = [unit.owner]
                if box.numel and unit in self.matrices:
                    local[box] = self.matrices[unit][name].view(-1)
            spreads[name] = Spread((length,), slots[name].dtype(weight), owners, local)
        return spreads


def _as_vector(scalar: Spread) -> Spread:
    """A scalar has no dimension to shard."""
    box = Box.whole((1,))
    holders = dict(zip([box], scalar.holders.values(), strict=False))
    local = dict(zip([box], (t.view(1) for t in scalar.local.values()), strict=False))
    return Spread((1,), scalar.dtype, holders, local)
