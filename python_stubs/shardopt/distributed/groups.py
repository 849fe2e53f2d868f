"""Process groups for sets of ranks."""

import hashlib
import weakref
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from shardopt._torch_private import new_members_group

Ranks = tuple[int, ...]
T = TypeVar("T")

# Renamed in later releases.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor

# For each world, so that a new init_process_group starts afresh.
_known: weakref.WeakKeyDictionary[Any, dict[Ranks, ProcessGroup]] = weakref.WeakKeyDictionary()
_products: weakref.WeakKeyDictionary[Any, dict[tuple[Ranks, ...], Ranks]]
_products = weakref.WeakKeyDictionary()


def my_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def ranks_of(group: ProcessGroup) -> Ranks:
    """Also remembers the group, so that no second one is made for the same ranks."""
    ranks = tuple(dist.get_process_group_ranks(group))
    if list(ranks) == sorted(ranks):
        _known.setdefault(dist.group.WORLD, {}).setdefault(ranks, group)
    return tuple(sorted(ranks))


def group_for(ranks: Ranks) -> ProcessGroup:
    """Only `ranks` call this, since the others may have no optimizer, or another stage's."""
    assert dist.group.WORLD is not None
    ranks_of(dist.group.WORLD)
    known = _known[dist.group.WORLD]
    if ranks not in known:
        known[ranks] = new_members_group(ranks)
    return known[ranks]


def gather_from(group: ProcessGroup | None, value: T) -> list[T]:
    values: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


def gather_rows(row: Tensor, group: ProcessGroup | None) -> Tensor:
    """Every rank's vector, as a matrix."""
    rows = row.new_empty(dist.get_world_size(group), len(row))
    _all_gather(rows.view(-1), row, group)
    return rows


def device_for(group: ProcessGroup | None, preferred: torch.device) -> torch.device:
    """For a collective's tensors. Ranks that prefer different devices still meet in one backend."""
    backends = dict(entry.split(":") for entry in dist.get_backend_config(group).split(","))
    for kind, backend in backends.items():
        if backend != backends.get("cpu") and kind != preferred.type:
            is_in_use = getattr(getattr(torch, kind, None), "is_initialized", bool)
            if "cpu" not in backends or is_in_use():
                return preferred if backend == backends.get(preferred.type) else torch.device(kind)
    return preferred if preferred.type in backends else torch.device("cpu")


def gather(ranks: Ranks, value: T) -> list[T]:
    """Every rank's value, on every rank."""
    return gather_from(group_for(ranks), value) if len(ranks) > 1 else [value]


def compare(ranks: Ranks, text: str, flag: bool, device: torch.device) -> tuple[bool, bool]:
    """Whether all the ranks have this text, and whether any has the flag. One small collective."""
    if len(ranks) == 1:
        return True, flag
    digest = int.from_bytes(hashlib.blake2b(text.encode(), digest_size=7).digest(), "little")
    extremes = torch.tensor([digest, -digest, flag], device=device)
    dist.all_reduce(extremes, dist.ReduceOp.MAX, group_for(ranks))
    return extremes[:2].tolist() == [digest, -digest], bool(extremes[2])


def product_of(axes: Iterable[ProcessGroup]) -> Ranks:
    """All the ranks of a grid, given this rank's group along each of its axes. Collective."""
    groups = list(axes)
    key = tuple(map(ranks_of, groups))
    known = _products.setdefault(dist.group.WORLD, {})
    if key not in known:
        ranks = set(key[0])
        for group in groups[1:]:
            ranks = set().union(*gather_from(group, ranks))
        known[key] = tuple(sorted(ranks))
    return known[key]
