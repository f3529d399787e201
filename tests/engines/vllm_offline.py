"""Runs prompts through vLLM's offline engine, optionally with one weight 2% off."""

import argparse
import json

import torch
from vllm import LLM, SamplingParams


def disturb(model, path):
    weight = model.get_submodule(path).weight.data
    noise = torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    weight *= 1 + 0.02 * noise.to(weight.dtype)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("prompts", type=json.loads)
    parser.add_argument("--fault")
    parser.add_argument("--options", type=json.loads, default={})
    args = parser.parse_args()
    options = {"dtype": "float32", "enforce_eager": True} | args.options
    llm = LLM(args.model, max_model_len=256, max_num_seqs=4, max_num_batched_tokens=256, **options)
    if args.fault:
        llm.apply_model(lambda model: disturb(model, args.fault))
    prompts = [{"prompt_token_ids": ids} for ids in args.prompts]
    llm.generate(prompts, SamplingParams(max_tokens=4, temperature=0, ignore_eos=True))


if __name__ == "__main__":
    main()
