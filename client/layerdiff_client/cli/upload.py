"""`layerdiff upload`"""

import argparse

from layerdiff_client.cli import ERROR, common
from layerdiff_client.cli.progress import ProgressBar
from layerdiff_client.client import Client
from layerdiff_client.errors import ConfigurationError
from layerdiff_client.uploading import Upload
from layerdiff_core import settings
from layerdiff_core.notices import notify
from layerdiff_core.render.numbers import counted


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Runs that a local command has moved from the spool into the local store are sent too. "
        "It is safe to repeat."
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
    with Client() as client, ProgressBar("Uploading", transient=True) as progress:
        upload = Upload(client.rest, settings.store_dir(), again=args.again)
        upload.send_all(progress)
    if upload.sent:
        sent = f"{counted(upload.sent, 'frame')} of {counted(len(upload.runs), 'run')}"
        common.emit(f"Sent {sent} to {client.rest.server}.")
    elif not upload.problems:
        common.emit(f"Nothing in {settings.store_dir()} is waiting to be sent.")
    for problem in upload.problems:
        notify(problem)
    return ERROR if upload.problems else 0
