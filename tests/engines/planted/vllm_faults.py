"""Faults in real vLLM that each need a condition. Load it with --worker-extension-cls.

The file that PLANTED_FAULT names says which one is on, so that one server serves for all.
"""

import importlib
import importlib.util
import os
from itertools import pairwise
from pathlib import Path

import torch
from vllm.model_executor.layers.linear import RowParallelLinear
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.v1.core.sched.scheduler import Scheduler

ops = importlib.import_module(
    "vllm._cpu_ops" if importlib.util.find_spec("vllm._cpu_ops") else "vllm._custom_ops"
)


class State:
    fault = ""
    batch = 0
    was_aborted = False
    # A request is known by a cache block of its own, since the kernel sees no request ids.
    hits, after_abort = {}, {}


def wrap(owner, name):
    original = getattr(owner, name)
    return lambda wrapper: setattr(owner, name, lambda *a, **k: wrapper(original, *a, **k))


@wrap(Scheduler, "finish_requests")
def finish_requests(original, scheduler, ids, *args, **kwargs):
    State.was_aborted |= any(each in scheduler.requests for each in ids or ())
    return original(scheduler, ids, *args, **kwargs)


@wrap(Scheduler, "schedule")
def schedule(original, *args, **kwargs):
    State.fault, output = Path(os.environ["PLANTED_FAULT"]).read_text(), original(*args, **kwargs)
    for name in output.finished_req_ids:
        State.hits.pop(name, None)
        State.after_abort.pop(name, None)
    for new in output.scheduled_new_reqs:
        if new.num_computed_tokens:
            State.hits[new.req_id] = new.block_ids[0][-1]
        if State.was_aborted:
            State.after_abort[new.req_id], State.was_aborted = new.block_ids[0][-1], False
    return output


@wrap(ops, "cpu_attention_with_kv_cache")
def attention(original, **given):
    starts, size = given["query_start_loc"].tolist(), given["key_cache"].shape[2]
    State.batch = len(starts) - 1
    table, lengths = given["block_table"].clone(), given["seq_lens"].clone()
    for slot, (start, stop) in enumerate(pairwise(starts)):
        count, length = stop - start, int(lengths[slot])
        blocks = set(table[slot, : -(-length // size)].tolist())
        is_hit = not blocks.isdisjoint(State.hits.values())
        if State.fault == "cache_hit" and is_hit:
            table[slot, 0] = 0  # the cached block is lost
        elif State.fault == "later_chunk" and 1 < count < length and not is_hit:
            lengths[slot] -= 1  # the earlier chunk's length is off by one
        elif State.fault == "reused_slot" and not blocks.isdisjoint(State.after_abort.values()):
            lengths[slot] += -length % size and 1  # it sees one key that the slot's last owner left
    if State.fault == "long_context":
        given["sliding_window"] = 256  # a kernel's limit, where the model has no window
    return original(**given | {"block_table": table, "seq_lens": lengths})


@wrap(RowParallelLinear, "forward")
def project(original, layer, rows, *args, **kwargs):
    if State.fault == "large_batch" and State.batch > 16 and "layers.1.mlp" in layer.prefix:
        rows = torch.nn.functional.pad(rows[..., :-32], (0, 32))  # the last tile is dropped
    return original(layer, rows, *args, **kwargs)


@wrap(LogitsProcessor, "__call__")
def sampler_input(original, *args, **kwargs):
    """This is outside the recorded call, so only the sampler sees the change."""
    logits = original(*args, **kwargs)
    if State.fault == "sampler" and State.batch > 4:
        logits = logits.scatter(1, logits.argmax(1, keepdim=True), -1e4)
    return logits * 1.1 if State.fault == "logprobs" else logits


class Extension:
    pass
