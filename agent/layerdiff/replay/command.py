"""`layerdiff replay RUN`."""

import argparse
import os
import shlex
import uuid

from layerdiff.replay.recording import Recording, ReplayError, read_recording
from layerdiff_client.cli.common import add_project, emit, open_client
from layerdiff_client.cli.progress import ProgressBar
from layerdiff_core import limits
from layerdiff_core.notices import notify
from layerdiff_core.replay_plan import Script, plan_replay

SUFFIX = "-replay"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="the name or id of the run to replay")
    parser.add_argument("--name", help=f"the new run's name (default: RUN{SUFFIX})")
    parser.add_argument("--model", help="a checkpoint or folder (default: the one that RUN served)")
    parser.add_argument(
        "--dtype", default="float32", choices=["float32", "float64", "bfloat16", "float16"]
    )
    parser.add_argument("--device", default="cpu", help="default: cpu")
    parser.add_argument("--attention", help="Hugging Face's attn_implementation, such as eager")
    parser.add_argument("--limit", type=_positive, metavar="N", help="the first N sequences only")
    parser.add_argument("--root", metavar="CLASS", help="which model, if RUN recorded several")
    add_project(parser)


def run(args: argparse.Namespace) -> int:
    with open_client(args) as client:
        original = client.run(args.run)
        recording = read_recording(original.name, client.frames(original.id), args.root)
    name = args.name or original.name[: limits.NAME_LENGTH - len(SUFFIX)] + SUFFIX
    if name == original.name:
        raise ReplayError(f'--name "{name}" would hide the run that it replays. Choose another.')
    plan = plan_replay(recording.chunks)
    left_out = [f"{count} tokens, because {reason}" for reason, count in plan.skipped.items()]
    if not plan.scripts:
        raise ReplayError(
            f'Nothing in "{original.name}" can be replayed: {"; ".join(left_out)}. '
            "Record text requests from their first token, without LAYERDIFF_STEPS."
        )
    for line in left_out:
        notify(f"Left out {line}.")
    if not (args.model or recording.source):
        raise ReplayError(
            f'Run "{original.name}" names no single checkpoint. Give it with --model.'
        )

    scripts = plan.scripts[: args.limit]
    # Left in the shell by the launch that is being replayed, these would thin or merge the replay.
    os.environ.pop("LAYERDIFF_STEPS", None)
    os.environ.update(
        LAYERDIFF_RUN=name, LAYERDIFF_PROJECT=original.project, LAYERDIFF_LAUNCH_ID=uuid.uuid4().hex
    )
    _record(args, recording, scripts)
    tokens = sum(script.tokens for script in scripts)
    emit(f'Replayed {tokens} tokens of {len(scripts)} sequences as "{name}". Next:')
    project = ["--project", args.project] if args.project else []
    emit("  " + shlex.join(["layerdiff", "compare", name, args.run, *project]))
    return 0


def _record(args: argparse.Namespace, recording: Recording, scripts: list[Script]) -> None:
    try:
        from layerdiff.replay.reference import Feeder, check_vocabulary, load_reference
    except ModuleNotFoundError as error:
        raise ReplayError(
            f"Replay needs {error.name}. Install it with: pip install torch transformers"
        ) from error
    from layerdiff import dumper

    source = args.model or recording.source
    model = load_reference(source, recording.root, args.dtype, args.device, args.attention)
    check_vocabulary(model, scripts)
    dumper.attach(model)
    total, done = sum(script.tokens for script in scripts), 0
    with ProgressBar("Replaying", transient=True) as progress:
        for script in scripts:
            feeder = Feeder(model, script.causal)
            if script.prefix:  # an earlier script has recorded these rows
                dumper.override_enable(False)
                feeder.feed(script.prefix)
                dumper.override_enable(None)
            for step in script.steps:
                feeder.feed(step)
                done += len(step)
                progress(done / total)
            dumper.flush()  # a replay can wait for the writer, where a server would drop passes
    dumper.detach()


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f'"{text}" is not a whole number above 0')
    return int(text)
