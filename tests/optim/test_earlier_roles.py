"""A checkpoint resumes with the roles that it had, whichever way PyTorch loads it."""

import itertools
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.fsdp import fully_shard

from tests.optim.earlier_roles import Policy, build, run
from tests.support import ranks
from tests.support.placing import mesh_of
from tests.support.saving import OPTIONS
from tests.support.selection import sampled

RELEASED = Path(__file__).parent / "checkpoints/roles/format-1.pt"


def by_parameter(state_dict):
    """As `named_state_dict` and PyTorch's flattened mode have the groups."""
    (group,) = state_dict["param_groups"]
    options = {name: value for name, value in group.items() if name != "params"}
    return state_dict | {"param_groups": dict.fromkeys(group["params"], options)}


def load(model, optimizer, saved, way, directory):
    if way == "plain":
        return optimizer.load_state_dict(saved["by position"])
    if way in ("full", "broadcast"):
        state = {} if way == "broadcast" and dist.get_rank() else saved["by name"]
        return set_optimizer_state_dict(model, optimizer, state, options=OPTIONS[way])
    if way == "stateful":
        dcp.save({"optimizer": saved["by position"]}, checkpoint_id=directory)
        return dcp.load({"optimizer": optimizer}, checkpoint_id=directory)
    written = saved["by name"] if way == "default" else by_parameter(saved["by name"])
    dcp.save(written, checkpoint_id=directory)
    if way == "named":
        state = optimizer.named_state_dict()
        dcp.load(state, checkpoint_id=directory)
        return optimizer.load_state_dict(state)
    state = get_optimizer_state_dict(model, optimizer, options=OPTIONS[way])
    dcp.load(state, checkpoint_id=directory)
    return set_optimizer_state_dict(model, optimizer, state, options=OPTIONS[way])


def resume(name, way, options, directory):
    saved, model = torch.load(RELEASED)[name], Policy()
    model.load_state_dict(saved["weights"])
    if dist.get_world_size() > 1:
        fully_shard(model, mesh=mesh_of(dist.get_world_size()))
    optimizer = build(name, model, **options)
    assert optimizer.describe()["lm_head.weight"].algorithm == "adamw"
    load(model, optimizer, saved, way, directory / "released")
    rows = optimizer.describe()
    assert rows["lm_head.weight"].matrices == [(9, 4)]
    assert rows["attention.in_proj_weight"].matrices == [(12, 4)]
    run(model, optimizer, [3])

    dcp.save({"optimizer": optimizer}, checkpoint_id=directory / "again")
    optimizer = build(name, model, **options)
    dcp.load({"optimizer": optimizer}, checkpoint_id=directory / "again")
    torch.testing.assert_close(run(model, optimizer, [4, 5]), saved["later"], rtol=0, atol=1e-5)
    entries = optimizer.state_dict()["state"]
    assert {k: set(own) for k, own in entries.items()} == {
        k: set(own) for k, own in saved["by position"]["state"].items()
    }


WAYS = ["plain", "stateful", "default", "flattened", "named", "full", "broadcast"]
SPLIT = {"split_fused": True}
CASES = itertools.product(WAYS, ["SOAP", "Muon"], [1, 2], [{}, SPLIT])


@pytest.mark.parametrize(
    ("way", "name", "size", "options"),
    sampled(CASES, *[(way, "SOAP", 2, {}) for way in WAYS], ("default", "Muon", 1, SPLIT)),
)
def test_a_released_checkpoint_keeps_its_roles_and_splits(way, name, size, options, tmp_path):
    ranks.run(size, resume, name, way, options, tmp_path)


def test_others_state_dicts_are_loaded_as_strictly_as_ever(tmp_path):
    optimizer = build("Muon", Policy())
    dcp.save({"optimizer": optimizer, "note": torch.ones(2)}, checkpoint_id=tmp_path)
    for other in ({"note": torch.ones(3)}, {"missing": torch.ones(2)}):
        with pytest.raises(dcp.CheckpointException, match=r"Size mismatch|Missing key"):
            dcp.load({"optimizer": optimizer} | other, checkpoint_id=tmp_path)
