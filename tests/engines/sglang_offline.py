"""Runs prompts through SGLang's offline engine, on its plain-torch kernels.

The published wheels hold no CPU kernels, so their imports get empty stand-ins. SGLang's worker
processes import this file first, and so get them too.
"""

import importlib.abc
import importlib.machinery
import json
import sys
import time
from unittest.mock import MagicMock


class MissingKernels(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] == "sgl_kernel" or name == "torchvision._meta_registrations":
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module):
        module.__getattr__ = stand_in


def stand_in(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*args, **kwargs):
        raise NotImplementedError(name)

    return MagicMock() if name in ("scalar_types", "ScalarType") else missing


def main(model, prompts):
    import sglang

    engine = sglang.Engine(
        model_path=model,
        host="127.0.0.1",
        device="cpu",
        dtype="float32",
        attention_backend="torch_native",
        sampling_backend="pytorch",
        grammar_backend="none",
        disable_decode_cuda_graph=True,
        disable_prefill_cuda_graph=True,
        disable_overlap_schedule=True,
        max_total_tokens=2048,
        chunked_prefill_size=32,
    )
    sampling = {"max_new_tokens": 4, "temperature": 0, "ignore_eos": True}
    *together, last = json.loads(prompts)
    engine.generate(input_ids=together, sampling_params=sampling)
    engine.generate(input_ids=last, sampling_params=sampling)
    time.sleep(1)
    engine.shutdown()


sys.meta_path.insert(0, MissingKernels())
if __name__ == "__main__":
    main(*sys.argv[1:])
