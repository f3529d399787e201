"""`layerdiff replay RUN`."""

import argparse
import shlex

from layerdiff.tools.replay.plan import plan_replay, whole_sequences
from layerdiff.tools.replay.recording import ReplayError, read_recording
from layerdiff_cli import reference_options
from layerdiff_cli.common import above_zero, add_project, emit, open_client
from layerdiff_cli.progress import ProgressBar
from layerdiff_core.config.typed_text import parse_integer
from layerdiff_core.notices import notify
from layerdiff_core.render.numbers import counted

SUFFIX = "-replay"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="the name or id of the run to replay")
    parser.add_argument("--name", help=f"the new run's name (default: RUN{SUFFIX})")
    parser.add_argument("--model", help="a checkpoint or folder (default: the one that RUN served)")
    reference_options.add_flags(parser)
    parser.add_argument(
        "--calibrate",
        action="store_true",
        help="replay again in the dtype that RUN served, as the new run's noise run",
    )
    parser.add_argument(
        "--limit", type=above_zero(parse_integer), metavar="N", help="the first N sequences only"
    )
    add_project(parser)


def run(args: argparse.Namespace) -> int:
    with reference_options.loading_libraries():
        client = open_client(args)
    with client:
        original = client.run(args.run)
        recording = read_recording(original.name, client.frames(original.id), args.root)
    if args.name == original.name:
        raise ReplayError(
            f'--name "{args.name}" would hide the run that it replays. Choose another.'
        )
    plan = plan_replay(recording.chunks, adapters=recording.adapters)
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

    # These take seconds to import, so mistakes in the arguments are reported first.
    with reference_options.loading_libraries():
        from layerdiff.tools.replay.baselines import suffixed, workspace
        from layerdiff.tools.replay.opening import open_checkpoint, round_as_served
        from layerdiff.tools.replay.reference import Reference
        from layerdiff.tools.replay.storing import store_frames

        name, scripts = args.name or suffixed(original.name, SUFFIX), plan.scripts[: args.limit]
        sequences = whole_sequences(scripts, recording.scored)
        checkpoint = open_checkpoint(args.model or recording.source)
        round_as_served(checkpoint, recording.source)
        options = reference_options.read(args)
        reference = Reference(checkpoint, recording.root, options)
    with workspace(reference, name, original.project) as baselines:
        with ProgressBar("Replaying", transient=True) as progress:
            made = [baselines.reference_run(reference, sequences, progress)]
        if args.calibrate:
            control = Reference(checkpoint, recording.root, options.for_noise(recording.dtype))
            with ProgressBar("Calibrating", transient=True) as progress:
                made.append(baselines.noise_run(made[0], control, sequences, progress))
        with open_client(args) as client:
            store_frames(client, (path for each in made for path in each.frames))
    tokens = counted(sum(script.tokens for script in scripts), "token")
    emit(f'Replayed {tokens} of {counted(len(scripts), "sequence")} as "{name}". Next:')
    project = ["--project", args.project] if args.project else []
    emit("  " + shlex.join(["layerdiff", "compare", name, args.run, *project]))
    return 0
