"""Each library's candidates. A library is imported only when one of them is built."""

from collections.abc import Callable, Iterator

from benchmarks.steps.contenders import (
    dion,
    distributed_shampoo,
    emerging_optimizers,
    heavyball,
    kron_torch,
    pytorch_optimizer,
    torch_optim,
)
from benchmarks.steps.task import Candidate, Task

PEERS: dict[str, Callable[[str, Task], Iterator[Candidate]]] = {
    module.LIBRARY: module.candidates
    for module in (
        distributed_shampoo,
        emerging_optimizers,
        pytorch_optimizer,
        kron_torch,
        heavyball,
        dion,
        torch_optim,
    )
}
