"""Probes a class under the options that the user gave, and tells the user what that shows."""

import copy
import math
import warnings
from collections.abc import Sequence
from types import GeneratorType
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

from shardopt._torch_private import tree_leaves
from shardopt.distributed.boxes import Shape
from shardopt.optim.engines.foreign.alone import CommunicationError, has_other_ranks
from shardopt.optim.engines.foreign.factory import Factory, Recipe
from shardopt.optim.engines.foreign.instance import changes
from shardopt.optim.engines.foreign.probe import Findings, Probe, Sample
from shardopt.optim.engines.foreign.streams import EVERY
from shardopt.optim.options import Group

MAX_GROUPS = 4
MAX_SHAPES = 3  # in each group
LARGER_SIDE = 64  # for a class whose options do not fit the tiny shapes
MAX_REPEATS = 8  # after options change in mid-run
MAX_REMEMBERED = 256

# With the arguments, so that no other function is given an address that is in the key.
_remembered: dict[tuple[type, str], tuple[Findings, Any]] = {}


def _copied(value: Any) -> Any:
    """So that a probe leaves the user's generators and schedules where they were."""
    try:
        return value if isinstance(value, nn.Module | Optimizer) else copy.deepcopy(value)
    except Exception:
        return value


def _roughly(value: Any) -> Any:
    """A number's order of magnitude, so that a schedule does not ask for a probe in each step."""
    if type(value) in (int, float) and value and math.isfinite(value):
        return value > 0, round(math.log10(abs(value)))
    if isinstance(value, tuple | list):
        return list(map(_roughly, value))
    return Tensor if isinstance(value, Tensor) else value


def _telling(shapes: Sequence[Shape]) -> list[int]:
    """The first two, one with each number of dimensions, and two matrices of one shape."""
    by_length = {len(shape): index for index, shape in reversed(list(enumerate(shapes)))}
    chosen = {0, min(1, len(shapes) - 1), *sorted(by_length.values())[:MAX_SHAPES]}
    first_with: dict[Shape, int] = {}
    for index, shape in enumerate(shapes):
        if first_with.setdefault(shape, index) != index and len(shape) > 1:
            return sorted(chosen | {first_with[shape], index})
    return sorted(chosen)


class Inspector:
    def __init__(self, factory: Factory, exact: bool) -> None:
        self.factory, self.exact = factory, exact
        self.findings = Findings()
        self._name = factory.cls.__name__
        self._now: dict[str, Group] = {}  # by weight, the options that have changed in mid-run
        self._kinds: dict[str, str] = {}  # and roughly what they were when last probed
        self._repeats = 0
        self._said: set[str] = set()

    def _kind(self, options: Group) -> str:
        read = self.factory.keys | self.factory.defaults.keys()
        kinds = {k: _roughly(v) for k, v in options.items() if k in read and k != "lr"}
        return repr(kinds | {"weight_decay": kinds.get("weight_decay") not in (0, None)})

    def _groups(self) -> list[dict[str, Recipe]]:
        """Those that differ in their options come first."""
        groups: dict[int, dict[str, Recipe]] = {}
        for name, recipe in self.factory.recipes.items():
            if not recipe.form.is_adamw and 0 not in recipe.shape:
                groups.setdefault(recipe.given, {})[name] = recipe
        distinct: dict[str, dict[str, Recipe]] = {}
        for group in groups.values():
            name, recipe = next(iter(group.items()))
            distinct.setdefault(self._kind(self._now.get(name, recipe.first_options)), group)
        others = [group for group in groups.values() if group not in distinct.values()]
        return [*distinct.values(), *others[:1]][:MAX_GROUPS]

    def _samples(self, is_tiny: bool) -> list[Sample]:
        """Sides that are equal stay so, since a class may stack or pair its parameters."""
        chosen = []
        for group in self._groups():
            parts = [(n, s, r.dtype) for n, r in group.items() for s in r.form.shapes(r.shape)]
            chosen += [parts[index] for index in _telling([shape for _, shape, _ in parts])]
        sides = sorted({side for _, shape, _ in chosen for side in shape if side > 2})
        limits = {side: 3 + rank if is_tiny else LARGER_SIDE for rank, side in enumerate(sides)}
        samples: list[Sample] = []
        for name, shape, dtype in chosen:
            small = tuple(min(side, limits.get(side, side)) for side in shape)
            samples.append(Sample(name, small, dtype, any(s.shape == small for s in samples)))
        if len(samples) > 1 and all(sample.is_twin for sample in samples[1:]) and samples[0].shape:
            doubled = tuple(2 * side for side in samples[0].shape)
            samples.append(samples[-1]._replace(shape=doubled, is_twin=False))
        return samples

    def _build(self, params: Sequence[tuple[str, Tensor]]) -> Optimizer:
        optimizer = self.factory.construct(params, _copied)
        names = {param: name for name, param in params}
        for group in optimizer.param_groups if self._now else ():
            name = next((names[p] for p in group["params"] if p in names), params[0][0])
            changed = changes(
                self._now.get(name, {}), dict(self.factory.recipes[name].first_options)
            )
            group.update({key: _copied(value) for key, value in changed.items()})
        return optimizer

    def _probed(self, samples: list[Sample], device: torch.device) -> Findings:
        factory = self.factory
        recipes = [factory.recipes[sample.name] for sample in samples]
        options = [
            self._now.get(s.name, r.first_options) for s, r in zip(samples, recipes, strict=True)
        ]
        layout = [(recipe.given - recipes[0].given, recipe.named) for recipe in recipes]
        given = factory.args, factory.kwargs, options, type(factory.adapter)
        key = factory.cls, repr([given, samples, layout, device, has_other_ranks()])
        if key not in _remembered:
            values = [*factory.attributes.values(), *(v for own in options for v in own.values())]
            counts = [value for value in (*values, *factory.arguments) if type(value) is int]
            findings = Probe(self._name, self._build, samples, device, counts).run()
            if len(_remembered) == MAX_REMEMBERED:
                _remembered.clear()
            _remembered[key] = findings, given
        return _remembered[key][0]

    def _warn(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            warnings.warn(message, stacklevel=4)

    def check_arguments(self) -> None:
        factory = self.factory
        for value in factory.arguments:
            listed = list(value) if isinstance(value, set | frozenset) else tree_leaves(value)
            if isinstance(value, GeneratorType) or any(isinstance(x, nn.Parameter) for x in listed):
                raise NotImplementedError(
                    f"{self._name} was given parameters in another argument than its first, and "
                    "those would not reach their owners. Put them all in the first, with "
                    "algorithm='adamw' in a group for AdamW, or build an optimizer for each."
                )
            if isinstance(value, ProcessGroup | DeviceMesh) and value.size() > 1:
                raise CommunicationError(self._name, f"it was given a {type(value).__name__}")
        for name, value in (factory.attributes | factory.defaults | factory.kwargs).items():
            if name.lstrip("_") == "world_size" and type(value) is int and value > 1:
                raise CommunicationError(self._name, f"its {name} is {value}")

    def inspect(self, device: torch.device) -> None:
        """Not collective, but every rank finds the same. `device` is that of the weights."""
        failure, cpu = None, torch.device("cpu")
        for is_tiny, place in ((True, cpu), (False, cpu if device.type == "meta" else device)):
            if not (samples := self._samples(is_tiny)):
                return
            try:
                self._note(self._probed(samples, place))
                return
            except (CommunicationError, Warning):
                raise
            except Exception as error:
                failure = error
        self.findings = self.findings._replace(streams=EVERY)
        if not self.exact and len(samples) > 1:
            self._warn(
                f"{self._name} could not be stepped on small parameters ({failure!r}), so whether "
                f"it couples them is unknown. If it does, {self._advice()}"
            )

    def _advice(self) -> str:
        call = self.factory.adapter.exact_call.format(name=self._name)
        return f"{call} gives its own result, with all of its state on every rank."

    def _note(self, new: Findings) -> None:
        self.findings = Findings(*(a | b for a, b in zip(self.findings, new, strict=True)))  # type: ignore[operator]
        if new.couples and not self.exact:
            self._warn(
                f"{self._name} couples its parameters: the step of one depends on the others, as "
                "with a global norm or a pooled rate. Distributed, it takes that for each "
                f"parameter alone, which is another algorithm. {self._advice()}"
            )

    def warn_if_unaveraged(self) -> None:
        """For whole parameters among several ranks, which nothing says are replicas."""
        if self.findings.communicates:
            self._warn(
                f"{self._name} calls torch.distributed, and distributed it sees a world of one "
                "rank, so it averages no gradients. If they are averaged already, as under "
                "DistributedDataParallel, say so with group=."
            )

    def follow(self, names: Sequence[str], options: Group, device: torch.device) -> None:
        """Probes again, if the group of these weights has other options than it was probed with."""
        kind, first = self._kind(options), self.factory.recipes[names[0]].first_options
        before = self._kinds.get(names[0]) or self._kind(first)
        self._kinds[names[0]] = kind
        if kind != before and self._repeats < MAX_REPEATS:
            self._repeats += 1
            self._now |= dict.fromkeys(names, options)
            self.inspect(device)
