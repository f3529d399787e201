"""The one place that wires the hooks, the engines' adapters and the default adapter together."""

from functools import cache

import torch

from layerdiff.capture.hooks import eager
from layerdiff.capture.hooks.compiled import dynamo
from layerdiff.capture.hooks.graphs.watch import cuda_graphs
from layerdiff.capture.model.adapter import adapters
from layerdiff.capture.stream import describe  # noqa: F401  so that no pass has to import it
from layerdiff.engines.default import DefaultAdapter
from layerdiff.engines.sglang import SglangAdapter
from layerdiff.engines.transformers_serve import TransformersAdapter
from layerdiff.engines.vllm import VllmAdapter
from layerdiff.torch_versions import untested
from layerdiff_core.notices import notify


def install() -> None:
    """Begin to intercept module calls. It imports no engine."""
    _install_once()
    eager.install()


@cache
def _install_once() -> None:
    if warning := untested(torch.__version__):
        notify(warning)
    dynamo.install()
    cuda_graphs()
    for adapter in (VllmAdapter(), SglangAdapter(), TransformersAdapter()):
        adapter.watch()
        adapters.append(adapter)
    adapters.append(DefaultAdapter())
