"""Fine-tunes distilgpt2 with SOAP under Accelerate and FSDP2.

torchrun --nproc-per-node 2 -m examples.frameworks.accelerate_loop
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from torch.utils.data import DataLoader

from examples.frameworks.huggingface_gpt2 import (
    load_model,
    load_text,
    make_optimizer,
    parse_options,
)


def train(options: argparse.Namespace) -> tuple[Any, Any]:
    fsdp = FullyShardedDataParallelPlugin(
        fsdp_version=2,
        auto_wrap_policy="transformer_based_wrap",
        state_dict_type=options.state_dict_type,
    )
    accelerator = Accelerator(fsdp_plugin=fsdp, cpu=not torch.cuda.is_available())
    model = load_model(options).train()
    optimizer = make_optimizer(model, options.lr, options.weight_decay)  # before it is sharded
    text: Any = load_text(options)
    batches = DataLoader(text, options.batch // accelerator.num_processes)
    model, optimizer, batches = accelerator.prepare(model, optimizer, batches)

    step = 0
    if options.resume:
        accelerator.load_state(options.resume)
        step = int(Path(options.resume).name.removeprefix("checkpoint-"))
    while step < options.steps:
        for batch in accelerator.skip_first_batches(batches, step % len(batches)):
            loss = model(**batch).loss
            accelerator.backward(loss)
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            accelerator.print(f"step {step}: loss {loss.item():.3f}")
            if step == options.steps // 2:
                accelerator.save_state(f"{options.checkpoints}/checkpoint-{step}")
            if step == options.steps:
                break
    return model, optimizer


if __name__ == "__main__":
    train(parse_options())
