"""`layerdiff check -- COMMAND`."""

import argparse
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from layerdiff.tools.check.command import Command
from layerdiff.tools.check.errors import CheckError, EngineError
from layerdiff.tools.check.prompts import read_prompts
from layerdiff.tools.check.scenarios import SHORTEST_CONTEXT
from layerdiff_cli import common, compare_options, reference_options, reports
from layerdiff_cli.progress import ProgressBar
from layerdiff_core.config import settings
from layerdiff_core.config.connection import Address
from layerdiff_core.config.typed_text import SettingError, clean, parse_integer
from layerdiff_core.errors import ConfigurationError
from layerdiff_core.notices import notify
from layerdiff_core.private_files import make_folders


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "layerdiff check [options] -- COMMAND ...\n       layerdiff check [options] --url URL"
    )
    positive = common.above_zero(parse_integer)
    parser.add_argument(
        "command",
        nargs=argparse.REMAINDER,
        metavar="COMMAND",
        help="starts a server of the OpenAI API",
    )
    parser.add_argument(
        "--model", metavar="CHECKPOINT", help="to judge it by (default: the one that it serves)"
    )
    parser.add_argument(
        "--url",
        type=common.argument(_address),
        help="where it listens (default: found by itself); alone, a server that is running",
    )
    parser.add_argument("--run", help="the run of that server, if several are live")
    parser.add_argument("--api-key", metavar="KEY", help="default: the command's own")
    parser.add_argument(
        "--prompts", type=Path, metavar="FILE", help="text with one prompt a line, or JSON"
    )
    parser.add_argument(
        "--seed",
        type=common.argument(parse_integer),
        metavar="N",
        help="of the traffic (default: 0, or a new one for a server that is running)",
    )
    parser.add_argument(
        "--context",
        type=positive,
        metavar="TOKENS",
        help="of the long request (default: 2,112 or more)",
    )
    parser.add_argument(
        "--timeout", type=positive, metavar="SECONDS", help="for the start, and for each request"
    )
    parser.add_argument("--name", default="check", help="of the stored run (default: check)")
    reference_options.add_flags(parser)
    compare_options.add_flags(parser)
    reports.add_flags(parser)
    common.add_project(parser)


def run(args: argparse.Namespace) -> int:
    args.command = args.command[args.command[:1] == ["--"] :]
    command = Command(args.command)
    _check_arguments(args)
    prompts = read_prompts(args.prompts) if args.prompts else []

    # These take seconds to import, so mistakes in the arguments are reported first.
    with reference_options.loading_libraries():
        from layerdiff.tools.check.driver import Task, drive
        from layerdiff.tools.check.judging import judge
        from layerdiff.tools.replay.baselines import unfinished_folder

    own_key = command.value("api-key") or (command.words and os.environ.get("VLLM_API_KEY"))
    with _signals_interrupting(), common.open_client(args) as client:
        client.rest.check_can_ingest()
        options = compare_options.laid_over(client.project_options(), args)
        task = Task(
            command=command,
            url=args.url,
            name=args.name,
            project=client.rest.project or "default",
            options=reference_options.read(args),
            model=args.model,
            root=args.root,
            run=args.run,
            api_key=args.api_key or own_key or None,
            prompts=prompts,
            seed=args.seed,
            context=args.context,
            timeout=args.timeout,
        )
        # The frames can take gigabytes, and the system's temporary folder may be in memory.
        make_folders(parent := unfinished_folder())
        with tempfile.TemporaryDirectory(prefix="check-", dir=parent) as folder:
            try:
                session = drive(task, client, Path(folder), ProgressBar)
            except EngineError as error:
                _show_log(error.log)
                raise
            report = judge(task, session, client, options, ProgressBar)
        return reports.deliver(client, report, args, options, kind="check")


@contextmanager
def _signals_interrupting() -> Iterator[None]:
    """A kill or a closed terminal must stop the engine too, as Ctrl-C does."""
    numbers = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) is signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def _show_log(lines: list[str] | None) -> None:
    if lines is not None:
        notify("The end of the engine's log:" if lines else "The engine's log is empty.")
        sys.stderr.writelines(f"  {line}\n" for line in lines)


def _check_arguments(args: argparse.Namespace) -> None:
    if not (args.command or args.url):
        raise CheckError(
            "Give the engine's command, as in `layerdiff check -- vllm serve MODEL`, or the "
            "address of a running one with --url."
        )
    if args.command and not shutil.which(word := args.command[0]):
        fix = "Install layerdiff in the engine's environment, and activate that."
        if " " in word or "=" in word:
            fix = "Give it as separate words, and set variables before `layerdiff`."
        raise CheckError(f'There is no command "{word}". {fix}')
    if args.context and args.context < SHORTEST_CONTEXT:
        raise CheckError(f"A check needs a context of more than {SHORTEST_CONTEXT - 1} tokens.")
    if args.command and args.run:
        raise CheckError("--run names the run of a running server. Leave it, or the command, out.")
    if args.prompts and settings.given("PRIVACY_KEY"):
        raise CheckError(
            "A check stores its prompts' token ids, which LAYERDIFF_PRIVACY_KEY forbids. "
            "Leave out --prompts, or unset the key."
        )
    if not clean(args.name).isprintable() or not 0 < len(clean(args.name)) <= 180:
        raise CheckError("--name must be 1 to 180 printable characters.")


def _address(text: str) -> Address:
    try:
        address = Address.parse(clean(text))
    except ConfigurationError:
        raise SettingError("Write an address such as http://127.0.0.1:8000.") from None
    prefix = address.prefix
    for ending in ("/completions", "/chat", "/models", "/v1"):
        prefix = prefix.removesuffix(ending)
    return address._replace(prefix=prefix)
