import sys

import pytest

from tests.engines.serving import HERE, MODEL, passes_of, run_to_end


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("engines") / "store"


@pytest.fixture(scope="session")
def zoo_ids(store):
    """Records the zoo's float32 run as "zoo", and returns the tokens that it fed."""
    run_to_end([sys.executable, HERE.parent / "zoo" / "run.py"], store, "zoo")
    return [
        token for recorded in passes_of(store, "zoo") for token in recorded.tokens["id"].tolist()
    ]


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A random two-layer Llama with the zoo's tokenizer."""
    import torch
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    folder = tmp_path_factory.mktemp("tiny")
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=256,
        intermediate_size=384,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.08,
    )
    torch.manual_seed(0)
    LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
