"""The example's validation loss around a switch from AdamW to each of our optimizers."""

import argparse
import copy
import tempfile
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from benchmarks.loss import NAMES
from benchmarks.training.jobs import PLAIN
from examples import train

SWITCH, SETTINGS = 100, train.Settings(3e-3, 0.9)
WATCHED = 20  # steps after the switch, each of which is validated
LAST = 100


def _step(model: nn.Module, optimizer: Optimizer, data: train.Data, step: int) -> None:
    data.loss(model, data.train, train.VALIDATION_BATCHES + step).backward()
    optimizer.step()
    model.zero_grad()


def begin(data: train.Data) -> tuple[nn.Module, Optimizer]:
    torch.manual_seed(0)
    model = train.Transformer()
    adamw = train.make_optimizer("adamw", SETTINGS, model, PLAIN)
    for step in range(SWITCH):
        _step(model, adamw, data, step)
    return model, adamw


def go_on(
    name: str, model: nn.Module, adamw: Optimizer | None, data: train.Data, seen: Sequence[int]
) -> list[float]:
    """The losses so many steps after the switch. Without `adamw`, the state starts afresh."""
    model, losses = copy.deepcopy(model), []
    optimizer = train.make_optimizer(name, SETTINGS, model, PLAIN)
    if adamw is not None:
        load = optimizer.load_state_dict if name == "adamw" else optimizer.load_adamw_state_dict
        load(copy.deepcopy(adamw.state_dict()))
    for step in range(1, max(seen) + 1):
        _step(model, optimizer, data, SWITCH + step)
        if step in seen:
            losses.append(data.validation_loss(model))
    return losses


def main() -> None:
    argparse.ArgumentParser("python -m benchmarks.leaving_adamw", description=__doc__).parse_args()
    torch.set_num_threads(1)
    data = train.Data(train.read_text(None), 1, torch.device("cpu"))
    model, adamw = begin(data)
    first, watched = data.validation_loss(model), range(1, WATCHED + 1)
    print(f"The loss after {SWITCH} steps of AdamW ({SETTINGS}) is {first:.3f}.\n")
    print(f"| then | highest in {WATCHED} steps | the same without AdamW's state | after {LAST} |")
    print("|---|---|---|---|")
    for name, label in {"adamw": "AdamW", **NAMES}.items():
        *kept, last = go_on(name, model, adamw, data, [*watched, LAST])
        afresh = go_on(name, model, None, data, watched)
        print(f"| {label} | {max(kept):.3f} | {max(afresh):.3f} | {last:.3f} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        dist.init_process_group("gloo", f"file://{directory}/store", rank=0, world_size=1)
        main()
        dist.destroy_process_group()
