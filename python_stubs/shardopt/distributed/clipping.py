"""Gradient clipping by the norm of the whole model."""

import math
import zlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from shardopt._torch_private import local_of
from shardopt.distributed import groups
from shardopt.distributed.weights import Reader, Weight, unpack


class Report(NamedTuple):
    """What one rank knows."""

    partners: frozenset[int]  # that share a weight with it, itself included
    contents: int  # a digest of its weights' names and shapes
    term: float  # its largest |g|, or Σ|g|ᵖ with each piece counted once for each shard


def _report(weights: Sequence[Weight], norm_type: float) -> Report:
    terms = [torch.zeros((), dtype=torch.float64, device=weights[0].wire if weights else "cpu")]
    for weight in weights:
        for view in weight.gradients() or ():
            norm = torch.linalg.vector_norm(view, norm_type, dtype=torch.float64).to(
                terms[0].device
            )
            terms.append(norm if math.isinf(norm_type) else norm**norm_type * weight.shards)
    return Report(
        frozenset({groups.my_rank()}.union(*(weight.ranks for weight in weights))),
        zlib.crc32(repr(sorted((weight.name, weight.shape) for weight in weights)).encode()),
        _combine(torch.stack(terms), norm_type),
    )


def _combine(terms: Tensor | Sequence[float], norm_type: float) -> float:
    terms = torch.as_tensor(terms, dtype=torch.float64)
    return float(terms.max() if math.isinf(norm_type) else terms.sum())


def _total(reports: Sequence[Report], norm_type: float) -> float:
    # A stage is the ranks that are linked through the weights they share. A weight on fewer ranks
    # than that, as a norm's is under FSDP with tensor parallelism, is replicated on the others.
    stages: list[frozenset[int]] = []
    for partners in dict.fromkeys(report.partners for report in reports):
        linked = partners.union(*(stage for stage in stages if stage & partners))
        stages = [*(stage for stage in stages if not stage & partners), linked]
    totals = {}
    for stage in stages:
        members = [report for report in reports if report.partners <= stage]
        total = _combine([member.term for member in members], norm_type)
        # Lone ranks with the same parameters and the very same norm are replicas, as under DDP.
        key = stage if len(stage) > 1 else (members[0].contents, total)
        totals[key] = total if math.isinf(norm_type) else total / len(members)
    return _combine(list(totals.values()), norm_type)


@torch.no_grad()
def clip_grad_norm_(
    params: Tensor | nn.Module | Iterable[Tensor] | Iterable[tuple[str, Tensor]],
    max_norm: float,
    norm_type: float = 2.0,
    *,
    model: nn.Module | None = None,
    group: ProcessGroup | None = None,
) -> Tensor:
    """Scales the gradients so that their norm, over all meshes and stages, is at most `max_norm`.

    Every rank of `group` (by default, every rank) must call this, with its own parameters. `model`
    is the FSDP1 root. Returns the norm before clipping, as a plain tensor.
    """
    listed, model = unpack(params, model)
    given = [listed] if isinstance(listed, Tensor) else list(listed)
    pairs = [item if isinstance(item, tuple) else ("", item) for item in given]
    weights = Reader(model, None).read([p for _, p in pairs], [name for name, _ in pairs])
    norm_type = float(norm_type)
    own = _report(weights, norm_type)
    reports = groups.gather_from(group, own) if dist.is_initialized() else [own]
    device = weights[0].param.device if weights else "cpu"
    total = torch.tensor(_total(reports, norm_type), dtype=torch.float64, device=device)
    norm = total if math.isinf(norm_type) else total ** (1 / norm_type)
    if not any(weight.state_dtype == torch.float64 for weight in weights):
        norm = norm.float()
    scale = (max_norm / (norm + 1e-6)).clamp(max=1)
    for param in dict.fromkeys(weight.param for weight in weights):
        if param.grad is not None:
            local_of(param.grad).mul_(scale.to(param.device))
    return norm
