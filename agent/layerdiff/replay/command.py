"""`layerdiff replay RUN`."""

import argparse
import shlex
import uuid
from typing import Any

from layerdiff.replay.recording import Recording, ReplayError, read_recording
from layerdiff_client.cli.common import add_project, emit, open_client
from layerdiff_client.cli.progress import ProgressBar
from layerdiff_core import limits
from layerdiff_core.notices import notify
from layerdiff_core.replay_plan import Script, plan_replay
from layerdiff_core.tags import ASIDE_TAG, NOISE_TAG

SUFFIX = "-replay"
_NOISE = "-noise"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="the name or id of the run to replay")
    parser.add_argument("--name", help=f"the new run's name (default: RUN{SUFFIX})")
    parser.add_argument("--model", help="a checkpoint or folder (default: the one that RUN served)")
    add_reference_flags(parser)
    parser.add_argument(
        "--calibrate",
        action="store_true",
        help="replay again in the dtype that RUN served, as the new run's noise run",
    )
    parser.add_argument("--limit", type=_positive, metavar="N", help="the first N sequences only")
    add_project(parser)


def add_reference_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dtype", default="float32", choices=["float32", "float64", "bfloat16", "float16"]
    )
    parser.add_argument("--device", default="cpu", help="default: cpu")
    parser.add_argument("--attention", help="Hugging Face's attn_implementation, such as eager")
    parser.add_argument("--root", metavar="CLASS", help="which model, if RUN recorded several")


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
    source = args.model or recording.source
    variables = {"LAYERDIFF_RUN": name, "LAYERDIFF_PROJECT": original.project}
    made = _record(load(source, recording, args, args.dtype, args.attention), scripts, variables)
    if args.calibrate:
        # Another attention kernel, so that the two replays differ as two engines would.
        other = "sdpa" if args.attention == "eager" else "eager"
        control = load(source, recording, args, recording.dtype or args.dtype, other)
        variables["LAYERDIFF_RUN"] = name[: limits.NAME_LENGTH - len(_NOISE)] + _NOISE
        _record(control, scripts, variables | {"LAYERDIFF_TAGS": f"{ASIDE_TAG},{NOISE_TAG}{made}"})
    tokens = sum(script.tokens for script in scripts)
    emit(f'Replayed {tokens} tokens of {len(scripts)} sequences as "{name}". Next:')
    project = ["--project", args.project] if args.project else []
    emit("  " + shlex.join(["layerdiff", "compare", name, args.run, *project]))
    return 0


def load(
    source: str, recording: Recording, args: argparse.Namespace, dtype: str, attention: str | None
) -> Any:
    try:
        from layerdiff.replay.reference import load_reference
    except ModuleNotFoundError as error:
        raise ReplayError(
            f"Replay needs {error.name}. Install it with: pip install torch transformers"
        ) from error
    return load_reference(source, recording.root, dtype, args.device, attention)


def _record(model: Any, scripts: list[Script], variables: dict[str, str]) -> str:
    """Return the new run's id."""
    from layerdiff.capture.state import launch
    from layerdiff.private_run import private_run
    from layerdiff.replay.reference import check_vocabulary, feed_scripts

    check_vocabulary(model, scripts)
    # Left in the shell by the launch that is being replayed, these would thin or merge the replay.
    cleared: dict[str, str | None] = {"LAYERDIFF_STEPS": None, "LAYERDIFF_SAMPLE": None}
    own = cleared | variables | {"LAYERDIFF_LAUNCH_ID": uuid.uuid4().hex}
    with private_run(model, own), ProgressBar("Replaying", transient=True) as progress:
        feed_scripts(model, scripts, progress)
        return launch.run_info().id


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f'"{text}" is not a whole number above 0')
    return int(text)
