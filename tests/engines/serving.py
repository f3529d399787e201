"""Starts real serving engines on loopback, with nothing set but layerdiff's variables."""

import functools
import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import httpx

from layerdiff_client import Client
from layerdiff_core.records import TokenFlag

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HERE = Path(__file__).parent
START_SECONDS = 900
VENVS = [Path(path) for path in os.environ.get("VLLM_VENVS", "").split(os.pathsep) if path]

PROMPT = random.Random(0).choices(range(1, 512), k=72)  # for the checkpoints of `tiny.py`
# Three requests at once, then one that shares a block with the first.
WAVES = [[PROMPT, list(range(300, 340)), [504, 35, 282]], [[*PROMPT[:40], 30, 31, 32]]]

OFFLINE_AND_SMALL = {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_UPDATE_CHECK": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",
    "PYTHONPATH": str(HERE / "shim"),  # this checkout's, whatever an older environment holds
    "MALLOC_PERTURB_": "255",  # zeroes new memory, where Triton's interpreter can find NaN
    "TORCHINDUCTOR_VEC_ISA_OK": "1",  # or each new compile cache tests the C++ compiler again
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # each further process imports vLLM again
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}


def environment(store, run, **more):
    kept = {
        name: value
        for name, value in os.environ.items()
        # An engine takes minutes to start without bytecode, and warns of unknown VLLM_ names.
        if not name.startswith(("LAYERDIFF_", "VLLM_")) and name != "PYTHONDONTWRITEBYTECODE"
    }
    recording = {"LAYERDIFF_ENABLE": "1", "LAYERDIFF_DIR": str(store), "LAYERDIFF_RUN": run}
    return kept | OFFLINE_AND_SMALL | recording | more


def run_to_end(command, store, run, **more):
    """Returns what the command printed."""
    done = subprocess.run(
        [str(word) for word in command],
        env=environment(store, run, **more),
        capture_output=True,
        text=True,
        timeout=START_SECONDS,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout + done.stderr


def replay(store, run, *flags):
    run_to_end([sys.executable, "-m", "layerdiff_client", "replay", run, *flags], store, "unused")
    return f"{run}-replay"


def vllm_serve(venv, model, *flags):
    """The command for `served`. It is compiled unless the flags hold --enforce-eager."""
    command = [venv / "bin/vllm", "serve", model, "--max-model-len", 256]
    # vLLM's kernel warm-up refuses kernels that Triton only interprets, with or without the agent.
    command += ["--kernel-config", '{"enable_jit_warmup": false}']
    return [*command, "--distributed-executor-backend", "uni", *flags]


def vllm_cache(venv, store):
    return {"VLLM_CACHE_ROOT": str(store.parent / venv.name)}


def offline(venv, store, name, model, *flags, waves=WAVES, variables=None, **options):
    """Runs `vllm_offline.py`. Returns the run's name, and what the engine printed."""
    run = f"{venv.name}-{name}"
    command = [venv / "bin/python", HERE / "vllm_offline.py", model, json.dumps(waves), *flags]
    command += ["--options", json.dumps(options)]
    return run, run_to_end(command, store, run, **vllm_cache(venv, store), **variables or {})


def digest(output):
    return re.search(r"^digest (\w+)", output, re.MULTILINE)[1]


def assert_passes(report):
    """Every token that the engine was fed was compared, and nothing went unseen."""
    assert (report.verdict, report.coverage.unseen) == ("within_noise", []), report.summary
    assert report.coverage.tokens_candidate_only == 0


def blamed(report):
    return [culprit.module for culprit in report.culprits]


def engine_findings(venv, store, engine):
    """What the doctor says of an engine."""
    command = [sys.executable, "-m", "layerdiff_client", "doctor", "--json", "--python"]
    done = subprocess.run(
        [*command, venv / "bin/python"], env=environment(store, "unused"), capture_output=True
    )
    items = json.loads(done.stdout)["items"]
    return [item for item in items if item["message"].startswith(engine)]


def patch_fault(venv, table, number):
    """Why a patch of `patches.py` would fail on the engine there, or "" if it fits."""
    return _patch_faults(venv, table)[number]


@functools.cache
def _patch_faults(venv, table):
    code = (
        "import json; from layerdiff.engines import installed as i\n"
        f"from layerdiff.engines.patches import {table} as table\n"
        "print(json.dumps([i.applies(p) and i.fault(p) or '' for p in table.patches]))"
    )
    return json.loads(subprocess.check_output([venv / "bin/python", "-c", code]))


@contextmanager
def served(command, store, run, **more):
    """Yields an HTTP client. One second after the block, the server gets SIGTERM."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    log = store.parent / f"{run}.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            [*map(str, command), "--host", "127.0.0.1", "--port", str(port)],
            env=environment(store, run, **more),
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        with httpx.Client(
            base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False
        ) as http:
            _wait_until_healthy(http, process, log)
            yield http
        time.sleep(1)
        os.killpg(process.pid, signal.SIGTERM)
        process.wait(60)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _wait_until_healthy(http, process, log):
    deadline = time.monotonic() + START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if http.get("/health").is_success:
                return
        time.sleep(0.5)
    raise AssertionError(f"The engine did not start:\n{log.read_text()[-4000:]}")


def complete(http, model, prompt, tokens, **more):
    body = {"model": str(model), "prompt": prompt, "max_tokens": tokens, "temperature": 0}
    return http.post("/v1/completions", json=body | more).raise_for_status().json()


@contextmanager
def client_of(store):
    with mock.patch.dict(os.environ, LAYERDIFF_DIR=str(store)), Client(server="") as client:
        yield client


def passes_of(store, run):
    with client_of(store) as client:
        return [recorded for frame in client.frames(run) for recorded in frame.passes]


def positions_by_request(passes):
    """For each request, the positions that each of its passes fed."""
    requests = {}
    for recorded in {each.step: each for each in passes}.values():  # logits can come separately
        tokens = recorded.tokens[recorded.tokens["flags"] & TokenFlag.PADDING == 0]
        for sequence in sorted(set(tokens["sequence"].tolist())):
            positions = tokens["position"][tokens["sequence"] == sequence].tolist()
            requests.setdefault(recorded.requests[sequence], []).append(positions)
    return requests


def compare(store, baseline, candidate):
    with client_of(store) as client:
        return client.compare(baseline, candidate)
