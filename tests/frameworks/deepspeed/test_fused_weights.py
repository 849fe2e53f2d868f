"""The parts of fused weights are found also where DeepSpeed has emptied the parameters."""

import shardopt
from tests.frameworks.deepspeed.runs import as_under_torchrun
from tests.optim.attention_layers import KINDS, model_of
from tests.support import ranks

CONFIG = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}


def _described(model):
    return dict(shardopt.optim.Muon(model, split_fused=True, per_head=True).describe())


def _described_when_emptied():
    with as_under_torchrun() as deepspeed:
        with deepspeed.zero.Init(config_dict_or_path=CONFIG):
            model = model_of(*KINDS)
        assert not any(param.numel() for param in model.parameters())
        return _described(model)


def test_zero_init_is_read_as_one_process_is():
    assert ranks.run(2, _described_when_emptied) == [_described(model_of(*KINDS))] * 2
