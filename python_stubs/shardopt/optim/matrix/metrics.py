"""Records the norms of each step on the device, and turns them into `optimizer.metrics()`.

A matrix's owner has its norms from the step's own passes. AdamW's pass takes none, so its gradients
get one more, and its update is worked out from the moments, only when it is asked for.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from shardopt.distributed import devices, norms, tallies
from shardopt.distributed.exchange_set import ExchangeSet
from shardopt.distributed.views import Views
from shardopt.distributed.weights import Weight
from shardopt.optim.batch import MEASURES
from shardopt.optim.matrix.calls import Call
from shardopt.optim.options import Group

Metrics = dict[str, float]
NO_GRADIENT = -1.0  # in place of a norm
SLICE_ENTRIES, ASYNC_SLICE_ENTRIES = 2**18, 2**24  # of AdamW's direction that exist at a time


class Stepped(NamedTuple):
    """What is known of a weight after a step."""

    variant: int
    step: int
    moments: Sequence[tuple[Tensor, Tensor]] | None  # of this rank's pieces, if it is AdamW's


def _adamw_norm(moments: Sequence[tuple[Tensor, Tensor]], options: Group, step: int) -> Tensor:
    """Returns the norm of the direction that left these moments."""
    first, second = (1 - beta**step for beta in options["betas"])  # the bias corrections
    is_async, parts = devices.is_async_device(moments[0][0].device), []
    limit = ASYNC_SLICE_ENTRIES if is_async else SLICE_ENTRIES
    for pair in moments:
        for mean, squares in zip(*(norms.slices(each, limit) for each in pair), strict=True):
            root = squares.to(torch.promote_types(squares.dtype, torch.float32)).sqrt()
            direction = torch.div(mean, root.add_(options["eps"] * second**0.5), out=root)
            parts.append(norms.joint_norm([direction], 2))
    return norms.joint_norm(parts, 2).mul(second**0.5 / first)


def _read(norms_by_weight: Mapping[Weight, Sequence[Tensor]]) -> dict[Weight, float]:
    """Returns the sum of the squares of each weight's norms, with one wait for each device."""
    on_device, totals = defaultdict(list), dict.fromkeys(norms_by_weight, 0.0)
    for weight, own in norms_by_weight.items():
        for norm in own:
            on_device[norm.device].append((weight, norm))
    for device, pairs in on_device.items():
        weights, scalars = zip(*pairs, strict=True)
        stacked = torch.stack(scalars).square()
        squares = [math.nan] * len(weights) if device.type == "meta" else stacked.tolist()
        for weight, square in zip(weights, squares, strict=True):
            totals[weight] += square
    return totals


class Meter:
    """Its tensors stay where they are, so that the replays of a CUDA graph write them too."""

    def __init__(self, calls: Sequence[Call], adamw: Sequence[Weight]) -> None:
        self._rows: dict[torch.device, list[Weight]] = defaultdict(list)  # a row for each matrix
        spans = []
        for call in calls:
            rows = self._rows[call.kind.device]
            spans.append((call.kind.device, slice(len(rows), len(rows) + len(call.units))))
            rows += [unit.weight for unit in call.units]
        self._tables = {
            device: torch.zeros(len(rows), len(MEASURES), dtype=torch.float64, device=device)
            for device, rows in self._rows.items()
        }
        self.measures = [self._tables[device][span] for device, span in spans]  # of each call

        self._pieces: dict[torch.device, list[tuple[Weight, int]]] = defaultdict(list)
        for weight in filter(lambda weight: weight.pieces, adamw):
            self._pieces[weight.device] += [(weight, i) for i in range(len(weight.pieces))]
        self._grad_norms = {
            device: torch.zeros(len(pieces), dtype=torch.float64, device=device)
            for device, pieces in self._pieces.items()
        }
        self._rates: dict[int, Tensor] = {}  # copies of those that are tensors
        self.options: list[Group] | None = None  # each variant's in the last step

    def record(self, grads: Views, options: Sequence[Group]) -> None:
        """Starts a step's record. Its calls fill in the matrices' rows."""
        for table in self._tables.values():
            table.zero_()
        for device, pieces in self._pieces.items():
            found = [own[index] if (own := grads[weight]) else None for weight, index in pieces]
            present = [grad for grad in found if grad is not None]
            each = iter(norms.each_norm(present))
            table = self._grad_norms[device]
            listed = [table.new_full((), NO_GRADIENT) if g is None else next(each) for g in found]
            torch.stack(listed, out=table)
        self.options = [
            {"lr": self._kept(index, own["lr"]), "betas": tuple(own["betas"]), "eps": own["eps"]}
            for index, own in enumerate(options)
        ]

    def _kept(self, variant: int, lr: float | Tensor) -> float | Tensor:
        if not isinstance(lr, Tensor):
            return lr
        if variant not in self._rates:
            with torch.inference_mode(False):
                self._rates[variant] = torch.empty_like(lr)
        return self._rates[variant].copy_(lr)

    def squares(self, stepped: Mapping[Weight, Stepped]) -> dict[Weight, list[float]]:
        """Returns this rank's terms of the squared norms of each gradient and direction.

        The third number is not zero if this rank has a gradient for a weight of AdamW.
        """
        assert self.options is not None
        terms = {weight: [0.0, 0.0, 0.0] for weight in stepped}
        for device, weights in self._rows.items():
            for weight, (grad, update) in zip(weights, self._tables[device].tolist(), strict=True):
                terms[weight][0] += grad
                terms[weight][1] += update
        for device, pieces in self._pieces.items():
            for (weight, _), norm in zip(pieces, self._grad_norms[device].tolist(), strict=True):
                if norm != NO_GRADIENT:
                    terms[weight][0] += norm * norm
                    terms[weight][2] = 1.0
        directions = {
            weight: [_adamw_norm(moments, self.options[variant], step)]
            for weight, (variant, step, moments) in stepped.items()
            if moments and step
        }
        for weight, square in _read(directions).items():
            terms[weight][1] = square
        return terms


def metrics_of(
    exchange_set: ExchangeSet,
    stepped: Mapping[Weight, Stepped],
    meter: Meter | None,
    next_options: Callable[[int], Group],
) -> dict[Weight, Metrics]:
    """Returns each weight's metrics. Collective.

    If no step is on record, they have NaN for its norms, and the rate of the next one.
    """
    values, options = exchange_set.viewer.values(), meter.options if meter else None
    squares = meter.squares(stepped) if meter and options else {}
    each = iter(norms.each_norm([piece for weight in stepped for piece in values[weight] or ()]))
    sizes = _read({weight: list(islice(each, len(weight.pieces))) for weight in stepped})
    terms = {
        weight: [
            *squares.get(weight, (math.nan, math.nan, 1.0)),
            sizes[weight],
            sum(piece.box.numel for piece in weight.pieces),
        ]
        for weight in stepped
    }
    variants = {own.variant for own in stepped.values()}
    rates = {i: float((options[i] if options else next_options(i))["lr"]) for i in variants}
    metrics = {}
    totals = tallies.real_sums(exchange_set, terms)
    for weight, (variant, _, moments) in stepped.items():
        (grad, update, has_gradient, size, held), lr = totals[weight], rates[variant]
        entries = math.prod(weight.shape)  # a matrix has one owner, but a piece may have replicas
        if moments is not None:
            entries = int(held)
            # The moments do not show which entries were skipped.
            is_whole = grad <= torch.finfo(weight.state_dtype).max
            update = 0.0 if not has_gradient else update if is_whole else math.nan
        metrics[weight] = {
            "update_rms": abs(lr) * math.sqrt(update / max(entries, 1)),
            "grad_rms": math.sqrt(grad / max(entries, 1)),
            "weight_rms": math.sqrt(size / max(held, 1)),
            "lr": lr,
        }
    return metrics
