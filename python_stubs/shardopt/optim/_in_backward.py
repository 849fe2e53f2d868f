"""Refuses a step inside the backward pass where it would be wrong, or would hang."""

import functools
from collections.abc import Collection

import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardopt._torch_private import (
    backward_pass_id,
    called_by_ddp_after_reducing,
    is_fsdp1_parameter,
    is_fsdp2_parameter,
    parameters_under_ddp,
)
from shardopt.distributed.weights import Weight
from shardopt.optim._binding import key_of


def _refuse_fsdp1(weights: Collection[Weight], params: Collection[Tensor]) -> None:
    for param in filter(is_fsdp1_parameter, params):
        raise RuntimeError(
            f"{_label(param, weights)} cannot be stepped inside the backward pass: FSDP1 calls an "
            "optimizer there only on the ranks that hold a part of its parameter, and a step needs "
            "them all. Step after backward(), or use fully_shard."
        )


def check_applied_in_backward(weights: Collection[Weight], params: Collection[Tensor]) -> None:
    """For an optimizer that `_apply_optimizer_in_backward` is building."""
    _refuse_fsdp1(weights, params)
    for param in filter(is_fsdp2_parameter, params):
        raise RuntimeError(
            f"{_label(param, weights)} would never be stepped: FSDP2 does not run the hooks of "
            "_apply_optimizer_in_backward. Use register_post_accumulate_grad_hook."
        )


def check_step_in_backward(weights: Collection[Weight], params: Collection[Tensor]) -> None:
    _refuse_fsdp1(weights, params)
    plain = [param for param in params if not isinstance(param, DTensor)]
    if not plain or not dist.is_initialized() or called_by_ddp_after_reducing():
        return
    for param in plain:
        if id(param) in _ids_under_ddp(backward_pass_id()):
            raise RuntimeError(
                f"{_label(param, weights)} cannot be stepped from this hook: DDP has not averaged "
                "its gradient yet. Step after backward(), or call torch.distributed.optim."
                "_apply_optimizer_in_backward before wrapping the model in DDP."
            )


@functools.lru_cache(maxsize=1)
def _ids_under_ddp(_backward_pass: int) -> set[int]:
    """The search is slow, and every parameter's optimizer asks during the same pass."""
    return set(map(id, parameters_under_ddp()))


def _label(param: Tensor, weights: Collection[Weight]) -> str:
    own = [weight for weight in weights if key_of(weight.param) == key_of(param)] or weights
    return next((weight.label for weight in own), "a parameter")
