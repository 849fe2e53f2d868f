"""Decides each weight's options: its group's own, then the rules', its role's and the defaults."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from shardopt._torch_private import FLAT_PARAMETER_NAME
from shardopt.distributed.weights import Weight, unwrapped
from shardopt.optim.algorithm import Algorithm
from shardopt.optim.engines.matrix.groups import check_options, option_names
from shardopt.optim.engines.protocol import Placement
from shardopt.optim.options import NON_NEGATIVE, Group, instead_of
from shardopt.optim.parameters import rules
from shardopt.optim.parameters.groups import group_options, is_same
from shardopt.optim.parameters.reading import NO_ROLES, PARTS, Alarm, Reading, Source
from shardopt.optim.parameters.roles import Role
from shardopt.optim.parameters.tracking import is_trained

RATES = {"lr", "adamw_lr"}
SHAPING = ("algorithm", "batch_dims", *PARTS)


class Arrival(NamedTuple):
    """A group as it was given. Holding the group itself would keep old parameters alive."""

    id: int
    keys: set[str]  # that the user set
    was_filled: bool  # with an optimizer's defaults


def _listed(options: Group) -> str:
    shown = {k: v for k, v in options.items() if k != "algorithm" or "use_muon" not in options}
    return ", ".join(f"{name}={_shown(value)}" for name, value in shown.items())


def _shown(value: Any) -> str:
    """A function's address differs between ranks."""
    return "a function" if callable(value) else repr(value)


def _with_parts(keys: Collection[str]) -> set[str]:
    return {*keys, *(PARTS if any(key in keys for key in PARTS) else ())}


def _reason(weight: Weight, role: Role, ruled: list[str], own: Group, given: Group) -> str:
    reasons = list(ruled)
    if chosen := {key: own[key] for key in ("use_muon", *SHAPING) if key in own}:
        reasons.append(f"its group sets {_listed(chosen)}")
    if len(weight.shape) < 2:
        reasons.insert(0, "a vector" if weight.shape else "a scalar")
    elif "algorithm" not in given:
        reasons.insert(0, role.reason)
    elif given["algorithm"] != "adamw" and role.options.keys() - {"algorithm"}:
        reasons.append(role.reason)
    return "; ".join(reasons)


class Placer:
    def __init__(
        self, algorithm: Algorithm, defaults: Group, given: rules.Rules | None, source: Source
    ) -> None:
        self.algorithm, self.defaults, self.source = algorithm, defaults, source
        self.rules = rules.parse(given)
        self._alarm = Alarm(source)
        self._arrivals: dict[int, Arrival] = {}  # by the index that each group got
        for rule in self.rules:
            self._check(rule)

    def _spell_out(self, options: Group) -> None:
        if "use_muon" in options:
            options.setdefault("algorithm", self.algorithm.name if options["use_muon"] else "adamw")

    def _check(self, rule: rules.NameRule) -> None:
        self._spell_out(rule.options)
        known = option_names(self.algorithm) - {"unscheduled_lr"}
        try:
            for key in rule.options.keys() - known - self.algorithm.settings.keys():
                raise ValueError(
                    f"{self.algorithm.name} has no option {key!r}; {instead_of(str(key), known)}"
                )
            options = self.defaults | rule.options | {"unscheduled_lr": 1.0}
            check_options(self.algorithm, options, None)
        except ValueError as error:
            raise ValueError(f"in the rule {rule.pattern!r}, {error}") from None

    def _is_filled(self, group: Group) -> bool:
        return self.defaults.keys() - {"adamw_lr"} <= group.keys()

    def _own_keys(self, group: Group) -> set[str]:
        """If an optimizer has filled it with defaults before, those are not the user's."""
        options, defaults = group_options(group), dict(self.defaults)
        if not self._is_filled(group):
            return set(options)
        self.algorithm.complete_options(defaults)
        same = {key for key in defaults if key in options and is_same(options[key], defaults[key])}
        return options.keys() - (same - {"algorithm"} if "use_muon" in options else same)

    def admit(self, index: int, group: Group) -> None:
        """Comes before torch fills the group with the defaults."""
        self._spell_out(group)
        own = self._own_keys(group)
        self._arrivals = {i: each for i, each in self._arrivals.items() if each.id != id(group)}
        self._arrivals[index] = Arrival(id(group), own, self._is_filled(group))
        if "lr" in own and group.get("algorithm") == "adamw" and "adamw_lr" in self.defaults:
            group.setdefault("adamw_lr", None)
        options = self.defaults | group
        ruled = {key for rule in self.rules for key in RATES - own if key in rule.options}
        if "unscheduled_lr" in group or (options.get("adamw_lr") is None and not ruled):
            return
        NON_NEGATIVE.check("lr", options["lr"])
        if not float(options["lr"]):
            raise ValueError(
                "lr is 0, but adamw_lr and the rules' rates are scaled as lr is from here on. Give "
                "the peak rate, and let the schedule start from 0."
            )
        group["unscheduled_lr"] = float(options["lr"])

    def _arrival_of(self, group: Group) -> Arrival | None:
        """A framework may drop a group, and so shift the others."""
        return next((each for each in self._arrivals.values() if each.id == id(group)), None)

    def check_reach(self, weights: Collection[Weight]) -> None:
        """Refuses rules and roles that have nothing to say of the constructor's weights."""
        root = self.source.roles
        named = root.named_parameters() if self.rules and root is not None else ()
        others = [unwrapped(name) for name, _ in named if FLAT_PARAMETER_NAME not in name]
        rules.check_matches(self.rules, weights, others)
        is_placed = root is self.source.model or not weights
        if root is None or is_placed or any(map(Reading(self.source, root).home_of, weights)):
            return
        raise ValueError(
            f"the module given as roles has none of the parameters, such as "
            f"{next(iter(weights)).label}; pass the module that they are from"
        )

    def place(
        self,
        group_of: Mapping[Weight, int],
        groups: Sequence[Group],
        known: Mapping[Weight, Placement] | None = None,
    ) -> dict[Weight, Placement]:
        before = known or {}
        placed = self._place_new({w: i for w, i in group_of.items() if w not in before}, groups)
        return {
            weight: placed.get(weight) or self._move(before[weight], index, groups[index])
            for weight, index in group_of.items()
        }

    def _move(self, placement: Placement, index: int, group: Group) -> Placement:
        """A weight keeps what it had, but for what the user has since set in its group."""
        arrival = self._arrival_of(group)
        own = arrival.keys if arrival and not arrival.was_filled else set()
        parts = _with_parts(own).intersection(placement.read)
        if not (lost := placement.role.keys() & (own | parts)):
            return placement._replace(group=index)
        role = {key: value for key, value in placement.role.items() if key not in lost}
        chosen = {key: group[key] for key in sorted(_with_parts(lost) & own)}
        reason = f"its group sets {_listed(chosen)}"
        read = tuple(key for key in placement.read if key not in lost)
        if "algorithm" not in lost:
            reason = f"{placement.reason}; but {reason}"
        return Placement(index, role, reason, read)

    def _place_new(
        self, group_of: Mapping[Weight, int], groups: Sequence[Group]
    ) -> dict[Weight, Placement]:
        root = self.source.roles
        reading = Reading(self.source, root) if group_of and root is not None else None
        own = {}
        for index in set(group_of.values()):
            arrival = self._arrival_of(groups[index]) or self._arrivals.get(index)
            keys = arrival.keys if arrival else self._own_keys(groups[index])
            own[index] = {key: value for key, value in groups[index].items() if key in keys}
        placements, unguided = {}, {}
        for weight, index in group_of.items():
            ruled, reasons = self._ruled(weight, own[index])
            given = ruled | own[index]
            role = reading.role_of(weight, given) if reading else NO_ROLES
            overrides = {key: value for key, value in role.options.items() if key not in given}
            overrides |= ruled | (self._derived(given, groups[index]) if ruled else {})
            read = tuple(key for key in SHAPING if reading and key not in _with_parts(given))
            reason = _reason(weight, role, reasons, own[index], given)
            placements[weight] = Placement(index, overrides, reason, read)
            if "algorithm" not in given and not given.get("batch_dims") and is_trained(weight):
                unguided[weight] = role
        self._alarm.check(unguided, group_of, self.algorithm.name)
        return placements | self._at_their_groups_rate(placements, groups, own)

    def _at_their_groups_rate(
        self,
        placements: Mapping[Weight, Placement],
        groups: Sequence[Group],
        own: Mapping[int, Group],
    ) -> dict[Weight, Placement]:
        """A group's own `lr` that no matrix has can only be meant for AdamW, so it holds."""
        if "adamw_lr" not in self.defaults:
            return {}
        rates = [self.defaults["lr"]] + [
            groups[placement.group]["lr"]
            for weight, placement in placements.items()
            if len(weight.shape) > 1 and placement.options(groups)["algorithm"] != "adamw"
        ]
        chosen = {
            index
            for index, given in own.items()
            if given.keys() & RATES == {"lr"} and not any(is_same(given["lr"], r) for r in rates)
        }
        return {
            weight: placement._replace(role={"adamw_lr": None} | placement.role)
            for weight, placement in placements.items()
            if placement.group in chosen and groups[placement.group].get("adamw_lr") is not None
        }

    def _ruled(self, weight: Weight, own: Group) -> tuple[Group, list[str]]:
        """What the rules give a weight, the later before the earlier, and a reason for each."""
        taken = {*own, *(["use_muon"] if "algorithm" in own else [])}
        ruled: Group = {}
        reasons: list[str] = []
        for rule in reversed(self.rules):
            options = {key: value for key, value in rule.options.items() if key not in taken}
            if options and rule.matches(weight):
                ruled |= options
                taken |= {*options, *(["use_muon"] if "algorithm" in options else [])}
                reasons.insert(0, f"the rule {rule.pattern!r} sets {_listed(options)}")
        ruled.pop("use_muon", None)
        if "lr" in ruled and "adamw_lr" not in taken:
            ruled["adamw_lr"] = None
        return ruled, reasons

    def _derived(self, given: Group, group: Group) -> Group:
        """The options that follow from a rule's, as they would from a group's."""
        before = self.defaults | given
        completed = dict(before)
        self.algorithm.complete_options(completed)
        derived = {k: v for k, v in completed.items() if not is_same(v, before.get(k))}
        return {k: v for k, v in derived.items() if not is_same(v, group.get(k))}
