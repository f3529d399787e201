"""Record a model twice, once with a fault, through the real agent and server."""

import argparse
import contextlib
import importlib.util
import re
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from layerdiff_cli import common
from layerdiff_cli.serving import DEFAULT_PORT
from layerdiff_client import Client
from layerdiff_core import render
from layerdiff_core.config.settings import environment_without_settings
from layerdiff_core.errors import LayerdiffError

PROJECT = "demo"
BASELINE, CANDIDATE = "float32", "bfloat16-new-kernel"

_NO_MODEL = 75  # as in the workload, which is not imported here because it needs torch
_KEPT_VARIABLES = ("LAYERDIFF_DIR", "LAYERDIFF_TOKEN", "LAYERDIFF_DATABASE_URL")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--port", type=int, help="default: the server's, or a free one if taken")
    parser.add_argument("--built-in", action="store_true", help="download no model")
    parser.add_argument("--exit", action="store_true", help="do not leave the dashboard up")


def run(args: argparse.Namespace) -> int:
    for package in ("torch", "transformers", "fastapi"):
        if importlib.util.find_spec(package) is None:
            raise LayerdiffError(
                f'The demo needs {package}. In the checkout, run: pip install ".[demo]"'
            )
    environment = environment_without_settings(*_KEPT_VARIABLES)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server stops too
    with _server(args.port, environment) as (server, url, code):
        _record_both(environment | {"LAYERDIFF_SERVER": url}, args.built_in)
        with Client(url, project=PROJECT) as client:
            client.set_baseline(BASELINE)
            report = client.compare(BASELINE, CANDIDATE)
        width, color = common.terminal_width(), common.wants_color()
        common.write("\n" + render.brief(report, width=width, color=color))
        if not args.exit:
            query = f"project={PROJECT}&baseline={BASELINE}&candidate={CANDIDATE}&token={code}"
            print(f"\nThe dashboard is up. This link signs in once:\n  {url}/compare?{query}")
            print("Press Ctrl-C to stop it. `layerdiff serve` brings it back.", flush=True)
            with contextlib.suppress(KeyboardInterrupt):
                server.wait()
    return 0


def _record_both(environment: dict[str, str], built_in: bool) -> None:
    def record(name: str, *words: str) -> int:
        variables = {"LAYERDIFF_ENABLE": "1", "LAYERDIFF_RUN": name, "LAYERDIFF_PROJECT": PROJECT}
        command = [sys.executable, str(Path(__file__).parents[1] / "demo_workload.py"), *words]
        return subprocess.run(command, env=environment | variables, check=False).returncode

    model = ["built-in"] if built_in else []
    print("1. Recording the baseline: a small language model in float32.", flush=True)
    status = record(BASELINE, *model)
    if status == _NO_MODEL and not built_in:
        print("   It could not be downloaded, so a built-in random one stands in.", flush=True)
        model = ["built-in"]
        status = record(BASELINE, *model)
    if not status:
        print("2. Recording it in bfloat16, with a matrix kernel that drops a tile.", flush=True)
        status = record(CANDIDATE, "faulty", *model)
    if status:
        raise LayerdiffError("The demo's model failed. Its error is above.")


@contextlib.contextmanager
def _server(
    port: int | None, environment: dict[str, str]
) -> Iterator[tuple["subprocess.Popen[str]", str, str]]:
    """The process, its address and its one-time sign-in code."""

    if port is None:
        try:
            socket.create_server(("127.0.0.1", DEFAULT_PORT)).close()
            port = DEFAULT_PORT
        except OSError:
            port = 0
    command = [sys.executable, "-m", "layerdiff_client", "serve", "--port", str(port)]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as server:
        try:
            links = (re.search(r"(http://\S+)/\?token=(\S+)", line) for line in server.stdout or ())
            link = next(filter(None, links), None)
            if link is None:
                raise LayerdiffError("The server did not start. Its error is above.")
            yield server, link[1], link[2]
        finally:
            server.terminate()
