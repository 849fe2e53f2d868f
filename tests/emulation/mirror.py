"""Trains the example with its optimizer on the emulated device, which has no backward pass."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import nn

from examples import train
from tests.emulation import device as emulation


@contextlib.contextmanager
def mirrored() -> Iterator[None]:
    """The optimizer steps a twin of the model: gradients go there, and weights come back."""
    device, make_optimizer = emulation.load(), train.make_optimizer

    def make_for_twin(
        name: str, settings: train.Settings, model: nn.Module, *rest: Any, **arguments: Any
    ) -> Any:
        twin = copy.deepcopy(model.get_submodule("module")).to(device)  # inside DDP
        pairs = list(zip(model.parameters(), twin.parameters(), strict=True))

        def send_gradients(*_: Any) -> None:
            for own, far in pairs:
                far.grad = None if own.grad is None else own.grad.to(device)

        @torch.no_grad()
        def fetch_weights(*_: Any) -> None:
            for own, far in pairs:
                own.copy_(far)

        optimizer = make_optimizer(name, settings, twin, *rest, **arguments)
        optimizer.register_step_pre_hook(send_gradients)
        optimizer.register_step_post_hook(fetch_weights)
        return optimizer

    with mock.patch.object(train, "make_optimizer", make_for_twin):
        yield
