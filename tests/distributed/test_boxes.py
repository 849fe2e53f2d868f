import itertools
import math

import pytest
import torch

from shardopt.distributed.boxes import Box, from_flat


@pytest.mark.parametrize("shape", [(), (5,), (3, 4), (2, 3, 2, 2)])
def test_the_boxes_of_a_flat_run_cover_it_in_order(shape):
    indices = torch.arange(math.prod(shape)).view(shape)
    for start, stop in itertools.combinations_with_replacement(range(indices.numel() + 1), 2):
        boxes = list(from_flat(shape, range(start, stop)))
        assert [i for box in boxes for i in box.of(indices).flatten().tolist()] == [
            *range(start, stop)
        ]
        assert len(boxes) <= max(1, 2 * len(shape) - 1)


def test_boxes_that_only_touch_do_not_overlap():
    assert Box((0, 0), (2, 2)).overlap(Box((2, 0), (2, 2))) is None
    assert Box((0, 0), (3, 2)).overlap(Box((2, 1), (2, 2))) == Box((2, 1), (1, 1))
