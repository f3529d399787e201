"""Every private method of an engine that the agent wraps, in one table for each engine.

The adapters apply these tables, and `layerdiff doctor` checks them against the installed sources.
"""

from importlib import metadata
from typing import NamedTuple


class Patch(NamedTuple):
    """One wrapped method. Classes are written as "module:Class"."""

    cls: str
    method: str
    watcher: str  # the adapter's method that runs around it
    loss: str  # what happens without the patch, worded to follow "so"
    parameters: tuple[str, ...] = ()  # those that the watcher takes by name, in order
    reads: tuple[str, ...] = ()  # fields that it rests on, as "module:Class field field"
    blocks: bool = True  # without it work goes unseen, so the run cannot pass
    optional: bool = False  # only some supported releases have its module

    @property
    def name(self) -> str:
        return f"{self.cls.partition(':')[2]}.{self.method}"


class Table(NamedTuple):
    name: str
    package: str
    oldest: tuple[int, int]  # the supported releases, as major and minor
    newest: tuple[int, int]
    patches: tuple[Patch, ...]

    @property
    def version(self) -> str:
        """Of the installed release, to follow the engine's name."""
        try:
            return metadata.version(self.package)
        except metadata.PackageNotFoundError:
            return "of unknown version"

    @property
    def supported(self) -> str:
        ends = dict.fromkeys("{}.{}".format(*end) for end in (self.oldest, self.newest))
        return f"{self.name} {' to '.join(ends)}"


FIRST_CHUNK_ONLY = "only the first chunk of each prompt can be compared"
NO_PROBES = "layers that vLLM compiles are not recorded"
NO_STAGE = "no memory is set aside for recording CUDA graphs"
_WEIGHTS_AT_ONCE = "the first recorded step waits until the weights have been read"

_WORKER = "vllm.v1.worker.gpu_worker:Worker"
_SCHEDULED = (
    "vllm.v1.core.sched.output:SchedulerOutput"
    " num_scheduled_tokens scheduled_new_reqs finished_req_ids",
    "vllm.v1.core.sched.output:NewRequestData"
    " req_id prompt_token_ids prompt_embeds mm_features lora_request sampling_params",
    "vllm.lora.request:LoRARequest lora_name lora_path",
)
_BATCH_FIELDS = "req_ids num_scheduled_tokens num_computed_tokens_np input_ids positions"


def _vllm_runner(cls: str, batch: str, *, prepares: bool, optional: bool) -> list[Patch]:
    """A runner that `prepares` builds a new batch for each step. The other kind keeps one."""
    key = "vllm.config.vllm:VllmConfig additional_config compilation_config"
    patches = [
        Patch(cls, "__init__", "created", "a platform's own runner is not followed", blocks=False),
        Patch(cls, "load_model", "loading", NO_PROBES, reads=(key,)),
        Patch(
            cls,
            "execute_model",
            "executing",
            FIRST_CHUNK_ONLY,
            parameters=("scheduler_output",),
            reads=_SCHEDULED if prepares else (*_SCHEDULED, batch),
        ),
    ]
    if prepares:
        patches.append(Patch(cls, "prepare_inputs", "preparing", FIRST_CHUNK_ONLY, reads=(batch,)))
    return [patch._replace(optional=optional) for patch in patches]


VLLM = Table(
    "vLLM",
    "vllm",
    (0, 32),
    (0, 36),
    (
        *_vllm_runner(
            "vllm.v1.worker.gpu.model_runner:GPUModelRunner",
            f"vllm.v1.worker.gpu.input_batch:InputBatch {_BATCH_FIELDS}"
            " query_start_loc num_draft_tokens",
            prepares=True,
            optional=False,
        ),
        *_vllm_runner(  # gone since 0.34
            "vllm.v1.worker.gpu_model_runner:GPUModelRunner",
            "vllm.v1.worker.gpu_input_batch:InputBatch req_ids num_computed_tokens_cpu",
            prepares=False,
            optional=True,
        ),
        *_vllm_runner(
            "vllm.v1.worker.cpu.standalone_model_runner:StandaloneCPUModelRunner",
            f"vllm.v1.worker.cpu.input_batch:InputBatch {_BATCH_FIELDS}",
            prepares=True,
            optional=True,
        ),
        Patch(
            _WORKER,
            "load_model",
            "worker_loading",
            NO_STAGE,
            reads=("vllm.v1.worker.gpu.model_runner:GPUModelRunner model_memory_usage",),
            blocks=False,
        ),
        Patch(_WORKER, "sleep", "releasing_weights", _WEIGHTS_AT_ONCE, blocks=False),
    ),
)

NO_REQUESTS = "SGLang's requests cannot be told apart, and fewer tokens can be compared"
_SGLANG_RUNNER = "sglang.srt.model_executor.model_runner:ModelRunner"
_SGLANG_WORKER = "sglang.srt.managers.tp_worker:TpModelWorker"
_SGLANG_BATCH = (
    "sglang.srt.managers.schedule_batch:ScheduleBatch reqs forward_mode",
    "sglang.srt.managers.schedule_batch:Req"
    " rid origin_input_ids output_ids sampling_params lora_id input_embeds",
    "sglang.srt.model_executor.forward_batch_info:ForwardBatch"
    " forward_mode extend_seq_lens_cpu extend_prefix_lens_cpu",
)

SGLANG = Table(
    "SGLang",
    "sglang",
    (1, 0),
    (1, 0),
    (
        Patch(_SGLANG_WORKER, "__init__", "created", "its model is read as a plain one"),
        Patch(
            _SGLANG_RUNNER,
            "load_model",
            "loading",
            "its model's passes are not recorded",
            reads=(f"{_SGLANG_RUNNER} model is_draft_worker server_args device",),
        ),
        # A step that needs this one and lacks it is reported then, as unseen.
        Patch(
            _SGLANG_RUNNER,
            "forward",
            "forwarding",
            "steps that replay a CUDA graph cannot be recorded",
            parameters=("forward_batch",),
            blocks=False,
        ),
        *(
            Patch(_SGLANG_WORKER, method, "running", NO_REQUESTS, ("batch",), _SGLANG_BATCH)
            for method in ("forward_batch_generation", "forward_batch_embedding")
        ),
        Patch(
            "sglang.srt.managers.scheduler_components.weight_updater:SchedulerWeightUpdaterManager",
            "release_memory_occupation",
            "releasing_weights",
            _WEIGHTS_AT_ONCE,
            blocks=False,
        ),
    ),
)

FIRST_BATCHED_CHUNK_ONLY = "only the first chunk of each batched prompt can be compared"
_BATCHING = "transformers.generation.continuous_batching"

TRANSFORMERS = Table(
    "transformers",
    "transformers",
    (5, 27),
    (5, 27),
    (
        Patch(
            f"{_BATCHING}.model_runner:ModelRunner",
            "compute_batch",
            "computing",
            FIRST_BATCHED_CHUNK_ONLY,
            reads=(
                f"{_BATCHING}.model_runner:ModelRunner inputs_and_outputs pad_inputs",
                f"{_BATCHING}.requests:RequestState request_id initial_tokens",
                f"{_BATCHING}.requests:FutureRequestState state query_length has_new_token",
            ),
        ),
        Patch(
            "transformers.cli.serving.utils:GenerateRunner",
            "_process_requests",
            "serving",
            "the requests of `transformers serve` carry no ids",
            blocks=False,
        ),
    ),
)

TABLES = (VLLM, SGLANG, TRANSFORMERS)
