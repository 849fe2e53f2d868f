"""Python's own documentation as bytes, for TorchTitan: the examples need no download."""

from collections.abc import Iterator
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from torchtitan.components.tokenizer import BaseTokenizer


class Bytes(BaseTokenizer):  # type: ignore[misc]
    @dataclass(kw_only=True, slots=True)
    class Config(BaseTokenizer.Config):  # type: ignore[misc]
        pass

    def __init__(self, config: Config, **_: Any) -> None:
        super().__init__()

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def decode(self, tokens: list[int]) -> str:
        return bytes(tokens).decode(errors="replace")

    def get_vocab_size(self) -> int:
        return 256


class Windows:
    """The ranks take turns along one shuffled order, so a run can resume on any number of them."""

    def __init__(self, tokenizer: Bytes, length: int, rows: int, rank: int, ranks: int) -> None:
        text = torch.tensor(tokenizer.encode("\n".join(topics.values())))
        self.windows = text.unfold(0, length + 1, length)
        self.order = torch.randperm(len(self.windows), generator=torch.Generator().manual_seed(0))
        self.own = torch.arange(rows) * ranks + rank
        self.stride, self.used = rows * ranks, 0

    def batches(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Tokens, their positions and their labels."""
        while True:
            batch = self.windows[self.order[(self.used + self.own) % len(self.order)]]
            self.used += self.stride
            tokens, labels = batch[:, :-1].contiguous(), batch[:, 1:].contiguous()
            yield tokens, torch.arange(tokens.shape[1]).repeat(len(tokens), 1), labels

    def state_dict(self) -> dict[str, int]:
        return {"used": self.used}

    def load_state_dict(self, state_dict: dict[str, int]) -> None:
        self.used = state_dict["used"]
