"""Samples from a small Llama by continuous batching, with a shared prefix and small chunks."""

import sys

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig, LlamaConfig, LlamaForCausalLM

folder = sys.argv[1]
torch.manual_seed(0)
sizes = {"hidden_size": 64, "intermediate_size": 160, "vocab_size": 300}
LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, num_attention_heads=4, **sizes)).save_pretrained(
    folder
)
model = LlamaForCausalLM.from_pretrained(folder)
model.model.layers[1].mlp.up_proj.weight.data *= 1.02
model.generate_batch(
    [list(range(10, 50)), [3, 4, 5], [*range(10, 44), 7]],
    GenerationConfig(max_new_tokens=3, do_sample=True, eos_token_id=-1),
    ContinuousBatchingConfig(num_blocks=32, block_size=16, max_batch_tokens=32),
    progress_bar=False,
)
