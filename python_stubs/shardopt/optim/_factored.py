"""What SOAP and Shampoo share: a factor for each side, and how often it is decomposed."""

from shardopt.distributed.boxes import Shape
from shardopt.optim._base import MatrixOptimizer
from shardopt.optim._common import Group
from shardopt.optim._state import Slot


def factor_slots(shape: Shape, options: Group, derived: str) -> dict[str, Slot]:
    """A factor for each dimension, and then what is `derived` from each. Unused ones are empty."""
    usable = [dim for dim, size in enumerate(shape) if 1 < size <= options["max_precond_dim"]]
    if options["one_sided"] and usable:
        usable = [min(usable, key=shape.__getitem__)]
    sides = [size if dim in usable else 0 for dim, size in enumerate(shape)]
    return {
        f"{name}_{dim}": Slot((side, side), fill, square=True)
        for name, fill in (("factor", 0), (derived, 1))
        for dim, side in enumerate(sides)
    }


def factor_numbers(options: Group, *others: str) -> dict[str, float]:
    beta1, beta2 = options["betas"]
    shampoo_beta = beta2 if options["shampoo_beta"] < 0 else options["shampoo_beta"]
    numbers = {"beta1": beta1, "beta2": beta2, "shampoo_beta": shampoo_beta}
    return numbers | {name: options[name] for name in ("eps", *others)}


class FactoredOptimizer(MatrixOptimizer):
    def _block_size(self, options: Group) -> int | None:
        return options["max_precond_dim"] if options["blocking"] else None

    def _refresh_interval(self, step: int, options: Group) -> float:
        frequency = options["precondition_frequency"]
        return float(frequency(step) if callable(frequency) else frequency)

    def _fixed_interval(self, options: Group) -> float | None:
        frequency = options["precondition_frequency"]
        return None if callable(frequency) else float(frequency)
