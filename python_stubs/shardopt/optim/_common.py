"""What our optimizers and `distribute` share."""

import hashlib
import re
import warnings
from collections.abc import Iterable
from typing import Any, TypeAlias

from torch import Tensor, nn

from shardopt.distributed.weights import WRAPPERS, Weight

Group: TypeAlias = dict[str, Any]
Params: TypeAlias = nn.Module | Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[Group]


def seed_for(*parts: object) -> int:
    """Random numbers follow from what is being done to which parameter, never from the rank."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def is_trained(weight: Weight) -> bool:
    return weight.param.requires_grad or weight.param.grad is not None


def options_from(arguments: dict[str, Any]) -> Group:
    """A constructor's `locals()`, less those that are not options of a parameter group."""
    others = ("self", "__class__", "params", "model", "group")
    return {name: value for name, value in arguments.items() if name not in others}


def group_options(group: Group) -> Group:
    return {name: value for name, value in group.items() if name not in ("params", "param_names")}


def sort_by_name(group: Group) -> None:
    """Positions are the keys of a state dict, so they must not depend on how a rank listed them."""

    def natural(pair: tuple[str, Tensor]) -> str:
        return re.sub(r"\d+", lambda digits: digits[0].zfill(12), WRAPPERS.sub("", pair[0]))

    if "param_names" in group:
        pairs = sorted(zip(group["param_names"], group["params"], strict=True), key=natural)
        group["param_names"], group["params"] = [n for n, _ in pairs], [p for _, p in pairs]


def warn_skipped(weight: Weight) -> None:
    warnings.warn(f"skipped a step of {weight.label}: its gradient is not finite", stacklevel=2)
