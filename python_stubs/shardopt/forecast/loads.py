"""Each rank's load under the real planner. Every weight is taken to be sharded evenly."""

import math
import re
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from shardopt.distributed import plan
from shardopt.distributed.plan import Unit
from shardopt.distributed.routes import BUCKETS_IN_FLIGHT
from shardopt.distributed.weights import Weight
from shardopt.forecast.reading import Setup
from shardopt.optim.algorithm import Cost
from shardopt.optim.parameters.cutting import PASSES_PER_ENTRY, cut
from shardopt.optim.schedule import phase_of

LISTED_EXPERT = re.compile(r"(.*experts)\.(?:expert_)?(\d+)\.")


class Mesh(NamedTuple):
    shards: int
    replicas: int = 1
    # The shards take turns among this many groups, each of which has some of the experts.
    expert_groups: int = 1

    @property
    def ranks(self) -> int:
        return self.shards * self.replicas


class Machine(NamedTuple):
    device: torch.device
    flops_per_second: float
    bytes_per_second: float


@dataclass
class Load:
    """One rank's. FLOPs and traffic are those of an average step."""

    units: int = 0
    flops: float = 0
    state_bytes: float = 0
    buffer_bytes: float = 0
    sent_bytes: float = 0
    received_bytes: float = 0


class Times(NamedTuple):
    mean: float
    slowest: float


class Forecast(NamedTuple):
    loads: list[Load]
    imbalance: float  # the busiest rank's FLOPs over the mean
    excess: float  # the same over the mean or the largest unit, whichever is more
    together: Times  # seconds, with all refreshes in one step
    staggered: Times
    planning_seconds: float


def _add_traffic(
    loads: Sequence[Load], buckets: Sequence[Sequence[Unit]], mesh: Mesh, homes: Mapping[Unit, int]
) -> None:
    """`homes` has the group that holds each expert. Every shard holds a part of the other units."""
    tables: list[dict[int | None, list[float]]]
    tables = [defaultdict(lambda: [0.0] * len(buckets)) for _ in range(3)]
    owned, kept, held = tables  # by owner, what it need not send of that, and by home
    by_replica: dict[tuple[int, int | None], float] = defaultdict(float)
    for index, bucket in enumerate(buckets):
        for unit in bucket:
            home = homes.get(unit)
            part = unit.nbytes / mesh.shards * (1 if home is None else mesh.expert_groups)
            owned[unit.owner][index] += unit.nbytes
            kept[unit.owner][index] += part * (home in (None, unit.owner % mesh.expert_groups))
            held[home][index] += part
            by_replica[unit.owner // mesh.shards, home] += part
    for rank, load in enumerate(loads):
        # As an owner it sends a result to every replica. As a shard it gets its part of the rest.
        own, local, home = owned[rank], kept[rank], rank % mesh.expert_groups
        returned = [size * mesh.replicas - part for size, part in zip(own, local, strict=True)]
        parts = [a + b - c for a, b, c in zip(held[None], held[home], local, strict=True)]
        gradients = sum(by_replica[rank // mesh.shards, key] for key in (None, home)) - sum(local)
        load.sent_bytes += gradients + sum(returned)
        load.received_bytes += sum(own) - sum(local) + sum(parts)
        slots = range(min(BUCKETS_IN_FLIGHT, len(buckets)))
        sides = (max(side[slot::BUCKETS_IN_FLIGHT]) for side in (returned, parts) for slot in slots)
        load.buffer_bytes += max(own) + sum(sides)


def _home(name: str, expert: int, experts: int, mesh: Mesh) -> int:
    if experts % mesh.expert_groups:
        raise ValueError(
            f"{name} has {experts} experts, which ep={mesh.expert_groups} does not divide"
        )
    return expert * mesh.expert_groups // experts


def _listed_homes(weights: Sequence[Weight], mesh: Mesh) -> dict[Weight, int]:
    """For experts that are modules of their own. Only their group's ranks know of them."""
    found = {w: (m[1], int(m[2])) for w in weights if (m := LISTED_EXPERT.match(w.name))}
    counts = {name: 1 + index for name, index in sorted(found.values())}
    return {w: _home(name, index, counts[name], mesh) for w, (name, index) in found.items()}


def _exchange(
    units: list[Unit],
    loads: Sequence[Load],
    mesh: Mesh,
    homes: Mapping[Unit, int],
    machine: Machine,
) -> None:
    plan.assign_owners(units, mesh.ranks)
    for unit in units:
        load = loads[unit.owner]
        load.units += 1
        load.flops += unit.flops
        load.state_bytes += unit.state_bytes
    if mesh.ranks > 1:
        buckets = plan.fill_buckets(units, mesh.ranks, plan.bucket_bytes(machine.device))
        _add_traffic(loads, buckets, mesh, homes)


def _times(
    costs: Mapping[Unit, Cost], loads: Sequence[Load], machine: Machine, stagger: bool
) -> Times:
    """A step takes as long as its slowest rank. Nothing is assumed to overlap."""
    period = max((math.ceil(cost.interval) for cost in costs.values()), default=1)
    steady = [
        load.flops / machine.flops_per_second
        + max(load.sent_bytes, load.received_bytes) / machine.bytes_per_second
        for load in loads
    ]
    phases = {weight: phase_of(weight.name) for weight in {unit.weight for unit in costs}}
    refreshes: dict[int, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    for unit, cost in costs.items():
        seconds = cost.refresh / machine.flops_per_second
        steady[unit.owner] -= seconds / cost.interval
        refreshes[phases[unit.weight] % period if stagger else 0][unit.owner] += seconds
    quiet = max(steady)
    busy = [max(quiet, *(steady[r] + s for r, s in own.items())) for own in refreshes.values()]
    return Times((sum(busy) + quiet * (period - len(busy))) / period, max([quiet, *busy]))


def forecast(setup: Setup, mesh: Mesh, machine: Machine) -> Forecast:
    weights = sorted((w for w in setup.placements if w.param.requires_grad), key=lambda w: w.name)
    ranks, groups = tuple(range(mesh.ranks)), mesh.expert_groups
    listed = _listed_homes(weights, mesh) if groups > 1 else {}
    costs: dict[Unit, Cost] = {}
    exchanges: dict[int | None, list[Unit]] = defaultdict(list)
    homes: dict[Unit, int] = {}
    entries = moment_bytes = 0.0

    start = time.perf_counter()
    for weight in weights:
        options = setup.options(weight)
        matrices = cut(replace(weight, ranks=ranks), setup.algorithm, options)
        costs |= {unit: matrix.cost for unit, matrix in matrices.items()}
        exchanges[listed.get(weight)] += matrices
        for unit in matrices if groups > 1 and options["batch_dims"] else ():
            homes[unit] = _home(weight.name, unit.box.start[0], weight.shape[0], mesh)
        if not matrices:
            entries += math.prod(weight.shape) / mesh.shards
            moment_bytes += 2 * math.prod(weight.shape) * weight.state_dtype.itemsize / mesh.shards
    if groups > 1 and not (homes or listed):
        raise ValueError(f"the mesh has ep={groups}, but the model has no experts; use dp")
    loads = [Load(flops=PASSES_PER_ENTRY * entries, state_bytes=moment_bytes) for _ in ranks]
    _exchange(exchanges.pop(None, []), loads, mesh, homes, machine)
    for home, units in exchanges.items():
        _exchange(
            units, loads[home::groups], Mesh(mesh.shards // groups, mesh.replicas), {}, machine
        )
        for unit in units:
            unit.owner = unit.owner * groups + (home or 0)
    seconds = time.perf_counter() - start

    busiest = max(load.flops for load in loads) or 1
    mean = sum(load.flops for load in loads) / mesh.ranks or 1
    floor = max([mean, *(unit.flops for unit in costs)])
    times = (_times(costs, loads, machine, stagger) for stagger in (False, True))
    return Forecast(loads, busiest / mean, busiest / floor, next(times), next(times), seconds)
