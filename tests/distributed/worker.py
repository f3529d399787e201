"""One rank of a gloo group. It runs every layout in turn, each recorded as a run of its own.

Each case is a forked child, so that torch is imported once.
"""

import multiprocessing
import os
import sys

import models
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

FAULTY = "2"


def missing_all_reduce():
    model = models.sharded()
    model.layers[FAULTY].mlp.down_proj.reduces = False
    return model


def bias_on_each_rank():
    model = models.sharded()
    model.layers[FAULTY].attention.o_proj.adds_bias = True
    return model


def wrong_shard():
    model = models.sharded()
    whole = models.decoder().layers[FAULTY].mlp.up_proj
    model.layers[FAULTY].mlp.up_proj = models.ColumnParallel(whole, rank=0)
    return model


def fused_wrong_shard():
    model = models.fused()
    attention, whole = model.layers[FAULTY].attention, models.decoder().layers[FAULTY].attention
    keys = slice(attention.q_size, attention.q_size + attention.kv_size)
    attention.qkv_proj.weight.data[keys] = models.own_share(whole.k_proj.weight, 0, rank=0)
    return model


def replicas_disagree():
    model = models.sharded()
    if dist.get_rank() == 1:
        model.layers[FAULTY].mlp_norm.weight.data *= 1.05
    return model


def dtensor(local_outputs=True, sequence_parallel=False):
    model, plan = models.decoder(), {}
    rows = Shard(1) if sequence_parallel else Replicate()
    for name in ("attention.q_proj", "attention.k_proj", "attention.v_proj"):
        plan[f"layers.*.{name}"] = ColwiseParallel(input_layouts=rows)
    for name in ("mlp.gate_proj", "mlp.up_proj"):
        plan[f"layers.*.{name}"] = ColwiseParallel(
            input_layouts=rows, use_local_output=local_outputs
        )
    for name in ("attention.o_proj", "mlp.down_proj"):
        plan[f"layers.*.{name}"] = RowwiseParallel(
            output_layouts=rows, use_local_output=not sequence_parallel
        )
    if sequence_parallel:
        plan["embed"] = RowwiseParallel(
            input_layouts=Replicate(), output_layouts=rows, use_local_output=False
        )
        for name in ("layers.*.attention_norm", "layers.*.mlp_norm", "norm"):
            plan[name] = SequenceParallel()
        plan["lm_head"] = ColwiseParallel(input_layouts=rows, output_layouts=Replicate())
    return parallelize_module(model, init_device_mesh("cpu", (dist.get_world_size(),)), plan)


def dtensor_fault():
    model = dtensor(local_outputs=False)
    if dist.get_rank() == 1:
        model.layers[FAULTY].mlp.gate_proj.weight.data.to_local().mul_(1.05)
    return model


def pipeline(faulty=False):
    model, first = models.decoder(), dist.get_rank() == 0
    if faulty:
        model.layers[FAULTY].mlp.down_proj.weight.data *= 1.05
    for name in ("2", "3") if first else ("0", "1"):
        del model.layers[name]
    if first:
        model.norm = model.lm_head = None
        return lambda ids: dist.send(model(ids), 1)
    model.embed = None

    def last_stage(ids):
        hidden = torch.empty(*ids.shape, models.HIDDEN)
        dist.recv(hidden, 0)
        return model(hidden)

    return last_stage


CASES = {
    "unsharded": models.decoder,
    "sharded": models.sharded,
    "fused": models.fused,
    "missing_all_reduce": missing_all_reduce,
    "bias_on_each_rank": bias_on_each_rank,
    "wrong_shard": wrong_shard,
    "fused_wrong_shard": fused_wrong_shard,
    "replicas_disagree": replicas_disagree,
    "dtensor": dtensor,
    "dtensor_outputs": lambda: dtensor(local_outputs=False),
    "dtensor_sequence": lambda: dtensor(sequence_parallel=True),
    "dtensor_fault": dtensor_fault,
    "pipeline": pipeline,
    "pipeline_fault": lambda: pipeline(faulty=True),
}


def run_rank(case, rank, ranks, folder):
    os.environ.update(LAYERDIFF_RUN=case, LAYERDIFF_LAUNCH_ID=f"{folder}/{case}")
    if ranks > 1:  # a file, because the TCP store listens on every interface
        dist.init_process_group(
            "gloo", init_method=f"file://{folder}/{case}.group", rank=rank, world_size=ranks
        )
    with torch.no_grad():
        CASES[case]()(models.token_ids())
    if ranks > 1:
        dist.barrier()
        dist.destroy_process_group()


def main(folder, *cases):
    fork = multiprocessing.get_context("fork")
    for case in cases or CASES:
        ranks = 1 if case == "unsharded" else 2
        group = [fork.Process(target=run_rank, args=(case, r, ranks, folder)) for r in range(ranks)]
        for process in group:
            process.start()
        for process in group:
            process.join(120)
        if any(process.exitcode != 0 for process in group):
            for process in group:
                process.kill()
            sys.exit(f"{case} failed")


if __name__ == "__main__":
    main(*sys.argv[1:])
