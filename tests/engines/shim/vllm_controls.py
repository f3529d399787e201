"""What tests do inside a vLLM worker, through `worker_extension_cls` and `collective_rpc`."""

import os
import sys
import threading
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import torch
from vllm.v1.worker.cpu_worker import CPUWorker


class Controls:
    def begin_run(self, name, change=""):
        """Undo the last change, and record a new run with this one: "function:argument"."""
        from layerdiff import dumper

        dumper.flush(120)
        vars(self).pop("changes", ExitStack()).close()
        os.environ["LAYERDIFF_RUN"] = name
        dumper.override_enable(True)
        self.change(change)

    def change(self, change):
        self.changes = ExitStack()
        if change:
            function, _, argument = change.partition(":")
            self.changes.enter_context(globals()[function](self, argument))

    def end_run(self):
        if "layerdiff.recorder.install" in sys.modules:
            from layerdiff import dumper

            dumper.flush(120)


@contextmanager
def spoiled_weight(worker, path, size=0.05):
    """Relative noise on the module's last matrix, or stack of matrices."""
    *_, weight = (p.data for p in worker.get_model().get_submodule(path).parameters() if p.ndim > 1)
    before = weight.clone()
    noise = torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    weight *= 1 + size * noise.to(weight.dtype)
    yield
    weight.copy_(before)


def ruined_weight(worker, path):
    return spoiled_weight(worker, path, 0.25)


def wrong_scale(worker, path, applies=lambda metadata: metadata.max_query_len == 1, factor=1.3):
    """An attention kernel that is wrong in some steps: by default, those that only decode."""
    kernel = worker.get_model().get_submodule(path).attn.impl
    forward, scale = kernel.forward, kernel.scale

    def attend(layer, query, key, value, cache, metadata, *args, **kwargs):
        kernel.scale = scale * (factor if applies(metadata) else 1)
        return forward(layer, query, key, value, cache, metadata, *args, **kwargs)

    return mock.patch.multiple(kernel, forward=attend, scale=scale)


def wrong_scale_in_large_batches(worker, path):
    return wrong_scale(worker, path, lambda metadata: len(metadata.seq_lens) > 10, 1.5)


@contextmanager
def noise_in_every(worker, name):
    def noisy(module, args, out):
        first = out[0] if isinstance(out, tuple) else out
        first = (first * (1 + 0.03 * torch.randn(first.shape))).to(first.dtype)
        return (first, *out[1:]) if isinstance(out, tuple) else first

    modules = (each for path, each in worker.get_model().named_modules() if path.endswith(name))
    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_hook(noisy))
        yield


def sharded_logits(worker, _):
    """Computes logits as --enable-batch-sharded-sampling does. On one rank a shard is the whole."""
    model = worker.get_model()
    local = partial(model.logits_processor, model.lm_head, skip_gather=True)
    return mock.patch.object(model, "compute_logits", local)


def renamed_batch_field(worker, _):
    """The agent fails to read the order of rows, as after a change in vLLM."""
    from layerdiff.engines.vllm_requests import Requests

    return mock.patch.object(Requests, "feed", side_effect=AttributeError("no field 'req_ids'"))


@contextmanager
def weights_read_late(worker, _):
    """As on a GPU, the background thread reads the weights, and takes its time."""
    from layerdiff.capture.stream import describe

    add = describe.add_fingerprints

    def defer(description, weights):
        if threading.current_thread().name.startswith("layerdiff-"):
            time.sleep(3)
            add(description, dict(worker.get_model().named_parameters()))

    with mock.patch.object(describe, "add_fingerprints", defer):
        yield


class SleepingWorker(CPUWorker):
    """vLLM's CPU worker ignores sleep. This one loses its weights and cache, as a GPU's does."""

    def sleep(self, level=1):
        self.saved = [(each.data, each.data.clone()) for each in self.get_model().parameters()]
        for weight, _ in self.saved:
            weight.fill_(torch.nan)

    def wake_up(self, tags=None):
        for weight, values in self.saved:
            weight.copy_(values)

    def load_model(self, **options):
        """Prints whether the agent reserves its stage inside the weights' memory pool."""
        pools = []

        @contextmanager
        def pool(tag):
            pools.append(tag)
            print("entered the pool", tag)
            yield
            pools.pop()

        def reserve(_):
            print("reserved the stage in the pools", pools)
            return 0

        self._maybe_get_memory_pool_context = pool
        self.model_runner.model_memory_usage = 0  # 0.32 sets it only on a GPU
        with (
            mock.patch("layerdiff.engines.vllm._captures_graphs", return_value=True),
            mock.patch("layerdiff.capture.hooks.graphs.watch.GraphWatch.reserve", reserve),
        ):
            CPUWorker.load_model(self, **options)


class FusingWorker(CPUWorker):
    """The agent leaves out the probes that would block a GPU's fusions."""

    def load_model(self, **options):
        from layerdiff.capture.hooks.compiled import engine_probes

        choose = engine_probes.choose
        with mock.patch.object(engine_probes, "choose", lambda root, **_: choose(root, True)):
            CPUWorker.load_model(self, **options)


class UnprobedWorker(CPUWorker):
    """The agent fails to separate the compile cache, as after a change in vLLM."""

    def load_model(self, **options):
        error = AttributeError("no field 'additional_config'")
        with mock.patch("layerdiff.engines.vllm.separate_cache", side_effect=error):
            CPUWorker.load_model(self, **options)


class OpaqueExpertsWorker(CPUWorker):
    """As on a GPU, the compiler sees the experts as one operator."""

    def load_model(self, **options):
        CPUWorker.load_model(self, **options)
        for module in self.get_model().modules():
            if name := getattr(vars(module).get("_forward_entry"), "__name__", None):
                module._forward_entry = getattr(torch.ops.vllm, name.lstrip("_"))


class CompilingLoraWorker(CPUWorker):
    """vLLM compiles LoRA only on a GPU, where its kernels are operators. This adds such a one."""

    def load_model(self, **options):
        from vllm.config import CompilationMode
        from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU

        add, wrappers = PunicaWrapperCPU.add_lora_linear, []

        @torch.library.custom_op("shim::add_lora", mutates_args=["y"])
        def add_lora(
            y: torch.Tensor,
            x: torch.Tensor,
            a: list[torch.Tensor],
            b: list[torch.Tensor],
            slices: list[int],
        ) -> None:
            add(wrappers[0], y, x, tuple(a), tuple(b), 1.0, tuple(slices))

        def as_operator(wrapper, y, x, a, b, scale, slices):
            add_lora(y, x, list(a), list(b), list(slices))

        PunicaWrapperCPU.add_lora_linear = as_operator
        self.vllm_config.compilation_config.mode = CompilationMode.DYNAMO_TRACE_ONCE
        CPUWorker.load_model(self, **options)
        held = (vars(module).get("punica_wrapper") for module in self.get_model().modules())
        wrappers.append(next(filter(None, held)))
