import pytest
import torch
import transformers as hf

from tests.support.recorded import record  # noqa: F401


def _built(cls, config):
    torch.manual_seed(0)
    return cls(config).eval().requires_grad_(False)


_DECODER = {
    "vocab_size": 120,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "eos_token_id": None,
}
_ENCODER = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


@pytest.fixture
def llama():
    return _built(hf.LlamaForCausalLM, hf.LlamaConfig(**_DECODER))


@pytest.fixture
def qwen3():
    return _built(hf.Qwen3ForCausalLM, hf.Qwen3Config(**_DECODER, head_dim=16))


@pytest.fixture
def bert():
    config = hf.BertConfig(**_ENCODER, vocab_size=120, initializer_range=0.2)
    return _built(hf.BertForSequenceClassification, config)


@pytest.fixture
def t5():
    config = hf.T5Config(
        vocab_size=120,
        d_model=64,
        d_kv=16,
        d_ff=96,
        num_layers=2,
        num_heads=4,
        decoder_start_token_id=0,
        eos_token_id=None,
    )
    return _built(hf.T5ForConditionalGeneration, config)


@pytest.fixture
def vit():
    config = hf.ViTConfig(**_ENCODER, image_size=16, patch_size=4)
    return _built(hf.ViTForImageClassification, config)
