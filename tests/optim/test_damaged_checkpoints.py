"""A state dict that cannot be right is refused on every rank, and nothing changes."""

import json

import pytest
import torch
import torch.distributed as dist

from tests.support import ranks
from tests.support.selection import crossed
from tests.support.training import Training, assert_same, optimizer_class, train

NAMES = ["SOAP", "torch.optim/Adam"]


def mixed(name, layout, other_run):
    with optimizer_class(name) as cls:
        training, other = (Training(cls, name, layout) for _ in range(2))
        training.run(range(2))
        other.run(range(5, 7) if other_run else range(3))
        files = [each.optimizer.state_dict() for each in (training, other)]
        training.run(range(2, 4))
        steps = "2 of one save, and rank 1 from step " + ("2" if other_run else "3")
        with pytest.raises(ValueError, match=f"from step {steps} of another.*Nothing was changed"):
            training.optimizer.load_state_dict(files[dist.get_rank()])
        return training.run(range(4, 6))


@pytest.mark.parametrize(
    ("name", "layout", "other_run"), crossed(NAMES, ["fsdp2", "fsdp1-flat"], [False, True])
)
def test_files_of_different_saves_are_refused(name, layout, other_run):
    wanted = ranks.run(1, train, name, None, 6)[0]
    assert_same(ranks.run(2, mixed, name, layout, other_run), wanted)


def with_header(state_dict, key, header):
    text = torch.tensor(list(json.dumps(header).encode()), dtype=torch.uint8)
    entry = state_dict["state"][key] | {"header": text}
    return state_dict | {"state": state_dict["state"] | {key: entry}}


def damaged(state_dict):
    for key in (min(state_dict["state"]), max(state_dict["state"])):
        header = json.loads(bytes(state_dict["state"][key]["header"].tolist()))
        yield with_header(state_dict, key, list(header))
        for field in header.keys() - {"sum"}:  # which the first release did not write
            if header[field] is not None:
                yield with_header(state_dict, key, {k: header[k] for k in header.keys() - {field}})
            yield with_header(state_dict, key, header | {field: [-1]})
        yield with_header(state_dict, key, header | {"step": -1})
    group = state_dict["param_groups"][0]
    yield state_dict | {"param_groups": [group | {"betas": (2.0, 0.5)}]}
    yield state_dict | {"param_groups": [{k: v for k, v in group.items() if k != "params"}]}


@pytest.mark.parametrize("name", NAMES)
def test_any_missing_or_wrong_field_is_refused(name):
    with optimizer_class(name) as cls:
        training = Training(cls, name, None)
        training.run(range(2))
        state_dict = training.optimizer.state_dict()
        training.run(range(2, 4))
        for each in damaged(state_dict):
            with pytest.raises(ValueError, match="Nothing was changed"):
                training.optimizer.load_state_dict(each)
        assert_same([training.run(range(4, 6))], train(name, None, 6))
