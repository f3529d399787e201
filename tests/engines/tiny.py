"""Random two-layer checkpoints with a byte tokenizer, small enough for an engine on a CPU."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SIZES = {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    "initializer_range": 0.08,
}
DECODER = {"num_key_value_heads": 2, "head_dim": 64, "bos_token_id": 0, "eos_token_id": 0}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
FAMILIES = {
    "llama": ("LlamaForCausalLM", DECODER),
    "qwen3": ("Qwen3ForCausalLM", DECODER),
    "mixtral": ("MixtralForCausalLM", DECODER | {"num_local_experts": 4}),
    "qwen3_moe": ("Qwen3MoeForCausalLM", DECODER | EXPERTS),
    "qwen2_moe": (
        "Qwen2MoeForCausalLM",
        DECODER | EXPERTS | {"shared_expert_intermediate_size": 128},
    ),
    "bert": ("BertModel", {}),
}


def save_tiny(folder, family="llama"):
    name, settings = FAMILIES[family]
    cls = getattr(transformers, name)
    torch.manual_seed(0)
    # In bfloat16, as published checkpoints are, so that every dtype loads the same values.
    cls(cls.config_class(**SIZES, **settings)).bfloat16().save_pretrained(folder)
    _tokenizer().save_pretrained(folder)
    return folder


def save_adapter(folder, checkpoint, seed, targets, **more):
    """A random LoRA adapter, strong enough to change every answer."""
    import peft

    torch.manual_seed(seed)
    config = peft.LoraConfig(
        r=8, lora_alpha=16, target_modules=targets, init_lora_weights=False, **more
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    peft.get_peft_model(model, config).bfloat16().save_pretrained(folder)
    return folder


def _tokenizer():
    words = ["<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    words += [f"<{number}>" for number in range(len(words), SIZES["vocab_size"])]
    bytewise = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, []))
    bytewise.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytewise.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=bytewise,
        eos_token="<end>",
        chat_template="{% for each in messages %}{{ each.content }}\n{% endfor %}",
    )
