"""Fine-tunes distilgpt2 with SOAP under Hugging Face's Trainer and FSDP2.

torchrun --nproc-per-node 2 -m examples.frameworks.huggingface_trainer
"""

import argparse
import os
from typing import Any

import torch
from torch.optim import Optimizer
from transformers import Trainer, TrainingArguments

from examples.frameworks.huggingface_gpt2 import (
    load_model,
    load_text,
    make_optimizer,
    parse_options,
)


class SoapTrainer(Trainer):  # type: ignore[misc]
    """Under FSDP, Trainer refuses `optimizers=`."""

    optimizer: Optimizer | None

    def create_optimizer(self, model: Any = None) -> Optimizer:
        if self.optimizer is None:
            model = self.model if model is None else model
            self.optimizer = make_optimizer(model, self.args.learning_rate, self.args.weight_decay)
        return self.optimizer


def train(options: argparse.Namespace, **fsdp_config: Any) -> Trainer:
    arguments = TrainingArguments(
        options.checkpoints,
        learning_rate=options.lr,
        weight_decay=options.weight_decay,
        max_steps=options.steps,
        save_steps=options.steps // 2,
        logging_steps=1,
        per_device_train_batch_size=options.batch // int(os.environ["WORLD_SIZE"]),
        fsdp=True,
        fsdp_config={"version": 2, "state_dict_type": options.state_dict_type, **fsdp_config},
        use_cpu=not torch.cuda.is_available(),
    )
    trainer = SoapTrainer(load_model(options), arguments, train_dataset=load_text(options))
    trainer.train(options.resume)
    return trainer


if __name__ == "__main__":
    train(parse_options())
