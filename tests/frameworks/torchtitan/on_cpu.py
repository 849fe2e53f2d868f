"""What TorchTitan needs to run without a GPU. None of it touches the optimizer."""

import functools
import importlib
import os
from types import SimpleNamespace

import torch
from torch.distributed.fsdp import FSDPModule
from torch.nn.attention import flex_attention as flex
from torch.nn.functional import scaled_dot_product_attention
from torchtitan.tools import utils

DEVICE_MODULE = SimpleNamespace(
    set_device=lambda _: None,
    current_device=lambda: 0,
    device_count=lambda: 1,
    synchronize=lambda: None,
    empty_cache=lambda: None,
    get_device_name=lambda _: "cpu",
    get_device_properties=lambda _: SimpleNamespace(total_memory=2**30),
    memory_stats=lambda _: {},
    reset_peak_memory_stats=lambda: None,
)


def dense_attention(q, k, v, *, block_mask, scale, enable_gqa, **_):
    """FlexAttention has no backward pass on a CPU. This applies the same mask."""
    mask = flex.create_mask(block_mask.mask_mod, len(q), 1, q.shape[2], k.shape[2], "cpu")
    out = scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=enable_gqa)
    return out, flex.AuxOutput()


def uneven_all_to_all(outputs, inputs, group):
    """Gloo takes uneven sizes only in the single-tensor form."""
    received = torch.cat(outputs)
    sizes = [[len(each) for each in side] for side in (outputs, inputs)]
    torch.distributed.all_to_all_single(received, torch.cat(inputs), *sizes, group=group)
    for output, part in zip(outputs, received.split(sizes[0]), strict=True):
        output.copy_(part)


def _without_premultiplied_sums(set_factor):
    """Gloo lacks them, and FSDP can divide apart from the sum."""

    def wrapper(module, factor):
        set_factor(module, factor)
        module.set_force_sum_reduction_for_comms(True)

    return wrapper


@functools.cache
def install():
    """Before the rest of TorchTitan is imported, since it takes these by name."""
    os.environ.setdefault("LOCAL_RANK", "0")
    torch.compiler.set_stance("force_eager")
    torch.distributed.all_to_all = uneven_all_to_all
    set_factor = FSDPModule.set_gradient_divide_factor
    FSDPModule.set_gradient_divide_factor = _without_premultiplied_sums(set_factor)
    utils.device_type, utils.device_module = "cpu", DEVICE_MODULE
    utils.get_local_device = lambda: torch.device("cpu")
    attention = importlib.import_module("torchtitan.models.common.attention")
    cls = getattr(attention, "FlexAttention", None) or attention.FlexInnerAttention
    cls._compiled_flex_attn = staticmethod(dense_attention)
