"""What every optimizer on the exchange does alike: closures, state dicts and statistics.

docs/checkpoints.md describes the format.
"""

import copy
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from shardopt._torch_private import (
    called_by_fsdp1_checkpointing,
    is_fsdp1_parameter,
    state_dict_hooks,
)
from shardopt.distributed import checkpoint
from shardopt.distributed.checkpoint import Spread
from shardopt.distributed.plan import Unit
from shardopt.distributed.roster import Roster
from shardopt.distributed.weights import WRAPPERS, Weight
from shardopt.optim._common import Group, group_options, is_trained
from shardopt.optim._matching import (
    Entry,
    Found,
    Header,
    check_identity,
    check_tensors,
    encode_header,
    find,
)

# Stands for an option that is code, which a checkpoint does not hold. A load leaves it as it is.
NOT_SAVED = "<function>"
FSDP1_ADVICE = (
    "FSDP1's optimizer state dicts take state to be shaped like the flat parameter, which matrix "
    "state is not. Save optimizer.named_state_dict(), and give it to optimizer.load_state_dict()."
)


class Counts(NamedTuple):
    skipped: int
    failed_refreshes: int
    state_bytes: int


def sort_by_name(group: Group) -> None:
    """Positions are the keys of a state dict, so they must not depend on how a rank listed them."""

    def natural(pair: tuple[str, Tensor]) -> str:
        return re.sub(r"\d+", lambda digits: digits[0].zfill(12), WRAPPERS.sub("", pair[0]))

    if "param_names" in group:
        pairs = sorted(zip(group["param_names"], group["params"], strict=True), key=natural)
        group["param_names"], group["params"] = [n for n, _ in pairs], [p for _, p in pairs]


class ShardedOptimizer(Optimizer):
    # The options that decide how a weight is cut and what state it has. A load leaves them.
    _structural: ClassVar[tuple[str, ...]] = ()
    _roster: Roster
    _group_of: dict[Weight, int]  # every weight, frozen ones too

    def _units_for(self, weight: Weight) -> list[Unit]:
        raise NotImplementedError

    def _make_state(self, weight: Weight) -> None:
        raise NotImplementedError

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

    def _adopt(self, also: Collection[Weight] = (), compare_all: bool = False) -> None:
        """Plans, and makes state for, the weights that have become trainable. Collective.

        With `compare_all` the ranks of every mesh meet, even those that see nothing new on it.
        """
        unplanned = (weight for weight in self._group_of if weight not in self._roster.units)
        fresh = {w: self._units_for(w) for w in unplanned if is_trained(w) or w in also}
        self._roster.add(fresh, self._group_of if compare_all else ())
        for weight in fresh:
            self._make_state(weight)

    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        with torch.enable_grad():
            return closure()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else self._evaluate(closure)
        with torch.no_grad():
            self._adopt()
            self._update()
        return loss

    def stats(self) -> dict[str, dict[str, int]]:
        """By parameter name: `skipped`, `failed_refreshes` and `state_bytes`. Collective.

        All are totals over the parameter's matrices and ranks; `local_state_bytes` is this rank's.
        """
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
        self._adopt()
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
        return {n: NOT_SAVED if callable(v) else _copied(v) for n, v in options if n != "params"}

    def _after_hooks(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        for hook in state_dict_hooks(self, "state_dict_post"):
            state_dict = hook(self, state_dict) or state_dict
        return state_dict

    @torch.no_grad()
    def named_state_dict(self) -> dict[str, Any]:
        """A state dict keyed by parameter name throughout, for FSDP1 and for pipeline stages.

        `load_state_dict` takes it. Collective.
        """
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
        state_dict = dict(state_dict)
        for hook in state_dict_hooks(self, "load_state_dict_pre"):
            state_dict = hook(self, state_dict) or state_dict
        self._adopt()
        with self._roster.all_or_none():
            entries, options = self._find(state_dict)
        self._adopt(also=entries)  # frozen now, but trained before the save
        with self._roster.all_or_none():
            for weight, (header, entry) in entries.items():
                check_identity(weight, header, self._identity(weight))
                check_tensors(weight, entry, self._expected(weight, header))
        self._load_entries(self._in_order(entries))
        for index, saved in options.items():
            free = {name: value for name, value in saved.items() if name not in self._structural}
            _take_options(self.param_groups[index], free)
        for hook in state_dict_hooks(self, "load_state_dict_post"):
            hook(self)


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else copy.copy(value)


def _take_options(group: Group, saved: Group) -> None:
    for name, value in group_options(saved).items():
        if isinstance(group.get(name), Tensor):  # a scheduler or a compiled graph may hold it
            group[name].copy_(torch.as_tensor(value))
        elif not (isinstance(value, str) and value == NOT_SAVED):
            group[name] = _copied(value)
