"""Published architectures, with tiny configs. They build on the meta device too."""

from functools import partial

import peft
import timm
import transformers
from torch import nn

VOCABULARY = 97
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
ENCODER = SIZES | {"intermediate_size": 48, "max_position_embeddings": 40}
DECODER = ENCODER | {"num_key_value_heads": 2, "tie_word_embeddings": False}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 24}
LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 20,
    "kv_lora_rank": 12,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 4,
    "v_head_dim": 6,
    "n_routed_experts": 4,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}
VISION = {k: ENCODER[k] for k in ("hidden_size", "num_hidden_layers", "num_attention_heads")}
VISION |= {"intermediate_size": 48, "image_size": 16, "patch_size": 4}
VIT = {"img_size": 16, "patch_size": 4, "embed_dim": 32, "depth": 2, "num_heads": 4}


def published(name, sizes, **options):
    cls = getattr(transformers, name)
    return cls(cls.config_class(**sizes | options))


def vision(name, **options):
    return timm.create_model(name, num_classes=10, **options)


def adapted(name, config):
    return peft.get_peft_model(MODELS[name](), config())


class WithValueHead(nn.Module):
    """As TRL wraps a policy."""

    def __init__(self):
        super().__init__()
        self.pretrained_model = MODELS["llama"]()
        self.v_head = nn.ModuleDict({"dropout": nn.Dropout(), "summary": nn.Linear(32, 1)})


def _hf(name, sizes, **options):
    return partial(published, name, sizes, **options)


def _peft(name, config, **options):
    return partial(adapted, name, partial(config, **options))


MODELS = {
    "gpt2": _hf("GPT2LMHeadModel", SIZES, n_positions=40),
    "gpt_neox": _hf("GPTNeoXForCausalLM", ENCODER),
    "gpt_bigcode": _hf("GPTBigCodeForCausalLM", SIZES, n_positions=40),
    "bloom": _hf("BloomForCausalLM", SIZES),
    "falcon": _hf("FalconForCausalLM", SIZES, new_decoder_architecture=True, num_kv_heads=2),
    "opt": _hf("OPTForCausalLM", SIZES, ffn_dim=48, word_embed_proj_dim=16),
    "llama": _hf("LlamaForCausalLM", DECODER),
    "llama_value_head": WithValueHead,
    "llama_classifier": _hf("LlamaForSequenceClassification", DECODER, num_labels=3),
    "gemma2": _hf("Gemma2ForCausalLM", DECODER, head_dim=8, tie_word_embeddings=True),
    "phi3": _hf("Phi3ForCausalLM", DECODER),
    "cohere": _hf("CohereForCausalLM", DECODER, use_qk_norm=True),
    "mixtral": _hf("MixtralForCausalLM", DECODER, num_local_experts=4),
    "qwen3_moe": _hf("Qwen3MoeForCausalLM", DECODER | EXPERTS, num_experts=4, head_dim=8),
    "deepseek_v3": _hf("DeepseekV3ForCausalLM", DECODER | EXPERTS | LATENT),
    "gpt_oss": _hf("GptOssForCausalLM", DECODER, num_local_experts=4, head_dim=8),
    "mamba": _hf("MambaForCausalLM", SIZES, state_size=6, time_step_rank=3),
    "rwkv": _hf("RwkvForCausalLM", SIZES, context_length=40),
    "xlnet": _hf("XLNetLMHeadModel", {}, vocab_size=VOCABULARY, d_model=32, n_layer=2, n_head=4),
    "t5": _hf("T5ForConditionalGeneration", SIZES, d_kv=8, d_ff=48),
    "bert_pretraining": _hf("BertForPreTraining", ENCODER, tie_word_embeddings=False),
    "bert_qa": _hf("BertForQuestionAnswering", ENCODER),
    "roberta_classifier": _hf("RobertaForSequenceClassification", ENCODER, num_labels=3),
    "roberta_masked": _hf("RobertaForMaskedLM", ENCODER, tie_word_embeddings=False),
    "modernbert": _hf("ModernBertForMaskedLM", ENCODER, cls_token_id=1, sep_token_id=2),
    "deit_distilled": _hf("DeiTForImageClassificationWithTeacher", VISION, num_labels=10),
    "timm_vit": partial(vision, "vit_tiny_patch16_224", **VIT),
    "timm_deit_distilled": partial(vision, "deit_tiny_distilled_patch16_224", **VIT),
    "timm_swin": partial(
        vision,
        "swin_tiny_patch4_window7_224",
        img_size=32,
        window_size=4,
        embed_dim=16,
        depths=(1, 1),
        num_heads=(2, 4),
    ),
    "timm_convnext": partial(vision, "convnext_atto", depths=(1, 1, 1, 1), dims=(8, 16, 24, 32)),
    "timm_resnet": partial(vision, "test_resnet"),
    "lora_gpt2": _peft("gpt2", peft.LoraConfig, r=4, task_type="CAUSAL_LM", fan_in_fan_out=True),
    "lora_embeddings": _peft(
        "llama", peft.LoraConfig, r=4, target_modules=["embed_tokens", "q_proj", "lm_head"]
    ),
    "lora_classifier": _peft("llama_classifier", peft.LoraConfig, r=4, task_type="SEQ_CLS"),
    "lora_roberta": _peft("roberta_classifier", peft.LoraConfig, r=4, task_type="SEQ_CLS"),
    "ia3": _peft("llama", peft.IA3Config, task_type="CAUSAL_LM"),
    "prompt_tuning": _peft(
        "llama", peft.PromptTuningConfig, task_type="CAUSAL_LM", num_virtual_tokens=5
    ),
}
