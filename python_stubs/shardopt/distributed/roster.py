"""An optimizer's weights and units, agreed among the ranks and sorted into exchanges."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

from shardopt.distributed import groups, plan
from shardopt.distributed.boxes import Box
from shardopt.distributed.exchange import Exchange, Inputs, Job, Note
from shardopt.distributed.plan import Unit
from shardopt.distributed.routes import Holders
from shardopt.distributed.weights import Weight

MAX_NAMED = 8
T = TypeVar("T")


class Claim(NamedTuple):
    """What one rank says about one weight."""

    description: str  # must be the same on every rank
    boxes: list[Box]


def _describe(weight: Weight, units: Sequence[Unit]) -> str:
    plan_hash = hash(tuple((unit.box, unit.flops, unit.state_bytes) for unit in units))
    return f"{weight.shape} {weight.param.dtype} in {len(units)} units ({plan_hash % 2**32:08x})"


def _check_agreement(ranks: groups.Ranks, claims: Sequence[Mapping[str, Claim]]) -> None:
    problems = []
    for name in sorted(set().union(*claims)):
        views = [own[name].description if name in own else "nothing" for own in claims]
        usual = max(views, key=views.count)
        if odd := [index for index, view in enumerate(views) if view != usual]:
            problems.append(
                f"for {name}, rank {ranks[odd[0]]} has {views[odd[0]]} but rank "
                f"{ranks[views.index(usual)]} has {usual}"
            )
    if problems:
        more = [f"and {len(problems) - MAX_NAMED} more"] if len(problems) > MAX_NAMED else []
        raise ValueError(
            f"the ranks disagree on the parameters: {'; '.join(problems[:MAX_NAMED] + more)}. Give "
            "every rank the same trainable parameters and options, and name them if their order "
            "differs."
        )


class Roster:
    def __init__(self, channels: int) -> None:
        self.channels = channels
        self.units: dict[Weight, Sequence[Unit]] = {}
        self.holders: dict[str, Holders] = {}
        self.exchanges: dict[tuple[groups.Ranks, str], Exchange] = {}

    def add(self, fresh: Mapping[Weight, Sequence[Unit]], listed: Iterable[Weight]) -> None:
        """Collective. The ranks of `listed` compare notes too. Units keep the owners they have."""
        # Sorted, so that ranks in several groups meet in the same order.
        for key in sorted({_key(weight) for weight in (*fresh, *listed)}):
            own = {
                weight.name: Claim(_describe(weight, units), [p.box for p in weight.pieces])
                for weight, units in fresh.items()
                if _key(weight) == key
            }
            claims = groups.gather(key[0], own)
            _check_agreement(key[0], claims)
            for name in own:
                holders = defaultdict(list)
                for rank, theirs in enumerate(claims):
                    for box in theirs[name].boxes:
                        holders[box].append(rank)
                self.holders[name] = holders
        self.units |= fresh
        for key in sorted({_key(weight) for weight in fresh}):
            weights = sorted((w for w in self.units if _key(w) == key), key=lambda w: w.name)
            units = [unit for weight in weights for unit in self.units[weight]]
            plan.assign_owners(units, len(key[0]))
            self.exchanges[key] = Exchange(weights, units, self.holders, self.channels)

    def gather(self, own: Mapping[Weight, T]) -> dict[Weight, list[T]]:
        """For each weight, what each of its ranks has to say about it. Collective."""
        gathered: dict[Weight, list[T]] = {}
        for (ranks, _), exchange in sorted(self.exchanges.items()):
            replies = groups.gather(ranks, [own[weight] for weight in exchange.weights])
            gathered |= dict(
                zip(exchange.weights, map(list, zip(*replies, strict=True)), strict=True)
            )
        return gathered

    @contextmanager
    def all_or_none(self) -> Iterator[None]:
        """If the block fails on any rank, it fails on all. It must not communicate."""
        error, message = None, None
        try:
            yield
        except Exception as caught:
            error, message = caught, f"on rank {groups.my_rank()}: {caught}"
        # Twice, so that news from a small group passes through a large one to every rank.
        for ranks, _ in sorted(self.exchanges) * 2:
            message = next(filter(None, groups.gather(ranks, message)), None)
        if message:
            raise error or ValueError(message)

    def owned(self, weight: Weight) -> list[Unit]:
        me = weight.ranks.index(groups.my_rank())
        return [unit for unit in self.units[weight] if unit.owner == me]

    def run(self, inputs: Mapping[Weight, Inputs], job: Job) -> Note:
        note, agree = Note.NONE, any(self.units.values())
        for _, exchange in sorted(self.exchanges.items()):
            note |= exchange.run(inputs, job, agree)
        return note


def _key(weight: Weight) -> tuple[groups.Ranks, str]:
    """A lone rank may have several GPUs. Among ranks, each has another index."""
    device = weight.param.device
    return weight.ranks, str(device) if len(weight.ranks) == 1 else device.type
