"""Attention with its projections in each arrangement, as users write it."""

import torch
from torch import nn
from torch.nn import functional

WIDTH, HEADS, KEY_HEADS, SIZE = 24, 4, 2, 6
GROUP = HEADS // KEY_HEADS
PLAIN, ROTARY, RANK = 4, 2, 10


class Attention(nn.Module):
    """A subclass gives queries, keys and values of the shape (batch, tokens, heads, size)."""

    report = None

    def __init__(self):
        super().__init__()
        self.out = nn.Linear(HEADS * SIZE, WIDTH)

    def logits(self, x):
        query, key, value = (own.transpose(1, 2) for own in self.project(x))
        key, value = (
            own.repeat_interleave(len(query[0]) // len(own[0]), 1) for own in (key, value)
        )
        return query @ key.mT, value

    def forward(self, x):
        logits, value = self.logits(x)
        if self.report:
            self.report(self, logits)
        return x + self.out((logits.softmax(-1) @ value).transpose(1, 2).flatten(2))


class Separate(Attention):
    def __init__(self):
        super().__init__()
        self.wq = nn.Linear(WIDTH, HEADS * SIZE)
        self.wk, self.wv = (nn.Linear(WIDTH, KEY_HEADS * SIZE) for _ in "kv")

    def project(self, x):
        return [layer(x).unflatten(-1, (-1, SIZE)) for layer in (self.wq, self.wk, self.wv)]


class Stacked(Attention):
    """All the queries, then the keys and values, which are cut apart afterwards."""

    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, (HEADS + 2 * KEY_HEADS) * SIZE)

    def project(self, x):
        query, rest = self.qkv(x).chunk(2, -1)
        return [own.unflatten(-1, (-1, SIZE)) for own in (query, *rest.chunk(2, -1))]


class Interleaved(Attention):
    """With the same name and shape. Under tensor parallelism it is told of its own heads."""

    def __init__(self):
        super().__init__()
        self.key_heads = KEY_HEADS
        self.qkv = nn.Linear(WIDTH, (HEADS + 2 * KEY_HEADS) * SIZE)

    def project(self, x):
        groups = self.qkv(x).view(*x.shape[:2], self.key_heads, GROUP + 2, SIZE)
        return [own.flatten(2, 3) for own in groups.split([GROUP, 1, 1], 3)]


class Latent(Attention):
    def __init__(self):
        super().__init__()
        self.kv_lora_rank, self.v_head_dim = RANK, SIZE
        self.qk_nope_head_dim, self.qk_rope_head_dim = PLAIN, ROTARY
        self.wq = nn.Linear(WIDTH, HEADS * (PLAIN + ROTARY))
        self.wkv_a = nn.Linear(WIDTH, RANK + ROTARY)
        self.wkv_b = nn.Linear(RANK, HEADS * (PLAIN + SIZE))

    def project(self, x):
        latent, shared = self.wkv_a(x).split([RANK, ROTARY], -1)
        key, value = self.wkv_b(latent).unflatten(-1, (-1, PLAIN + SIZE)).split([PLAIN, SIZE], -1)
        key = torch.cat([key, shared[:, :, None].expand(*key.shape[:3], ROTARY)], -1)
        return self.wq(x).unflatten(-1, (-1, PLAIN + ROTARY)), key, value


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(WIDTH, 20), nn.Linear(10, WIDTH)

    def forward(self, x):
        both = self.first(x)
        return x + self.second(functional.silu(both[..., ::2]) * both[..., 1::2])


KINDS = {"separate": Separate, "stacked": Stacked, "interleaved": Interleaved, "latent": Latent}


def model_of(*kinds):
    torch.manual_seed(0)
    return nn.Sequential(*(KINDS[kind]() for kind in kinds), Gated())
