"""Compare runs in the background, for servers on the same database."""

import argparse
import threading
from contextlib import closing, suppress

from layerdiff_cli import serving


def configure(parser: argparse.ArgumentParser) -> None:
    serving.add_retention(parser)


def run(args: argparse.Namespace) -> int:
    from layerdiff_server.services import Services
    from layerdiff_server.store.store import Store

    policy = serving.retention(args)
    serving.log_to_stderr()
    with closing(Services(Store.from_environment())) as services, suppress(KeyboardInterrupt):
        serving.stop_on_sigterm()
        serving.prepare_to_compare()
        services.start_worker(policy)
        print("The layerdiff worker is taking jobs.", flush=True)
        threading.Event().wait()
    return 0
