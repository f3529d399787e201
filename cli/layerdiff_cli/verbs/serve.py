"""Run the server: the API, the dashboard and a worker."""

import argparse
import ipaddress
import re
import socket
import sys
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from urllib.parse import quote

from layerdiff_cli import serving
from layerdiff_core.config import settings
from layerdiff_core.config.connection import Address
from layerdiff_core.errors import LayerdiffError
from layerdiff_core.format import spool

_SHUTDOWN_SECONDS = 5


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="the address (default: %(default)s)")
    parser.add_argument(
        "--port",
        type=int,
        default=serving.DEFAULT_PORT,
        help="0 picks a free one (default: %(default)s)",
    )
    parser.add_argument("--prefix", default="", help="the path under which a proxy serves it")
    parser.add_argument(
        "--no-worker", action="store_true", help="leave background work to `layerdiff worker`"
    )
    parser.add_argument("--access-log", action="store_true", help="log each request")
    serving.add_retention(parser)


def run(args: argparse.Namespace) -> int:
    import uvicorn

    from layerdiff_server.app import create_app, warm_up
    from layerdiff_server.services import Services
    from layerdiff_server.store.access.admin_token import admin_token
    from layerdiff_server.store.store import Store

    prefix, policy = _checked_prefix(args.prefix), serving.retention(args)
    if policy and args.no_worker:
        raise LayerdiffError("Retention is a worker's job. Give its flags to `layerdiff worker`.")
    with (
        _listen(args.host, args.port) as listener,
        closing(Services(Store.from_environment())) as services,
        ExitStack() as cleanup,
    ):
        serving.log_to_stderr(requests=args.access_log)
        token = admin_token(services.store.directory)
        app = create_app(services, token, prefix)
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,  # its lines hold the query, and so the token of a login link
            ws="none",
            server_header=False,
            timeout_keep_alive=75,  # longer than most proxies', so they never reuse a closed one
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
        host, port = listener.getsockname()[:2]
        url = str(Address.of_listener(host, port, prefix))
        url_file = services.store.directory / settings.URL_FILE
        spool.write_atomically(url_file, url.encode())  # for the links that commands print
        cleanup.callback(spool.remove, url_file)
        with suppress(KeyboardInterrupt):
            warm_up(app)
            serving.prepare_to_compare()
            services.start_intake()
            if not args.no_worker:
                services.start_worker(policy)
            print(_greeting(listener, url, token, app.state.gate.new_code), flush=True)
            serving.stop_on_sigterm()
            uvicorn.Server(config).run([listener])
    return 0


def _checked_prefix(text: str) -> str:
    prefix = f"/{text.strip().strip('/')}".rstrip("/")
    if not re.fullmatch(r"(/[A-Za-z0-9_~-][A-Za-z0-9._~-]*)*", prefix):
        raise LayerdiffError(f"--prefix {text!r} is not a plain path. Write it as /layerdiff.")
    return prefix


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host.strip("[]"), port), family=family, backlog=1024)
    except (OSError, OverflowError, TypeError) as error:
        raise LayerdiffError(
            f"Cannot listen on {host} port {port}: {error}. Choose another with --host or --port."
        ) from None
    # Accepted connections inherit this. Without it a small answer waits 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _greeting(listener: socket.socket, url: str, token: str, new_code: Callable[[], str]) -> str:
    # Output that is not a terminal is often a log that others read, so it gets no lasting token.
    if sys.stdout.isatty():
        sign_in = f"Sign in: {url}/?token={quote(token, safe='')}"
    elif ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        sign_in = f"Sign in (this link works once, for 15 minutes): {url}/?token={new_code()}"
    elif settings.given("TOKEN"):
        sign_in = "Sign in there with the value of LAYERDIFF_TOKEN."
    else:
        sign_in = f"Sign in there with the token in {settings.store_dir() / settings.TOKEN_FILE}."
    return f"layerdiff is at {url}\n{sign_in}"
