"""Builds a named optimizer for the parameters that one of TorchTitan's patterns matched."""

import importlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from shardopt import optim
from shardopt.integrations import patch
from shardopt.optim._common import Group
from shardopt.optim._roles import CONVOLUTIONS, EMBEDDINGS

HEAVYBALL = "heavyball."
GROUP_OPTIONS = ("algorithm", "batch_dims", "split")
# They choose among the kernels of torch's optimizers, and change no result.
IMPLEMENTATION_OPTIONS = ("fused", "foreach")


def is_known(name: str) -> bool:
    return name in optim.__all__ or name.startswith(HEAVYBALL)


def unknown(name: str) -> ValueError:
    return ValueError(
        f"optimizer_name is {name!r} but must be one of {', '.join(optim.__all__)}, or a "
        f"HeavyBall class, as in '{HEAVYBALL}SOAP'"
    )


def _roles(parts: Sequence[nn.Module]) -> dict[Tensor, tuple[str, Any]]:
    """The option of each weight that is not one ordinary matrix.

    A pattern cannot say this, since TorchTitan refuses one that a pipeline stage does not match.
    """
    roles: dict[Tensor, tuple[str, Any]] = {}
    for path, module in (pair for part in parts for pair in part.named_modules()):
        for name, param in module.named_parameters(recurse=False):
            is_stacked_bias = "bias" in name and param.ndim > 1
            if isinstance(module, EMBEDDINGS) or "lm_head" in path.split(".") or is_stacked_bias:
                roles[param] = "algorithm", "adamw"
            elif param.ndim > 2 and not isinstance(module, CONVOLUTIONS):
                roles[param] = "batch_dims", param.ndim - 2
    return roles


def _ours(
    name: str, options: Group, named: list[tuple[str, Tensor]], parts: Sequence[nn.Module]
) -> Optimizer:
    roles, members = _roles(parts), defaultdict(list)
    for pair in named:
        members[roles.get(pair[1])].append(pair)
    given = {key: value for key, value in options.items() if key in GROUP_OPTIONS}
    groups = [
        dict([role] if role else []) | given | {"params": pairs} for role, pairs in members.items()
    ]
    rest = {k: v for k, v in options.items() if k not in GROUP_OPTIONS + IMPLEMENTATION_OPTIONS}
    optimizer: Optimizer = getattr(optim, name)(groups, **rest)
    return optimizer


def _keep_gradients(optimizer: Optimizer) -> None:
    """HeavyBall drops the gradients that it has used, but a replayed CUDA graph sets none anew."""
    held: dict[Tensor, Tensor | None] = {}

    def hold(*_: object) -> None:
        held.update((p, p.grad) for group in optimizer.param_groups for p in group["params"])

    def put_back(*_: object) -> None:
        while held:
            param, grad = held.popitem()
            param.grad = grad

    optimizer.register_step_pre_hook(hold)
    optimizer.register_step_post_hook(put_back)


def _heavyballs(name: str, options: Group, named: list[tuple[str, Tensor]]) -> Optimizer:
    heavyball = importlib.import_module("heavyball")
    cls = getattr(heavyball, name.removeprefix(HEAVYBALL), None)
    if not (isinstance(cls, type) and issubclass(cls, Optimizer)):
        raise unknown(name)
    patch(heavyball)
    # Into the constructor, since HeavyBall reads some options there and never from a group.
    optimizer = cls(named, **{key: value for key, value in options.items() if key != "fused"})
    _keep_gradients(optimizer)
    return optimizer


def build(name: str, options: Group, matched: Group, parts: Sequence[nn.Module]) -> Optimizer:
    named = list(zip(matched["param_names"], matched["params"], strict=True))
    if name.startswith(HEAVYBALL):
        return _heavyballs(name, options, named)
    return _ours(name, options, named, parts)
