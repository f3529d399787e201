"""Compare runs in the background, for servers on the same database."""

import argparse
import threading
from contextlib import closing, suppress

from layerdiff_server.commands.common import (
    add_retention,
    log_to_stderr,
    prepare_to_compare,
    retention,
    stop_on_sigterm,
)


def configure(parser: argparse.ArgumentParser) -> None:
    add_retention(parser)


def run(args: argparse.Namespace) -> int:
    from layerdiff_server.services import Services
    from layerdiff_server.store.store import Store

    policy = retention(args)
    log_to_stderr()
    with closing(Services(Store.from_environment())) as services, suppress(KeyboardInterrupt):
        stop_on_sigterm()
        prepare_to_compare()
        services.start_worker(policy)
        print("The layerdiff worker is taking jobs.", flush=True)
        threading.Event().wait()
    return 0
