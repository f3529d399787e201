"""Adapters for serving engines. `default` reads every model that none of them claims."""

from layerdiff.engines.adapter import Adapter

# Asked in order, about each module that is called at top level and is part of no known model.
adapters: list[Adapter] = []


def install() -> None:
    """Called once, when the agent begins to intercept calls. It imports no engine."""
    from layerdiff.capture import compiled
    from layerdiff.engines.sglang import SglangAdapter
    from layerdiff.engines.transformers_serve import TransformersAdapter
    from layerdiff.engines.vllm import VllmAdapter

    compiled.install()
    for adapter in (VllmAdapter(), SglangAdapter(), TransformersAdapter()):
        adapter.watch()
        adapters.append(adapter)
