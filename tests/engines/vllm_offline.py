"""Sends traffic through vLLM's offline engine: once as it is, then with each change as a new run.

It prints a digest of the first run's log-probabilities or embeddings.
"""

import argparse
import hashlib
import json
import os

import torch
from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest


def load_cached_graphs():
    """As vLLM does on a GPU, without tracing. Its CPU backend lacks one step of that."""
    load = torch.compiler.load_compiled_function

    def loading(*args, **kwargs):
        loaded = load(*args, **kwargs)
        loaded._artifacts.compiled_fn.finalize_loading = lambda _: None
        return loaded

    torch.compiler.load_compiled_function = loading


def send(llm, args):
    """Each wave of prompts is sent at once. Returns the numbers that the engine answered with."""
    sampling = SamplingParams(max_tokens=args.tokens, temperature=0, ignore_eos=True, logprobs=5)
    adapters = [LoRARequest(os.path.basename(p), n, p) for n, p in enumerate(args.adapter, 1)]
    values = []
    for wave in args.waves:
        prompts = [{"prompt_token_ids": ids} for ids in wave]
        if llm.runner_type == "pooling":
            values += [each.outputs.embedding for each in llm.embed(prompts, use_tqdm=False)]
            continue
        chosen = [[*adapters, None][n % (len(adapters) + 1)] for n in range(len(wave))]
        answers = llm.generate(prompts, sampling, lora_request=chosen, use_tqdm=False)
        steps = (step for each in answers for step in each.outputs[0].logprobs)
        values += [entry.logprob for step in steps for entry in step.values()]
        if args.sleep:
            llm.sleep(1)
            llm.wake_up()
    return values


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("waves", type=json.loads)
    parser.add_argument("--options", type=json.loads, default={})
    parser.add_argument("--change", action="append", default=[], help="see vllm_controls.py")
    parser.add_argument("--from-start", help="a change for the first run")
    parser.add_argument("--adapter", action="append", default=[], help="prompts take turns")
    parser.add_argument("--sleep", action="store_true", help="after each wave")
    parser.add_argument("--enable-late", action="store_true", help="as in a Ray worker")
    parser.add_argument("--tokens", type=int, default=8)
    args = parser.parse_args()

    if args.enable_late:
        os.environ["LAYERDIFF_ENABLE"] = "1"
    load_cached_graphs()
    options = {"max_model_len": 256, "max_num_seqs": 4, "max_num_batched_tokens": 256}
    # vLLM's kernel warm-up refuses kernels that Triton only interprets, with or without the agent.
    options |= {"dtype": "bfloat16", "kernel_config": {"enable_jit_warmup": False}}
    llm = LLM(args.model, worker_extension_cls="vllm_controls.Controls", **options | args.options)
    run = os.environ.get("LAYERDIFF_RUN")
    if args.from_start:
        llm.collective_rpc("change", args=(args.from_start,))
    print("digest", hashlib.sha256(repr(send(llm, args)).encode()).hexdigest())
    for change in args.change:
        llm.collective_rpc("begin_run", args=(f"{run}-{change}", change))
        llm.reset_prefix_cache()
        send(llm, args)
    llm.collective_rpc("end_run")  # vLLM kills its workers at exit


if __name__ == "__main__":
    main()
