"""On the example, leaving AdamW raises the loss no more than AdamW's own next steps do."""

import pytest
import torch

from benchmarks import leaving_adamw
from examples import train
from tests.support import ranks


def highest_losses():
    data = train.Data(train.read_text(None), 1, torch.device("cpu"))
    model, adamw = leaving_adamw.begin(data)

    def highest(name, state):
        return max(leaving_adamw.go_on(name, model, state, data, range(1, 9)))

    kept = {name: highest(name, adamw) for name in ("adamw", *leaving_adamw.NAMES)}
    return kept, highest("shampoo", None)


@pytest.mark.full
def test_the_loss_does_not_jump():
    ((kept, afresh),) = ranks.run(1, highest_losses)
    assert max(kept.values()) <= kept["adamw"] + 0.01
    assert afresh > kept["adamw"] + 0.1  # so a jump would show
