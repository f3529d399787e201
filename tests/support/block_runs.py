"""Runs of a small NumPy model with blocks, requests, whole tensors and events, for the pages."""

import base64
import time
import uuid

import numpy as np
import safetensors.numpy

from layerdiff_core.events import (
    CheckOutcome,
    CustomMetric,
    Environment,
    Goodbye,
    GradientSummary,
    ModelDescription,
    TokenTexts,
)
from layerdiff_core.format.frame import Frame, RunInfo, StreamInfo
from layerdiff_core.naming import chain_names, seed_name
from layerdiff_core.records import TOKEN, Call, Layout, Pass, Segment, TensorSpec, TokenFlag
from layerdiff_core.rows import summarize, summarize_logits

WIDTH, BLOCKS, PROMPT, DECODE_STEPS = 64, 14, 10, 3
CHILDREN = ("norm", "attention", "mlp")
KEPT_WHOLE = "blocks.5.mlp"


def add_error(first_position=0):
    """A fault: 40% error on every token from a position on."""

    def fault(hidden, positions):
        error = np.random.default_rng(7).standard_normal(hidden.shape).astype(np.float32)
        return hidden + np.float32(0.4) * error * (positions >= first_position)[:, None]

    return fault


def set_element(position, channel, value):
    def fault(hidden, positions):
        hidden = hidden.copy()
        hidden[positions == position, channel] = value
        return hidden

    return fault


def block_frames(
    name, faults=None, *, project="default", tags=(), word="w", head="head", prompt=PROMPT
):
    """A prefill and some decode steps of two requests. `word` goes into every text of the run."""
    run = RunInfo(
        id=uuid.uuid4().hex, name=name, project=project, tags=tags, started_at=time.time()
    )
    stream = StreamInfo(id=uuid.uuid4().hex)
    length = prompt + DECODE_STEPS
    table = np.zeros((2, length), TOKEN)
    for sequence, tokens in enumerate(table):
        tokens["id"] = (np.arange(length) + 20 * sequence) % WIDTH
        tokens["position"], tokens["sequence"] = np.arange(length), sequence
        tokens["name"] = chain_names(seed_name(), tokens["id"].tolist())
        tokens["previous"][1:] = tokens["name"][:-1]
        tokens["flags"][prompt:] = TokenFlag.DECODE
    for step, tokens in enumerate(np.split(table, range(prompt, length), axis=1)):
        item = _forward(step, tokens.ravel().copy(), faults or {}, head)
        item.requests, item.context = (f"{word}-first", f"{word}-second"), {word: step % 2}
        events = []
        if step == 0:
            modules = {call.module: call.cls for call in item.layout.calls}
            events += [
                Environment(values={"torch": name}),
                ModelDescription(root="Blocks", modules=modules),
                TokenTexts(texts={token: f"{word}{token}" for token in range(WIDTH)}),
            ]
        if step == DECODE_STEPS:
            events.append(Goodbye())
        yield Frame(run, stream, step, [item], events)


def traffic_frames(name, bad_steps, *, project="default", steps=8, start=None, requests=True):
    """One prompt, sent again each minute. Every copy rounds differently, and some have a fault."""
    first = next(block_frames(name, project=project))
    tokens = first.passes[0].tokens[:PROMPT]
    start = time.time() - 60 * steps if start is None else start
    for step in range(steps):
        rounding = 1 + np.float32(1e-7) * np.random.default_rng(step).integers(
            0, 2, (PROMPT, WIDTH)
        )
        faults = {"blocks.0.norm": lambda hidden, _, by=rounding: (hidden * by).astype(np.float32)}
        faults |= {KEPT_WHOLE: add_error()} if step in bad_steps else {}
        item = _forward(0, tokens.copy(), faults, "head")
        item.step, item.time = step, start + 60 * step
        item.requests = (f"request-{step}",) if requests else ()
        events = first.events * (step == 0) + [Goodbye()] * (step == steps - 1)
        yield Frame(first.run, first.stream, step, [item], events)


def _forward(step, tokens, faults, head):
    count = len(tokens)
    tensors = [np.random.default_rng(step).standard_normal((count, WIDTH)).astype(np.float32)]
    calls, whole = [None], {}

    def leaf(module, cls, parent):
        hidden = np.roll(tensors[-1], 1, axis=1) * np.float32(1.01)
        tensors.append(faults.get(module, lambda h, _: h)(hidden, tokens["position"]))
        made = len(tensors) - 1
        calls.append(Call(module, cls, parent, (("0", made - 1),), (("0", made),)))
        if module == KEPT_WHOLE:
            whole[str(made)] = tensors[made]

    for block in range(BLOCKS):
        parent, entering = len(calls), len(tensors) - 1
        calls.append(None)
        for child in CHILDREN:
            leaf(f"blocks.{block}.{child}", child.title(), parent)
        slots = (("0", entering),), (("0", len(tensors) - 1),)
        calls[parent] = Call(f"blocks.{block}", "Block", 0, *slots)
    leaf(head, "Linear", 0)
    calls[0] = Call("", "Blocks", -1, (("0", 0),), (("0", len(tensors) - 1),))
    spec = TensorSpec("float32", (count, WIDTH), count, (Segment(WIDTH),), axis=0)
    return Pass(
        root="Blocks",
        step=step,
        layout=Layout(tuple(calls), (*[spec] * (len(tensors) - 1), spec._replace(logits=True))),
        tokens=tokens,
        axes=np.arange(count, dtype=np.int32)[None],
        rows=summarize(np.concatenate(tensors)),
        top=summarize_logits(tensors[-1]),
        whole=safetensors.numpy.save(whole),
    )


def with_results(frames, *, drift=0.0, word="w"):
    """Add check outcomes, a custom metric and gradients. `drift` changes block 2's from step 2."""
    for frame in frames:
        step = frame.seq
        for block in range(4):
            module = f"blocks.{block}.mlp"
            drifted = drift if block == 2 and step >= 2 else 0.0
            failed = drifted > 0
            frame.events += [
                CustomMetric(
                    name=f"{word} entropy", module=module, step=step, value=block + drifted
                ),
                _gradient(f"{module}.weight", step, [block, step], drifted),
                CheckOutcome(
                    check="shadow",
                    module=module,
                    status="failed" if failed else "passed",
                    step=step,
                    message=f"{word} differs from its reference" if failed else "",
                    metrics={"rel_l2": drifted},
                ),
            ]
        yield frame


def _gradient(parameter, step, seed, drift):
    values, error = np.random.default_rng(seed).standard_normal((2, 256))
    values = values + drift * error
    return GradientSummary(
        parameter=parameter,
        step=step,
        max=values.max(),
        min=values.min(),
        norm=np.linalg.norm(values),
        hash=values.tobytes()[:8].hex(),
        bounds=[0.0],
        shares=[(values <= 0).mean(), (values > 0).mean()],
        signs=base64.b64encode(np.packbits(values > 0)).decode(),
        sign_count=len(values),
    )
