"""Runs a GPU's way of stepping on the CPU: stacks, refreshes by products, and no looking."""

import contextlib

from shardopt.distributed import devices


@contextlib.contextmanager
def as_on_a_gpu():
    devices.BATCHED_TYPES.add("cpu")
    try:
        yield
    finally:
        devices.BATCHED_TYPES.remove("cpu")
