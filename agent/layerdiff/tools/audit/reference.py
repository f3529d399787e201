"""Replays a run's requests on a reference model, a slice at a time, and compares them here."""

import argparse
import tempfile
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path

from layerdiff.capture.state.sampling import is_sampled
from layerdiff.recorder.private_run import private_variables
from layerdiff.tools.replay.baselines import suffixed
from layerdiff.tools.replay.opening import open_checkpoint, round_as_served
from layerdiff.tools.replay.plan import Script, chunks_in, plan_replay, whole_sequences
from layerdiff.tools.replay.recording import Recording, ReplayError, description_of, read_recording
from layerdiff.tools.replay.reference import Options
from layerdiff.tools.replay.reference import Reference as ReferenceModel
from layerdiff.tools.replay.storing import store_run
from layerdiff_analysis.comparison import Comparison
from layerdiff_analysis.read.source import HeldRun
from layerdiff_analysis.verdict.carrying import carried
from layerdiff_analysis.verdict.comparability import OBSTACLES
from layerdiff_analysis.verdict.decision import doubt, with_reasons
from layerdiff_analysis.verdict.reference import slice_reasons
from layerdiff_client.client import Client, request_body, window_query
from layerdiff_client.errors import NotFoundError
from layerdiff_client.rest import run_path
from layerdiff_core.format import spool
from layerdiff_core.format.codec import decode_frame, encode_frame
from layerdiff_core.format.frame import Frame
from layerdiff_core.models import api
from layerdiff_core.models.report import CompareOptions, Report
from layerdiff_core.models.tags import ASIDE_TAG
from layerdiff_core.notices import notify, warn_once
from layerdiff_core.render.numbers import counted

_SUFFIX = "-reference"


class Reference:
    def __init__(
        self, client: Client, run: api.Run, options: Options, args: argparse.Namespace
    ) -> None:
        self._client, self._run, self._options, self._args = client, run, options, args
        self._path = run_path(run.id)
        self._model: ReferenceModel | None = None
        # The server judges the gates, over all slices together.
        self._limits = CompareOptions(limits=client.project_options(run.project).limits)
        self._tokens = 0
        self._left_out: Counter[str] = Counter()

    def check_all(self, progress: Callable[[float], None]) -> None:
        place = 0
        while (part := self._take(place)) and place <= self._run.tokens + self._run.frames:
            self._check(part)
            place = part.stop
            progress(place / (self._run.tokens + self._run.frames))

    def check_next(self) -> tuple[bool, Report | None]:
        """Take a slice that no other auditor has had. Say whether there was one."""
        part = self._take(None)
        if part and part.skipped:
            self._left_out["the reference could not keep up"] += part.skipped
            warn_once(
                "behind", "The reference is skipping traffic. Lower --sample, or add auditors."
            )
        return part is not None, self._check(part) if part else None

    def joined(self, audit: Report) -> Report:
        """The server's audit, which has every slice's result, with what this process left out."""
        report = audit.model_copy()
        if not any(reason.facts.get("source") == "reference" for reason in audit.reasons):
            words = "No request could be checked against the reference."
            report = with_reasons(report, doubt("reference_unused", words))
        scope = f"This command checked {counted(self._tokens, 'token')} on a reference model."
        left_out = [
            f"It left out {n:,} tokens, because {why}." for why, n in self._left_out.items()
        ]
        report.notes = [" ".join([scope, *left_out]), *report.notes]
        return report

    def _take(self, after: int | None) -> api.Slice | None:
        window = window_query(self._args.since, self._args.until)
        body = request_body(api.SliceRequest, after=after, **window)
        return self._client.rest.call(api.NextSlice, "POST", f"{self._path}/slices", body).slice

    def _check(self, part: api.Slice) -> Report | None:
        earlier, frames = self._frames(part.earlier), self._frames(part.frames)
        ends = [time and time.timestamp() for time in (self._args.since, self._args.until)]
        for frame in frames:
            frame.passes = [
                item
                for item in frame.passes
                if item.time is None or (ends[0] or 0) <= item.time < (ends[1] or float("inf"))
            ]
        result, report = api.SliceResult(tokens=0), None
        if any(item.root for frame in frames for item in frame.passes):
            recording = read_recording(self._run.name, earlier + frames, self._args.root)
            if scripts := self._scripts(recording, frames):
                replay = self._replay(recording, scripts)
                served = HeldRun(map(encode_frame, [*map(description_of, earlier), *frames]))
                comparison = Comparison(
                    replay, served, options=self._limits, false_alarm_rate=part.false_alarm_rate
                )
                report = comparison.finish("ended")
                result = self._result(report, replay, frames)
        self._client.rest.read("PUT", f"{self._path}/slices/{part.start}", result)
        return report

    def _frames(self, keys: list[tuple[str, int]]) -> list[Frame]:
        frames = []
        for key in keys:
            with suppress(NotFoundError):  # retention got there first
                frames.append(decode_frame(self._client.rest.read_frame(self._run.id, key)))
        return frames

    def _scripts(self, recording: Recording, frames: list[Frame]) -> list[Script]:
        """The sampled requests that have tokens in the slice."""
        own = set(chunks_in(frames))
        in_order = [chunk for chunk in recording.chunks if chunk in own]
        plan = plan_replay(in_order, recording.chunks, recording.adapters)
        self._left_out += plan.skipped
        return [s for s in plan.scripts if is_sampled(s.ids, self._args.sample)]

    def _replay(self, recording: Recording, scripts: list[Script]) -> HeldRun:
        if self._model is None:
            if not (source := self._args.reference or recording.source):
                raise ReplayError("The run names no single checkpoint. Give --reference MODEL.")
            notify(f"Loading the reference {source}.")
            round_as_served(checkpoint := open_checkpoint(source), recording.source)
            self._model = ReferenceModel(checkpoint, recording.root, self._options)
        with tempfile.TemporaryDirectory(prefix="layerdiff-") as folder:
            name, project = suffixed(self._run.name, _SUFFIX), self._run.project
            variables = private_variables(Path(folder), name, PROJECT=project, TAGS=ASIDE_TAG)
            for planned in self._model.rounds(whole_sequences(scripts, recording.scored)):
                self._model.record(planned, variables)
            return HeldRun(path.read_bytes() for path in spool.spooled_frames(Path(folder)))

    def _result(self, report: Report, replay: HeldRun, frames: list[Frame]) -> api.SliceResult:
        """The replay is stored only if it shows something new."""
        codes = {reason.code for reason in report.reasons}
        if codes & OBSTACLES - {"ranks_missing"}:  # a slice can end between two ranks' frames
            raise ReplayError(f"The reference cannot be compared with the run. {report.summary}")
        if not report.coverage.tokens_compared or "ranks_missing" in codes:
            warn_once("unmatched", f"A part of the run was not checked. {report.summary}")
            return api.SliceResult(tokens=0)
        self._tokens += report.coverage.tokens_compared
        result = api.SliceResult(
            tokens=report.coverage.tokens_compared,
            culprits=report.culprits,
            findings=report.findings,
            reasons=slice_reasons(report),
            output=carried(report).output,
        )
        if times := [item.time for frame in frames for item in frame.passes if item.time]:
            ends = min(times) - 1e-3, max(times) + 1e-3
            result.since, result.until = (datetime.fromtimestamp(t, timezone.utc) for t in ends)
        if not report.culprits:
            return result
        stored = self._client.rest.items(api.Page[api.AuditFinding], f"{self._path}/findings")
        known = {each.culprit.module for each in stored if each.source == "reference"}
        if not known.issuperset(culprit.module for culprit in report.culprits):
            result.reference = store_run(self._client, replay)
        return result
