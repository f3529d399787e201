"""Adapters for serving engines. `default` reads every model that none of them claims."""

from layerdiff.engines.adapter import Adapter

# Asked in order, about each module that is called at top level and is part of no known model.
adapters: list[Adapter] = []


def install() -> None:
    """Called once, when the agent begins to intercept calls."""
