"""One step of a matrix optimizer, as the exchange's job."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from shardopt.distributed.boxes import Box
from shardopt.distributed.exchange import Note
from shardopt.distributed.plan import Unit
from shardopt.distributed.weights import Weight
from shardopt.optim._common import Group, seed_for, warn_skipped
from shardopt.optim._matrices import matrix_shape
from shardopt.optim._state import Batch

if TYPE_CHECKING:
    from shardopt.optim._base import MatrixOptimizer

STEPS = torch.ops.shardopt_local


class Step:
    def __init__(self, optimizer: "MatrixOptimizer") -> None:
        self.optimizer = optimizer
        self.states = optimizer._states
        self.options = {weight: optimizer._options(weight) for weight in self.states}
        self.values = {weight: weight.values() for weight in self.states}
        self.grads = {weight: weight.gradients() for weight in self.states}
        self.rates = [float(group["lr"]) for group in optimizer.param_groups]
        self.refreshed: set[Weight] = set()

    def begin(self, active: Sequence[Weight]) -> None:
        for weight in active:
            state, options = self.states[weight], self.options[weight]
            state.step += 1
            torch.autograd.graph.increment_version(weight.param)
            if not state.slots:
                self._adamw(weight, options)
                continue
            state.since_refresh += 1
            if state.since_refresh >= self.optimizer._refresh_interval(state.step, options):
                state.since_refresh = 0
                self.refreshed.add(weight)

    def _adamw(self, weight: Weight, options: Group) -> None:
        state, grads = self.states[weight], self.grads[weight]
        for index, moments in enumerate(state.moments):
            grad = torch.zeros_like(moments["exp_avg"]) if grads is None else grads[index]
            numbers = state.step, *options["betas"], options["eps"]
            update = STEPS.adam_step_(*moments.values(), state.skipped_entries, grad, *numbers)
            self.deliver(weight, index, weight.pieces[index].box, update)

    def work(self, units: Mapping[Unit, Sequence[Tensor]]) -> Note:
        by_group = defaultdict(list)
        for unit in units:
            by_group[self.optimizer._group_of[unit.weight]].append(unit)
        for group, members in by_group.items():
            batch = Batch([], [], [], [])
            for unit in members:
                state, options = self.states[unit.weight], self.options[unit.weight]
                batch.grads.append(units[unit][0].view(matrix_shape(unit.box, options)))
                batch.states.extend(state.matrices[unit].values())
                batch.refreshes.append(unit.weight in self.refreshed)
                batch.seeds.append(
                    seed_for(options["seed"], state.stream, state.step, unit.box.start)
                )
            for index in self.optimizer._step_matrices(batch, self.optimizer.param_groups[group]):
                warn_skipped(members[index].weight)
        return Note.NONE

    def deliver(self, weight: Weight, piece: int, box: Box, result: Tensor) -> None:
        state, options = self.states[weight], self.options[weight]
        STEPS.apply_update_(
            box.of(self.values[weight][piece], weight.pieces[piece].box),
            result,
            self.rates[self.optimizer._group_of[weight]],
            options["weight_decay"],
            seed_for(options["seed"], state.stream, state.step),
            box.start,
            weight.shape,
        )
