"""What differs between kinds of device, outside the kernels."""

import torch

# Here equal matrices are stacked, refreshes are made of products, and the host does not wait for
# the device. All of that also runs on a CPU, which is how it is tested.
BATCHED_TYPES = {"cuda"}


def is_batched(device: torch.device) -> bool:
    return device.type in BATCHED_TYPES


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
