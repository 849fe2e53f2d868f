"""The models of attention_layers.py under PyTorch's wrappers."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from shardopt.distributed.weights import unwrapped
from tests.optim.attention_layers import Attention, Interleaved, Separate


def _cut_by_head(layer, mesh):
    columns = [n for n, _ in layer.named_children() if n not in ("out", "wkv_a")]
    plan = {name: ColwiseParallel() for name in columns} | {"out": RowwiseParallel()}
    parallelize_module(layer, mesh, plan)
    if isinstance(layer, Interleaved):
        layer.key_heads //= mesh.size()


def wrapped(model, layout):
    if layout is None or layout == "ddp":
        return nn.parallel.DistributedDataParallel(model) if layout else model
    ways = 2 if layout.endswith("tp") else 1
    mesh = init_device_mesh("cpu", (dist.get_world_size() // ways, ways), mesh_dim_names=("d", "t"))
    for layer in model if ways > 1 else ():
        if isinstance(layer, Attention):
            _cut_by_head(layer, mesh["t"])
    if layout.startswith("fsdp1"):
        return fsdp.FullyShardedDataParallel(
            model,
            auto_wrap_policy=ModuleWrapPolicy([Separate]),
            use_orig_params="flat" not in layout,
            device_id=torch.device("cpu"),
            device_mesh=mesh["d"],
        )
    for module in [*model, model] if layout.startswith("fsdp2") else ():
        fsdp.fully_shard(module, mesh=mesh["d"])
    return model


def whole_weights(model):
    with fsdp.FullyShardedDataParallel.summon_full_params(model, writeback=False), torch.no_grad():
        return {
            unwrapped(name): (own.full_tensor() if isinstance(own, DTensor) else own).clone()
            for name, own in model.named_parameters()
        }
