"""Group options by name pattern."""

import difflib
import fnmatch
import warnings
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple, TypeAlias

import torch.distributed as dist

from shardopt.distributed.weights import UNNAMED, Weight, unwrapped
from shardopt.optim.options import Group, Options
from shardopt.optim.parameters.groups import frozen

Rules: TypeAlias = Mapping[str, Options]


def _names_of(weight: Weight) -> set[str]:
    """The user's and the model's."""
    return {name for name in (weight.name, weight.label) if not name.startswith(UNNAMED)}


class NameRule(NamedTuple):
    pattern: str
    options: Group
    is_optional: bool  # it may match nothing

    def matches_any(self, names: Iterable[str]) -> bool:
        return any(fnmatch.fnmatchcase(name, unwrapped(self.pattern)) for name in names)

    def matches(self, weight: Weight) -> bool:
        return self.matches_any(_names_of(weight))


def parse(rules: Rules | None) -> list[NameRule]:
    given = {} if rules is None else rules
    if not isinstance(given, Mapping) or not all(
        isinstance(pattern, str) and isinstance(own, Mapping) for pattern, own in given.items()
    ):
        raise TypeError(
            f"rules is {rules!r} but must map name patterns to options, as in "
            "{'*.router.*': {'algorithm': 'adamw'}}"
        )
    parsed = []
    for pattern, own in given.items():
        options = {name: frozen(value) for name, value in own.items() if name != "optional"}
        parsed.append(NameRule(pattern, options, bool(own.get("optional"))))
    return parsed


def _is_stage(weights: Collection[Weight]) -> bool:
    """Whole weights show nothing, since they may be replicas, or about to be sharded."""
    ranks = set().union(*(weight.ranks for weight in weights))
    return len(ranks) > 1 and len(ranks) < dist.get_world_size()


def check_matches(
    rules: Collection[NameRule], weights: Collection[Weight], others: Collection[str]
) -> None:
    """`others` name the rest of the model. Without them, no stage knows another's weights."""
    if rules and weights and not any(map(_names_of, weights)):
        raise ValueError(
            "rules match names, and these parameters have none; pass named_parameters(), or "
            "roles=, the module"
        )
    for rule in rules:
        if rule.is_optional or any(map(rule.matches, weights)) or rule.matches_any(others):
            continue
        names = [weight.label for weight in weights]
        nearest = difflib.get_close_matches(rule.pattern, names, 1, 0)
        message = (
            f"the rule {rule.pattern!r} matches none of this optimizer's parameters. A pattern "
            f"must match a whole name, such as {nearest[0] if nearest else 'a.0.weight'!r}. If it "
            "is for another pipeline stage or a later group, add 'optional': True to its options."
        )
        if not _is_stage(weights):
            raise ValueError(message)
        warnings.warn(message, stacklevel=2)
