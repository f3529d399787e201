"""Serves requests with a shared system prompt, in batches of mixed sizes, as three runs."""

import os
import random
import sys
from contextlib import nullcontext
from unittest import mock

from vllm import LLM, SamplingParams
from vllm_offline import spoiled_weight

from layerdiff import dumper

SYSTEM = list(range(500, 512))


def wrong_scale_in_large_batches(module):
    kernel = module.attn.impl
    forward, scale = kernel.forward, kernel.scale

    def attend(layer, query, key, value, cache, metadata, *args, **kwargs):
        kernel.scale = scale * (1.5 if len(metadata.seq_lens) > 10 else 1)
        return forward(layer, query, key, value, cache, metadata, *args, **kwargs)

    return mock.patch.multiple(kernel, forward=attend, scale=scale)


def serve(llm, requests):
    draw = random.Random(0)
    while requests > 0:
        size = min(draw.choice([1, 2, 3, 4, 5, 6, 8, 10, 12, 16]), requests)
        prompts = [SYSTEM + draw.sample(range(1000, 9000), draw.randint(1, 8)) for _ in range(size)]
        sampling = [SamplingParams(max_tokens=draw.randint(1, 3), temperature=0) for _ in prompts]
        llm.generate([{"prompt_token_ids": ids} for ids in prompts], sampling, use_tqdm=False)
        requests -= size


def main(model, requests):
    sizes = {"max_model_len": 256, "max_num_seqs": 16, "max_num_batched_tokens": 512}
    llm = LLM(model, dtype="bfloat16", kernel_config={"enable_jit_warmup": False}, **sizes)
    [layer] = llm.apply_model(lambda root: root.get_submodule("model.layers.1"))
    runs = {
        "healthy": nullcontext(),
        "large-batches": wrong_scale_in_large_batches(layer.self_attn),
        "always": spoiled_weight(layer.mlp.down_proj),
    }
    for name, fault in runs.items():
        os.environ["LAYERDIFF_RUN"] = name
        dumper.override_enable(True)
        with fault:
            serve(llm, requests)
        dumper.flush(120)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
