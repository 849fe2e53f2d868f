"""A model in which the first release took more weights for matrices than there are.

That release wrote checkpoints/roles/format-1.pt by calling `record`.
"""

import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.tensor import DTensor, distribute_tensor

import shardopt


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(9, 4)
        self.pos_embed = nn.Parameter(torch.randn(1, 3, 4))
        self.attention = nn.MultiheadAttention(4, 2)
        self.expert_bias = nn.Parameter(torch.randn(2, 4))
        self.lm_head = nn.Linear(4, 9, bias=False)
        self.v_head = nn.Linear(4, 2)


def build(name, model, **options):
    return getattr(shardopt.optim, name)(model, lr=0.01, **options)


def run(model, optimizer, steps):
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for param in model.parameters():
            grad = torch.randn(param.shape, generator=generator)
            if isinstance(param, DTensor):
                grad = distribute_tensor(grad, param.device_mesh, param.placements)
            param.grad = grad
        optimizer.step()
    optimizer.zero_grad()
    named = model.named_parameters()
    return {
        n: (p.full_tensor() if isinstance(p, DTensor) else p).detach().clone() for n, p in named
    }


def record(path):
    runs = {}
    for name in ("Muon", "SOAP"):
        model = Policy()
        optimizer = build(name, model)
        runs[name] = {
            "weights": run(model, optimizer, range(3)),
            "by name": get_optimizer_state_dict(model, optimizer),
            "by position": optimizer.state_dict(),
            "later": run(model, optimizer, range(3, 6)),
        }
    torch.save(runs, path)
