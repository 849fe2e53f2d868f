"""Counts what a rank really sends and holds, from outside the optimizer."""

import gc
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Wire(TorchDispatchMode):
    """The bytes to and from other ranks. An all-gather and an all-reduce count as rings."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.names: list[str] = []
        self.sent = self.received = 0
        self.sent_to: dict[int, int] = {}  # by global rank, in all-to-alls

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented
        if func.namespace == "c10d":
            self._count(func.overloadpacket.__name__, args)
        return func(*args, **(kwargs or {}))

    def _count(self, name: str, args: Any) -> None:
        self.names.append(name)
        boxed = next(arg for arg in args if isinstance(arg, torch.ScriptObject))
        group = dist.ProcessGroup.unbox(boxed)
        if name == "alltoall_base_":
            size, me = args[0].element_size(), group.rank()
            self.received += size * (sum(args[3]) - args[3][me])
            self.sent += size * (sum(args[4]) - args[4][me])
            for peer, count in zip(dist.get_process_group_ranks(group), args[4], strict=True):
                if peer != dist.get_rank():
                    self.sent_to[peer] = self.sent_to.get(peer, 0) + size * count
            return
        whole = sum(leaf.nbytes for leaf in tree_leaves(args[0]))
        moved = whole * (group.size() - 1) // group.size() * (2 if name == "allreduce_" else 1)
        self.sent += moved
        self.received += moved


def _storages(tensors: Iterable[Any]) -> dict[int, int]:
    local = (t._local_tensor if isinstance(t, DTensor) else t for t in tensors)
    plain = (t for t in local if type(t) in (Tensor, torch.nn.Parameter))
    storages = (t.untyped_storage() for t in plain if t.layout == torch.strided)
    return {storage.data_ptr(): storage.nbytes() for storage in storages}


def live_tensors() -> dict[int, int]:
    """The size of each storage that Python can reach, by its address."""
    gc.collect()
    return _storages(own for own in gc.get_objects() if issubclass(type(own), Tensor))


def buffer_bytes(optimizer: Optimizer, before: dict[int, int]) -> int:
    """The tensors that have been made since `before`, other than gradients and state."""
    grads = [param.grad for group in optimizer.param_groups for param in group["params"]]
    known = before | _storages([*grads, *tree_leaves(list(optimizer.state.values()))])
    return sum(size for address, size in live_tensors().items() if address not in known)
