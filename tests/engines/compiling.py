"""Runs a small Llama under torch.compile in several ways, each as a run of its own.

It prints, for each case, what dynamo compiled and a hash of the model's output.
"""

import hashlib
import json
import multiprocessing
import os
import sys

import torch
from torch._dynamo.utils import counters
from transformers import LlamaConfig, LlamaForCausalLM

LAYERS = 10  # more than dynamo will compile one function for


def llama(layers=2):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 160, "vocab_size": 300}
    config = LlamaConfig(
        num_hidden_layers=layers, num_attention_heads=4, num_key_value_heads=2, **sizes
    )
    return LlamaForCausalLM(config).eval()


def token_ids():
    return torch.randint(300, (1, 24), generator=torch.Generator().manual_seed(1))


@torch.no_grad()
def prefill(model):
    return model(token_ids(), use_cache=False).logits


@torch.no_grad()
def decode(model):
    cache = None
    for chunk in token_ids().split([22, 1, 1], dim=1):
        logits, cache = model(chunk, cache=cache, use_cache=True)[:2]
    return logits


def inductor():
    return prefill(torch.compile(llama(), fullgraph=True))


def every_module():
    os.environ["LAYERDIFF_COMPILED"] = "all"
    return inductor()


def bfloat16():
    return prefill(torch.compile(llama().bfloat16(), fullgraph=True)).float()


@torch.no_grad()
def fused_with_its_neighbours():
    """Inductor folds the sum into the product, and keeps the norm in float32 for the softmax."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 64, bias=False), torch.nn.LayerNorm(64))
    model[0].register_forward_hook(lambda _, args, output: output + args[0])
    model, x = model.bfloat16(), torch.randn(16, 64).bfloat16()
    return torch.compile(lambda x: model(x).softmax(-1))(x).float()


def inductor_fault():
    model = llama()
    model.model.layers[1].mlp.down_proj.weight.data *= 1.02
    return prefill(torch.compile(model, fullgraph=True))


def with_cache():
    return decode(torch.compile(llama(), backend="eager"))


def layer_by_layer():
    model = llama(LAYERS)
    for layer in model.model.layers:
        layer.compile(backend="aot_eager", fullgraph=True)
    return prefill(model)


def graph_break():
    model = llama()
    activation = model.model.layers[0].mlp.act_fn
    forward = activation.forward

    def interrupted(x):
        torch._dynamo.graph_break()
        return forward(x)

    activation.forward = interrupted
    return prefill(torch.compile(model, backend="eager"))


def inside_function(feed):
    model = llama()
    return feed(torch.compile(lambda ids, **options: model(ids, **options), backend="eager"))


def training():
    model = llama()
    ids = token_ids()
    torch.compile(model, backend="aot_eager", fullgraph=True)(ids, labels=ids).loss.backward()
    return model.model.embed_tokens.weight.grad


def dumping():
    from layerdiff import dumper

    model = llama()
    for index, layer in enumerate(model.model.layers):

        def dump_output(module, args, output, index=index):
            dumper.set_ctx(layer_id=index)
            dumper.dump("doubled", lambda: 2 * output, part="mlp")
            dumper.set_ctx(layer_id=None)

        layer.mlp.register_forward_hook(dump_output)
    return prefill(torch.compile(model, backend="aot_eager", fullgraph=True))


def exported():
    program = torch.export.export(llama().model.layers[0].mlp, (torch.ones(3, 64),), strict=True)
    assert "layerdiff" not in str(program.graph)
    return torch.zeros(1)


CASES = {
    "eager": lambda: prefill(llama()),
    "eager_deep": lambda: prefill(llama(LAYERS)),
    "inductor": inductor,
    "every_module": every_module,
    "bfloat16": bfloat16,
    "fused_with_its_neighbours": fused_with_its_neighbours,
    "inductor_fault": inductor_fault,
    "with_cache": with_cache,
    "layer_by_layer": layer_by_layer,
    "graph_break": graph_break,
    "inside_function": lambda: inside_function(prefill),
    "inside_function_with_cache": lambda: inside_function(decode),
    "training": training,
    "dumping": dumping,
    "exported": exported,
}


def run_case(case):
    name = os.environ.get("RUN_PREFIX", "") + case
    os.environ.update(LAYERDIFF_RUN=name, LAYERDIFF_LAUNCH_ID=f"{os.getpid()}/{name}")
    output = CASES[case]().detach()
    facts = {
        "graphs": counters["stats"]["unique_graphs"],
        "breaks": sum(counters["graph_break"].values()),
        "output": hashlib.sha256(output.numpy().tobytes()).hexdigest(),
    }
    print(json.dumps({case: facts}), flush=True)


if __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        process = multiprocessing.get_context("fork").Process(target=run_case, args=(case,))
        process.start()
        process.join()
        if process.exitcode:
            sys.exit(f"{case} failed")
