"""What every optimizer on the exchange does alike: closures, state dicts and statistics.

docs/checkpoints.md describes the format.
"""

import copy
import dataclasses
import enum
import warnings
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardopt._torch_private import (
    called_by,
    called_by_fsdp1_checkpointing,
    called_to_apply_in_backward,
    called_to_fill_state,
    is_fsdp1_parameter,
    is_in_backward,
    local_of,
    state_dict_hooks,
)
from shardopt.distributed import checkpoint
from shardopt.distributed.checkpoint import Spread
from shardopt.distributed.weights import Weight
from shardopt.optim._common import Group, group_options
from shardopt.optim._in_backward import check_applied_in_backward, check_step_in_backward
from shardopt.optim._matching import (
    Entry,
    Found,
    Header,
    check_identity,
    check_tensors,
    encode_header,
    find,
    header_of,
)
from shardopt.optim._planned import PlannedOptimizer, Progress

# Stands for an option that is code, which a checkpoint does not hold. A load leaves it as it is.
NOT_SAVED = "<function>"
# Accelerate moves an optimizer to its device through a state dict, before it shards the model. That
# would put the whole state on every rank, and ours follows its parameters anyway. So it gets this.
NOTHING_TO_MOVE = "shardopt_state_follows_its_parameters"
FSDP1_ADVICE = (
    "FSDP1's optimizer state dicts take state to be shaped like the flat parameter, which matrix "
    "state is not. Save optimizer.named_state_dict(), and give it to optimizer.load_state_dict()."
)


class Counts(NamedTuple):
    skipped: int
    failed_refreshes: int
    state_bytes: int


class ShardedOptimizer(PlannedOptimizer):
    # The options that decide how a weight is cut and what state it has. A load leaves them.
    _structural: ClassVar[tuple[str, ...]] = ()
    _may_step_in_backward = False

    def _update(self) -> None:
        raise NotImplementedError

    def _identity(self, weight: Weight) -> Header:
        """What must be the same in a checkpoint for its state to mean the same."""
        raise NotImplementedError

    def _saved(self) -> dict[Weight, tuple[Header, dict[str, Spread]]]:
        """Each weight's counters, the same on all its ranks, and its tensors. Collective."""
        raise NotImplementedError

    def _expected(self, weight: Weight, header: Header) -> dict[str, Spread]:
        """The tensors that go with a saved header."""
        raise NotImplementedError

    def _load_entries(self, entries: Mapping[Weight, tuple[Header, Entry]]) -> None:
        """Takes over checked state. Collective."""
        raise NotImplementedError

    def _counts(self, weight: Weight) -> Counts:
        """This rank's share."""
        raise NotImplementedError

    def _plan_first_groups(self) -> None:
        if called_to_apply_in_backward():  # here every rank is present to be told
            check_applied_in_backward(self._group_of, self._listed())
        super()._plan_first_groups()

    def _listed(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        with torch.enable_grad():
            return closure()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else self._evaluate(closure)
        if not self._may_step_in_backward and is_in_backward():
            check_step_in_backward(self._group_of, self._listed())
            self._may_step_in_backward = True
        with torch.no_grad():
            if not self.state and called_to_fill_state():  # a framework has cleared it
                self._catch_up()
                return loss
            self._prepare_step()
            self._has_progress = True
            self._update()
        return loss

    def _has_gradients(self) -> bool:
        return any(p.grad is not None for group in self.param_groups for p in group["params"])

    def _prepare_step(self) -> None:
        """Parameters that the model has replaced show themselves by getting no gradients."""
        is_idle = not self._has_gradients()
        self._catch_up(thorough=is_idle or not self._has_progress)
        if self._binding.snapshot and self._binding.snapshot.on_meta:
            label = next(w.label for w in self._group_of if local_of(w.param).is_meta)
            raise RuntimeError(
                f"{label} is on the meta device. If the model has been given real parameters since "
                "the optimizer was built, pass model=, or put them in optimizer.param_groups."
            )
        if is_idle and self._binding.model is None:
            self._warn_if_left_behind()

    def _warn_if_left_behind(self) -> None:
        params = [weight.param for weight in self._roster.units]
        if params and not any(isinstance(p, DTensor) or is_fsdp1_parameter(p) for p in params):
            warnings.warn(
                "none of this optimizer's parameters has a gradient. If the model was sharded or "
                "loaded after the optimizer was built, they are no longer the model's: pass "
                "model=, or build the optimizer afterwards.",
                stacklevel=2,
            )

    def stats(self) -> dict[str, dict[str, int]]:
        """By parameter name: `skipped`, `failed_refreshes` and `state_bytes`. Collective.

        All are totals over the parameter's matrices and ranks; `local_state_bytes` is this rank's.
        """
        self._catch_up()
        own = {weight: self._counts(weight) for weight in self._roster.units}
        return {
            weight.key: {
                **Counts(*map(sum, zip(*counts, strict=True)))._asdict(),
                "local_state_bytes": own[weight].state_bytes,
            }
            for weight, counts in self._roster.gather(own).items()
        }

    def _show_state(self, weight: Weight, tensors: Mapping[str, Any]) -> None:
        """`state` has a checkpoint's keys on every rank: PyTorch reads them to unflatten one."""
        prefix = f"{weight.label}." if is_fsdp1_parameter(weight.param) else ""
        shown = {"header": None, **tensors}
        self.state[weight.param] |= {prefix + name: value for name, value in shown.items()}

    def _entries(self) -> dict[Weight, Entry]:
        for hook in state_dict_hooks(self, "state_dict_pre"):
            hook(self)
        self._catch_up()
        return self._copy_entries()

    def _export(self) -> Progress:
        return {w: (header_of(w.label, entry), entry) for w, entry in self._copy_entries().items()}

    def _import(self, progress: Progress) -> None:
        self._adopt(also=progress)  # frozen now, but trained before the save
        with self._roster.all_or_none():
            for weight, (header, entry) in progress.items():
                check_identity(weight, header, self._identity(weight))
                check_tensors(weight, entry, self._expected(weight, header))
        self._load_entries(self._in_order(progress))

    def _copy_entries(self) -> dict[Weight, Entry]:
        entries = {}
        for weight, (counters, spreads) in self._in_order(self._saved()).items():
            rest = {"name": weight.saved_name, **counters}
            entries[weight] = {
                "header": encode_header(self._identity(weight), rest).to(weight.wire)
            }
            entries[weight] |= {name: checkpoint.export(s, weight) for name, s in spreads.items()}
        return entries

    def _in_order(self, by_weight: Mapping[Weight, Any]) -> dict[Weight, Any]:
        """In the order in which every rank meets its weights."""
        exchanges = (exchange for _, exchange in sorted(self._roster.exchanges.items()))
        return {w: by_weight[w] for each in exchanges for w in each.weights if w in by_weight}

    def _saved_options(self, index: int) -> Group:
        options = self.param_groups[index].items()
        return {n: NOT_SAVED if _is_code(v) else _copied(v) for n, v in options if n != "params"}

    def _after_hooks(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        for hook in state_dict_hooks(self, "state_dict_post"):
            state_dict = hook(self, state_dict) or state_dict
        return state_dict

    @torch.no_grad()
    def named_state_dict(self) -> dict[str, Any]:
        """A state dict keyed by parameter name throughout, for FSDP1 and for pipeline stages.

        `load_state_dict` takes it. Collective.
        """
        self._catch_up()
        ranks = set().union(*(weight.ranks for weight in self._group_of))
        is_part = dist.is_initialized() and len(ranks) < dist.get_world_size()
        if is_part and not all(weight.saved_name for weight in self._group_of):
            raise ValueError(
                "these parameters have no names, so another pipeline stage's would get the same "
                "keys; build the optimizer from named_parameters(), or pass model="
            )
        state = {weight.key: entry for weight, entry in self._entries().items()}
        options = {w.key: self._saved_options(i) for w, i in self._group_of.items()}
        return self._after_hooks({"state": state, "param_groups": options})

    @torch.no_grad()
    def state_dict(self) -> dict[str, Any]:
        """Collective. Under FSDP1, whose flat parameters have no positions, `named_state_dict`."""
        if called_by("accelerate.optimizer.__init__"):
            return {NOTHING_TO_MOVE: True}
        self._catch_up()
        if any(is_fsdp1_parameter(weight.param) for weight in self._group_of):
            if called_by_fsdp1_checkpointing():
                raise RuntimeError(FSDP1_ADVICE)
            return self.named_state_dict()
        positions: dict[Tensor, int] = {}
        groups = []
        for index, group in enumerate(self.param_groups):
            ids = [positions.setdefault(param, len(positions)) for param in group["params"]]
            groups.append(self._saved_options(index) | {"params": ids})
        state = {positions[weight.param]: entry for weight, entry in self._entries().items()}
        return self._after_hooks({"state": dict(sorted(state.items())), "param_groups": groups})

    def _find(self, state_dict: Mapping[str, Any]) -> Found:
        is_flat = any(is_fsdp1_parameter(weight.param) for weight in self._group_of)
        if is_flat and not isinstance(state_dict.get("param_groups"), Mapping):
            raise RuntimeError(FSDP1_ADVICE)
        return find(state_dict, self.param_groups, self._group_of)

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """All or nothing, on every rank. Collective."""
        if NOTHING_TO_MOVE in state_dict:
            return
        state_dict = dict(state_dict)
        for hook in state_dict_hooks(self, "load_state_dict_pre"):
            state_dict = hook(self, state_dict) or state_dict
        self._catch_up()
        with self._roster.all_or_none():
            entries, options = self._find(state_dict)
        self._import(entries)
        self._has_progress, self._set_aside = True, {}
        for index, saved in options.items():
            free = {name: value for name, value in saved.items() if name not in self._structural}
            _take_options(self.param_groups[index], free)
        for hook in state_dict_hooks(self, "load_state_dict_post"):
            hook(self)


def _is_code(option: Any) -> bool:
    """Or else an instance of a library's own class, which a `weights_only` load would refuse."""
    return callable(option) or dataclasses.is_dataclass(option) or isinstance(option, enum.Enum)


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else copy.copy(value)


def _take_options(group: Group, saved: Group) -> None:
    for name, value in group_options(saved).items():
        if isinstance(group.get(name), Tensor):  # a scheduler or a compiled graph may hold it
            group[name].copy_(torch.as_tensor(value))
        elif not (isinstance(value, str) and value == NOT_SAVED):
            group[name] = _copied(value)
