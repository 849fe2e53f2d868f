"""Configs for TorchTitan 0.3: its debug Llama, and its mixture of experts, trained with SOAP.

torchrun --nproc-per-node 4 -m torchtitan.train \\
    --module examples.frameworks.titan_0_3 --config llama
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torchtitan.components.dataloader import BaseDataLoader
from torchtitan.models.deepseek_v3.config_registry import deepseek_v3_debugmodel
from torchtitan.models.llama3.config_registry import llama3_debugmodel

from examples.frameworks.titan_text import Bytes, Windows
from shardopt.integrations.torchtitan import Optimizers, ParamGroupConfig


class Text(Windows, BaseDataLoader):  # type: ignore[misc]
    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):  # type: ignore[misc]
        pass

    def __init__(self, config: Config, tokenizer: Bytes, **run: Any) -> None:
        shape = run["seq_len"], run["local_batch_size"]
        super().__init__(tokenizer, *shape, run["dp_rank"], run["dp_world_size"])

    def __iter__(self) -> Iterator[tuple[dict[str, Tensor], Tensor]]:
        for tokens, positions, labels in self.batches():
            yield {"input": tokens, "positions": positions}, labels


def _with_soap(config: Any) -> Any:
    options = {"lr": 3e-3, "weight_decay": 0.1, "precondition_frequency": 5, "max_precond_dim": 512}
    options["split_fused"] = True
    soap = ParamGroupConfig(pattern=".*", optimizer_name="SOAP", optimizer_kwargs=options)
    config.optimizer = Optimizers.Config(param_groups=[soap])
    config.tokenizer, config.dataloader = Bytes.Config(), Text.Config()
    config.training.seq_len, config.training.steps = 128, 100
    config.checkpoint.enable = True
    return config


def llama() -> Any:
    config = _with_soap(llama3_debugmodel())
    config.parallelism.tensor_parallel_degree = 2
    return config


def experts() -> Any:
    config = _with_soap(deepseek_v3_debugmodel())
    config.parallelism.expert_parallel_degree = 2
    config.training.disable_cuda_graphs = True
    return config
