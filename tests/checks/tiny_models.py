"""Small random models of several architectures, each with a way to run it."""

import inspect

import torch
import transformers as hf

SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = SIZES | {"vocab_size": 96, "intermediate_size": 96, "num_key_value_heads": 2}
IDS = torch.randint(3, 96, (2, 40), generator=torch.Generator().manual_seed(0))
PADDED = torch.ones_like(IDS).index_put_((torch.tensor(1), torch.arange(5)), torch.tensor(0))

_ARCHITECTURES = {
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER, initializer_range=0.15)),
    "moe": lambda: hf.MixtralForCausalLM(
        hf.MixtralConfig(**DECODER, num_local_experts=8, initializer_range=0.15)
    ),
    "gpt2": lambda: hf.GPT2LMHeadModel(
        hf.GPT2Config(vocab_size=96, n_embd=64, n_layer=2, n_head=4, initializer_range=0.15)
    ),
    "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(**SIZES, vocab_size=96, intermediate_size=96)),
    "t5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(
            vocab_size=96,
            d_model=64,
            d_kv=16,
            d_ff=96,
            num_layers=2,
            num_heads=4,
            decoder_start_token_id=0,
        )
    ),
    "vit": lambda: hf.ViTForImageClassification(
        hf.ViTConfig(**SIZES, intermediate_size=96, image_size=32, patch_size=8)
    ),
}
NAMES = list(_ARCHITECTURES)


def build(name="llama", dtype=torch.float32, attention=None):
    torch.manual_seed(0)
    model = _ARCHITECTURES[name]().eval()
    if attention:
        model.set_attn_implementation(attention)
    for parameter in model.parameters():  # as from_pretrained does, leave the buffers alone
        parameter.data = parameter.data.to(dtype)
    return model


@torch.no_grad()
def exercise(model, **options):
    """A padded batch, and cached generation where the model has it. Returns every logit."""
    if model.config.model_type == "vit":
        pixels = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
        return model(pixels.to(model.dtype)).logits
    if model.config.model_type == "bert":
        return model(IDS, attention_mask=PADDED).logits
    generated = model.generate(
        IDS,
        attention_mask=PADDED,
        max_new_tokens=3,
        pad_token_id=0,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    return torch.stack(generated.logits)


@torch.inference_mode()
def decode(model, ids=IDS[:1], prompt=38):
    """The logits of fixed tokens: one prefill, and then one token at a time."""
    key = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    cache, logits = None, []
    for chunk in ids.split([prompt] + [1] * (ids.shape[1] - prompt), dim=1):
        new, cache = model(chunk, use_cache=True, **{key: cache})[:2]
        logits.append(new)
    return torch.cat(logits, dim=1)


def flagged(check):
    return [result.module for result in check.results if not result.passed]
