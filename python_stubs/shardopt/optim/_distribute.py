"""Runs an unmodified optimizer class on whole parameters at their owners."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, NoReturn, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.optim import Optimizer

from shardopt._torch_private import clear_state_dict_hooks, local_of, tree_leaves
from shardopt.distributed import checkpoint
from shardopt.distributed.boxes import Box
from shardopt.distributed.checkpoint import Spread
from shardopt.distributed.plan import Unit
from shardopt.distributed.roster import Roster
from shardopt.distributed.weights import Weight, unpack
from shardopt.optim._call import Call
from shardopt.optim._common import Group, Params, group_options, sort_by_name
from shardopt.optim._matching import Entry, Header, refusal
from shardopt.optim._owned import Owned
from shardopt.optim._sharded import Counts, ShardedOptimizer

T = TypeVar("T", bound=Optimizer)

# Besides `step`, the methods that are known to change the weights.
WEIGHT_METHODS = ("train", "eval", "ema_update", "copy_emas_to_params", "copy_params_to_emas")
# A preconditioner's side is taken to be at most this, when the cost of a parameter is guessed.
ASSUMED_MAX_SIDE = 8192
TRIAL_STEPS = 3
SPARE_BYTES = 4096


def _whole_unit(weight: Weight) -> Unit:
    box = Box.whole(weight.shape)
    sides = [side for side in weight.shape if side <= ASSUMED_MAX_SIDE and len(weight.shape) > 1]
    flops = box.numel + sum(side * (box.numel + side**2 / 4) for side in sides)
    return Unit(weight, box, flops, 2 * box.numel + 2 * sum(side**2 for side in sides))


class Recipe(NamedTuple):
    """How a weight's instance is built."""

    options: Group | None  # of its group, if it came in one
    named: bool
    first_options: Group  # its group's, once the constructor had filled them in


class Distributed(ShardedOptimizer):
    """Mixed in ahead of the wrapped class. The object itself only holds the options."""

    wrapped: ClassVar[type[Optimizer]]

    def _check_supported(self) -> None:
        """For a library's adapter: refuses options that couple different parameters."""

    def _prepare(self, instance: Optimizer) -> None:
        """For a library's adapter: adjusts a new instance."""

    def __init__(
        self,
        params: Params,
        *args: Any,
        model: nn.Module | None = None,
        group: ProcessGroup | None = None,
        **kwargs: Any,
    ) -> None:
        if isinstance(params, Tensor):
            raise TypeError("params must be an iterable of tensors or groups, not one tensor")
        listed, model = unpack(params, model)
        self._arguments = args, kwargs
        self._stand_ins: dict[Tensor, Weight] = {}
        self._given: dict[Weight, Recipe] = {}
        self._set_up(model, group)
        self._built = False

        # The wrapped constructor checks its arguments on every rank, and sees true shapes.
        given: list[Any] = list(listed)
        if given and isinstance(given[0], dict):
            stand_ins: Any = [self._with_stand_ins(each, True) for each in given]
        else:
            stand_ins = self._with_stand_ins({"params": given}, False)["params"]
        super().__init__(stand_ins, *args, **kwargs)
        self.state.clear()
        self._step_supports_amp_scaling = False  # GradScaler must unscale: instances never see it
        clear_state_dict_hooks(self)  # the wrapped class's own expect its own state dicts
        self._first_attributes = self._attributes()
        self._built = True
        self._take_in_groups(self.param_groups)
        self._plan_first_groups()

    def _start_afresh(self, previous: Mapping[Weight, Weight]) -> None:
        self._roster = Roster(channels=2)
        self._owned: dict[Weight, Owned] = {}
        self._streams: dict[Weight, tuple[str, int]] = {}  # a name for random numbers, and steps
        self._rooms: dict[Weight, int] = {}
        given = {}
        for weight, index in self._group_of.items():
            options = group_options(self.param_groups[index])
            recipe = Recipe(options, "param_names" in self.param_groups[index], options)
            given[weight] = self._given.get(previous.get(weight, weight), recipe)
        self._given = given

    def _attributes(self) -> Group:
        simple = (bool, int, float, str)
        return {k: v for k, v in vars(self).items() if k[0] != "_" and isinstance(v, simple)}

    def _with_stand_ins(self, group: Group, as_group: bool) -> Group:
        given = [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
        named = bool(given) and isinstance(given[0], tuple)
        names = [name for name, _ in given] if named else group.get("param_names")
        members: list[Any] = []
        for weight in self._binding.reader.read([p for _, p in given] if named else given, names):
            empty = torch.empty(weight.shape, dtype=weight.param.dtype, device="meta")
            stand_in = nn.Parameter(empty, weight.param.requires_grad)
            self._stand_ins[stand_in] = weight
            self._given[weight] = Recipe(
                group_options(group) if as_group else None, bool(names), {}
            )
            members.append((weight.name, stand_in) if names else stand_in)
        return group_options(group) | {"params": members}

    def add_param_group(self, param_group: Group) -> None:
        if not self._built:
            super().add_param_group(param_group)
        elif self._is_being_rebuilt():
            self._add_unread(param_group)
        else:
            known = len(self.param_groups)
            super().add_param_group(self._with_stand_ins(param_group, True))
            self._take_in_groups(self.param_groups[known:])
            self._plan_new_groups()

    def _take_in_groups(self, last_groups: list[Group]) -> None:
        """Puts the real parameters in place of the stand-ins, for zero_grad and the like."""
        self._check_supported()
        for index, group in enumerate(last_groups, len(self.param_groups) - len(last_groups)):
            weights = [self._stand_ins.pop(stand_in) for stand_in in group["params"]]
            for weight in weights:
                self._group_of[weight] = index
                self._given[weight].first_options.update(group_options(group))
            names = {weight.param: weight.name for weight in weights}
            group["params"] = list(names)
            if "param_names" in group:
                group["param_names"] = list(names.values())
            sort_by_name(group)

    def _units_for(self, weight: Weight) -> list[Unit]:
        # A plain parameter needs no exchange, and an empty one no optimizer.
        return [] if weight.is_plain or 0 in weight.shape else [_whole_unit(weight)]

    def _make_state(self, weight: Weight) -> None:
        self._streams[weight] = weight.name, 0
        self._show_state(weight, {"instance": []})
        is_mine = self._roster.owned(weight) or (weight.is_plain and 0 not in weight.shape)
        if is_mine and not weight.param.is_meta:
            self._owned[weight] = self._instantiate(
                weight, weight.param if weight.is_plain else None
            )

    def __getstate__(self) -> NoReturn:
        raise TypeError("a distributed optimizer cannot be copied or pickled; use its state_dict()")

    def _instantiate(self, weight: Weight, param: Tensor | None) -> Owned:
        """Without a `param`, on zeros."""
        if param is None:
            param = nn.Parameter(local_of(weight.param).new_zeros(weight.shape))
        options, named, first_options = self._given[weight]
        members = [(weight.name, param) if named else param]
        args, kwargs = self._arguments
        instance = object.__new__(self.wrapped)  # a patched class's own __new__ would distribute
        params: Any = members if options is None else [options | {"params": members}]
        self.wrapped.__init__(instance, params, *args, **kwargs)
        self._prepare(instance)
        return Owned(param, instance, dict(first_options), dict(self._first_attributes))

    def _update(self) -> None:
        self._check_supported()
        self._streams = {w: (name, steps + 1) for w, (name, steps) in self._streams.items()}
        self._on_owners(lambda instance: instance.step(), with_gradients=True)

    @torch.no_grad()
    def _on_owners(self, method: Callable[[Optimizer], Any], with_gradients: bool) -> None:
        Call(self, method, with_gradients).run()

    def _counts(self, weight: Weight) -> Counts:
        if weight not in self._owned:
            return Counts(0, 0, 0)
        owned = self._owned[weight]
        leaves = tree_leaves(list(owned.optimizer.state.values()))
        return Counts(owned.skipped, 0, sum(t.nbytes for t in leaves if isinstance(t, Tensor)))

    def _identity(self, weight: Weight) -> Header:
        package = self.wrapped.__module__.partition(".")[0]
        return {"algorithm": f"{package}.{self.wrapped.__name__}", "shape": weight.shape}

    def _room_for(self, weight: Weight) -> int:
        """The bytes that an instance will need, found by stepping a scratch one.

        A distributed load fills tensors that are made beforehand, by an optimizer that has not
        stepped yet, so their sizes cannot depend on how far the state has been built.
        """
        if weight not in self._rooms:
            scratch = self._instantiate(weight, None)

            def random_step(instance: Optimizer) -> None:
                scratch.param.grad = torch.randn_like(scratch.param)
                instance.step()

            if hasattr(scratch.optimizer, "train"):  # schedule-free ones start out refusing to step
                scratch.optimizer.train()
            for seed in range(TRIAL_STEPS):
                scratch.call(random_step, seed)
            if hasattr(scratch.optimizer, "ema_update"):
                scratch.optimizer.ema_update()
            self._rooms[weight] = (scratch.to_bytes().numel() // SPARE_BYTES + 2) * SPARE_BYTES
        return self._rooms[weight]

    def _spread(self, weight: Weight, header: Header, local: Tensor | None) -> dict[str, Spread]:
        box = Box.whole((header["length"],))
        owner = next((unit.owner for unit in self._roster.units[weight]), 0)
        holders = {box: [owner]} if box.numel else {}
        own = {} if local is None else {box: local}
        return {"instance": Spread((header["room"],), torch.uint8, holders, own)}

    def _expected(self, weight: Weight, header: Header) -> dict[str, Spread]:
        return self._spread(weight, header, None)

    def _saved(self) -> dict[Weight, tuple[Header, dict[str, Spread]]]:
        own: dict[Weight, Header] = {weight: {} for weight in self._roster.units}
        with self._roster.all_or_none():
            data = {weight: owned.to_bytes() for weight, owned in self._owned.items()}
            for weight, owned in self._owned.items():
                length, device = data[weight].numel(), owned.device_type
                room = max(length, self._room_for(weight))
                own[weight] = {"length": length, "room": room, "device": device}
                own[weight]["skipped"] = owned.skipped
        saved = {}
        for weight, replies in self._roster.gather(own).items():
            header: Header = {"length": 0, "room": 1} | max(replies, key=len)  # the owner's
            header["stream"], header["step"] = self._streams[weight]
            saved[weight] = header, self._spread(weight, header, data.get(weight))
        return saved

    def _read(self, weight: Weight, data: Tensor, header: Header) -> dict[str, Any]:
        try:
            return self._owned[weight].read(data, header["device"])
        except Exception as error:
            raise refusal(
                f"the state of {weight.label} is damaged, or is not data ({error})"
            ) from None

    def _load_entries(self, entries: Mapping[Weight, tuple[Header, Entry]]) -> None:
        loaded = {weight: owned for weight, owned in self._owned.items() if weight in entries}
        data = {w: torch.empty(entries[w][0]["length"], dtype=torch.uint8) for w in loaded}
        for weight, (header, entry) in entries.items():
            spread = self._spread(weight, header, data.get(weight))["instance"]
            checkpoint.restore(entry["instance"], spread, weight, spread.local)
        with self._roster.all_or_none():
            read = {w: self._read(w, data.pop(w), entries[w][0]) for w in loaded}
        for weight, (header, _) in entries.items():
            self._streams[weight] = header["stream"], header["step"]
        for weight, owned in loaded.items():
            owned.restore(read[weight])
            owned.skipped = entries[weight][0]["skipped"]
            self._show_state(weight, {"instance": list(owned.optimizer.state.values())})


def _collective(name: str) -> Callable[..., Distributed]:
    def method(self: Distributed, *args: Any, **kwargs: Any) -> Distributed:
        self._catch_up()
        self._has_progress = True
        self._on_owners(lambda own: getattr(own, name)(*args, **kwargs), with_gradients=False)
        return self

    return method


_classes: dict[tuple[type, type], type[Distributed]] = {}


def distributed_class(cls: type[Optimizer], mixin: type[Distributed]) -> type[Distributed]:
    if (cls, mixin) not in _classes:
        methods = {name: _collective(name) for name in WEIGHT_METHODS if hasattr(cls, name)}
        namespace = {"wrapped": cls, "__module__": cls.__module__, "__doc__": cls.__doc__}
        _classes[cls, mixin] = type(cls.__name__, (mixin, cls), namespace | methods)
    return _classes[cls, mixin]


def distribute(cls: type[T]) -> Callable[..., T]:
    """A subclass of `cls` for sharded parameters: the same constructor, plus `model=` and `group=`.

    Each parameter gets an instance of `cls` on one rank, which sees it whole. So anything that
    `cls` computes across parameters, such as a global norm, becomes per parameter.
    """
    if not (isinstance(cls, type) and issubclass(cls, Optimizer)):
        raise TypeError(f"distribute takes a subclass of torch.optim.Optimizer, not {cls!r}")
    if issubclass(cls, ShardedOptimizer):
        return cls
    return cast(type[T], distributed_class(cls, Distributed))
