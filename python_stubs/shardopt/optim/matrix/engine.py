"""Runs an `Algorithm` on whole matrices at their owners, and AdamW on the shards of the rest."""

import math
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from shardopt.checkpoint import resharding
from shardopt.checkpoint.format import Entry, Header, Saved
from shardopt.checkpoint.resharding import ShardedState
from shardopt.distributed import devices, groups, overlap, tallies
from shardopt.distributed.boxes import Box
from shardopt.distributed.exchange_set import ExchangeSet
from shardopt.distributed.finding import Models
from shardopt.distributed.formats import rounding_of
from shardopt.distributed.groups import all_or_none
from shardopt.distributed.layers import layers_of
from shardopt.distributed.plan import Unit
from shardopt.distributed.weights import Weight, places_of
from shardopt.optim import entries
from shardopt.optim.algorithm import Algorithm
from shardopt.optim.batch import FAILED_REFRESHES, SKIPS
from shardopt.optim.cutting import Matrix, cut
from shardopt.optim.engine import Context, Counts, Gradients, WeightOptions
from shardopt.optim.forms import stored_dtype
from shardopt.optim.matrix import layout
from shardopt.optim.matrix.clock import Clock
from shardopt.optim.matrix.groups import (
    RareOptions,
    Structure,
    check_options,
    follow_cycled_momentum,
    structural_names,
    structure_of,
)
from shardopt.optim.matrix.layout import MOMENTS, Kind, Moments, Pool, Segment, Shelf
from shardopt.optim.matrix.metrics import Meter, Metrics, Stepped, metrics_of
from shardopt.optim.matrix.replays import Replays
from shardopt.optim.matrix.step import History, Settings, Step, cannot_capture
from shardopt.optim.matrix.store import Store
from shardopt.optim.matrix.tables import Record, Tables, native_variant
from shardopt.optim.matrix.variants import Variant, variant_of
from shardopt.optim.options import Group, names_of
from shardopt.optim.watch import OptionsWatch, Watch


def _saved_names(matrices: Mapping[Unit, Matrix]) -> list[str]:
    used = (
        name for matrix in matrices.values() for name, shape in matrix.state.items() if all(shape)
    )
    return ["counts", *dict.fromkeys(used)] if matrices else list(MOMENTS)


class MatrixEngine:
    def __init__(self, algorithm: Algorithm, overlaps_with: Models | None = None) -> None:
        """If it `overlaps_with` some models, it hides its exchange behind their passes."""
        self.algorithm, self._overlaps_with = algorithm, overlaps_with
        self.exchange_set = ExchangeSet(channels=1)
        self.structural: Sequence[str] = (*structural_names(algorithm), "use_muon", "state_dtype")
        rare = (*names_of(RareOptions), *algorithm.optional)
        self.optional: Sequence[str] = [name for name in rare if name not in self.structural]
        self.counters: Mapping[str, type] = {
            "step": int,
            "since_refresh": int,
            "stream": str,
            "skipped_entries": int,
        }
        self._records: dict[Weight, Record] = {}
        self._shelves: list[Shelf] = []
        self._variants: list[Variant] = []
        self._structures: list[Structure] = []  # of each variant
        self._history = History()
        self._is_measured = False
        self._store = Store([], [], {})
        self._tables: Tables | None = None
        self._watch, self._settings = Watch(), Settings((), ())
        self._seeds: list[int] = []  # of each variant
        self._roundings: list[torch.dtype | None] | None = None  # of each variant

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_tables": None, "_settings": Settings((), ())}

    @property
    def waits(self) -> bool:
        """Whether the next step reads the other ranks' headers even from a GPU.

        Python code shows most of its faults at once, and then every rank should say which.
        Beside a graph, a step waits in any case, to count the replays. So does an overlapped one,
        to learn which gradients have changed.
        """
        if self.exchange_set.overlapped:
            return True
        replays = self._history.replays
        if replays and replays.was_captured:
            return not devices.is_capturing(replays.count.device)
        return not self.algorithm.is_fused and self._history.steps == 0

    def needs_kernels(self, weight: Weight) -> bool:
        return True

    def admit_group(self, group: Group) -> None:
        check_options(self.algorithm, group, None)
        self.algorithm.complete_options(group)

    def check_group(self, index: int, group: Group, changed: Collection[str]) -> None:
        check_options(self.algorithm, group, changed)
        for variant, structure in zip(self._variants, self._structures, strict=True):
            if variant.group == index:
                structure.check(group, changed)
        follow_cycled_momentum(self.algorithm, group, changed)

    def units(self, weight: Weight, options: Group) -> dict[Unit, Matrix]:
        return cut(weight, self.algorithm, options)

    def saved_names(self, weight: Weight, options: Group) -> list[str]:
        return _saved_names(self.units(weight, options))

    def emptied(self) -> "MatrixEngine":
        engine = MatrixEngine(self.algorithm, self._overlaps_with)
        engine._is_measured = self._is_measured
        return engine

    def for_checkpoint(self, saved: Mapping[Weight, Saved]) -> "MatrixEngine":
        return self

    def extended(
        self,
        fresh: Mapping[Weight, WeightOptions],
        groups: Sequence[Group],
        listed: Collection[Weight],
    ) -> "MatrixEngine":
        """Returns a new engine with the `fresh` weights too. Existing state stays where it lies."""
        options = {weight: resolved.options(groups) for weight, resolved in fresh.items()}
        with all_or_none(places_of((*listed, *fresh))):
            matrices = {weight: self.units(weight, options[weight]) for weight in fresh}
        engine, models = self.emptied(), self._overlaps_with
        layers = None if models is None else layers_of(root for _, root in models.roots)
        engine.exchange_set = self.exchange_set.extended(
            {w: list(units) for w, units in matrices.items()}, listed, layers
        )
        engine._records, engine._history = dict(self._records), self._history
        engine._variants, engine._structures = list(self._variants), list(self._structures)
        indices = {variant.key: index for index, variant in enumerate(self._variants)}
        for weight, resolved in fresh.items():
            variant = variant_of(resolved, weight.label, is_adamw=not matrices[weight])
            index = indices.setdefault(variant.key, len(engine._variants))
            if index == len(engine._variants):
                group = groups[variant.group]
                engine._variants.append(variant)
                engine._structures.append(
                    Structure(self.algorithm, group, variant.overrides, weight.label)
                )
            engine._record(weight, index, options[weight], matrices[weight])
            engine._structures[index].note(weight.label, matrices[weight].values())
        engine._shelves = self._shelves + engine._shelve(fresh)
        engine._store = engine._make_store()
        engine._store.inherit(self._store)
        return engine

    def _record(
        self, weight: Weight, index: int, options: Group, matrices: dict[Unit, Matrix]
    ) -> None:
        structure = structure_of(self.algorithm, options) if matrices else {"algorithm": "adamw"}
        stored = stored_dtype(weight, options)
        self._records[weight] = Record(
            Kind(index, weight.device, weight.state_dtype, stored == torch.bfloat16),
            structure | {"shape": weight.shape},
            matrices,
            layout.segments_of(weight, self.exchange_set.owned(weight)),
            None if matrices else layout.moments_of(weight, stored),
            Clock(weight, refreshes=bool(matrices)),
        )

    def _shelve(self, weights: Collection[Weight]) -> list[Shelf]:
        alike: dict[tuple[Kind, groups.Ranks], list[Segment]] = defaultdict(list)
        matrices: dict[Unit, Matrix] = {}
        for weight in filter(weights.__contains__, self.exchange_set.in_order()):
            record = self._records[weight]
            alike[record.kind, weight.ranks] += record.segments
            matrices |= record.matrices
        limit = self.algorithm.cpu_stack_bytes
        return [
            layout.shelve(kind, segments, matrices, limit)
            for (kind, _), segments in alike.items()
            if segments
        ]

    def _make_store(self) -> Store:
        moments = [record.moments for record in self._records.values() if record.moments]
        columns = [
            column for adamw in moments for piece in adamw.pieces for column in piece.values()
        ]
        clocks = {weight: record.clock for weight, record in self._records.items()}
        return Store(self._shelves, columns + [adamw.skipped for adamw in moments], clocks)

    def _is_capturing(self) -> bool:
        return any(map(devices.is_capturing, {weight.device for weight in self._records}))

    def _find(self, context: Context) -> list[Tensor]:
        tensors = self._store.find(context.state)
        if tensors is not None:
            return tensors
        if self._is_capturing():
            raise cannot_capture("it has not stepped since its state changed; warm it up first")
        self._store.check(context.state)
        return self._restore(context)

    def _restore(self, context: Context) -> list[Tensor]:
        def initialize(state: dict[str, Tensor], pool: Pool) -> None:
            variant = self._variants[pool.kind.group]
            self.algorithm.initialize(state, variant.options(context.groups))

        state = context.state
        clocks = [record.clock for record in self._records.values()]
        shown = [(clock.step, clock.since_refresh) for clock in clocks]
        self.sync_counters()
        settled = [(clock.step, clock.since_refresh) for clock in clocks]
        for weight, record in self._records.items():
            # PyTorch reads a checkpoint's keys here to unflatten one, so every rank has them all.
            absent = [
                n for n in _saved_names(record.matrices) if n not in self._store.names[weight]
            ]
            with torch.inference_mode(False):
                empties = {name: torch.empty(0, device=weight.device) for name in absent}
            entries.update(state, weight, {"header": None} | empties)
        tensors = self._store.restore(state, initialize)
        for clock, lagging, true in zip(clocks, shown, settled, strict=True):
            if (clock.step, clock.since_refresh) == lagging:  # a copy, made before it was settled
                clock.step, clock.since_refresh = true
        self.invalidate_graphs()
        return tensors

    def invalidate_graphs(self) -> None:
        self.sync_counters()
        if self._history.replays:
            self._history.replays.invalidate_graphs()
        if self._tables:
            self._tables.built = None

    def allocate(self, context: Context) -> None:
        self._find(context)

    def own_names(self, weight: Weight) -> set[str]:
        return {"header", *_saved_names(self._records[weight].matrices), *self._store.names[weight]}

    def _follow_roundings(self, options: Sequence[Group]) -> None:
        """Tells the exchanges which weights to round, if a `communication_dtype` has changed.

        What is rounded passes through the exchange's buffers, even in one process.
        """
        asked = [group.get("communication_dtype") for group in options]
        if asked == self._roundings:
            return
        if self._is_capturing():
            raise cannot_capture("it has not stepped yet with these options; warm it up first")
        roundings = {
            w: rounding_of(w, asked[record.kind.group]) for w, record in self._records.items()
        }
        self.exchange_set.round({weight: dtype for weight, dtype in roundings.items() if dtype})
        if self._tables:
            self.invalidate_graphs()
        self._tables, self._roundings = None, asked

    def _for_overlap(self, options: Sequence[Group]) -> list[Group]:
        """Returns copies of the options, which a scheduler will change while the step goes on."""
        exchange_set = self.exchange_set
        cause = overlap.futility(exchange_set.overlapped, exchange_set.obstacles.values())
        if cause and not self._history.steps:
            warnings.warn(f"overlap=True cannot hide this exchange: {cause}", stacklevel=2)
        return [
            {
                key: value.clone() if isinstance(value, Tensor) else value
                for key, value in own.items()
            }
            for own in options
        ]

    def _take_options(self, groups: Sequence[Group]) -> None:
        self._watch = Watch()
        options = [variant.for_step(groups, self.algorithm) for variant in self._variants]
        if self._overlaps_with is not None:
            options = self._for_overlap(options)
        self._follow_roundings(options)
        seeds = [own["seed"] for own in options]
        if self._tables and repr(seeds) != repr(self._seeds):  # it is their text that is hashed
            self.invalidate_graphs()
        pairs = zip(options, self._variants, strict=True)
        variants = [native_variant(self.algorithm, own, variant.is_adamw) for own, variant in pairs]
        self._settings, self._seeds = Settings(options, variants), seeds
        self._watch = OptionsWatch(groups, (variant.overrides for variant in self._variants))

    @torch.inference_mode(False)  # what is made here outlives the step
    def _build_tables(self) -> Tables:
        tables = self._tables = self._tables or Tables(
            self.algorithm, self.exchange_set, self._records, self._shelves, self._store
        )
        if self._is_measured and not tables.meter:
            adamw = [weight for weight, record in self._records.items() if record.moments]
            tables.meter = Meter(tables.calls, adamw)
        device, history = tables.batched_device, self._history
        if device and not (history.replays and history.replays.count.device == device):
            history.replays = Replays(device)
        staggers = any(self.algorithm.schedule(own).stagger for own in self._settings.options)
        tables.built = tables.build(self._seeds, staggers)
        return tables

    def prepare_step(self, context: Context, grads: Gradients, idle: bool) -> Callable[[], None]:
        if self.exchange_set.overlapped and self._is_capturing():
            raise cannot_capture("with overlap=True, its step is spread over the model's passes")
        if not self._watch.holds_for(context.groups):
            self._take_options(context.groups)
        tables, history = self._tables, self._history
        if (tables is None or tables.built is None) and self._is_capturing():
            raise cannot_capture("it has not stepped yet; warm it up first")
        tensors = self._find(context)
        # Before the tables are built, since this names a weight that is not as it was planned.
        values = self.exchange_set.viewer.values()
        if tables is None or tables.built is None:
            tables = self._build_tables()
        if not history.has_trained:
            # Frameworks fill an optimizer's state by a step of nothing. It must start no factor.
            is_dummy = not any(group["lr"] for group in context.groups) and grads.are_zeros()
            history.has_trained = not is_dummy
            if is_dummy:
                grads = grads.without([w for w, record in self._records.items() if record.matrices])
        operands = tensors, values, grads
        return Step(self.algorithm, tables, history, self._settings, *operands, self.waits).run

    def sync_counters(self) -> None:
        self.exchange_set.veto.look(waits=True)
        self._history.sync_counters()

    def offload_state(self, state: entries.State) -> None:
        self.sync_counters()
        self._store.offload_state(state)

    def identity(self, weight: Weight) -> Header:
        return self._records[weight].identity

    def _sharded(self, weight: Weight, state: entries.State | None) -> dict[str, ShardedState]:
        """Returns the weight's tensors in checkpoint form, without values if `state` is None.

        AdamW's moments have the weight's shape. Matrices' tensors lie end to end, flattened.
        Triangles come as squares, which are copies on the host.
        """
        record = self._records[weight]
        names = self._store.names[weight]
        entry = None if state is None else {n: entries.get(state, weight, n) for n in names}
        if record.moments:
            return {n: self._sharded_moment(weight, record.moments, n, entry) for n in MOMENTS}
        states = {}
        for name in _saved_names(record.matrices):
            boxes, length = {}, 0
            for unit, matrix in record.matrices.items():
                size = 3 if name == "counts" else math.prod(matrix.state.get(name, (0,)))
                boxes[unit], length = Box((length,), (size,)), length + size
            local: dict[Box, Tensor] = {}
            for _, suffix, units in record.segments if entry else ():
                if entry and boxes[units[0]].numel:
                    rows = entry[name + suffix].view(len(units), -1)
                    if (form := record.matrices[units[0]].forms.get(name)) and form.triangle:
                        rows = form.unpacked(rows if rows.is_meta else rows.cpu()).flatten(1)
                    local |= {boxes[unit]: row for unit, row in zip(units, rows, strict=True)}
            owners = {box: [unit.owner] for unit, box in boxes.items() if box.numel}
            dtype = torch.int64 if name == "counts" else weight.state_dtype
            states[name] = ShardedState((length,), dtype, owners, local)
        return states

    def _pack(
        self, weight: Weight, given: Mapping[str, ShardedState], state: entries.State
    ) -> None:
        """Stores the triangles of the squares that `_sharded` gave."""
        record = self._records[weight]
        squares = {name: iter(sharded.local.values()) for name, sharded in given.items()}
        for _, suffix, units in record.segments:
            for name, form in record.matrices[units[0]].forms.items():
                if not all(form.shape):
                    continue
                segment_squares = list(islice(squares[name], len(units)))
                if form.triangle:
                    rows = entries.get(state, weight, name + suffix).view(len(units), -1)
                    for row, square in zip(rows, segment_squares, strict=True):
                        row.copy_(form.packed(square.view(form.shape)))

    def _sharded_moment(
        self, weight: Weight, moments: Moments, name: str, entry: Entry | None
    ) -> ShardedState:
        holders = self.exchange_set.holders[weight.name]
        boxes = (piece.box for piece in weight.pieces)
        local = dict(zip(boxes, moments.of_pieces(name, entry), strict=True)) if entry else {}
        if weight.shape:
            return ShardedState(weight.shape, weight.state_dtype, holders, local)
        box = Box.whole((1,))  # a scalar has no dimension to shard
        holders = dict(zip([box], holders.values(), strict=False))
        local = dict(zip([box], (tensor.view(1) for tensor in local.values()), strict=False))
        return ShardedState((1,), weight.state_dtype, holders, local)

    def expected(self, weight: Weight, header: Header) -> dict[str, ShardedState]:
        return self._sharded(weight, None)

    def export(self, context: Context) -> dict[Weight, tuple[Header, dict[str, ShardedState]]]:
        self.sync_counters()
        state, exchange_set = context.state, self.exchange_set
        clocks = {weight: record.clock for weight, record in self._records.items()}
        steps = tallies.maxima(
            exchange_set, {weight: [counters.step] for weight, counters in clocks.items()}
        )
        since = {
            w: [counters.since_refresh * (counters.step == steps[w][0])]
            for w, counters in clocks.items()
        }
        skipped = {
            weight: [int(entries.get(state, weight, "skipped_entries")) if record.moments else 0]
            for weight, record in self._records.items()
        }
        latest, total = tallies.maxima(exchange_set, since), tallies.sums(exchange_set, skipped)
        saved = {}
        for weight, clock in clocks.items():
            header = {
                "step": steps[weight][0],
                "since_refresh": latest[weight][0],
                "stream": clock.stream,
                "rounding_stream": clock.rounding_stream,
                "skipped_entries": total[weight][0],
            }
            saved[weight] = header, self._sharded(weight, state)
        return saved

    def load(self, context: Context, saved: Mapping[Weight, Saved]) -> None:
        state = context.state
        with self.exchange_set.all_or_none():
            self._store.check(state, doomed=saved)
        for weight in saved:
            self._store.drop_foreign(state, weight)
        self._restore(context)
        if self._tables and self._tables.meter:
            self._tables.meter.options = None  # the moments will not be those of its step
        targets = {weight: self._sharded(weight, state) for weight in saved}
        resharding.restore(
            (weight, entry[name], sharded)
            for weight, (_, entry) in saved.items()
            for name, sharded in targets[weight].items()
        )
        for weight, (header, _) in saved.items():
            self._pack(weight, targets.pop(weight), state)
            record = self._records[weight]
            record.clock.step, record.clock.since_refresh = header["step"], header["since_refresh"]
            record.clock.stream = header["stream"]
            record.clock.rounding_stream = str(header.get("rounding_stream", header["stream"]))
            if record.moments:
                skipped = header["skipped_entries"] if groups.my_rank() == weight.ranks[0] else 0
                entries.get(state, weight, "skipped_entries").fill_(skipped)

    def stats(self, context: Context) -> dict[Weight, Counts]:
        stats, fallbacks = {}, Counter[Weight]()
        for call in self._tables.calls if self._tables else ():
            for unit, count in zip(call.units, call.monitor.fallbacks(), strict=True):
                fallbacks[unit.weight] += count
        for weight, record in self._records.items():
            entry = entries.read(context.state, weight)
            counts = [
                r for s in record.segments for r in entry[f"counts{s.suffix}"].view(-1, 3).tolist()
            ]
            names = set(self._store.names[weight]) - {"skipped_entries", *record.clock.names}
            stats[weight] = Counts(
                int(entry["skipped_entries"]) if record.moments else sum(r[SKIPS] for r in counts),
                sum(row[FAILED_REFRESHES] for row in counts),
                fallbacks[weight],
                sum(entry[name].nbytes for name in names),
            )
        return stats

    def metrics(self, context: Context) -> dict[Weight, Metrics]:
        """Returns those of the last step, and has every later one recorded. Collective."""
        if not self._is_measured:
            with self.exchange_set.all_or_none():
                if self._history.replays and self._history.replays.has_graphs:
                    raise RuntimeError(
                        "this optimizer's step is in a CUDA graph that records no metrics. Call "
                        "metrics() once before the steps that warm it up."
                    )
            self._is_measured = True
            self.invalidate_graphs()
        self.sync_counters()
        stepped = {}
        for weight, record in self._records.items():
            entry, moments = entries.read(context.state, weight), None
            if record.moments:
                first, second = (record.moments.of_pieces(name, entry) for name in MOMENTS)
                moments = list(zip(first, second, strict=True))
            stepped[weight] = Stepped(record.kind.group, record.clock.step, moments)
        return metrics_of(
            self.exchange_set,
            stepped,
            self._tables.meter if self._tables else None,
            lambda index: self._variants[index].for_step(context.groups, self.algorithm),
        )
