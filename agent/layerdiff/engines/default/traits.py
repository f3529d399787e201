"""How a module treats a sequence, as far as its parts and its signature show."""

import re
from typing import NamedTuple

from torch.nn import Embedding, Module

from layerdiff.capture.model import anatomy
from layerdiff.capture.model.inspection import config_of, defines, peek
from layerdiff.capture.model.module_info import parameter_names
from layerdiff.capture.state.weak import ByIdentity

CACHE_NAME = re.compile(
    r"(?<!use_)cache(?!_pos)|^past(?!_len)|^kv|^(mems|hx|hidden|(\w*(rnn|ssm|conv)_)?states?)$"
)
POSITION_NAME = re.compile(
    r"^(position_ids|positions?|pos|input_pos|start_pos|cache_position|offset|past_len(gth)?)$"
)
_HELD_CACHE = re.compile(r"cache|^_*(past|kv)(_|$)")


class Traits(NamedTuple):
    causal: bool
    holds_cache: bool  # in attributes, so the arguments do not show what came before
    has_encoder: bool  # one call runs, or has run, an encoder and a decoder
    is_stateless: bool  # known to remember nothing but through its arguments


_known = ByIdentity[Traits]()


def traits_of(module: Module, root: Module) -> Traits:
    traits = _known.get(module)
    if traits is None:
        encoder, decoder = anatomy.encoder_and_decoder(root) or (None, None)
        parts = set(module.modules())
        is_hugging_face = any(defines(part, "config_class") for part in parts)
        traits = Traits(
            causal=decoder in parts or (module is not encoder and _is_causal(module)),
            holds_cache=not is_hugging_face and bool(held_cache(module)),
            has_encoder=decoder in parts,
            is_stateless=is_hugging_face or isinstance(module, Embedding),
        )
        _known.set(module, traits)
    return traits


def _is_causal(module: Module) -> bool:
    """A causal name on a bidirectional row could match falsely, so doubt means no."""
    parts = list(module.modules())
    classes = " ".join({type(part).__name__ for part in parts})
    flags = [vars(p)[key] for p in parts for key in ("is_causal", "causal") if key in vars(p)]
    if isinstance(module, Embedding) or any(flag is True for flag in flags):
        return True
    if re.search("ForCausalLM|LMHeadModel", type(module).__name__):
        return peek(config_of(module), "is_decoder", True) or not flags
    if flags or any(vars(part).get("bidirectional") is True for part in parts):
        return False
    names = parameter_names(module)
    takes_cache = any(CACHE_NAME.search(name) for name in names[1:])
    if defines(module, "config_class"):
        return takes_cache and peek(config_of(module), "is_decoder", True) is not False
    if takes_cache or held_cache(module) or re.search("(?i)causal|gpt|decoder", classes):
        return True
    sizes = {part.num_embeddings for part in parts if isinstance(part, Embedding)}
    projects = any(peek(part, "out_features") in sizes for part in parts)
    return projects and not re.search("(?i)bert|masked|mlm", classes)


def held_cache(module: Module) -> list[object]:
    """What the first part that keeps a cache in its attributes has there now."""
    return next(filter(None, map(_cache_attributes, module.modules())), [])


def _cache_attributes(module: Module) -> list[object]:
    parts = {name: part for name, part in module._modules.items() if "cache" in name}
    return [
        _stored(value) if isinstance(value, Module) else value
        for name, value in (_stored(module) | parts).items()
        if _HELD_CACHE.search(name)
        and not re.search("cos|sin|rope|freq|mask", name)
        and not isinstance(value, (bool, int, float, str))
    ]


def _stored(module: Module) -> dict[str, object]:
    return vars(module) | dict(module._buffers.items())  # in TorchScript they are no dict
