"""`layerdiff upload`"""

import argparse

from layerdiff_cli import ERROR, common
from layerdiff_cli.progress import ProgressBar
from layerdiff_client.client import Client
from layerdiff_client.uploading import Upload, find_local_run
from layerdiff_core.config import settings
from layerdiff_core.errors import ConfigurationError
from layerdiff_core.notices import notify
from layerdiff_core.render.numbers import counted


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Runs that a local command has moved from the spool into the local store are sent too. "
        "It is safe to repeat."
    )
    parser.add_argument(
        "--run",
        type=str.strip,
        metavar="RUN",
        help="send only this run, by id or name; default: every run of every project",
    )
    parser.add_argument(
        "--again",
        action="store_true",
        help="also send frames that were refused, and local runs that were sent before",
    )


def run(args: argparse.Namespace) -> int:
    if not settings.text("SERVER"):
        raise ConfigurationError(
            "LAYERDIFF_SERVER is not set, so there is nowhere to upload to. Set it and "
            "LAYERDIFF_TOKEN. The other commands see the spool without an upload."
        )
    only = None if args.run is None else find_local_run(settings.store_dir(), args.run)
    with Client() as client, ProgressBar("Uploading", transient=True) as progress:
        upload = Upload(client.rest, settings.store_dir(), again=args.again, only=only)
        upload.send_all(progress)
    if upload.sent:
        sent = f"{counted(upload.sent, 'frame')} of {counted(len(upload.runs), 'run')}"
        common.emit(f"Sent {sent} to {client.rest.server}.")
    elif not upload.problems:
        what = "Nothing" if only is None else f"Nothing of run {only[:8]}"
        common.emit(f"{what} in {settings.store_dir()} is waiting to be sent.")
    for problem in upload.problems:
        notify(problem)
    return ERROR if upload.problems else 0
