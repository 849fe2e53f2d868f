"""Runs an unmodified optimizer class on whole parameters at their owners."""

import functools
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from shardopt._torch_private import tree_leaves
from shardopt.distributed import checkpoint
from shardopt.distributed.boxes import Box
from shardopt.distributed.checkpoint import ShardedState
from shardopt.distributed.plan import Unit
from shardopt.distributed.roster import Roster
from shardopt.distributed.weights import Weight
from shardopt.optim import entries
from shardopt.optim.checkpoint.format import Entry, Header, Saved, refusal
from shardopt.optim.engines.foreign.call import Call, Method, Record, call_on
from shardopt.optim.engines.foreign.factory import Factory, Recipe
from shardopt.optim.engines.foreign.instance import PLACEHOLDERS, Instance, own_randomness
from shardopt.optim.engines.protocol import Context, Counts, Gradients, Placement
from shardopt.optim.options import Group
from shardopt.optim.parameters.groups import group_options

# A preconditioner's side is taken to be at most this, when the cost of a parameter is guessed.
ASSUMED_MAX_SIDE = 8192
TRIAL_STEPS = 3
SPARE_BYTES = 4096


class ForeignEngine:
    waits = True
    structural: Sequence[str] = ()
    counters: Mapping[str, type] = {"step": int, "stream": str, "length": int, "room": int}

    def __init__(self, factory: Factory) -> None:
        self.factory = factory
        self.roster = Roster(channels=2)
        self._records: dict[Weight, Record] = {}
        self._made: set[Weight] = set()

    def admit_group(self, group: Group) -> None:
        self.factory.warn_of_unread(group_options(group))

    def check_group(self, index: int, group: Group, changed: Collection[str]) -> None:
        self.factory.check_changes(group, changed)

    def units(self, weight: Weight, options: Group) -> list[Unit]:
        """A plain parameter needs no exchange, and an empty one no optimizer."""
        if weight.is_plain or 0 in weight.shape:
            return []
        box = Box.whole(weight.shape)
        sides = [side for side in weight.shape if side <= ASSUMED_MAX_SIDE and len(box.size) > 1]
        flops = box.numel + sum(side * (box.numel + side**2 / 4) for side in sides)
        return [Unit(weight, box, flops, 2 * box.numel + 2 * sum(side**2 for side in sides))]

    def saved_names(self, weight: Weight, options: Group) -> list[str]:
        return ["instance"]

    def emptied(self) -> "ForeignEngine":
        return ForeignEngine(self.factory)

    def extended(
        self, fresh: Mapping[Weight, Placement], groups: Sequence[Group], listed: Collection[Weight]
    ) -> "ForeignEngine":
        engine = self.emptied()
        engine.roster = self.roster.extended({w: self.units(w, {}) for w in fresh}, listed)
        engine._records = self._records | {w: Record(p.group, w.name) for w, p in fresh.items()}
        engine._made = set(self._made)
        for weight, placement in fresh.items():
            self.factory.recipes.setdefault(weight.name, Recipe.of(groups[placement.group]))
        return engine

    def _is_mine(self, weight: Weight) -> bool:
        is_whole_here = weight.is_plain and 0 not in weight.shape
        return bool(self.roster.owned(weight) or is_whole_here) and weight.device.type != "meta"

    def _new_instance(self, weight: Weight) -> Instance | None:
        if not self._is_mine(weight):
            return None
        with torch.inference_mode(False):
            return self.factory.build(weight, weight.param if weight.is_plain else None)

    def _start(self, state: entries.State, weight: Weight, given: Entry) -> None:
        """As a new optimizer would, and then with whatever the user has `given`."""
        record = self._records[weight]
        entry: Entry = {"header": None, "instance": []}
        record.stream, record.steps, record.instance = weight.name, 0, None
        record.instance = self._new_instance(weight)
        if record.instance:
            record.instance.hand_over(entry)
            record.instance.note_as_built(entry)
        entries.remove(state, weight, entries.read(state, weight))
        entries.update(state, weight, entry | given)
        if record.instance and self.factory.is_training:
            with own_randomness([weight.device]):
                call_on(weight, record, state, operator.methodcaller("train"))
            record.instance.is_unused = True
        self._made.add(weight)

    def allocate(self, context: Context) -> None:
        for weight, record in self._records.items():
            entry = entries.read(context.state, weight)
            if weight not in self._made or all(value is None for value in entry.values()):
                self._start(
                    context.state, weight, {n: v for n, v in entry.items() if v is not None}
                )
            elif "instance" not in entry:
                entries.update(context.state, weight, {"header": None, "instance": []})
            try:
                if record.instance:
                    record.instance.check(entry)
            except ValueError as error:
                raise ValueError(
                    f"the entry of {weight.label} in optimizer.state {error}."
                ) from None

    def own_names(self, weight: Weight) -> set[Any]:
        instance = self._records[weight].instance
        return {*PLACEHOLDERS, *(instance.names if instance else ())}

    def prepare_step(self, context: Context, grads: Gradients, idle: bool) -> Callable[[], None]:
        self.allocate(context)
        call = Call(self._records, self.factory, context, operator.methodcaller("step"), grads)
        return functools.partial(call.run, self.roster, idle)

    def call_on_weights(self, context: Context, method: Method) -> None:
        """For a method that changes the weights, and reads no gradient. Collective."""
        Call(self._records, self.factory, context, method, None).run(self.roster)

    def settle(self) -> None:
        """Nothing lags, since every step waits."""

    def retire(self) -> None:
        """No step of this engine can be captured."""

    def vacate(self, state: entries.State) -> None:
        """An instance's tensors may share memory in ways that moving them would lose."""

    def identity(self, weight: Weight) -> Header:
        cls = self.factory.cls
        package = cls.__module__.partition(".")[0]
        return {"algorithm": f"{package}.{cls.__name__}", "shape": weight.shape}

    def _capacity(self, weight: Weight) -> int:
        """The bytes that an instance will need, found by stepping a scratch one.

        A distributed load fills tensors that are made beforehand, by an optimizer that has not
        stepped yet, so their sizes cannot depend on how far the state has been built.
        """
        record = self._records[weight]
        if record.capacity is None:
            scratch = self.factory.build(weight, None)

            def random_step(optimizer: Optimizer) -> None:
                scratch.param.grad = torch.randn_like(scratch.param)
                optimizer.step()

            if hasattr(scratch.optimizer, "train"):  # schedule-free ones start out refusing to step
                scratch.optimizer.train()
            with own_randomness([weight.device]):
                for seed in range(TRIAL_STEPS):
                    scratch.call(random_step, seed)
            if hasattr(scratch.optimizer, "ema_update"):
                scratch.optimizer.ema_update()
            record.capacity = (scratch.to_bytes().numel() // SPARE_BYTES + 2) * SPARE_BYTES
        return record.capacity

    def _sharded(self, weight: Weight, header: Header, local: Tensor | None) -> ShardedState:
        box = Box.whole((header["length"],))
        owner = next((unit.owner for unit in self.roster.units[weight]), 0)
        holders = {box: [owner]} if box.numel else {}
        own = {} if local is None else {box: local}
        return ShardedState((header["room"],), torch.uint8, holders, own)

    def expected(self, weight: Weight, header: Header) -> dict[str, ShardedState]:
        return {"instance": self._sharded(weight, header, None)}

    def _instances(self) -> dict[Weight, Instance]:
        return {w: record.instance for w, record in self._records.items() if record.instance}

    def export(self, context: Context) -> dict[Weight, tuple[Header, dict[str, ShardedState]]]:
        own: dict[Weight, Header] = {weight: {} for weight in self._records}
        data = {}
        with self.roster.all_or_none():
            for weight, instance in self._instances().items():
                with instance.holding(entries.read(context.state, weight)):
                    data[weight] = instance.to_bytes()
                length = data[weight].numel()
                room = max(length, self._capacity(weight))
                own[weight] = {"length": length, "room": room, "device": instance.device_type}
                own[weight]["skipped"] = instance.skipped
        saved = {}
        for weight, replies in self.roster.gather(own).items():
            header: Header = {"length": 0, "room": 1} | max(replies, key=len)  # the owner's
            header["stream"], header["step"] = (
                self._records[weight].stream,
                self._records[weight].steps,
            )
            saved[weight] = header, {"instance": self._sharded(weight, header, data.get(weight))}
        return saved

    def _loaded(self, weight: Weight, data: Tensor, header: Header) -> tuple[Instance, Entry]:
        """A new instance, so that the old one is untouched if any load fails."""
        # A constructor may draw random numbers or change its parameter, and a load must do neither.
        values = weight.param.clone() if weight.is_plain else None
        with own_randomness([weight.device]):
            instance = self._new_instance(weight)
        assert instance is not None
        if values is not None:
            weight.param.data.copy_(values)
        try:
            instance.restore(instance.read(data, header["device"]))
        except Exception as error:
            cause = f"the state of {weight.label} is damaged, or is not data ({error})"
            raise refusal(cause) from None
        instance.skipped = header["skipped"]
        entry: Entry = {}
        instance.hand_over(entry)
        return instance, entry

    def load(self, context: Context, saved: Mapping[Weight, Saved]) -> None:
        mine = filter(self._is_mine, saved)
        data = {w: torch.empty(saved[w].header["length"], dtype=torch.uint8) for w in mine}
        checkpoint.restore(
            (weight, entry["instance"], self._sharded(weight, header, data.get(weight)))
            for weight, (header, entry) in saved.items()
        )
        with self.roster.all_or_none():
            loaded = {w: self._loaded(w, data.pop(w), saved[w].header) for w in list(data)}
        for weight, (header, _) in saved.items():
            record = self._records[weight]
            entries.remove(context.state, weight, self.own_names(weight))
            record.stream, record.steps = header["stream"], header["step"]
            record.instance, entry = loaded.get(weight, (None, {"header": None, "instance": []}))
            entries.update(context.state, weight, entry)
            self._made.add(weight)

    def stats(self, context: Context) -> dict[Weight, Counts]:
        stats = dict.fromkeys(self._records, Counts(0, 0, 0))
        for weight, instance in self._instances().items():
            entry = entries.read(context.state, weight)
            leaves = tree_leaves([entry.get(name) for name in self.own_names(weight)])
            size = sum(leaf.nbytes for leaf in leaves if isinstance(leaf, Tensor))
            stats[weight] = Counts(instance.skipped, 0, size)
        return stats
