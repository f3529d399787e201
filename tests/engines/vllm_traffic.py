"""Serves requests with a shared system prompt, in batches of mixed sizes, as three runs."""

import random
import sys

from vllm import LLM, SamplingParams

SYSTEM = list(range(500, 512))


def serve(llm, requests):
    draw = random.Random(0)
    while requests > 0:
        size = min(draw.choice([1, 2, 3, 4, 5, 6, 8, 10, 12, 16]), requests)
        prompts = [SYSTEM + draw.sample(range(1, 500), draw.randint(1, 8)) for _ in range(size)]
        sampling = [SamplingParams(max_tokens=draw.randint(1, 3), temperature=0) for _ in prompts]
        llm.generate([{"prompt_token_ids": ids} for ids in prompts], sampling, use_tqdm=False)
        requests -= size


def main(model, requests):
    sizes = {"max_model_len": 256, "max_num_seqs": 16, "max_num_batched_tokens": 512}
    options = {"dtype": "bfloat16", "kernel_config": {"enable_jit_warmup": False}}
    llm = LLM(model, worker_extension_cls="vllm_controls.Controls", **options, **sizes)
    runs = {
        "healthy": "",
        "large-batches": "wrong_scale_in_large_batches:model.layers.1.self_attn",
        "always": "spoiled_weight:model.layers.1.mlp.down_proj",
    }
    for name, change in runs.items():
        llm.collective_rpc("begin_run", args=(name, change))
        serve(llm, requests)
    llm.collective_rpc("end_run")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
