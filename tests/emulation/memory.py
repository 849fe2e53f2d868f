"""How much of the emulated device's memory is in use, and which device collectives are given."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from shardopt._torch_private import is_collective
from tests.emulation.device import TYPE


class Meter(TorchDispatchMode):
    """Counts the storages that are made while it is on, until they are freed."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.sizes: dict[int, int] = {}
        self.used = self.peak = 0
        # Each one's name, and whether it had a tensor on the host.
        self.collectives: list[tuple[str, bool]] = []

    def _free(self, key: int) -> None:
        self.used -= self.sizes.pop(key)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented
        if is_collective(func):
            on_host = any(isinstance(own, Tensor) and own.is_cpu for own in tree_leaves(args))
            self.collectives.append((func.overloadpacket.__name__, on_host))
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if type(tensor) is Tensor and tensor.device.type == TYPE:
                storage = tensor.untyped_storage()
                if id(storage) not in self.sizes:
                    self.sizes[id(storage)] = storage.nbytes()
                    self.used += storage.nbytes()
                    weakref.finalize(storage, self._free, id(storage))
        self.peak = max(self.peak, self.used)
        return result

    @contextlib.contextmanager
    def extra(self, peaks: dict[str, int], name: str) -> Iterator[None]:
        """Records how far the block went beyond what was in use before it."""
        before = self.peak = self.used
        yield
        peaks[name] = self.peak - before
