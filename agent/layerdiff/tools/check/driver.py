"""The first half of a check: reach the engine, and record it serving the traffic."""

import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from layerdiff.engines.llama_cpp.collector import Collector
from layerdiff.tools.check.api import Api, Prompt
from layerdiff.tools.check.command import Command
from layerdiff.tools.check.errors import CheckError, EngineError
from layerdiff.tools.check.process import EngineProcess, require_free, running
from layerdiff.tools.check.prompts import Prompts
from layerdiff.tools.check.recordings import LiveRecording, OwnRecording, Recording, find_live_run
from layerdiff.tools.check.scenarios import Limits, Scenarios, greet, limits_of
from layerdiff.tools.check.served import Traffic
from layerdiff.tools.check.subject import Subject
from layerdiff.tools.replay.opening import lacks_chat_template, round_as_served
from layerdiff.tools.replay.reference import Options
from layerdiff_client.client import Client
from layerdiff_core.config.connection import Address
from layerdiff_core.config.settings import PREFIX, QUIET, SETTINGS, Settings
from layerdiff_core.notices import notify

Stage = Callable[[str], AbstractContextManager[Callable[[float], None]]]  # a progress bar

_START_SECONDS = 3600.0
_SILENT_SECONDS = 60.0  # with no output, no reading and no work, an engine is not starting
_REQUEST_SECONDS = 1200.0  # some engines load the model for their first request
_RECORDING_SECONDS = 15.0  # for a frame to arrive
_NOTICE_SECONDS = 30.0
_POLL_SECONDS = 0.25


@dataclass
class Task:
    """What the user asked for. With no command, the server at `url` is already running."""

    command: Command
    url: Address | None
    name: str
    project: str
    options: Options = field(default_factory=Options)
    model: str | None = None
    root: str | None = None
    run: str | None = None
    api_key: str | None = None
    prompts: list[Prompt] = field(default_factory=list)
    seed: int | None = None
    context: int | None = None
    timeout: float | None = None


@dataclass
class Session:
    """All that is left of the engine once it has stopped."""

    subject: Subject
    api: Api
    traffic: Traffic
    limits: Limits
    frames: list[Path]
    notes: list[str]


def drive(task: Task, client: Client, folder: Path, stage: Stage) -> Session:
    subject = _subject(task, task.model or task.command.model)
    traffic = Traffic(task.root)
    is_own = bool(task.command.words)
    if (seed := task.seed) is None:
        # A server that keeps running has an earlier check's prompts in its cache.
        seed = 0 if is_own else secrets.randbelow(9999)
    reach = _started if is_own else _attached
    with reach(task, client, folder) as (api, recording, listed):
        _await_recording(recording, traffic, api, is_own)
        described = traffic.models.get(traffic.root or "")
        source = described.source if described else ""
        # A script's arguments may name something else than the checkpoint that it serves.
        if subject is None or not (task.model or subject.is_of(source or subject.source)):
            subject = _subject(task, source or listed.get("root") or listed.get("id"))
        if subject is None:
            raise CheckError("The engine does not name its checkpoint. Give it with --model.")
        subject.use_root(traffic.root or "")
        served = listed.get("max_model_len") or task.command.number("max-model-len")
        limits = limits_of(subject.reference.model, served, task.context, task.command.chunk)
        limits = limits._replace(chats=not lacks_chat_template(source))
        notes = [f"The traffic had the seed {seed}."]
        notes += filter(None, [round_as_served(subject.checkpoint, source)])
        if (fits := subject.reference.planner.longest(limits.context)) < limits.context:
            notes.append(
                f"--max-memory cut the long request from {limits.context:,} to {fits:,} tokens."
            )
            limits = limits._replace(context=fits)
        prompts = Prompts(subject.tokenizer, seed, task.prompts)
        scenarios = Scenarios(api, prompts, traffic, lambda: _settle(recording, traffic, api))
        with stage("Sending traffic") as progress:
            scenarios.run(limits, progress)
    traffic.add(recording.new_frames())
    traffic.match()
    return Session(
        subject, api, traffic, limits, recording.finish(traffic), notes + scenarios.notes
    )


def _subject(task: Task, source: str | None) -> Subject | None:
    if not source:
        return None
    notify(f"Reading the checkpoint {source}.")
    own = not task.model
    subject = Subject(source, task.command.value("revision") if own else None, task.options)
    subject.check_prompts(task.prompts)
    return subject


@contextmanager
def _started(
    task: Task, _: Client, folder: Path
) -> Iterator[tuple[Api, Recording, dict[str, Any]]]:
    port = task.command.number("port")
    if address := task.url or (port and Address("http", "127.0.0.1", port, "")):
        require_free(address)
    recording = OwnRecording(folder, task.name, task.project)
    notify("Starting the engine.")
    variables = recording.environment()
    settings = Settings({name: variables.get(PREFIX + name) for name in (*SETTINGS, QUIET)})
    with (
        Collector(settings) as collector,
        running(task.command, collector.environment(variables), folder / "engine.log") as engine,
    ):
        if reason := collector.examine(task.command.words[0]):
            raise CheckError(f"llama.cpp cannot be checked, because {reason}.")
        api, models = _await_engine(task, engine)
        with closing(api):
            api.watch = engine.check_alive
            yield api, recording, _choose_model(api, models, task)
        notify("Stopping the engine.")


@contextmanager
def _attached(
    task: Task, client: Client, folder: Path
) -> Iterator[tuple[Api, Recording, dict[str, Any]]]:
    assert task.url is not None
    with closing(_api(task, task.url)) as api:
        if (models := api.models()) is None:
            raise CheckError(
                f"No engine is ready at {task.url}. Start it, or give its command after --."
            )
        listed = _choose_model(api, models, task)
        greet(api, "Hello")  # a server has no run before its first request
        deadline = time.monotonic() + _RECORDING_SECONDS
        names = {str(listed.get(key)) for key in ("id", "root")}
        while (run := client.run(task.run) if task.run else find_live_run(client, names)) is None:
            if time.monotonic() > deadline:
                raise CheckError(
                    f'The server at {task.url} records no run in the project "{task.project}". '
                    "Start it with LAYERDIFF_ENABLE=1, and with the LAYERDIFF_SERVER or "
                    "LAYERDIFF_DIR that this command has."
                )
            time.sleep(1)
        notify(f'Recording every request of the run "{run.name}" until the traffic has been sent.')
        recording = LiveRecording(client, run, folder, task.name)
        with recording.in_full():
            yield api, recording, listed


def _api(task: Task, address: Address) -> Api:
    return Api(address, task.api_key, task.timeout or _REQUEST_SECONDS)


def _await_engine(task: Task, engine: EngineProcess) -> tuple[Api, list[dict[str, Any]]]:
    start = changed = noticed = time.monotonic()
    activity = None
    while True:
        engine.check_alive()
        if address := task.url or engine.address():
            api = _api(task, address)
            if (models := api.models()) is not None:
                return api, models
            api.close()
        now = time.monotonic()
        if (latest := engine.activity()) != activity:
            activity, changed = latest, now
        is_silent = task.timeout is None and now - changed > _SILENT_SECONDS
        if is_silent or now - start > (task.timeout or _START_SECONDS):
            raise EngineError(
                f"The engine did not answer {f'at {address} ' if address else ''}in "
                f"{now - start:.0f} s. If it needs longer, give --timeout. If it listens "
                "elsewhere, give --url."
            )
        if now - noticed > _NOTICE_SECONDS:
            noticed = now
            latest_line = "".join(engine.last_lines(1))[:120]
            notify(f"Waiting for the engine, {now - start:.0f} s. {latest_line}")
        time.sleep(2 * _POLL_SECONDS)


def _choose_model(api: Api, models: list[dict[str, Any]], task: Task) -> dict[str, Any]:
    """An engine lists its adapters too, and transformers lists every model that it could load."""
    wanted = task.command.model or task.model
    bases = [each for each in models if not each.get("parent")]
    named = [each for each in bases if wanted and wanted in (each.get("id"), each.get("root"))]
    is_one = len({each.get("root") or each.get("id") for each in bases}) == 1
    listed = next(iter(named or bases[:is_one]), {"id": wanted})
    if not listed.get("id"):
        raise CheckError("The engine offers no single model. Name the one to check with --model.")
    api.model = str(listed["id"])
    return listed


def _await_recording(recording: Recording, traffic: Traffic, api: Api, is_own: bool) -> None:
    greet(api, "Good morning")
    deadline = time.monotonic() + _RECORDING_SECONDS
    # llama.cpp's model is described after its first tokens, once its file has been read.
    while not traffic.served or (is_own and not traffic.models):
        if time.monotonic() > deadline + _REQUEST_SECONDS * bool(traffic.served):
            fix = "Check that --run names this server's run."
            if is_own:
                fix = (
                    "Install layerdiff in the engine's own environment, where `layerdiff doctor` "
                    "says what is missing. For an engine in a container, use --url."
                )
            raise EngineError(f"The engine answers, but none of its tokens were recorded. {fix}")
        time.sleep(_POLL_SECONDS)
        api.watch()
        traffic.add(recording.new_frames())


def _settle(recording: Recording, traffic: Traffic, api: Api) -> None:
    """Wait for the frames of all that was answered, for as long as more of them arrive."""
    recorded, deadline = -1, 0.0
    while True:
        time.sleep(_POLL_SECONDS)
        api.watch()
        traffic.add(recording.new_frames())
        traffic.match()
        now = sum(len(each.steps) for each in traffic.served if each.exchange)
        if now == recorded and all(each.is_recorded for each in traffic.exchanges):
            return
        if now != recorded:
            recorded, deadline = now, time.monotonic() + _RECORDING_SECONDS
        elif time.monotonic() > deadline:
            return
