"""Pairs a saved state dict with an optimizer's weights, or says why not. Changes nothing."""

import json
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from shardopt.distributed import checkpoint
from shardopt.distributed.checkpoint import Spread
from shardopt.distributed.weights import Weight
from shardopt.optim._common import Group, group_options, is_trained

FORMAT = 1
HEADER_BYTES = 512

Header: TypeAlias = dict[str, Any]
Entry: TypeAlias = dict[str, Any]


class Found(NamedTuple):
    """What a state dict has for an optimizer."""

    entries: dict[Weight, tuple[Header, Entry]]
    options: dict[int, Group]


def refusal(cause: str) -> ValueError:
    return ValueError(f"cannot load this optimizer state: {cause}. Nothing was changed.")


def encode_header(identity: Header, rest: Header) -> Tensor:
    """A tensor, since PyTorch's flattened mode takes no strings. Its size must not change."""
    size = HEADER_BYTES * (2 + len(json.dumps(identity)) // HEADER_BYTES)
    text = json.dumps({"format": FORMAT, **identity, **rest}).ljust(size)
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)


def header_of(key: object, entry: Any) -> Header:
    if not isinstance(entry, Mapping) or not isinstance(entry.get("header"), Tensor):
        raise refusal(f"the state for {key} has no header, so no shardopt optimizer wrote it")
    try:
        header: Header = json.loads(bytes(entry["header"].tolist()))
    except (TypeError, ValueError):
        raise refusal(f"the header for {key} is damaged") from None
    if header["format"] > FORMAT:
        raise refusal(
            f"it has format {header['format']}, and this shardopt reads up to {FORMAT}; upgrade it"
        )
    return header


def _keys_of(
    weights: Collection[Weight], own_groups: list[Group], headers: Mapping[Any, Header], groups: Any
) -> dict[Weight, Any]:
    """Each weight's key in the saved state: by name where both sides have names."""
    by_name = {header["name"]: key for key, header in headers.items()}
    if None not in by_name and all(weight.saved_name for weight in weights):
        return {weight: by_name.get(weight.saved_name) for weight in weights}
    if isinstance(groups, Mapping):
        return {weight: weight.key for weight in weights}
    # Named parameters are sorted, so their positions are not those of unnamed ones.
    sorted_here = any("param_names" in group for group in own_groups)
    sorted_there = any("param_names" in group for group in groups)
    if sorted_here != sorted_there and all(isinstance(key, int) for key in headers):
        wanted = "named_parameters()" if sorted_there else "parameters()"
        raise refusal(f"it was saved by an optimizer built from {wanted}; build this one so too")
    sizes = [[len(group["params"]) for group in each] for each in (groups, own_groups)]
    if sizes[0] != sizes[1]:
        raise refusal(f"its groups have {sizes[0]} parameters, and the optimizer's {sizes[1]}")
    keys = {
        param: key
        for own, saved in zip(own_groups, groups, strict=True)
        for param, key in zip(own["params"], saved["params"], strict=True)
    }
    return {weight: keys[weight.param] for weight in weights}


def _options_of(
    keys: Mapping[Weight, Any], group_of: Mapping[Weight, int], count: int, groups: Any
) -> dict[int, Group]:
    options: dict[int, Group] = {}
    for weight, key in keys.items():
        if isinstance(groups, Mapping):
            saved = groups.get(weight.key)
        else:
            saved = next((group for group in groups if key in group["params"]), None)
        if saved is not None:
            chosen = options.setdefault(group_of[weight], saved)
            if repr(group_options(chosen)) != repr(group_options(saved)):
                raise refusal(
                    f"{weight.label} was saved in another parameter group than its fellows"
                )
    if not isinstance(groups, Mapping) and len(groups) == count:
        return dict(enumerate(groups)) | options  # with the groups that have no state yet
    return options


def find(
    state_dict: Mapping[str, Any], own_groups: list[Group], group_of: Mapping[Weight, int]
) -> Found:
    """Each weight's saved state, which only a frozen one may lack, and each group's options."""
    if not {"state", "param_groups"} <= state_dict.keys():
        raise refusal("it lacks `state` or `param_groups`")
    state, groups = state_dict["state"], state_dict["param_groups"]
    headers = {key: header_of(key, entry) for key, entry in state.items()}
    keys = _keys_of(group_of, own_groups, headers, groups)
    if missing := [w.label for w, key in keys.items() if key not in state and is_trained(w)]:
        raise refusal(f"it has no state for {', '.join(missing)}")
    if extra := [str(headers[key]["name"] or key) for key in state.keys() - set(keys.values())]:
        raise refusal(f"it has state for {', '.join(sorted(extra))}, which this optimizer lacks")
    entries = {weight: (headers[key], state[key]) for weight, key in keys.items() if key in state}
    return Found(entries, _options_of(keys, group_of, len(own_groups), groups))


def check_identity(weight: Weight, header: Header, identity: Header) -> None:
    for field, own in json.loads(json.dumps(identity)).items():
        if header.get(field) != own:
            raise refusal(
                f"{weight.label} was saved with {field} {header.get(field)}, but has {own}"
            )


def check_tensors(weight: Weight, entry: Entry, expected: Mapping[str, Spread]) -> None:
    for name, spread in expected.items():
        if cause := checkpoint.mismatch(entry.get(name), spread, weight):
            raise refusal(f"{name} of {weight.label} {cause}")
