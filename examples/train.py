"""Trains a small byte-level transformer on real text, with matrix optimizers and with AdamW.

Starts its own ranks: one for each GPU on NCCL, or two on gloo. It also runs under torchrun.
"""

import argparse
import functools
import importlib.util
import json
import math
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

import shardopt

WIDTH, HEADS, CONTEXT, BATCH = 96, 4, 64, 32
VALIDATION_BATCHES = 8
MAX_TEXT_BYTES = 2**30
LAYOUTS = ("fsdp2", "hsdp", "tp", "fsdp2-tp", "fsdp1", "ddp")


class Settings(NamedTuple):
    lr: float
    momentum: float

    def __str__(self) -> str:
        return f"lr {self.lr:g}, momentum {self.momentum:g}"


# The best that `make benchmark-training` finds for the default text and number of steps.
TUNED = {
    "adamw": Settings(0.02, 0.7),
    "heavyball-soap": Settings(0.02, 0.7),
    "heavyball-kron": Settings(0.04, 0.9),
    "soap": Settings(0.02, 0.7),
    "shampoo": Settings(0.02, 0.7),
    "kron": Settings(0.01, 0.8),
    "muon": Settings(0.08, 0.8),
}
STEPS = 200
SHOWN = ("heavyball-soap", "muon")  # a patched library, and one of ours


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.head_size = width // HEADS
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query, self.key, self.value, self.out = (
            nn.Linear(width, width, bias=False) for _ in range(4)
        )
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        query, key, value = (
            layer(normed).unflatten(-1, (-1, self.head_size)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        result: Tensor = x + self.down(functional.gelu(self.up(self.mlp_norm(x))))
        return result


class Transformer(nn.Module):
    def __init__(self, width: int = WIDTH, depth: int = 2) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, width), nn.Embedding(CONTEXT, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 256, bias=False)

    def forward(self, windows: Tensor) -> Tensor:
        """The mean loss of predicting each byte of the windows from those before it."""
        inputs, targets = windows[:, :-1], windows[:, 1:]
        x = self.tokens(inputs) + self.positions(
            torch.arange(inputs.shape[1], device=inputs.device)
        )
        logits = self.head(self.norm(self.blocks(x)))
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def split_blocks(model: Transformer, mesh: DeviceMesh) -> None:
    for block in model.blocks:
        columns = {name: ColwiseParallel() for name in ("query", "key", "value", "up")}
        parallelize_module(
            block, mesh, {**columns, "out": RowwiseParallel(), "down": RowwiseParallel()}
        )


@functools.cache
def mesh_for(layout: str, device_type: str) -> DeviceMesh:
    ranks = dist.get_world_size()
    copies = 2 if layout == "hsdp" else 1
    tp = {"tp": ranks, "fsdp2-tp": 2}.get(layout, 1)
    shape = (copies, ranks // copies // tp, tp)
    return init_device_mesh(device_type, shape, mesh_dim_names=("copies", "dp", "tp"))


def parallelize(model: Transformer, layout: str, device: torch.device) -> nn.Module:
    mesh = mesh_for(layout, device.type)
    if layout in ("tp", "fsdp2-tp"):
        split_blocks(model, mesh["tp"])
    if layout == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    if layout == "fsdp1":
        policy = ModuleWrapPolicy([Block])
        return fsdp.FullyShardedDataParallel(
            model, auto_wrap_policy=policy, use_orig_params=True, device_id=device
        )
    for module in () if layout == "tp" else (*model.blocks, model):
        fsdp.fully_shard(module, mesh=mesh["copies", "dp"] if layout == "hsdp" else mesh["dp"])
    return model


def make_optimizer(
    name: str, settings: Settings, model: nn.Module, options: argparse.Namespace, **arguments: Any
) -> Any:
    lr, momentum = settings
    shared: Any = {"lr": lr, "betas": (momentum, 0.95), "weight_decay": 0.1}
    if name == "adamw":
        foreach = False if "tp" in options.layout else None  # it cannot mix meshes
        return torch.optim.AdamW(model.parameters(), foreach=foreach, **shared, **arguments)
    # The sharding is read from the parameters, except where they do not show it.
    extras: Any = {"fsdp1": {"model": model}, "ddp": {"group": dist.group.WORLD}}.get(
        options.layout, {}
    )
    if name.startswith("heavyball"):
        import heavyball

        params = model.named_parameters()  # names let a checkpoint move between layouts
        if options.patch:
            shardopt.patch(heavyball)
        else:
            extras = {}
        extras |= {"lr": lr, "beta": momentum, "weight_decay": 0}  # its decay has the wrong sign
        if name == "heavyball-kron":
            return heavyball.ForeachPSGDKron(params, **extras)
        return heavyball.PrecondSchedulePaLMForeachSOAP(params, foreach=True, **extras)
    if name == "kron":
        extras["b1"] = momentum
    if name == "muon":  # scaled so that one rate suits it and its AdamW part
        extras |= {"momentum": momentum, "adjust_lr_fn": "match_rms_adamw"}
    if getattr(options, "overlap", False):
        extras["overlap"] = True
    classes = {cls.lower(): getattr(shardopt.optim, cls) for cls in shardopt.optim.BUILT_IN}
    return classes[name](model, **shared, **extras, **arguments)


def read_text(path: Path | None) -> bytes:
    if path is None:
        return "\n".join(topics.values()).encode()
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise ValueError("it is over 1 GiB; use a part of it")
    try:
        text = path.read_text(encoding="utf-8-sig").encode()
    except UnicodeDecodeError as error:
        raise ValueError(f"byte {error.start} is not UTF-8; save it as UTF-8") from None
    if b"\0" in text:
        raise ValueError("it holds NUL bytes, so it is binary or UTF-16; save it as UTF-8")
    if len(text) < 20 * CONTEXT:
        raise ValueError(f"it has {len(text)} bytes, and at least {20 * CONTEXT} are needed")
    return text


def split(text: bytes) -> tuple[Tensor, Tensor]:
    """The training text, and the last tenth for validation."""
    everything, cut = torch.frombuffer(bytearray(text), dtype=torch.uint8), len(text) * 9 // 10
    return everything[:cut], everything[cut:]


def windows(text: Tensor, seed: int) -> Tensor:
    """One batch. Each row has one byte more than the context, which is the last target."""
    generator = torch.Generator().manual_seed(seed)
    starts = torch.randint(len(text) - CONTEXT, (BATCH, 1), generator=generator)
    return text[starts + torch.arange(CONTEXT + 1)].long()


def schedule(step: int, steps: int) -> float:
    """The rate's multiplier: a warm-up over a twentieth of the run, and a cosine down to 0.1."""
    warm_up = min(1, (step + 1) / max(10, steps // 20))
    return warm_up * (0.55 + 0.45 * math.cos(math.pi * step / steps))


class Data:
    """Batches follow from the step alone, so any number of ranks sees the same ones."""

    def __init__(self, text: bytes, tp_size: int, device: torch.device) -> None:
        self.train, self.validation = split(text)
        self.part, self.parts = dist.get_rank() // tp_size, dist.get_world_size() // tp_size
        self.device = device

    def loss(self, model: nn.Module, text: Tensor, seed: int) -> Tensor:
        """Its mean over the ranks is the whole batch's loss, even if their shares differ."""
        own = windows(text, seed).tensor_split(self.parts)[self.part]
        loss: Tensor = model(own.to(self.device))
        return loss * (len(own) * self.parts / BATCH)

    @torch.no_grad()
    def validation_loss(self, model: nn.Module) -> float:
        losses = [self.loss(model, self.validation, seed) for seed in range(VALIDATION_BATCHES)]
        total = torch.stack(losses).mean()
        dist.all_reduce(total)
        return total.item() / dist.get_world_size()


class Point(NamedTuple):
    step: int
    loss: float  # on the validation text
    optimizer_seconds: float
    seconds: float  # of all training so far, without validations and checkpoints


class Run(NamedTuple):
    label: str
    curve: list[Point]
    # For each validation, each matrix's update over its weight, both as root mean squares.
    ratios: dict[int, dict[str, float]]


class Checkpoints:
    """One directory for each save. It counts once `.metadata`, which is written last, is there."""

    def __init__(self, directory: Path, model: nn.Module, optimizer: Any) -> None:
        self.directory, self.model, self.optimizer = directory, model, optimizer

    def _state(self, run: Run) -> dict[str, Any]:
        return {
            "model": get_model_state_dict(self.model),
            "optimizer": self.optimizer.named_state_dict(),
            "curve": json.dumps(run.curve),
        }

    def resume(self, run: Run) -> None:
        if saves := sorted(self.directory.glob("step-*/.metadata")):
            state = self._state(run)
            dcp.load(state, checkpoint_id=saves[-1].parent)  # type: ignore[attr-defined]
            self.optimizer.load_state_dict(state["optimizer"])
            set_model_state_dict(self.model, state["model"])
            run.curve[:] = [Point(*point) for point in json.loads(state["curve"])]
            say(f"{run.label}: resumed from {saves[-1].parent}")

    def save(self, run: Run) -> None:
        target = self.directory / f"step-{run.curve[-1].step:09d}"
        dcp.save(self._state(run), checkpoint_id=target)  # type: ignore[attr-defined]
        if dist.get_rank() == 0:
            for earlier in sorted(self.directory.glob("step-" + "[0-9]" * 9)):
                if earlier < target:
                    shutil.rmtree(earlier)


def say(message: str) -> None:
    if dist.get_rank() == 0:
        print(message, flush=True)


def timed_step(optimizer: Optimizer, device: torch.device) -> float:
    module = torch.get_device_module(device)
    module.synchronize()
    start = time.perf_counter()
    optimizer.step()
    module.synchronize()
    return time.perf_counter() - start


def watch(optimizer: Any, run: Run, directory: Path | None) -> None:
    """Notes the last step's metrics, and with a `directory` writes them for TensorBoard."""
    metrics, (step, loss, *_) = optimizer.metrics(), run.curve[-1]  # all the ranks must call it
    run.ratios[step] = {
        name: own["update_rms"] / own["weight_rms"]
        for name, own in metrics.items()
        if name.endswith(".weight") and "norm" not in name
    }
    if directory and dist.get_rank() == 0:
        from torch.utils.tensorboard import SummaryWriter

        with SummaryWriter(directory) as writer:
            writer.add_scalar("validation_loss", loss, step)
            for name, own in metrics.items():
                for kind, value in own.items():
                    writer.add_scalar(f"{kind}/{name}", value, step)


def train(
    name: str,
    settings: Settings,
    data: Data,
    options: argparse.Namespace,
    until: int | None = None,
    **arguments: Any,
) -> Run:
    """Runs the whole schedule, or `until` a step. The `arguments` go to the optimizer."""
    torch.manual_seed(0)
    model = parallelize(Transformer().to(data.device), options.layout, data.device)
    optimizer = make_optimizer(name, settings, model, options, **arguments)
    run = Run(f"{name} ({settings})", [], {})
    checkpoints = None
    if options.checkpoint and name != "adamw":
        checkpoints = Checkpoints(options.checkpoint / name, model, optimizer)
        checkpoints.resume(run)
    first, _, optimizer_seconds, seconds = run.curve[-1] if run.curve else Point(0, 0, 0, 0)
    for group in optimizer.param_groups:
        group["initial_lr"] = settings.lr
    scheduler = LambdaLR(optimizer, lambda step: schedule(first + step, options.steps))
    is_watched = isinstance(optimizer, shardopt.optim.MatrixOptimizer)
    if is_watched:
        optimizer.metrics()  # steps are recorded from the first call on
    for step in range(first + 1, (until or options.steps) + 1):
        start = time.perf_counter()
        data.loss(model, data.train, VALIDATION_BATCHES + step).backward()
        optimizer_seconds += timed_step(optimizer, data.device)
        scheduler.step()
        model.zero_grad()
        seconds += time.perf_counter() - start
        if step % options.every == 0 or step in (until, options.steps):
            loss = data.validation_loss(model)
            run.curve.append(Point(step, loss, optimizer_seconds, seconds))
            if is_watched:
                directory = getattr(options, "tensorboard", None)
                watch(optimizer, run, directory and directory / name)
            if checkpoints:
                checkpoints.save(run)
            say(f"{run.label}: step {step}/{options.steps}, validation loss {loss:.4f}")
    return run


def report(runs: list[Run], path: Path) -> None:
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    print(f"\n{'optimizer':44}{'validation loss':>16}{'optimizer time':>20}")
    for run in runs:
        steps, loss, seconds, _ = run.curve[-1]
        print(f"{run.label:44}{loss:16.4f}{1000 * seconds / steps:12.1f} ms/step")
    watched = [run for run in runs if run.ratios]
    figure = Figure(figsize=(6.4 + 8 * len(watched), 4.4), layout="constrained")
    axes, *others = figure.subplots(1, 1 + len(watched), squeeze=False)[0]
    for run in runs:
        axes.plot(*list(zip(*run.curve, strict=True))[:2], marker="o", label=run.label)
    axes.set(xlabel="step", ylabel="validation loss (nats per byte)")
    axes.legend()
    for axes, run in zip(others, watched, strict=True):
        axes.set_prop_cycle(color=colormaps["tab20"](range(20)))
        for name in next(iter(run.ratios.values())):
            ratios = [each[name] for each in run.ratios.values()]
            axes.semilogy(list(run.ratios), ratios, marker=".", label=name.removesuffix(".weight"))
        axes.set(xlabel="step", ylabel="RMS of the update / RMS of the weight", title=run.label)
        axes.legend(fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5))
    figure.savefig(path, dpi=120)
    print(f"\nSaved the curves to {path}")


def prepare(
    options: argparse.Namespace, device: torch.device
) -> tuple[Data, list[tuple[str, Settings]]]:
    """Returns the data, and each optimizer to run with its settings."""
    say(f"{options.layout} on {dist.get_world_size()} {dist.get_backend()} ranks")
    data = Data(read_text(options.text), mesh_for(options.layout, device.type)["tp"].size(), device)
    jobs = [(name, TUNED[name]._replace(**options.given)) for name in options.optimizers]
    return data, jobs + [("adamw", TUNED["adamw"]._replace(lr=lr)) for lr in options.adamw_lr]


def run_rank(local_rank: int, options: argparse.Namespace, store: str | None) -> None:
    on_gpus = torch.cuda.device_count() >= options.ranks
    device = torch.device("cuda", local_rank) if on_gpus else torch.device("cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    torch.set_num_threads(max(1, torch.get_num_threads() // options.ranks))
    started_here: Any = {"rank": local_rank, "world_size": options.ranks} if store else {}
    dist.init_process_group("nccl" if on_gpus else "gloo", store, **started_here)
    data, jobs = prepare(options, device)
    runs = [train(name, settings, data, options) for name, settings in jobs]
    if dist.get_rank() == 0:
        report(runs, options.plot)
    dist.destroy_process_group()


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_options(shown: Sequence[str] = SHOWN) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    choices = [name for name in TUNED if name != "adamw"]
    add("--optimizer", choices=choices, help=f"default: {', '.join(shown)}")
    add("--layout", choices=LAYOUTS, default="fsdp2")
    add("--ranks", type=positive, help="default: the number of GPUs, or else 2")
    add("--text", type=Path, metavar="FILE", help="UTF-8; default: Python's own documentation")
    add("--steps", type=positive, default=STEPS)
    add("--every", type=positive, default=20, help="steps between validations and checkpoints")
    add("--lr", type=float, help="default: each optimizer's tuned rate")
    add("--momentum", type=float, help="default: each optimizer's tuned momentum")
    add("--adamw-lr", type=float, nargs="*", default=[TUNED["adamw"].lr], help="to compare with")
    add("--no-patch", dest="patch", action="store_false", help="show HeavyBall's original error")
    add("--overlap", action="store_true", help="hide our optimizers' steps behind the passes")
    add("--checkpoint", type=Path, metavar="DIR", help="save here, and resume from here")
    add("--tensorboard", type=Path, metavar="DIR", help="write our optimizers' metrics here")
    add("--plot", type=Path, default=Path("loss.png"), metavar="FILE")
    options = parser.parse_args()

    options.optimizers = [options.optimizer] if options.optimizer else shown
    given = {name: getattr(options, name) for name in Settings._fields}
    options.given = {name: value for name, value in given.items() if value is not None}
    uses_heavyball = any(name.startswith("heavyball") for name in options.optimizers)
    if not all(map(importlib.util.find_spec, ["matplotlib", *["heavyball"] * uses_heavyball])):
        parser.error("first run: pip install heavyball==0.18.7 matplotlib")
    if options.tensorboard and not importlib.util.find_spec("tensorboard"):
        parser.error("first run: pip install tensorboard")
    if not options.patch and (options.checkpoint or not uses_heavyball):
        parser.error("--no-patch is for the heavyball optimizers, without --checkpoint")
    default_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", torch.cuda.device_count() or 2))
    options.ranks = options.ranks or default_ranks
    if options.layout in ("hsdp", "fsdp2-tp") and options.ranks % 2:
        parser.error(f"--layout {options.layout} needs an even number of ranks")
    if options.layout == "tp" and HEADS % options.ranks:
        parser.error(f"--layout tp needs a number of ranks that divides the {HEADS} heads")
    if int(os.environ.get("WORLD_SIZE", options.ranks)) > BATCH:
        parser.error(f"a batch of {BATCH} is too small for more than {BATCH} ranks")
    if not options.plot.parent.is_dir():
        parser.error(f"--plot {options.plot}: there is no directory {options.plot.parent}")
    try:
        read_text(options.text)
    except (OSError, ValueError) as error:
        parser.error(f"--text {options.text}: {error}")
    return options


def main() -> None:
    options = parse_options()
    if "LOCAL_RANK" in os.environ:
        run_rank(int(os.environ["LOCAL_RANK"]), options, None)
        return
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    with tempfile.TemporaryDirectory() as directory:
        arguments = (options, f"file://{directory}/store")
        torch.multiprocessing.spawn(run_rank, arguments, options.ranks)  # type: ignore[attr-defined,no-untyped-call]


if __name__ == "__main__":
    main()
