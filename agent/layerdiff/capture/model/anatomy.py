"""What a model's modules reveal of its structure, with no knowledge of particular models."""

import re
from collections.abc import Iterable

from torch.nn import Embedding, Module

from layerdiff.capture.model.inspection import config_of, peek, transformers_method
from layerdiff.capture.model.module_info import ANY_WIDTH
from layerdiff_core.interrupts import ignoring

ROUTER_WIDTH = 512

_PAIRWISE = re.compile(
    r"rel(ative)?_(attention_bias|bias|pos|emb)|distance_emb|position_bias|alibi"
)
_HEAD_SIZE = re.compile(r"head_(dim|size)$|^(key_value_proj_dim|d_head|d_kv?|dim_head)$")


def head_sizes(modules: Iterable[Module]) -> frozenset[int]:
    return frozenset(
        value
        for module in modules
        for key, value in vars(module).items()
        if type(value) is int and _HEAD_SIZE.search(key)
    )


def encoder_and_decoder(root: Module) -> tuple[Module, Module] | None:
    if not peek(config_of(root), "is_encoder_decoder"):
        return None
    for module in root.modules():
        encoder, decoder = module._modules.get("encoder"), module._modules.get("decoder")
        if encoder is not None and decoder is not None:
            return encoder, decoder
    return None


def logits_sources(root: Module, paths: dict[Module, str]) -> list[tuple[Module, int]]:
    """The modules whose main output may be logits, best first, with the width that shows it."""
    sizes = [m.num_embeddings for m in paths if isinstance(m, Embedding)]
    vocabulary = max(sizes, default=0)
    # A wrapper comes before the processor that it holds, which it may never call, as under LoRA.
    found = [(m, ANY_WIDTH) for m in paths if "LogitsProcessor" in type(m).__name__]
    head = None
    if get_head := transformers_method(root, "get_output_embeddings"):
        with ignoring(AttributeError, NotImplementedError):
            head = get_head()
    if isinstance(head, Module) and head in paths and not isinstance(head, Embedding):
        found.append((head, ANY_WIDTH))
    found += [(m, ANY_WIDTH) for m, path in paths.items() if path.split(".")[-1] == "lm_head"]
    if vocabulary and not found and config_of(root) is None:
        projections = [m for m in paths if peek(m, "out_features") == vocabulary]
        found += [(module, vocabulary) for module in projections[-1:]]
    # With tied weights the root may project by itself.
    return [*found, (root, vocabulary)] if vocabulary else found


def is_linear(module: Module) -> bool:
    """It multiplies by one matrix, so its input and output exist whatever a compiler fuses."""
    if any(True for child in module.children() for _ in child.parameters()):
        return False
    if any(type(peek(module, name)) is int for name in ("num_embeddings", "num_experts")):
        return False
    # An engine may have packed the matrix away, and kept only its sizes.
    sizes = (("in_features", "out_features"), ("input_size", "output_size"))
    if any(all(type(peek(module, name)) is int for name in pair) for pair in sizes):
        return True
    matrices = [p for p in module.parameters(recurse=False) if _dimensions(p) > 1]
    return len(matrices) == 1 and _dimensions(matrices[0]) == 2 and min(matrices[0].shape) > 1


def runs_experts(module: Module) -> bool:
    """An engine's fused experts: one operator, which calls the router and shared experts too."""
    return "routed_experts" in module._modules


def is_pairwise(path: str) -> bool:
    return bool(_PAIRWISE.search(path.rpartition(".")[2]))


def is_router(path: str, module: Module) -> bool:
    if not re.search(r"(^|\.)(gate|\w*router\w*)$", path):
        return False
    weight = next((p for p in module.parameters() if _dimensions(p) == 2), None)
    return weight is not None and weight.shape[0] <= min(ROUTER_WIDTH, weight.shape[1] - 1)


def _dimensions(parameter: object) -> int:
    return 0 if hasattr(parameter, "materialize") else getattr(parameter, "ndim", 0)
