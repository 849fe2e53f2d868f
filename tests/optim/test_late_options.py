"""An option that groups have only once it is set comes from the checkpoint, in every way."""

import pytest
import torch

from tests.support import ranks, saving
from tests.support.selection import sampled
from tests.support.training import assert_same, train

SET = {
    "communication_dtype": torch.bfloat16,
    "cautious_weight_decay": True,
    "adamw_lr": 0.003,
    "ns_coefficients": [(3.0, -3.2, 1.2), (2.0, -1.5, 0.5)],
}


@pytest.mark.parametrize("way", sampled(saving.WAYS, "default", "flattened", "broadcast"))
def test_an_optimizer_built_without_it_goes_on_with_it(way, tmp_path):
    ranks.run(2, saving.until_saved, "Muon", "fsdp2", way, tmp_path, 3, **SET)
    got = ranks.run(2, saving.resumed, "Muon", "fsdp2", way, tmp_path, range(3, 6))
    assert_same(got, ranks.run(1, train, "Muon", None, 6, **SET)[0])


@pytest.mark.parametrize("way", sampled(["default", "full", "broadcast"], "full"))
def test_but_the_states_dtype_stays_the_optimizers(way, tmp_path):
    narrow = {"state_dtype": torch.bfloat16}
    ranks.run(2, saving.until_saved, "Muon", "fsdp2", way, tmp_path, 3, **narrow)
    got = ranks.run(2, saving.resumed, "Muon", "fsdp2", way, tmp_path, range(3, 6))[0]
    wanted = ranks.run(1, train, "Muon", None, 6, **narrow)[0]
    torch.testing.assert_close(got, wanted, rtol=0, atol=2e-3)
    assert not all(torch.equal(got[name], wanted[name]) for name in got)
