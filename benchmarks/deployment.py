"""What `layerdiff replay` and `layerdiff check` cost on SmolLM2-135M.

    python -m benchmarks.deployment [replay] [memory] [check] [--against COMMAND] [--keep FOLDER]

`--against` is another version's `layerdiff` command, which then replays the same run.
"""

import argparse
import os
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEQUENCES, PROMPT, ANSWER = 8, 16, 125
LAYERDIFF = [sys.executable, "-m", "layerdiff_client"]
PARTS = ("replay", "memory", "check")


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_bytes: int

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s ({self.cpu_seconds:.1f} CPU s)"


def record(folder: Path) -> None:
    """The runs "decoded", of the model, and "tiny", of one with almost no weights."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    from layerdiff import Recorder

    sizes = {"hidden_size": 18, "head_dim": 2, "intermediate_size": 8, "vocab_size": 64}
    config = AutoConfig.from_pretrained(MODEL, num_hidden_layers=1, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder / "tiny")
    torch.manual_seed(0)
    for name, source, answer in (("tiny", folder / "tiny", 1), ("decoded", MODEL, ANSWER + 1)):
        model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        ids = torch.randint(3, model.config.vocab_size, (SEQUENCES, PROMPT))
        with Recorder(run=name, dir=folder).recording(model):
            model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                min_new_tokens=answer,
                max_new_tokens=answer,
                do_sample=False,
            )


def cost_of(*command: str) -> Cost:
    started = time.monotonic()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{shlex.join(command)} exited with {process.returncode}.")
    return Cost(time.monotonic() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss << 10)


def time_replay(against: str | None) -> None:
    ours = cost_of(*LAYERDIFF, "replay", "decoded")
    print(f"Replaying {SEQUENCES * ANSWER:,} decoded tokens: {ours}")
    if against:
        theirs = cost_of(*shlex.split(against), "replay", "decoded")
        ratios = theirs.seconds / ours.seconds, theirs.cpu_seconds / ours.cpu_seconds
        print(f"The other version: {theirs}, {ratios[0]:.1f}× as long ({ratios[1]:.1f}× the CPU)")


def measure_memory() -> None:
    from huggingface_hub import hf_hub_download

    size = Path(hf_hub_download(MODEL, "model.safetensors")).stat().st_size
    floor = cost_of(*LAYERDIFF, "replay", "tiny").peak_bytes
    cost = cost_of(*LAYERDIFF, "replay", "decoded", "--max-memory", str(size // 5))
    print(
        f"With a checkpoint of {size / 2**20:.0f} MiB and --max-memory {size / 5 / 2**20:.0f} MiB, "
        f"the peak is {(cost.peak_bytes - floor) / 2**20:.0f} MiB above that of a replay on a "
        f"model with almost no weights. It took {cost}."
    )


def time_check() -> None:
    """The engine's time runs from its start to the end of the traffic."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    engine = [str(Path(sys.executable).with_name("transformers")), "serve", MODEL, "--port", port]
    engine += ["--host", "127.0.0.1", "--device", "cpu", "--continuous-batching"]
    engine += ["--cb-block-size", "32", "--cb-num-blocks", "256", "--cb-max-batch-tokens", "1024"]
    started, marks, cpu_seconds = time.monotonic(), {}, 0.0
    check = psutil.Popen([*LAYERDIFF, "check", "--", *engine], stderr=subprocess.PIPE, text=True)
    for line in check.stderr:
        sys.stderr.write(line)
        marks |= {word: time.monotonic() for word in ("Starting", "Stopping") if word in line}
    cpu_seconds = sum(check.cpu_times()[:2])  # its own, without the engine's
    if code := check.wait():
        sys.exit(f"The check of a healthy engine exited with {code}.")
    serving = marks["Stopping"] - marks["Starting"]
    print(
        f"A check takes {time.monotonic() - started - serving:.1f} s ({cpu_seconds:.1f} CPU s) "
        f"beyond the engine's {serving:.1f} s."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="|".join(PARTS))
    parser.add_argument("--against", metavar="COMMAND")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="reuse the recording here")
    parser.add_argument("--record", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.record:
        record(args.record)
        return
    parts = args.parts or PARTS
    with tempfile.TemporaryDirectory() as temporary:
        folder = args.keep or Path(temporary)
        os.environ["LAYERDIFF_DIR"] = str(folder)
        os.environ.pop("LAYERDIFF_SERVER", None)
        if {"replay", "memory"} & set(parts) and not (folder / "tiny").exists():
            # In a child, since a new process counts its parent's peak memory as its own.
            cost_of(sys.executable, "-m", __spec__.name, "--record", str(folder))
            cost_of(*LAYERDIFF, "runs")  # this takes the spool into the store
        if "replay" in parts:
            time_replay(args.against)
        if "memory" in parts:
            measure_memory()
        if "check" in parts:
            time_check()


if __name__ == "__main__":
    main()
