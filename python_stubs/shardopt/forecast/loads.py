"""Each rank's load under the real planner. Weights are taken to be cut in rows, as FSDP2 does."""

import math
import re
import time
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch.distributed.tensor import Replicate, Shard

from shardopt.distributed import holders, plan, traffic
from shardopt.distributed.formats import planned_formats
from shardopt.distributed.holders import Holders
from shardopt.distributed.plan import Unit
from shardopt.distributed.routes import Network, flag_count
from shardopt.distributed.spread import Spreads
from shardopt.distributed.weights import Weight
from shardopt.forecast.reading import Setup
from shardopt.optim.algorithm import Cost
from shardopt.optim.parameters.cutting import PASSES_PER_ENTRY, cut
from shardopt.optim.schedule import phase_of
from shardopt.sharding_rules.layout import from_placements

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
    node_size: int = 8  # in ranks


@dataclass
class Load:
    """One rank's. FLOPs and traffic are those of an average step."""

    units: int = 0
    flops: float = 0
    state_bytes: float = 0
    buffer_bytes: float = 0
    sent_bytes: float = 0
    received_bytes: float = 0
    sent_between_nodes: float = 0
    received_between_nodes: float = 0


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


def _holders(weight: Weight, mesh: Mesh, is_stack: bool, ranks: tuple[int, ...]) -> Holders:
    """Each group has some of a stack's experts, and cuts those in rows."""
    grid = mesh.replicas, mesh.shards // mesh.expert_groups, mesh.expert_groups
    placements = Replicate(), Shard(1 if is_stack else 0), Shard(0)
    layout = from_placements(placements, len(weight.shape), grid)
    return holders.on_grid(layout, weight.shape, grid, ranks)


def _exchange(
    units: Mapping[Weight, Sequence[Unit]],
    loads: Sequence[Load],
    members: Sequence[int],
    mesh: Mesh,
    stacks: Collection[Weight],
    machine: Machine,
) -> None:
    """Adds to the loads of the ranks `members`, which form the `mesh`."""
    ranks, nodes = tuple(range(mesh.ranks)), [rank // machine.node_size for rank in members]
    held = {w.name: _holders(w, mesh, w in stacks, ranks) for w, own in units.items() if own}
    spreads, listed = Spreads(held, mesh.ranks), [u for own in units.values() for u in own]
    plan.place_owners(listed, spreads, nodes)
    if mesh.ranks > 1 and listed:
        limit = plan.bucket_bytes(machine.device)
        buckets = plan.fill_buckets(listed, mesh.ranks, limit)
        network = Network.of(buckets, spreads, planned_formats(listed), 1, limit)
        counts = traffic.count(buckets, network, nodes, flag_count(len(units), mesh.ranks))
        for rank, own in zip(members, counts, strict=True):
            for name, count in own._asdict().items():
                vars(loads[rank])[name] += count
    for unit in listed:
        unit.owner = members[unit.owner]
        load = loads[unit.owner]
        load.units += 1
        load.flops += unit.flops
        load.state_bytes += unit.state_bytes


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
    exchanges: dict[int | None, dict[Weight, list[Unit]]] = defaultdict(dict)
    stacks: set[Weight] = set()
    entries = moment_bytes = 0.0

    start = time.perf_counter()
    for weight in weights:
        options = setup.options(weight)
        shared = replace(weight, ranks=ranks)
        matrices = cut(shared, setup.algorithm, options)
        costs |= {unit: matrix.cost for unit, matrix in matrices.items()}
        exchanges[listed.get(weight)][shared] = list(matrices)
        if matrices and groups > 1 and options["batch_dims"]:
            _home(weight.name, 0, weight.shape[0], mesh)  # which checks the count
            stacks.add(shared)
        if not matrices:
            entries += math.prod(weight.shape) / mesh.shards
            moment_bytes += 2 * math.prod(weight.shape) * weight.state_dtype.itemsize / mesh.shards
    if groups > 1 and not (stacks or listed):
        raise ValueError(f"the mesh has ep={groups}, but the model has no experts; use dp")
    loads = [Load(flops=PASSES_PER_ENTRY * entries, state_bytes=moment_bytes) for _ in ranks]
    _exchange(exchanges.pop(None, {}), loads, ranks, mesh, stacks, machine)
    within = Mesh(mesh.shards // groups, mesh.replicas)
    for home, units in exchanges.items():
        _exchange(units, loads, ranks[home::groups], within, (), machine)
    seconds = time.perf_counter() - start

    busiest = max(load.flops for load in loads) or 1
    mean = sum(load.flops for load in loads) / mesh.ranks or 1
    floor = max([mean, *(unit.flops for unit in costs)])
    times = (_times(costs, loads, machine, stagger) for stagger in (False, True))
    return Forecast(loads, busiest / mean, busiest / floor, next(times), next(times), seconds)
