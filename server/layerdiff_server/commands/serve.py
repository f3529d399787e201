"""Run the server: the API, the dashboard and a worker."""

import argparse
import ipaddress
import re
import socket
import sys
from collections.abc import Callable
from contextlib import closing, suppress
from urllib.parse import quote

from layerdiff_core import settings
from layerdiff_core.errors import LayerdiffError
from layerdiff_server.commands.common import (
    add_retention,
    log_to_stderr,
    prepare_to_compare,
    retention,
    stop_on_sigterm,
)

DEFAULT_PORT = 8470

_SHUTDOWN_SECONDS = 5


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="the address (default: %(default)s)")
    parser.add_argument(
        "--port", type=int, default=DEFAULT_PORT, help="0 picks a free one (default: %(default)s)"
    )
    parser.add_argument("--prefix", default="", help="the path under which a proxy serves it")
    parser.add_argument(
        "--no-worker", action="store_true", help="leave background work to `layerdiff worker`"
    )
    parser.add_argument("--access-log", action="store_true", help="log each request")
    add_retention(parser)


def run(args: argparse.Namespace) -> int:
    import uvicorn

    from layerdiff_server.admin_token import admin_token
    from layerdiff_server.app import create_app
    from layerdiff_server.services import Services
    from layerdiff_server.store.store import Store

    prefix, policy = _checked_prefix(args.prefix), retention(args)
    if policy and args.no_worker:
        raise LayerdiffError("Retention is a worker's job. Give its flags to `layerdiff worker`.")
    with (
        _listen(args.host, args.port) as listener,
        closing(Services(Store.from_environment())) as services,
    ):
        log_to_stderr(requests=args.access_log)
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
        with suppress(KeyboardInterrupt):
            prepare_to_compare()
            services.start_intake()
            if not args.no_worker:
                services.start_worker(policy)
            print(_greeting(listener, prefix, token, app.state.gate.new_code), flush=True)
            stop_on_sigterm()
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


def _greeting(listener: socket.socket, prefix: str, token: str, new_code: Callable[[], str]) -> str:
    bound, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(bound, bound)
    url = f"http://{f'[{host}]' if ':' in host else host}:{port}{prefix}"
    # Output that goes to no terminal is a log, which may have more readers than the token.
    if sys.stdout.isatty():
        sign_in = f"Sign in: {url}/?token={quote(token, safe='')}"
    elif ipaddress.ip_address(bound).is_loopback:
        sign_in = f"Sign in (this link works once, for 15 minutes): {url}/?token={new_code()}"
    elif settings.given("TOKEN"):
        sign_in = "Sign in there with the value of LAYERDIFF_TOKEN."
    else:
        sign_in = f"Sign in there with the token in {settings.store_dir() / settings.TOKEN_FILE}."
    return f"layerdiff is at {url}\n{sign_in}"
