"""Small host programs. Each returns what it can observe, which the agent must not change."""

import copy
import gc
import io
import warnings
import weakref
from collections import UserDict
from collections.abc import Mapping
from dataclasses import dataclass

import torch
import transformers as hf
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

PROGRAMS = {}


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def mlp():
    return nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16))


def thrice(model, width=16):
    return [model(torch.randn(4, width)) for _ in range(3)], model


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.inner, self.function = nn.Linear(16, 16), function

    def forward(self, *args):
        return self.function(self.inner, *args)


@program
def spectral_norm():
    return thrice(nn.Sequential(parametrizations.spectral_norm(nn.Linear(16, 16)), nn.ReLU()))


@program
def weight_norm_and_orthogonal():
    first, second = nn.Linear(16, 16), nn.Linear(16, 16)
    model = nn.Sequential(parametrizations.weight_norm(first), parametrizations.orthogonal(second))
    return thrice(model), first.weight


@program
def pruned():
    return thrice(prune.random_unstructured(nn.Linear(16, 16), "weight", 0.5))


@program
def dropout_and_batch_norm_in_training():
    return thrice(nn.Sequential(nn.Linear(16, 16), nn.Dropout(), nn.BatchNorm1d(16)))


@program
def lazy_modules():
    return thrice(nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d()))


@program
def properties_with_side_effects():
    reads = []
    names = "weight config tp_size output_partition_sizes out_features config_class num_heads"
    members = {name: property(lambda _, name=name: reads.append(name)) for name in names.split()}
    members["get_output_embeddings"] = lambda _: reads.append("head")
    nosy = type("Nosy", (Calling,), members)
    model = nn.Sequential(nn.Embedding(9, 16), nosy(lambda inner, x: inner(x)))
    outer = nosy(lambda inner, ids: inner(model(ids)))
    outer.model = model
    return outer(torch.tensor([[1, 2, 3]])), reads


@program
def a_getattr_that_counts():
    reads = []

    class Counting(Calling):
        def __getattr__(self, name):
            reads.append(name)
            return super().__getattr__(name)

    return Counting(lambda inner, x: inner(x))(torch.randn(4, 16)), reads


@program
def arguments_that_count_their_readers():
    reads = []

    class Lazy(Mapping):
        def __getitem__(self, key):
            reads.append(key)
            return torch.randn(4, 16)

        def __iter__(self):
            return iter("x")

        def __len__(self):
            return 1

    @dataclass(init=False)
    class Batch:
        x: torch.Tensor

    Batch.x = property(lambda _: reads.append("field") or torch.randn(4, 16))

    class Config:
        def to_dict(self):
            reads.append("to_dict")

    model = Calling(lambda inner, *_: inner(torch.ones(4, 16)))
    model.config = Config()
    return model(Lazy()), model(Batch()), model(UserDict(x=torch.ones(4, 16))), reads


@program
def a_cache_of_its_own():
    reads = []

    class Cache:
        def get_seq_length(self):
            reads.append("length")
            return 0

    class Decoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.is_causal = nn.Embedding(9, 16), True

        def forward(self, input_ids, cache):
            return self.embed(input_ids)

    return Decoder()(torch.tensor([[1, 2]]), Cache()), reads


@program
def a_deleted_tensor_dies_at_once():
    class Owner(nn.Module):
        def __init__(self):
            super().__init__()
            self.part = mlp()

        def generate(self):
            large = torch.zeros(100)
            watcher = weakref.ref(large)
            self.part(torch.randn(4, 16))
            del large
            return watcher() is None

        forward = generate

    return Owner().generate(), Owner().forward()


@program
def inputs_outputs_and_models_die_at_once():
    gc.disable()
    try:
        model, x = mlp(), torch.randn(4, 16)
        with torch.no_grad():
            y = model(x)
        watchers = [weakref.ref(each) for each in (model, model[0].weight, x, y)]
        del model, x, y
        return [watcher() is None for watcher in watchers]
    finally:
        gc.enable()


@program
def a_function_that_keeps_its_locals():
    class Owner:
        def run(self):
            given = locals()
            later = mlp()(torch.randn(4, 16))
            return sorted(given), later

    return Owner().run()


@program
def empty_batch():
    return mlp()(torch.randn(0, 16))


@program
def no_tensor_among_the_arguments():
    return Calling(lambda inner, count: inner(torch.ones(count, 16)))(3)


@program
def dynamic_quantization():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch has deprecated it
        return thrice(torch.ao.quantization.quantize_dynamic(mlp()))[0]


@program
def wav2vec2():
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    convolutions = {"conv_dim": (8, 8), "conv_stride": (2, 2), "conv_kernel": (4, 4)}
    config = hf.Wav2Vec2Config(**sizes, **convolutions, num_conv_pos_embedding_groups=2)
    return hf.Wav2Vec2Model(config).eval()(torch.randn(1, 200))[0]


@program
def torchscript():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch has deprecated it
        return thrice(torch.jit.script(mlp()))[0], thrice(torch.jit.trace(mlp(), torch.ones(16)))[0]


@program
def a_layer_raises():
    return mlp()(torch.randn(4, 15))


@program
def a_layer_raises_and_its_parent_goes_on():
    def forward(inner, x):
        try:
            return inner(x[:, :3])
        except RuntimeError:
            return inner(x)

    return Calling(forward)(torch.randn(4, 16))


@program
def in_place_and_backward():
    model = nn.Sequential(nn.Linear(16, 16), nn.ReLU(inplace=True), nn.Linear(16, 1))
    x = torch.randn(4, 16, requires_grad=True)
    checkpoint(model, x, use_reentrant=False).sum().backward()
    return x.grad, x._version, model[0].weight.grad


@program
def autocast_and_inference_mode():
    with torch.autocast("cpu", torch.bfloat16), torch.inference_mode():
        return thrice(mlp())


@program
def vmap_and_grad():
    model = mlp()
    return torch.func.vmap(torch.func.grad(lambda x: model(x).sum()))(torch.randn(3, 16))


@program
def a_dispatch_mode_sees_only_the_model():
    class Listing(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append(str(operator))
            return operator(*args, **(kwargs or {}))

    model, x, seen = mlp(), torch.randn(4, 16), []
    with Listing():
        model(x)
    return seen


@program
def copied_and_saved():
    model, file = thrice(mlp())[1], io.BytesIO()
    torch.save(model, file)
    return thrice(copy.deepcopy(model)), b"layerdiff" in file.getvalue()


@program
def sampling_with_a_cache():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, num_hidden_layers=1, vocab_size=50))
    return model.eval().generate(torch.tensor([[3, 4, 5]]), max_new_tokens=4, do_sample=True)
