"""The requests that a vLLM runner is serving, and their rows in one of its steps."""

import re
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from layerdiff.capture.model.adapter import Feed
from layerdiff.engines.packed import (
    History,
    IdleFeed,
    PackedFeed,
    Span,
    adapter_condition,
    note_sampling,
    unknown,
    without_prompt,
)
from layerdiff.kernels import fingerprint

_MADE_UP_ID = re.compile(r".+-\w+-\d+")  # of an image, when vLLM has no cache to hash it for


@dataclass
class Step:
    runner: Any
    scheduled: dict[str, int]  # tokens, by request
    batch: Any = None  # what `prepare_inputs` returned
    fed: bool = False


@dataclass
class Requests:
    histories: dict[str, History] = field(default_factory=dict)
    sampled: set[str] = field(default_factory=set)
    is_encoder: bool = False

    def add(self, request: Any) -> None:
        self.histories[request.req_id] = history = _history(request)
        if history.sampled:
            self.sampled.add(request.req_id)
            history.decoding = note_sampling(request.sampling_params)

    def remove(self, name: str) -> None:
        self.histories.pop(name, None)
        self.sampled.discard(name)

    def feed(self, step: Step, rows: int, ids: Tensor | None, late: bool) -> Feed:
        runner, batch = step.runner, step.batch
        if batch is None:
            names, starts = runner.input_batch.req_ids, runner.input_batch.num_computed_tokens_cpu
        else:
            names, starts = batch.req_ids, batch.num_computed_tokens_np
        names, starts = names[:], starts[: len(names)].copy()

        def spans() -> list[Span]:
            lengths = (
                [step.scheduled[name] for name in names]
                if batch is None
                else batch.num_scheduled_tokens.tolist()
            )
            # A request that began before the agent attached, or has ended since, has no prompt.
            own = (self.histories.get(name) or without_prompt(name, False) for name in names)
            return list(map(Span, own, lengths, starts.tolist()))

        if self.sampled.isdisjoint(names):
            return IdleFeed(rows, spans)
        # Read the runner's buffers, not the model's arguments. A multimodal model is given no ids,
        # and positions in several dimensions.
        if batch is None:
            buffer, positions, boundaries = runner.input_ids.gpu, runner.positions, None
        else:
            buffer, positions = batch.input_ids, batch.positions
            # Only the device knows how many drafts each request kept. Not every runner speculates.
            boundaries = batch.query_start_loc if getattr(batch, "num_draft_tokens", 0) else None
        positions = getattr(positions, "gpu", positions)[:rows]
        ids = buffer if ids is None else ids
        return PackedFeed(spans(), ids, positions, boundaries, self.is_encoder, late)


def _history(request: Any) -> History:
    conditions: list[str] = [_media_name(item) for item in request.mm_features or ()]
    if (lora := request.lora_request) is not None:
        conditions += adapter_condition(lora.lora_name, lora.lora_path)
    if request.prompt_embeds is not None:
        conditions.append(unknown())
    # After preemption, `prefill_token_ids` holds the answer so far too.
    prompt = getattr(request, "prefill_token_ids", None) or request.prompt_token_ids or ()
    return History(request.req_id, prompt, *conditions, asked=len(request.prompt_token_ids or ()))


def _media_name(item: Any) -> str:
    if not _MADE_UP_ID.fullmatch(item.identifier) or item.data is None:
        return str(item.identifier)
    fields = sorted((key, each.data) for key, each in item.data.items())
    tensors = (data for _, data in fields if isinstance(data, Tensor) and data.is_cpu)
    return " ".join(fingerprint(tensor).hash for tensor in tensors) or unknown()
