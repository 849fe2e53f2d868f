"""Configs for TorchTitan 0.4: its debug Llama, and its mixture of experts, trained with SOAP.

torchrun --nproc-per-node 4 -m torchtitan.train \\
    --module examples.frameworks.titan_0_4 --config llama
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.data.loader import BaseDataLoader
from torchtitan.components.data.types import TokenizedTrainingMicrobatch
from torchtitan.config import ParallelismConfig
from torchtitan_recipes.tests.models.deepseek_v3 import deepseek_v3_debugmodel
from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel

from examples.frameworks.titan_text import Bytes, Windows
from shardopt.integrations.torchtitan import Optimizers, ParamGroupConfig


class Text(Windows, BaseDataLoader):  # type: ignore[misc]
    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):  # type: ignore[misc]
        pass

    def __init__(self, config: Config, tokenizer: Bytes, **run: Any) -> None:
        length = run["max_context_length"]
        rows = run["num_tokens_per_microbatch"] // length
        super().__init__(tokenizer, length, rows, run["dp_rank"], run["dp_world_size"])

    def __iter__(self) -> Iterator[Any]:
        for tokens, positions, labels in self.batches():
            yield TokenizedTrainingMicrobatch(
                input=tokens.flatten(),
                positions=positions.flatten(),
                labels=labels.flatten(),
                padding_mask=torch.zeros(tokens.numel(), dtype=torch.bool),
                loss_token_counts=torch.tensor(tokens.numel()),
                routing_token_counts=torch.tensor([tokens.numel()]),
            )


def _with_soap(config: Any) -> Any:
    options = {"lr": 3e-3, "weight_decay": 0.1, "precondition_frequency": 5, "max_precond_dim": 512}
    options["split_fused"] = True
    soap = ParamGroupConfig(pattern=".*", optimizer_name="SOAP", optimizer_kwargs=options)
    config.optim.optimizer = Optimizers.Config(optimizers=[soap])
    config.tokenizer, config.dataloader = Bytes.Config(), Text.Config()
    config.training.steps = 100
    config.checkpointer = CheckpointManager.Config(interval=10, last_save_model_only=False)
    return config


def llama(length: int = 128, **degrees: Any) -> Any:
    parallelism = ParallelismConfig(**{"tensor_parallel_degree": 2} | degrees)
    return _with_soap(llama3_debugmodel(length, parallelism=parallelism, attn_backend="flex"))


def experts(length: int = 128, **degrees: Any) -> Any:
    parallelism = ParallelismConfig(**{"expert_parallel_degree": 2} | degrees)
    return _with_soap(deepseek_v3_debugmodel(length, parallelism=parallelism, attn_backend="flex"))
