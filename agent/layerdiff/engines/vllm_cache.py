"""Keeps graphs with probes apart from stock ones in vLLM's compile cache.

Otherwise vLLM would load a graph that has no probes, or one whose probes its process lacks.
"""

import os
from typing import Any

from torch.nn import Module

from layerdiff.capture.model.inspection import peek


def separate_cache(config: Any, root: Module, digest: str) -> None:
    """Add the digest to the cache's key, or else turn the cache off. Raises if neither works."""
    # A compiled part of a multimodal model holds its own copy of the config.
    held = (peek(module, "vllm_config") for module in root.modules())
    configs = {id(each): each for each in (config, *held) if each is not None}
    if not all(_add_to_key(each, digest) for each in configs.values()):
        from vllm import envs

        os.environ["VLLM_DISABLE_COMPILE_CACHE"] = "1"
        if not envs.VLLM_DISABLE_COMPILE_CACHE:
            raise TypeError("its compile cache takes no key, and cannot be turned off")


def _add_to_key(config: Any, digest: str) -> bool:
    """Uses the public `additional_config`, which a platform may have made an object of its own."""
    extra = getattr(config, "additional_config", None)
    if not isinstance(extra, dict):
        return False
    config.additional_config = {**extra, "layerdiff": digest}
    return True
