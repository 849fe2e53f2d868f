"""Reads the roles of an optimizer's weights from a module, and warns where they went unread."""

import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch.distributed as dist
from torch import nn

from shardopt.distributed.weights import Weight, unwrapped
from shardopt.optim.options import Group, one_of
from shardopt.optim.parameters.fused import FusedWeights
from shardopt.optim.parameters.roles import LAST_LAYER, Role, Roles
from shardopt.optim.parameters.roles.suspects import likely_ends

PARTS = ("split", "num_heads")  # they go together, so one from the user replaces both
NO_ROLES = Role({}, "a matrix by its shape, since no module was given as roles")
NOT_IN_ROLES = Role({}, "a matrix by its shape, since the module given as roles does not have it")
MOST_NAMED = 3  # weights in one warning


@dataclass
class Source:
    """What the constructor was told of the model."""

    roles: nn.Module | None
    model: nn.Module | None  # which may give a warning, but never an option
    split_fused: bool
    per_head: bool

    def __post_init__(self) -> None:
        if not isinstance(self.roles, nn.Module | None):
            raise TypeError(f"roles must be a torch.nn.Module, not {type(self.roles).__name__}")
        for name, value in (("split_fused", self.split_fused), ("per_head", self.per_head)):
            one_of(False, True).check(name, value)
            if value and self.roles is None:
                raise ValueError(f"{name}=True reads the model; pass roles=, the module")


class Reading:
    """Of the module as it is now. It may have grown by the time that a group is added."""

    def __init__(self, source: Source, root: nn.Module) -> None:
        self.source, self.roles = source, Roles(root)
        self.fused = FusedWeights(root, source.split_fused, source.per_head, source.model)
        self.modules = set(root.modules())
        self.named = {unwrapped(f"{path}."): module for path, module in root.named_modules()}

    def home_of(self, weight: Weight) -> tuple[nn.Module, str] | None:
        """By name, if the module is a copy of the one that is trained."""
        path, _, attribute = weight.label.rpartition(".")
        if weight.module is not None and weight.module in self.modules:
            return weight.module, attribute
        module = self.named.get(f"{path}.")
        return (module, attribute) if module is not None and hasattr(module, attribute) else None

    def role_of(self, weight: Weight, given: Group) -> Role:
        """`given` is what the group and the rules have set."""
        if not (home := self.home_of(weight)):
            return NOT_IN_ROLES
        role = self.roles.of(*home, weight.shape)
        if (role.options | given).get("algorithm") == "adamw" or given.keys() & PARTS:
            return role
        parts, reason = self.fused.of(*home, weight.shape)
        return Role(role.options | parts, "; ".join(filter(None, (role.reason, reason))))


class Alarm:
    """An embedding or a head that becomes a matrix trains worse, and nothing else would show it."""

    def __init__(self, source: Source) -> None:
        self.source, self.has_warned = source, False

    def check(self, roles: Mapping[Weight, Role], weights: Collection[Weight], name: str) -> None:
        """`roles` has those of `weights` for which the user chose no algorithm."""
        for weight, role in roles.items():
            is_stage = dist.is_initialized() and len(weight.ranks) < dist.get_world_size()
            if is_stage and role.reason == LAST_LAYER:
                warnings.warn(
                    f"{weight.label} is taken for an ordinary matrix. If it is the output head of "
                    "a pipeline's last stage, put it in a group with algorithm='adamw'.",
                    stacklevel=2,
                )
        unread = [weight for weight, role in roles.items() if role in (NO_ROLES, NOT_IN_ROLES)]
        if self.has_warned or not (found := self._ends_among(unread, weights)):
            return
        self.has_warned = True
        named = [f"{w.label} ({'x'.join(map(str, w.shape))})" for w in found[:MOST_NAMED]]
        rest = f" and {len(found) - MOST_NAMED} more" if len(found) > MOST_NAMED else ""
        warnings.warn(
            f"{name} will take what looks like an embedding or a head for a matrix: "
            f"{', '.join(named)}{rest}. Pass roles=, the module, to send those to AdamW. To keep "
            f"it so, give their group algorithm={name!r}.",
            stacklevel=2,
        )

    def _ends_among(self, unread: list[Weight], weights: Collection[Weight]) -> list[Weight]:
        unread = [weight for weight in unread if len(weight.shape) == 2]
        if not unread:
            return []
        ends = set(likely_ends(weights))
        if self.source.model is not None:
            roles = Roles(self.source.model)
            for weight in unread:
                if weight.module is None:
                    continue
                role = roles.of(weight.module, weight.label.rpartition(".")[2], weight.shape)
                if role.is_at_an_end:
                    ends.add(weight)
                elif not role.options and role.reason != LAST_LAYER:
                    ends.discard(weight)
        return [weight for weight in unread if weight in ends]
