"""What the matrix optimizers share. Each adds its state and its fused op."""

import math
from collections.abc import Mapping
from typing import ClassVar

from torch import nn
from torch.distributed import ProcessGroup

from shardopt.distributed import checkpoint, groups
from shardopt.distributed.boxes import Box, Shape
from shardopt.distributed.checkpoint import Spread
from shardopt.distributed.plan import Unit
from shardopt.distributed.roster import Roster
from shardopt.distributed.weights import Reader, Weight, unpack
from shardopt.optim._common import Group, Params, is_trained
from shardopt.optim._matching import Entry, Header
from shardopt.optim._matrices import matrix_boxes, matrix_shape
from shardopt.optim._options import check_options
from shardopt.optim._roles import Roles
from shardopt.optim._sharded import Counts, ShardedOptimizer, sort_by_name
from shardopt.optim._state import COUNTS, Batch, Slot, WeightState
from shardopt.optim._step import Step

# A factor with a longer side would take over 4 GiB, and hours to decompose.
MAX_SIDE = 2**15
# The options that decide how a weight is cut and what state it has.
STRUCTURAL = (
    *("algorithm", "batch_dims", "split", "blocking", "merge_dims", "max_precond_dim"),
    *("one_sided", "precondition_1d", "grafting", "max_size_triangular", "memory_save_mode"),
)


class MatrixOptimizer(ShardedOptimizer):
    algorithm: ClassVar[str]

    def _slots(self, shape: Shape, options: Group) -> dict[str, Slot]:
        """The state of one matrix, in the order that the fused op takes it."""
        raise NotImplementedError

    def _step_matrices(self, batch: Batch, options: Group) -> list[int]:
        """Turns the gradients into updates, and returns the indices of those it skipped."""
        raise NotImplementedError

    def _block_size(self, options: Group) -> int | None:
        return None

    def _refresh_interval(self, step: int, options: Group) -> float:
        return math.inf

    def __init__(
        self, params: Params, defaults: Group, model: nn.Module | None, group: ProcessGroup | None
    ) -> None:
        self._roles = Roles(params) if isinstance(params, nn.Module) else None
        listed, model = unpack(params, model)
        self._reader = Reader(model, group)
        self._roster = Roster(channels=1)
        # Each weight's group, and the options that the module implies for it.
        self._places: dict[Weight, tuple[int, Group]] = {}
        self._states: dict[Weight, WeightState] = {}
        self._built = False
        shared = {"algorithm": self.algorithm, "batch_dims": 0, "split": None}
        super().__init__(listed, shared | defaults)
        self._built = True
        self._adopt_trained()

    def add_param_group(self, param_group: Group) -> None:
        check_options(self.defaults | param_group, self.algorithm)
        super().add_param_group(param_group)
        weights: list[Weight] = []
        try:
            weights = self._reader.read(param_group["params"], param_group.get("param_names"))
            sort_by_name(param_group)
            for weight in weights:
                role = self._roles.options(weight) if self._roles and not self._built else {}
                self._places[weight] = len(self.param_groups) - 1, role
            if self._built:
                self._adopt_trained()
        except ValueError:
            self._reader.forget(self.param_groups.pop()["params"], weights)
            self._places = {w: place for w, place in self._places.items() if w not in weights}
            raise

    def _group_index(self, weight: Weight) -> int:
        return self._places[weight][0]

    def _options(self, weight: Weight) -> Group:
        index, role = self._places[weight]
        group: Group = self.param_groups[index]
        return group | role if role else group

    def _plan_matrix(self, weight: Weight, box: Box) -> tuple[Unit, dict[str, Slot]]:
        options = self._options(weight)
        shape = matrix_shape(box, options)
        slots = self._slots(shape, options)
        sides = [slot.shape[0] for slot in slots.values() if slot.square] or [min(shape)]
        size = sum(math.prod(slot.shape) for slot in slots.values()) * weight.state_dtype.itemsize
        if any(slot.square and slot.shape[0] > MAX_SIDE for slot in slots.values()):
            limit = next(name for name in STRUCTURAL if name.startswith("max_") and name in options)
            raise ValueError(
                f"would get a preconditioner of side {max(sides):,}, with {size / 2**30:,.0f} GiB "
                f"of state; set {limit} to at most {MAX_SIDE}, or give it algorithm='adamw'"
            )
        flops = sum(side * (box.numel + side**2 / 4) for side in sides)
        return Unit(weight, box, flops, size), {"counts": COUNTS, **slots}

    def _plan(self, weight: Weight) -> dict[Unit, dict[str, Slot]]:
        options = self._options(weight)
        try:
            boxes = matrix_boxes(weight.shape, options, self._block_size(options))
            return dict(self._plan_matrix(weight, box) for box in boxes)
        except ValueError as error:
            raise ValueError(f"{weight.label} {error}") from None

    def _adopt_trained(self) -> None:
        fresh = {w: self._plan(w) for w in self._places if w not in self._states and is_trained(w)}
        self._roster.add({weight: list(slots) for weight, slots in fresh.items()})
        for weight, slots in fresh.items():
            state = self._states[weight] = WeightState(weight, slots, self._roster.owned(weight))
            tensors = state.by_name().items()
            self._show_state(weight, {n: own[0] if len(own) == 1 else own for n, own in tensors})

    def _update(self) -> None:
        step = Step(self)
        self._roster.run({weight: [grads] for weight, grads in step.grads.items()}, step)

    def _counts(self, weight: Weight) -> Counts:
        state = self._states[weight]
        counts = [own["counts"].tolist() for own in state.matrices.values()]
        return Counts(
            sum(own[1] for own in counts) + int(state.skipped_entries),
            sum(own[2] for own in counts),
            sum(tensor.nbytes for own in state.by_name().values() for tensor in own),
        )

    def _identity(self, weight: Weight) -> Header:
        options = self._options(weight)
        if not self._states[weight].slots:
            return {"algorithm": "adamw", "shape": weight.shape}
        structure = {name: options[name] for name in STRUCTURAL if name in options}
        return structure | {"shape": weight.shape}

    def _expected(self, weight: Weight, header: Header) -> dict[str, Spread]:
        return self._states[weight].spreads(self._roster.holders[weight.name])

    def _saved(self) -> dict[Weight, tuple[Header, dict[str, Spread]]]:
        own = {weight: (s.step, int(s.skipped_entries)) for weight, s in self._states.items()}
        saved = {}
        for weight, replies in self._roster.gather(own).items():
            state = self._states[weight]
            steps, skipped = zip(*replies, strict=True)
            header = {
                "step": max(steps),
                "since_refresh": state.since_refresh,
                "stream": state.stream,
                "skipped_entries": sum(skipped),
            }
            saved[weight] = header, self._expected(weight, header)
        return saved

    def _load_entries(self, entries: Mapping[Weight, tuple[Header, Entry]]) -> None:
        for weight, (header, entry) in entries.items():
            state = self._states[weight]
            for name, spread in self._expected(weight, header).items():
                checkpoint.restore(entry[name], spread, weight, spread.local)
            state.step, state.since_refresh = header["step"], header["since_refresh"]
            state.stream = header["stream"]
            is_first = groups.my_rank() == weight.ranks[0]
            state.skipped_entries.fill_(header["skipped_entries"] if is_first else 0)
