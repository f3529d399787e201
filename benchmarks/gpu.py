"""What recording costs on a GPU with 50 GB: Llama 8B's shape, served under CUDA graphs.

    python -m benchmarks.gpu [kernel] [decode] [prefill]

The host waits for every step, so nothing that the agent does before a launch is hidden.
"""

import itertools
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from layerdiff import dumper
from layerdiff.capture.hooks import eager
from layerdiff.capture.model.adapter import (
    Adapter,
    CapturedCall,
    Continuation,
    Feed,
    TopCall,
    adapters,
)
from layerdiff.capture.state import control
from layerdiff.engines.packed import History, IdleFeed, PackedFeed, Span
from layerdiff.kernels import Batch
from layerdiff_core.config import settings
from layerdiff_core.format import spool
from layerdiff_core.format.codec import decode_frame
from layerdiff_core.records import TokenFlag

ANSWER_TOKENS = 100
PLAIN_REPLAY = torch.cuda.CUDAGraph.replay


class Engine(Adapter):
    """Schedules requests, and is its own adapter."""

    name, replays_are_work = "benchmark", False

    def __init__(self, model: Any) -> None:
        self.model, self.prompts = model, itertools.count()
        self.spans: list[Span] = []
        self.sampled = self.steps = self.recorded_steps = 0

    def claims(self, module: torch.nn.Module) -> bool:
        return module is self.model

    def feed(self, call: TopCall | None = None) -> Feed | Continuation | None:
        if call and call.module is self.model.lm_head:
            return Continuation()
        if not self.spans:
            return None
        feed: Feed = IdleFeed(len(self.ids), self.spans.copy)
        if self.sampled:
            feed = PackedFeed(self.spans.copy(), self.ids, self.positions, late=call is None)
        feed.logits_follow = True
        self.recorded_steps += bool(self.sampled)
        return feed

    def capture(self, *_: Any) -> CapturedCall:
        return CapturedCall(self.feed, is_rehearsal=True)

    def admit(self, slot: int, length: int = 1, sampled: bool | None = None) -> None:
        number = next(self.prompts)
        history = History(str(number), [number, *range(510)])
        history.sampled = history.sampled if sampled is None else sampled
        leaving = self.spans[slot].history if slot < len(self.spans) else None
        self.sampled += history.sampled - bool(leaving and leaving.sampled)
        self.spans[slot : slot + 1] = [Span(history, length, 511 * (length == 1))]

    def begin(self, rows: int) -> None:
        self.spans, self.sampled = [], 0
        self.ids = torch.randint(1000, (rows,), device="cuda")
        self.positions = torch.full_like(self.ids, 511)

    def capture_step(self) -> tuple[Any, Tensor]:
        self.model(self.ids, self.positions)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            hidden = self.model(self.ids, self.positions)
        return graph, hidden

    def sample(self, hidden: Tensor) -> None:
        self.model.lm_head(hidden).argmax(-1).cpu()


def slowdown(
    plain: Callable[[], None], watched: Callable[[], None], steps: int, pairs: int = 7
) -> str:
    def seconds(work: Callable[[], None], switch: Callable[[], None]) -> float:
        switch()
        work()
        start = time.perf_counter()
        for _ in range(steps):
            work()
        took = time.perf_counter() - start
        dumper.flush()
        return took

    times = [
        (seconds(plain, eager.uninstall), seconds(watched, eager.install)) for _ in range(pairs)
    ]
    low, median, high = statistics.quantiles([b / a for a, b in times], n=4)
    total = sum(b for _, b in times) / sum(a for a, _ in times)
    base = statistics.median(a for a, _ in times) / steps * 1000
    return (
        f"{median:.3f}× ({low:.3f} to {high:.3f}; {total:.3f}× in all) of {base:.1f} ms; {stored()}"
    )


def stored() -> str:
    """Empties the spool. A figure counts only if nothing was lost."""
    tokens = passes = 0
    for path in spool.spooled_frames(settings.store_dir()):
        frame = decode_frame(path.read_bytes())
        path.unlink()
        if faults := [event for event in frame.events if event.kind in ("loss", "unseen")]:
            return f"NOT ALL WAS RECORDED: {faults[0]}"
        for item in (item for item in frame.passes if len(item.layout.calls) > 1):
            passes += 1
            tokens += int(
                (item.tokens["flags"] & (TokenFlag.THINNED | TokenFlag.PADDING) == 0).sum()
            )
    return f"{passes} passes of {tokens / max(passes, 1):.0f} tokens"


def decode(engine: Engine, batch: int) -> None:
    engine.begin(batch)
    dumper.detach()
    plain_graph, plain_hidden = engine.capture_step()
    dumper.attach(engine.model)
    free = (
        torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    )
    graph, hidden = engine.capture_step()
    free -= (
        torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    )
    print(f"| Batch {batch}: extra memory, with the graph itself | {free / 1e6:.0f} MB |")

    def plain() -> None:
        PLAIN_REPLAY(plain_graph)
        engine.sample(plain_hidden)

    def watched() -> None:
        graph.replay()
        engine.sample(hidden)

    def serving() -> None:
        engine.steps += 1
        for slot in range(engine.steps % ANSWER_TOKENS, batch, ANSWER_TOKENS):
            engine.admit(slot)
        watched()

    control.override(sample="0.1%")
    for title, rows, work, steps in (
        ("a step that records nothing", 0, watched, 20),
        (f"a step that records {min(batch, 4)} rows", 4, watched, 60),
        ("`LAYERDIFF_SAMPLE=0.1%`", None, serving, 60),
    ):
        for slot in range(batch):
            engine.admit(slot, sampled=None if rows is None else slot < rows)
        print(f"| Batch {batch}: {title} | {slowdown(plain, work, steps)} |", flush=True)
    assert torch.equal(hidden, plain_hidden)


def prefill(engine: Engine) -> None:
    def work() -> None:
        engine.admit(0, 8192, sampled=True)
        engine.sample(engine.model(engine.ids, engine.positions)[-1:])

    engine.begin(8192)
    engine.positions = torch.arange(8192, device="cuda")
    control.override(sample="1")
    print(f"| 8,192-token prefill | {slowdown(work, work, 5, 5)} |", flush=True)


def kernel() -> None:
    from triton.testing import do_bench

    for rows, width in ((16384, 4096), (8192, 14336)):
        tensor = torch.randn(rows, width, device="cuda", dtype=torch.bfloat16)
        trial = Batch()
        trial.add(tensor[:1], width)
        trial.seal()
        trial.collect()
        ours, theirs = do_bench(lambda: Batch().add(tensor, width)), do_bench(tensor.sum)  # noqa: B023
        speed = f"{tensor.nbytes / ours / 1e6:.0f} GB/s, {theirs / ours:.2f} of `torch.sum`'s speed"
        print(f"| Summarizing {rows} × {width} | {speed} |", flush=True)


@torch.inference_mode()
def main(names: list[str]) -> None:
    from benchmarks.graphed_llama import Llama

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print("| Work | Measured |\n|---|---|")
    if "kernel" in names:
        kernel()
    torch.set_default_dtype(torch.bfloat16)
    with torch.device("cuda"):
        engine = Engine(Llama())
    torch.set_default_dtype(torch.float32)
    adapters.insert(0, engine)
    dumper.attach(engine.model)
    for batch in (1, 32, 256) if "decode" in names else ():
        decode(engine, batch)
    if "prefill" in names:
        prefill(engine)
    dumper.detach()


if __name__ == "__main__":
    if not torch.cuda.is_available():
        print("Skipped: there is no GPU.")
    else:
        with tempfile.TemporaryDirectory() as store:
            os.environ["LAYERDIFF_DIR"] = store
            main(sys.argv[1:] or ["kernel", "decode", "prefill"])
