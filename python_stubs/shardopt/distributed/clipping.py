"""Gradient clipping by the norm of the whole model."""

import math
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from shardopt._torch_private import local_of
from shardopt.distributed import groups
from shardopt.distributed.weights import Reader, Weight, unpack


def _local_total(weights: Sequence[Weight], norm_type: float, stage_size: int) -> Tensor:
    """This rank's share of Σ|g|ᵖ, or its largest |g|. Replicas split their piece's share."""
    device = weights[0].wire if weights else torch.device("cpu")
    terms = [torch.zeros((), dtype=torch.float64, device=device)]
    for weight in weights:
        for view in weight.gradients() or ():
            norm = torch.linalg.vector_norm(view, norm_type, dtype=torch.float64).to(device)
            share = weight.shards / stage_size
            terms.append(norm if math.isinf(norm_type) else norm**norm_type * share)
    return _combine(torch.stack(terms), norm_type)


def _combine(terms: Tensor, norm_type: float) -> Tensor:
    return terms.max() if math.isinf(norm_type) else terms.sum()


def _total(weights: Sequence[Weight], norm_type: float, group: ProcessGroup | None) -> Tensor:
    # A stage is the ranks that hold one part of the model between them. A weight on fewer ranks
    # than that, as a norm's is under FSDP with tensor parallelism, is replicated on the others.
    stage = {groups.my_rank()}.union(*(weight.ranks for weight in weights))
    local = _local_total(weights, norm_type, len(stage))
    if not dist.is_initialized() or dist.get_world_size(group) == 1:
        return local
    contents = zlib.crc32(repr(sorted((w.name, w.shape) for w in weights)).encode())
    rows = [local.new_empty(3) for _ in range(dist.get_world_size(group))]
    dist.all_gather(rows, torch.cat([local.new_tensor([min(stage), contents]), local[None]]), group)
    stages = defaultdict(list)
    for first_rank, their_contents, term in torch.stack(rows).tolist():
        stages[first_rank, their_contents].append(term)
    # Stages with the same parameters and the very same norm are replicas, as under DDP.
    totals = {
        (their_contents, _combine(local.new_tensor(terms), norm_type).item())
        for (_, their_contents), terms in stages.items()
    }
    return _combine(local.new_tensor([total for _, total in sorted(totals)]), norm_type)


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
    total = _total(weights, norm_type, group)
    norm = total if math.isinf(norm_type) else total ** (1 / norm_type)
    if not any(weight.state_dtype == torch.float64 for weight in weights):
        norm = norm.float()
    scale = (max_norm / (norm + 1e-6)).clamp(max=1)
    for param in dict.fromkeys(weight.param for weight in weights):
        if param.grad is not None:
            local_of(param.grad).mul_(scale.to(param.device))
    return norm
