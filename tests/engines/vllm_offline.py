"""Runs prompts through vLLM's offline engine: once as it is, then with each fault as a new run.

It prints a digest of the first run's log-probabilities.
"""

import argparse
import hashlib
import json
import os
from contextlib import contextmanager
from unittest import mock

import torch
from vllm import LLM, SamplingParams


@contextmanager
def spoiled_weight(module):
    weight = module.weight.data
    before, noise = (
        weight.clone(),
        torch.randn(weight.shape, generator=torch.Generator().manual_seed(0)),
    )
    weight *= 1 + 0.05 * noise.to(weight.dtype)
    yield
    weight.copy_(before)


def add_noise(model, size):
    def noisy(module, args, out):
        return (out[0] * (1 + size * torch.randn(out[0].shape))).to(out[0].dtype), *out[1:]

    for path, module in model.named_modules():
        if path.endswith("down_proj"):
            module.register_forward_hook(noisy)


def wrong_scale_at_decode(module):
    kernel = module.attn.impl
    forward, scale = kernel.forward, kernel.scale

    def attend(layer, query, key, value, cache, metadata, *args, **kwargs):
        kernel.scale = scale * (1.3 if metadata.max_query_len == 1 else 1)
        return forward(layer, query, key, value, cache, metadata, *args, **kwargs)

    return mock.patch.multiple(kernel, forward=attend, scale=scale)


def load_cached_graphs():
    """As vLLM does on a GPU, without tracing. Its CPU backend lacks one step of that."""
    load = torch.compiler.load_compiled_function

    def loading(*args, **kwargs):
        loaded = load(*args, **kwargs)
        loaded._artifacts.compiled_fn.finalize_loading = lambda _: None
        return loaded

    torch.compiler.load_compiled_function = loading


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("prompts", type=json.loads)
    parser.add_argument("--fault", action="append", default=[])
    parser.add_argument("--options", type=json.loads, default={})
    parser.add_argument("--noise", type=float, help="in every down_proj, from the start")
    args = parser.parse_args()

    load_cached_graphs()
    llm = LLM(
        args.model, max_model_len=256, max_num_seqs=4, max_num_batched_tokens=256, **args.options
    )
    if args.noise:
        llm.apply_model(lambda model: add_noise(model, args.noise))
    prompts = [{"prompt_token_ids": ids} for ids in args.prompts]
    sampling = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True, logprobs=5)
    steps = [step for each in llm.generate(prompts, sampling) for step in each.outputs[0].logprobs]
    values = [entry.logprob for step in steps for entry in step.values()]
    print("digest", hashlib.sha256(repr(values).encode()).hexdigest())

    run = os.environ.get("LAYERDIFF_RUN")
    for path in args.fault:
        from layerdiff import dumper

        os.environ["LAYERDIFF_RUN"] = f"{run}-{path}"
        dumper.override_enable(True)
        llm.reset_prefix_cache()
        [module] = llm.apply_model(lambda model, path=path: model.get_submodule(path))
        with (wrong_scale_at_decode if path.endswith("attn") else spoiled_weight)(module):
            llm.generate(prompts, sampling)


if __name__ == "__main__":
    main()
