"""The ops on the CUDA back end against fp64, at sizes that reach each branch of its kernels."""

import itertools
import math
import random

import pytest
import torch

import shardopt
from tests.emulation.cases import on_multiprocessors, torch_tf32, unaligned
from tests.support import samples
from tests.support.selection import crossed, sampled

FACTORED = ["gram_ema_", "project", "newton_schulz", "kron_precondition", "kron_update_"]
# Ragged in every tile, whole tiles that line up through a batch, and more members than blocks.
SHAPES = [((), (651, 403)), ((2,), (512, 520)), ((5,), (270, 300))]


def check(name, args):
    wanted = samples.expected(name, args)
    samples.assert_matches(name, samples.call(shardopt.ops, name, args), wanted)


def arguments(name, batch, sizes, dtype, device):
    """With a matrix for every dimension, and no diagonal or missing one."""
    args = samples.sample(name, random.Random(0), batch, sizes)
    if name == "project":
        args[1] = [samples.basis(*batch, size) for size in sizes]
    elif name == "newton_schulz":
        args[1] = 5
    elif name.startswith("kron"):
        factors = [samples.kron_factor(batch, size, diagonal=False) for size in sizes]
        args[name == "kron_precondition"] = factors
    return samples.cast(name, args, dtype, device)


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "multiprocessors"),
    crossed(FACTORED, SHAPES, [torch.float32, torch.float64], [1, 5]),
    ids=str,
)
def test_products_that_are_cut_up_agree_with_the_reference(
    name, shape, dtype, multiprocessors, gpu
):
    with on_multiprocessors(multiprocessors, gpu):
        check(name, arguments(name, *shape, dtype, gpu))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", FACTORED)
def test_views_that_are_not_aligned_agree_with_the_reference(name, dtype, gpu):
    check(name, samples.map_tensors(unaligned, arguments(name, (3,), (72, 131), dtype, gpu)))


def gram_error(members, side, depth, device, dtype=torch.float32, dim=-2, weight=0.5):
    """Small whole numbers make every sum exact, in any order."""
    rows = torch.randint(-8, 9, (members, side, depth), dtype=dtype)
    factor = torch.full((members, side, side), 2, dtype=dtype, device=device)
    shardopt.ops.gram_ema_(factor, rows.movedim(-2, dim).contiguous().to(device), dim, weight)
    return (rows @ rows.mT).div_(2).add_(1).sub_(factor.cpu()).abs_().max().item()


# Members, side, depth, the gradient's dimension, multiprocessors; the pieces and GEMMs that result.
CUTS = {
    "whole": (2, 130, 16, -2, 1, (1, 1)),
    "2 strips": (2, 256, 64, -2, 1, (2, 2)),
    "3 ragged strips": (2, 300, 64, -2, 1, (3, 3)),
    "4 strips": (2, 512, 64, -2, 1, (4, 4)),
    "8 strips": (2, 1024, 64, -2, 1, (8, 8)),
    "9 ragged strips": (1, 1100, 64, -2, 1, (9, 9)),
    "16 strips": (1, 2048, 256, -2, 1, (16, 16)),
    "4 halvings through a batch": (2, 1024, 16, -2, 1, (4, 3)),
    "5 ragged halvings": (2, 1100, 256, -2, 8, (5, 7)),
    "8 halvings": (1, 1024, 256, -2, 3, (8, 4)),
    "8 halvings of a transpose": (2, 2048, 16, -1, 1, (8, 7)),
    "16 halvings": (1, 2048, 256, -2, 6, (16, 5)),
}


@pytest.mark.parametrize("name", sampled(CUTS, *(name for name in CUTS if CUTS[name][1] < 2048)))
def test_each_way_to_cut_a_triangle_is_exact(name, gpu):
    members, side, depth, dim, multiprocessors, cuts = CUTS[name]
    # With a weight on the device the product has memory of its own, laid out for one launch.
    weight = torch.tensor(0.5, device=gpu) if "batch" in name else 0.5
    with on_multiprocessors(multiprocessors, gpu) as log:
        assert gram_error(members, side, depth, gpu, torch.float64, dim, weight) == 0
    if log is not None:
        gemms = log.of("gemm")
        assert (math.ceil(side / gemms[0]["n"]), len(gemms)) == cuts, "find new sizes for this case"


def test_a_factor_may_be_transposed_and_its_weight_on_the_device(gpu):
    factor, grad, *_ = arguments("gram_ema_", (2,), (136, 136), torch.float32, gpu)
    check("gram_ema_", [factor.mT, grad, -1, torch.tensor(0.25, device=gpu)])


def test_newton_schulz_without_steps_only_normalises(gpu):
    check("newton_schulz", [torch.randn(2, 72, 96, device=gpu), 0])


@pytest.mark.parametrize("seed", range(2))
def test_a_block_merges_many_tiles_in_any_order(seed, gpu):
    weight = torch.tensor(0.5, device=gpu)  # so that every entry comes from the merge
    with on_multiprocessors(1, gpu, seed=seed):  # 75 tiles for 64 blocks
        assert gram_error(3, 301, 20, gpu, weight=weight) == 0


def test_each_member_of_a_batch_gets_its_own_product(gpu):
    assert gram_error(4, 70, 33, gpu) == 0


def test_torchs_tf32_setting_rounds_the_public_ops(gpu):
    args = arguments("project", (), (264, 200), torch.float32, gpu)
    (wanted,) = samples.expected("project", args)
    with torch_tf32():
        error = (shardopt.ops.project(*args).cpu() - wanted).norm() / wanted.norm()
    assert 2**-14 < error < 2**-10


DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.mark.parametrize(
    ("source", "target"), [*itertools.product(DTYPES, DTYPES), (torch.float64,) * 2], ids=str
)
def test_packing_copies_each_part_and_nothing_around_it(source, target, gpu):
    # Rows of several blocks, each size of team, an empty part, and more parts than a table holds.
    shapes = [(1, 20_011), (3, 9000), (9, 1027), (2, 64), (5, 7), (0, 3), *[(1, 9)] * 80]
    wholes = [torch.randn(rows + 1, cols + 16).to(source) for rows, cols in shapes]

    def pack(device, copy):
        targets = [torch.ones(whole.shape, dtype=target, device=device) for whole in wholes]

        def parts(tensors):
            return [
                tensor[:rows, index % 2 :][:, :cols]
                for index, (tensor, (rows, cols)) in enumerate(zip(tensors, shapes, strict=True))
            ]

        copy(parts(targets), parts([whole.to(device) for whole in wholes]))
        return [tensor.cpu() for tensor in targets]

    got, wanted = pack(gpu, torch.ops.shardopt_local.copy_parts_), pack("cpu", torch._foreach_copy_)
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)
