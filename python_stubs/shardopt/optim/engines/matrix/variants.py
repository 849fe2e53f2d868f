"""The weights of one group may differ in their options. Each set that a step needs is a variant."""

from collections.abc import Sequence
from typing import NamedTuple

from shardopt.optim.engines.protocol import Placement
from shardopt.optim.options import Group, RoleOptions, names_of
from shardopt.optim.parameters.groups import is_same

# They have done their work once a weight is cut, so they keep no matrices from sharing a call.
SPENT = frozenset([*names_of(RoleOptions), "num_heads"])


class Variant(NamedTuple):
    group: int
    overrides: Group
    is_adamw: bool

    def is_like(self, other: "Variant") -> bool:
        if (self.group, self.is_adamw) != (other.group, other.is_adamw):
            return False
        ours, theirs = self.overrides, other.overrides
        return ours.keys() == theirs.keys() and all(is_same(ours[k], theirs[k]) for k in ours)

    def options(self, groups: Sequence[Group]) -> Group:
        """A rate of its own is scaled as the group's has been. A tensor stays on its device."""
        group = groups[self.group]
        options = group | self.overrides if self.overrides else group
        rate = options.get("adamw_lr") if self.is_adamw else None
        if rate is None:
            rate = self.overrides.get("lr")
        if rate is None:
            return options
        if "unscheduled_lr" not in group:
            raise ValueError(
                "a parameter group has no unscheduled_lr, which a rule's rate needs; set it to the "
                "lr that the group began with"
            )
        return options | {"lr": rate * (group["lr"] / group["unscheduled_lr"])}


def variant_of(placement: Placement, is_adamw: bool) -> Variant:
    overrides = {name: value for name, value in placement.role.items() if name not in SPENT}
    return Variant(placement.group, overrides, is_adamw)
