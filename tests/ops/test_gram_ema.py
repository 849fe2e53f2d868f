import pytest
import torch

from shardopt.ops import gram_ema_


def test_a_worked_example(device):
    factor = torch.eye(2, device=device)
    gram_ema_(factor, torch.tensor([[1.0, 2, 3], [0, 1, -1]], device=device), 0, 0.5)
    assert factor.tolist() == [[7.5, -0.5], [-0.5, 1.5]]


@pytest.mark.parametrize("size", [5, 67, 700])
def test_the_factor_stays_exactly_symmetric(size, device):
    factor = torch.zeros(size, size, device=device)
    for _ in range(3):
        gram_ema_(factor, torch.randn(300, size, device=device), 1, 0.1)
    assert torch.equal(factor, factor.T)


def test_every_16_bit_value_is_read_exactly():
    for dtype in (torch.float16, torch.bfloat16):
        values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
        factor = torch.empty(2**16, 1, 1)
        gram_ema_(factor, values[:, None], 1, 1.0)
        wanted = values.float().square()
        torch.testing.assert_close(factor.flatten(), wanted, rtol=0, atol=0, equal_nan=True)


def test_the_result_does_not_depend_on_the_thread_count():
    grad, factors = torch.randn(500, 700), [torch.eye(500), torch.eye(500)]
    before = torch.get_num_threads()
    for factor, threads in zip(factors, (1, 5), strict=True):
        torch.set_num_threads(threads)
        gram_ema_(factor, grad, 0, 0.1)
    torch.set_num_threads(before)
    assert torch.equal(*factors)


@pytest.mark.parametrize("dim", [0, 3, -3, -4])
def test_dim_must_follow_the_batch(dim):
    with pytest.raises(RuntimeError, match=f"dim is {dim}"):
        gram_ema_(torch.zeros(4, 4, 4), torch.ones(4, 4, 4), dim, 0.1)


def test_the_weight_must_be_0_dim():
    with pytest.raises(RuntimeError, match="weight has shape"):
        gram_ema_(torch.zeros(4, 4), torch.ones(4, 4), 0, torch.ones(1))


def test_overlap_is_refused_but_interleaving_is_not(device):
    buffer = torch.ones(4, 8, device=device)
    for grad in (buffer[:, :4], buffer[:, 3:7], buffer.T[:4], buffer.view(torch.bfloat16)[:, 7:]):
        with pytest.raises(RuntimeError, match="factor is written but overlaps grad"):
            gram_ema_(buffer[:, :4], grad, 0, 0.5)
    with pytest.raises(RuntimeError, match="overlaps weight"):
        gram_ema_(buffer[:, :4], buffer[:, 4:], 0, buffer[0, 0])
    for factor in (buffer[0, :4].expand(4, 4), buffer.as_strided((4, 4), (2, 1))):
        with pytest.raises(RuntimeError, match="factor overlaps itself"):
            gram_ema_(factor, torch.ones(4, 4, device=device), 0, 0.5)
    assert buffer.eq(1).all()
    gram_ema_(buffer[:, :4], buffer[:, 4:], 0, 0.5)
    assert buffer[0].tolist() == [2.5] * 4 + [1] * 4
