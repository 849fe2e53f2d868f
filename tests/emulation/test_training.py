"""The training example on the CUDA back end, at its default precision."""

import argparse
from unittest import mock

import pytest
import torch

from examples import train
from tests.emulation import device as emulation
from tests.emulation.mirror import mirrored
from tests.support import ranks


class Shuffled(train.Data):
    """Other training batches for each run, and the same validation."""

    def __init__(self, run):
        super().__init__(train.read_text(None), 1, torch.device("cpu"))
        self.run = run

    def loss(self, model, text, seed):
        return super().loss(model, text, seed + 10_000 * self.run * (text is self.train))


def final_losses(name, steps, batch):
    """Three runs' on the CPU, the first of them again on the device, and its products' types."""
    options = argparse.Namespace(layout="ddp", checkpoint=None, steps=steps, every=steps)

    def loss(run):
        return train.train(name, train.TUNED[name], Shuffled(run), options).curve[-1].loss

    with mock.patch.object(train, "BATCH", batch):
        on_cpu = [loss(run) for run in range(3)]
        with mirrored(), emulation.logged() as log:
            on_device = loss(0)
    return on_cpu, on_device, {gemm["type"] for gemm in log.of("gemm")}


@pytest.mark.parametrize(
    ("steps", "batch"), [(14, 4), pytest.param(200, train.BATCH, marks=pytest.mark.full)]
)
@pytest.mark.parametrize("name", ["soap", "shampoo", "kron", "muon"])
def test_reaches_the_cpus_loss_within_the_spread_of_its_runs(name, steps, batch, emulated):
    ((on_cpu, on_device, types),) = ranks.run(1, final_losses, name, steps, batch)
    print(f"{name}: {on_cpu} on the CPU, {on_device} on the emulated device")
    assert ("fp16" if name == "muon" else "tf32") in types
    assert abs(on_device - on_cpu[0]) <= max(on_cpu) - min(on_cpu)
