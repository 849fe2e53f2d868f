"""Keeps an optimizer's plan and state in step with its parameters, whatever is done to those."""

import functools
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

import torch
from torch import nn
from torch.distributed import ProcessGroup
from torch.optim import Optimizer

from shardopt.distributed.plan import Unit
from shardopt.distributed.roster import Roster
from shardopt.distributed.weights import Weight
from shardopt.optim._binding import Binding, Reading, may_yet_be_sharded, stand_in_for
from shardopt.optim._common import Group, is_trained
from shardopt.optim._matching import Entry, Header

Progress: TypeAlias = dict[Weight, tuple[Header, Entry]]


def _lost_progress(cause: str) -> ValueError:
    return ValueError(
        f"the parameters changed after training began, and the optimizer's state cannot follow: "
        f"{cause}. Save a checkpoint before the change, and load it into an optimizer built after."
    )


class PlannedOptimizer(Optimizer):
    _roster: Roster
    _group_of: dict[Weight, int]  # every weight, frozen ones too

    def _start_afresh(self, previous: Mapping[Weight, Weight]) -> None:
        """A new roster and no state, in new containers. `previous` maps new weights to old ones."""
        raise NotImplementedError

    def _units_for(self, weight: Weight) -> list[Unit]:
        raise NotImplementedError

    def _make_state(self, weight: Weight) -> None:
        raise NotImplementedError

    def _export(self) -> Progress:
        """A copy of the state, as a checkpoint has it. Collective."""
        raise NotImplementedError

    def _import(self, progress: Progress) -> None:
        """Checks such a copy on every rank, and then takes it over. Collective."""
        raise NotImplementedError

    def _set_up(self, model: nn.Module | None, group: ProcessGroup | None) -> None:
        """Comes before the first group is read."""
        self._binding = Binding(model, group)
        self._group_of = {}
        self._frozen: list[Weight] = []
        self._has_progress = False
        self._set_aside: Progress = {}  # of weights that have left the groups, should they return
        self._start_afresh({})

    def _adopt(self, also: Collection[Weight] = (), compare_all: bool = False) -> None:
        """Plans, and makes state for, the weights that have become trainable. Collective.

        With `compare_all` the ranks of every mesh meet, even those that see nothing new on it.
        """
        waiting = self._frozen
        if compare_all:
            waiting = [weight for weight in self._group_of if weight not in self._roster.units]
        fresh = {w: self._units_for(w) for w in waiting if is_trained(w) or w in also}
        if fresh or compare_all:
            self._roster.add(fresh, self._group_of if compare_all else ())
            self._frozen = [weight for weight in waiting if weight not in fresh]
        for weight in fresh:
            self._make_state(weight)

    def _plan_new_groups(self) -> None:
        """Collective."""
        self._adopt(compare_all=True)
        self._binding.record(self.param_groups, self._binding.reader)

    def _plan_first_groups(self) -> None:
        """Whole parameters among several ranks get their state when it is first needed.

        Until then stand-ins are planned, which checks the options and takes no memory.
        """
        if not may_yet_be_sharded(self._group_of):
            self._plan_new_groups()
            return
        previous = {stand_in_for(weight): weight for weight in self._group_of}
        self._plan({new: self._group_of[old] for new, old in previous.items()}, previous)
        self._binding.record(self.param_groups, None)
        # PyTorch asks `state` for a parameter's keys to unflatten a checkpoint.
        names = list({name: None for own in self.state.values() for name in own})
        self.state = defaultdict(functools.partial(dict.fromkeys, names))
        self._occupy_state()

    def _occupy_state(self) -> None:
        """PyTorch fills an empty `state` by a step with zero gradients."""
        if not self.state:
            self.state[torch.empty(0)] = {}

    def _is_being_rebuilt(self) -> bool:
        return bool(self._set_aside) or not self._binding.holds_for(self.param_groups)

    def _add_unread(self, group: Group) -> None:
        """The groups may be coming back one by one, so they are read when they are next used."""
        Optimizer.add_param_group(self, group)
        if self._binding.snapshot:
            self._binding.snapshot.outdated = True
        self._occupy_state()

    def _plan(self, group_of: dict[Weight, int], previous: Mapping[Weight, Weight]) -> None:
        self._group_of, self.state = group_of, defaultdict(dict)
        self._start_afresh(previous)
        self._adopt(compare_all=True)

    def _catch_up(self, thorough: bool = True) -> None:
        """Comes before every use of the state. Collective, if anything has changed."""
        if thorough:
            self._binding.follow_model(self.param_groups, self._group_of)
        was_cleared = not self.state and self._roster.units
        if was_cleared or not self._binding.holds_for(self.param_groups, thorough):
            with torch.inference_mode(False), torch.no_grad():
                self._plan_again()
        self._adopt()

    def _plan_again(self) -> None:
        """All or nothing."""
        reading = self._binding.read_again(self.param_groups, [*self._group_of, *self._set_aside])
        progress = self._progress_before(reading)
        before: dict[str, Any] = dict(vars(self))
        try:
            self._plan(reading.group_of, reading.previous)
            pairs = reading.previous.items()
            if kept := {new: progress.pop(old) for new, old in pairs if old in progress}:
                self._carry_over(kept)
        except Exception:
            vars(self).update(before)
            raise
        self._set_aside = progress
        self._binding.record(self.param_groups, reading.reader)

    def _progress_before(self, reading: Reading) -> Progress:
        snapshot = self._binding.snapshot
        if not self._has_progress or snapshot is None:
            return {}
        paired = set(reading.previous.values())
        gone = [weight.label for weight in self._roster.units if weight not in paired]
        new = [weight.label for weight in reading.group_of if weight not in reading.previous]
        if gone and new:
            raise _lost_progress(f"{gone[0]} is gone, and {new[0]} may or may not replace it")
        groups, self.param_groups = self.param_groups, snapshot.groups
        try:
            return self._set_aside | self._export()
        finally:
            self.param_groups = groups

    def _carry_over(self, progress: Progress) -> None:
        try:
            self._import(progress)
        except ValueError as error:
            raise _lost_progress(str(error).rstrip(".")) from None
