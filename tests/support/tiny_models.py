"""Small random models of real architectures."""

import copy
import inspect

import torch
import transformers as hf

_SIZES = {"vocab_size": 300, "hidden_size": 96, "intermediate_size": 192, "num_hidden_layers": 3}


def _built(cls, config):
    torch.manual_seed(0)
    return cls(config).eval()


def llama(**changes):
    sizes = _SIZES | {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.08}
    return _built(
        hf.LlamaForCausalLM, hf.LlamaConfig(**sizes | changes, pad_token_id=0, eos_token_id=None)
    )


def mixtral(**changes):
    sizes = _SIZES | {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.08}
    return _built(hf.MixtralForCausalLM, hf.MixtralConfig(**sizes | changes, num_local_experts=8))


def bert():
    return _built(hf.BertModel, hf.BertConfig(**_SIZES, num_attention_heads=4))


def t5():
    config = hf.T5Config(
        vocab_size=300, d_model=96, d_ff=192, d_kv=24, num_layers=2, num_heads=4,
        decoder_start_token_id=0, eos_token_id=None,
    )  # fmt: skip
    return _built(hf.T5ForConditionalGeneration, config)


def vit():
    config = hf.ViTConfig(
        hidden_size=96, intermediate_size=192, num_hidden_layers=2, num_attention_heads=4,
        image_size=32, patch_size=8,
    )  # fmt: skip
    return _built(hf.ViTForImageClassification, config)


def cast(model, dtype):
    return copy.deepcopy(model).to(dtype)


def ids(length, seed=0):
    return torch.randint(1, 300, (1, length), generator=torch.Generator().manual_seed(seed))


def in_chunks(model, tokens, sizes):
    key = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    kept = None
    for chunk in tokens.split(sizes, dim=1):
        kept = getattr(model(chunk, use_cache=True, **{key: kept}), key)


def alter(model, path, change):
    """Plant a fault in a module's main output."""

    def hook(module, args, out):
        return (change(out[0]), *out[1:]) if isinstance(out, tuple) else change(out)

    model.get_submodule(path).register_forward_hook(hook)


def llava():
    """Returns the model and its inputs: 16 image tokens, then text."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    vision = hf.CLIPVisionConfig(**sizes, num_attention_heads=4, image_size=32, patch_size=8)
    config = hf.LlavaConfig(vision_config=vision, text_config=llama().config, image_token_index=299)
    model = _built(hf.LlavaForConditionalGeneration, config)
    tokens = torch.cat([ids(3), torch.full((1, 16), 299), ids(9, seed=2) % 298 + 1], dim=1)
    return model, {"input_ids": tokens, "pixel_values": torch.randn(1, 3, 32, 32)}


def rounded(model, levels):
    """A copy whose linear layers' weights are rounded to so many levels each side of zero."""
    model = copy.deepcopy(model)
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            step = module.weight.data.abs().amax(1, keepdim=True) / levels
            module.weight.data = (module.weight.data / step).round() * step
    return model
