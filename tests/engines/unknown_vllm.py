"""A model shaped like vLLM's, run by an engine whose runner layerdiff has never heard of."""

import sys
from types import ModuleType, SimpleNamespace

import torch
from torch import nn

context = SimpleNamespace(attn_metadata=None)
sys.modules["vllm"] = ModuleType("vllm")
sys.modules["vllm.forward_context"] = SimpleNamespace(get_forward_context=lambda: context)


class FutureForCausalLM(nn.Module):
    __module__ = "vllm.models.future"

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 40)

    def forward(self, input_ids, positions):
        return self.embed(input_ids)

    def compute_logits(self, hidden):
        return hidden @ self.embed.weight.T


model = FutureForCausalLM()
model(input_ids=torch.zeros(8, dtype=torch.long), positions=torch.zeros(8, dtype=torch.long))
context.attn_metadata = {}
model(input_ids=torch.tensor([9, 5, 6, 7]), positions=torch.tensor([30, 0, 1, 2]))
