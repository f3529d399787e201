"""The Hugging Face path of each tensor in a GGUF file, from `gguf`'s own table."""

import re
from collections.abc import Iterable
from functools import cache

import gguf

# The table gives a tensor's names in every family. These say which family a model is of: how its
# layers' paths begin, and then how its other paths do.
_USUAL_FAMILY = ("model.layers.", "model.", "lm_head")
_FAMILIES = {
    "bert": ("encoder.layer.", "embeddings."),
    "gpt2": ("transformer.h.", "transformer.w", "transformer.ln_f", "lm_head"),
    "gptneox": ("gpt_neox.layers.", "gpt_neox.", "embed_out"),
}
# Within a family the first name is the usual one, except for these.
_PREFERRED = (".mlp.gate", ".self_attn.q_norm", ".self_attn.k_norm", ".self_attn.qkv_proj")
_PREFERRED_BY_ARCHITECTURE = {
    "phi2": (".self_attn.dense", ".mlp.fc1", ".mlp.fc2", "model.final_layernorm"),
    "phi3": (".mlp.gate_up_proj",),
    "starcoder2": (".mlp.c_fc", ".mlp.c_proj"),
    "deepseek2": (
        ".shared_experts.gate_proj",
        ".shared_experts.up_proj",
        ".shared_experts.down_proj",
    ),
}
_ROOTS = {"bert": "BertModel", "gpt2": "GPT2LMHeadModel", "gptneox": "GPTNeoXForCausalLM"}
_STEM = re.compile(r"(?:blk\.(\d+)\.)?(.*?)(?:\.(weight|bias))?")


class Paths:
    def __init__(self, architecture: str, tensors: Iterable[str]) -> None:
        """`tensors` are the names of the model's weights, which show what kind it is."""
        self.architecture = architecture
        roles = {role_of(name) for name in tensors}
        self._family = _FAMILIES.get(architecture, _USUAL_FAMILY)
        self._preferred = _PREFERRED_BY_ARCHITECTURE.get(architecture, ()) + _PREFERRED
        if {"post_attention_norm", "post_ffw_norm"} <= roles:  # as in Gemma 2
            self._preferred += (".pre_feedforward_layernorm",)
        name = architecture.capitalize().replace("moe", "Moe").replace("OlMoe", "Olmoe")
        if architecture == "llama" and "ffn_gate_inp" in roles:
            name = "Mixtral"
        self.root = _ROOTS.get(architecture, f"{name}ForCausalLM")

    def layer(self, number: str) -> str:
        return self._family[0] + number

    def module(self, tensor: str) -> str:
        """Of the module that holds the tensor. One that the table lacks keeps its own name."""
        number, role, _ = _parts(tensor)
        starts = self._family[:1] if number else self._family[1:]
        known = [name for name in _names().get(role, ()) if name.startswith(starts)]
        preferred = (name for end in self._preferred for name in known if name.endswith(end))
        own = f"{self.layer(number)}.{role}" if number else role
        return next(preferred, known[0] if known else own).format(bid=number)

    def weight(self, tensor: str) -> str:
        """The parameter's path. transformers keeps all experts' matrices as one, with no suffix."""
        _, role, suffix = _parts(tensor)
        is_stack = role.endswith("_exps") and suffix == "weight"
        return self.module(tensor) + ("" if is_stack or not suffix else f".{suffix}")


def role_of(tensor: str) -> str:
    """Such as "attn_q" for "blk.3.attn_q.weight"."""
    return _parts(tensor)[1]


def _parts(tensor: str) -> tuple[str, str, str]:
    found = _STEM.fullmatch(tensor)
    assert found is not None
    return found[1] or "", found[2], found[3] or ""


@cache
def _names() -> dict[str, list[str]]:
    table, names = gguf.TensorNameMap, dict[str, list[str]]()
    for tensor, own in (table.mappings_cfg | table.block_mappings_cfg).items():
        role = gguf.TENSOR_NAMES[tensor].removeprefix("blk.{bid}.")
        names.setdefault(role, []).extend(own)
    return names
