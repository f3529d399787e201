"""Starts real llama.cpp programs under `layerdiff run`, and records Hugging Face beside them."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from layerdiff_core.format.codec import decode_frame
from tests.support.forked import compare

LAYERDIFF = [sys.executable, "-m", "layerdiff_client"]


def builds():
    """The folders of programs in LLAMA_CPP_BUILDS, newest first, or else the one on the PATH."""
    listed = [Path(each) for each in os.environ.get("LLAMA_CPP_BUILDS", "").split(":") if each]
    found = shutil.which("llama-server")
    return listed or ([Path(found).parent] if found else [])


def environment(store, **variables):
    kept = {name: value for name, value in os.environ.items() if not name.startswith("LAYERDIFF_")}
    own = {f"LAYERDIFF_{name}": str(value) for name, value in variables.items()}
    return kept | own | {"LAYERDIFF_DIR": str(store), "MKL_NUM_THREADS": "1"}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def server_command(programs, model, *flags):
    command = [programs / "llama-server", "-m", model, "--host", "127.0.0.1", "-t", 1, "-c", 1024]
    return [str(word) for word in (*command, "--port", free_port(), *flags)]


class Server:
    def __init__(self, process, http, log):
        self.process, self.http, self.log = process, http, log

    def complete(self, prompt, tokens=4, **options):
        """For each prompt, each new token's id and log-probability."""
        body = {"prompt": prompt, "n_predict": tokens, "temperature": 0, "n_probs": 1}
        answer = self.http.post("/completion", json=body | {"ignore_eos": True} | options)
        found = answer.raise_for_status().json()
        return [
            [(token["id"], token["logprob"]) for token in each["completion_probabilities"]]
            for each in (found if isinstance(found, list) else [found])
        ]


@contextmanager
def serving(command, store, records=True, **variables):
    """With `records`, the run is complete in `store` after the block."""
    log = store.with_suffix(".log")
    wrapper = [*LAYERDIFF, "run", "--name", store.name, "--"] * records
    with log.open("w") as output:
        process = subprocess.Popen(
            [*wrapper, *command],
            env=environment(store, **variables),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    url = f"http://127.0.0.1:{command[command.index('--port') + 1]}"
    try:
        with httpx.Client(base_url=url, timeout=300, trust_env=False) as http:
            while not _is_healthy(http):
                assert process.poll() is None, log.read_text()[-3000:]
                time.sleep(0.05)
            yield Server(process, http, log)
        if process.poll() is None:
            process.terminate()
            assert process.wait(120) == 0, log.read_text()[-3000:]
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _is_healthy(http):
    with suppress(httpx.TransportError):
        return http.get("/health").is_success
    return False


def frames_of(run):
    return [decode_frame(run.read_frame(key)) for key in sorted(run.frame_keys())]


def passes_of(run):
    return [item for frame in frames_of(run) for item in frame.passes]


def events_of(run, kind):
    return [event for frame in frames_of(run) for event in frame.events if event.kind == kind]


def with_answers(prompts, answers):
    """The ids that were fed for each prompt. An answer's last token is not."""
    pairs = zip(prompts, answers, strict=True)
    return [[*prompt, *(token for token, _ in answer[:-1])] for prompt, answer in pairs]


def assert_passes(baseline, candidate, tokens=None):
    """Every token of the candidate was compared, or else so many."""
    report = compare(baseline, candidate)
    assert report.verdict == "within_noise", report.summary
    fed = len({name for item in passes_of(candidate) for name in item.tokens["name"].tolist()})
    assert report.coverage.tokens_compared == (tokens or fed)
    return report
