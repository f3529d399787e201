"""Checks each link from the variable to the server, for `layerdiff doctor`."""

import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from layerdiff_client.client import Client
from layerdiff_client.errors import AuthenticationError
from layerdiff_core.config import settings
from layerdiff_core.config.rules import Rules
from layerdiff_core.config.typed_text import SettingError, as_switch, format_size
from layerdiff_core.errors import LayerdiffError
from layerdiff_core.format import spool
from layerdiff_core.render.numbers import counted

_PROBE_SECONDS = 120
_GPU_SECONDS = 600
_SERVER_SECONDS = 5
_PROBE = """
import json, sys
found = {"hooked": "layerdiff.autostart" in sys.modules}
try:
    import layerdiff
    found["installed"] = True
    import torch
    found["torch"] = torch.__version__
    from layerdiff.kernels import available_kernels
    found["kernels"] = available_kernels()
    from layerdiff.engines.installed import findings
    found["engines"] = list(findings())
except Exception as error:
    found["error"] = f"{type(error).__name__}: {error}"
print("\\n" + json.dumps(found))
"""


class Finding(NamedTuple):
    level: Literal["ok", "note", "problem"]
    message: str


def diagnose(python: str) -> Iterator[Finding]:
    yield from _switch()
    yield from (Finding("problem", text) for text in settings.unknown_names())
    yield from (Finding("problem", text) for text in settings.bad_values())
    yield from _filters()
    yield from _interpreter(python)
    yield from _store(settings.store_dir())
    yield from _server()


def diagnose_gpu(python: str) -> Iterator[Finding]:
    environment = settings.environment_without_settings()
    try:
        command = [python, "-m", "layerdiff.tools.gpu_check"]
        done = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=_GPU_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        yield Finding("problem", f"{python} could not run the test ({type(error).__name__}).")
        return
    yield from (
        Finding(*json.loads(line)) for line in done.stdout.splitlines() if line.startswith('["')
    )
    said = (line for line in done.stderr.splitlines() if line.startswith("layerdiff: The Triton"))
    yield from (Finding("note", line.removeprefix("layerdiff: ")) for line in said)
    if done.returncode:
        yield Finding(
            "problem", f"The test ended with status {done.returncode}: {done.stderr.strip()[-500:]}"
        )


def _switch() -> Iterator[Finding]:
    value = settings.given("ENABLE")
    if value and as_switch(value):
        yield Finding("ok", "LAYERDIFF_ENABLE is on.")
    else:
        state = "not set" if value is None else f"{value!r}, which does not mean on"
        yield Finding(
            "problem",
            f"LAYERDIFF_ENABLE is {state}, so nothing is recorded unless the code calls "
            "dumper.attach(). Set it with `export LAYERDIFF_ENABLE=1`.",
        )


def _filters() -> Iterator[Finding]:
    for name in ("INCLUDE", "EXCLUDE", "STEPS", "FILTER", "SAMPLE"):
        value = settings.given(name)
        if value is None:
            continue
        setting = f"LAYERDIFF_{name}={value}"
        try:
            settings.SETTINGS[name].parse(value)
        except SettingError:
            continue  # reported with the other bad values
        if name == "EXCLUDE" and _matches_everything(Rules.parse(value)):
            yield Finding("problem", f"{setting} excludes every module. Narrow it or unset it.")
        else:
            yield Finding("note", f"{setting} narrows recording. It can leave a run with no rows.")


def _matches_everything(rules: Rules) -> bool:
    return "!" not in rules.text and all(rules.matches(path) for path in ("", "a", "b.0.c"))


def _interpreter(python: str) -> Iterator[Finding]:
    # The probe runs no model, so it records nothing.
    environment = settings.environment_without_settings() | {"LAYERDIFF_ENABLE": "1"}
    try:
        command = [python, "-c", _PROBE]
        probe = subprocess.run(
            command, env=environment, capture_output=True, timeout=_PROBE_SECONDS
        )
        found = json.loads(probe.stdout.splitlines()[-1])
    except (OSError, subprocess.TimeoutExpired, ValueError, IndexError) as error:
        yield Finding("problem", f"{python} could not be examined ({type(error).__name__}).")
        return
    if not found.get("installed"):
        yield Finding("problem", f"layerdiff is not installed for {python}. Install it there.")
        return
    if found["hooked"]:
        yield Finding("ok", f"{python} loads the agent at start-up.")
    else:
        yield Finding(
            "problem",
            f"{python} does not load layerdiff_autostart.pth, which works only in site-packages. "
            "Install layerdiff with pip and without --target, or begin the program with "
            "`import layerdiff.autostart`.",
        )
    if "error" in found:
        yield Finding(
            "problem",
            f"{python} cannot load torch and the agent ({found['error']}). Install layerdiff in "
            "the environment that runs the model.",
        )
    else:
        yield Finding("ok", f"torch {found['torch']}; kernels: {', '.join(found['kernels'])}.")
    yield from (Finding(*finding) for finding in found.get("engines", ()))
    on_path = shutil.which("python")
    if python == sys.executable and on_path and Path(on_path).parent != Path(python).parent:
        yield Finding(
            "note", f"`python` here is another interpreter. Examine it with --python {on_path}."
        )


def _store(store: Path) -> Iterator[Finding]:
    # With a server, frames still stream from memory.
    level: Literal["note", "problem"] = "note" if settings.given("SERVER") else "problem"
    try:
        nearest = next(each for each in (store / "spool", store, *store.parents) if each.exists())
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as file:
            file.write(bytes(4096))
        free = format_size(shutil.disk_usage(nearest).free)
    except OSError as error:
        yield Finding(
            level,
            f"The local store {store} cannot be written ({error.strerror}). "
            "Set LAYERDIFF_DIR to a folder that can.",
        )
        return
    yield Finding("ok", f"The local store {store} can be written, with {free} free.")
    used, limit = spool.spooled_bytes(store), settings.size("SPOOL_BYTES")
    if used >= 0.9 * limit:
        yield Finding(
            level,
            f"The spool holds {format_size(used)} of {format_size(limit)}, so new frames do not "
            "fit. Empty it with `layerdiff upload` or `layerdiff runs`, or raise "
            "LAYERDIFF_SPOOL_BYTES.",
        )
    elif waiting := sum(1 for _ in spool.spooled_frames(store)):
        verb = "upload" if settings.given("SERVER") else "runs"
        yield Finding(
            "note", f"The spool holds {counted(waiting, 'frame')}. `layerdiff {verb}` takes them."
        )
    if refused := list(spool.refused_frames(store)):
        yield Finding(
            "note",
            f"{store / 'refused'} holds {counted(len(refused), 'refused frame')}, one of them for "
            f"this reason: {spool.refusal_reason(refused[-1])} `layerdiff upload --again` retries.",
        )


def _server() -> Iterator[Finding]:
    if not settings.given("SERVER"):
        yield Finding("ok", "LAYERDIFF_SERVER is not set, so runs stay in the local store.")
        return
    try:
        with Client(timeout=_SERVER_SECONDS) as client:
            client.rest.check_can_ingest()
            yield Finding("ok", f"{client.rest.server} accepts frames with this token.")
            yield from _newest_run(client)
    except LayerdiffError as error:
        yield Finding("problem", f"{error} Until then frames wait in the spool.")


def _newest_run(client: Client) -> Iterator[Finding]:
    try:
        runs = client.runs(limit=1)
    except AuthenticationError:
        return  # a token that may only send
    for run in runs:
        yield Finding("ok", f'The newest run there is "{run.name}", {run.state}.')
        if run.state != "finished" and client.control(run.id).enabled is False:
            yield Finding(
                "problem", f"It is paused. Resume it with `layerdiff control {run.id[:8]} on`."
            )
