"""What the two Hugging Face examples share: distilgpt2, its optimizer and its text."""

import argparse
import functools
from collections.abc import Sequence
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardopt


def parse_options(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Fine-tunes GPT-2 on Python's documentation.")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--frozen-blocks", type=int, default=0)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=12, help="over all the ranks")
    parser.add_argument("--context", type=int, default=128)
    parser.add_argument("--state-dict-type", default="SHARDED_STATE_DICT")
    parser.add_argument("--checkpoints", default="checkpoints")
    parser.add_argument("--resume", help="a checkpoint")
    return parser.parse_args(arguments)


def load_model(options: argparse.Namespace) -> Any:
    no_dropout = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    model = AutoModelForCausalLM.from_pretrained(options.model, use_cache=False, **no_dropout)
    model.transformer.h[: options.frozen_blocks].requires_grad_(False)
    return model


@functools.cache
def _tokens(model: str) -> Tensor:
    tokenizer = AutoTokenizer.from_pretrained(model)
    return torch.tensor(tokenizer("\n".join(topics.values()), verbose=False)["input_ids"])


def load_text(options: argparse.Namespace) -> list[dict[str, Tensor]]:
    windows = _tokens(options.model).unfold(0, options.context, options.context)
    return [{"input_ids": window, "labels": window} for window in windows]


def make_optimizer(model: Any) -> Optimizer:
    tables, fused, others = [], [], []
    for name, param in model.named_parameters():  # which lists the tied head once, as `wte`
        if name.endswith(("wte.weight", "wpe.weight")):
            tables.append((name, param))
        elif name.endswith("c_attn.weight"):
            fused.append((name, param))
        else:
            others.append((name, param))
    groups: list[dict[str, Any]] = [
        {"params": tables, "algorithm": "adamw"},
        # Conv1D keeps its weight as (in, out), so Q, K and V lie side by side along dimension 1.
        {"params": fused, "split": (1, [model.config.n_embd] * 3)},
        {"params": others},
    ]
    return shardopt.optim.SOAP(groups, lr=3e-4, max_precond_dim=1024)
