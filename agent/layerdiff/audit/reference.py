"""Replays a run's requests on a reference model, a slice at a time, and compares them here."""

import argparse
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from layerdiff.private_run import private_run, private_variables
from layerdiff.replay.command import load
from layerdiff.replay.recording import Recording, ReplayError, read_recording
from layerdiff.replay.reference import check_vocabulary, feed_scripts
from layerdiff_client.client import Client, request_body, window_query
from layerdiff_client.errors import NotFoundError
from layerdiff_client.rest import run_path
from layerdiff_core import api, archive, limits, spool
from layerdiff_core.codec import decode_frame, encode_frame
from layerdiff_core.frame import Frame
from layerdiff_core.notices import notify, warn_once
from layerdiff_core.render.numbers import counted
from layerdiff_core.replay_plan import Script, chunks_of, plan_replay
from layerdiff_core.report import Report
from layerdiff_core.sampling import is_sampled
from layerdiff_core.tags import ASIDE_TAG
from layerdiff_server.analysis.align.module_names import role
from layerdiff_server.analysis.comparison import Comparison
from layerdiff_server.analysis.read.source import HeldRun
from layerdiff_server.jobs.carrying import carried, with_earlier

_DESCRIPTION = ("environment", "model", "unseen")
_SUFFIX = "-reference"


class Reference:
    def __init__(self, client: Client, run: api.Run, args: argparse.Namespace) -> None:
        self._client, self._run, self._args = client, run, args
        self._path = run_path(run.id)
        self._model: Any = None
        self._found: Report | None = None  # the culprits of all slices so far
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

    def joined(self, copies: Report) -> Report:
        """One report, with that of the copies."""
        scope = f"A reference model checked {counted(self._tokens, 'token')}."
        report = copies.model_copy(update={"summary": copies.summary.partition(" A fault that")[0]})
        if self._found:
            report = with_earlier(copies, self._found)
            lead = self._found.summary.removeprefix("Earlier in the run: ")
            report.summary = f"Against the reference: {lead} Among copies: {copies.summary}"
        elif not self._tokens and report.verdict != "regression":
            report.verdict = "inconclusive"
            report.summary = f"No request could be checked against the reference. {report.summary}"
        elif report.verdict != "regression" and not report.coverage.losses:
            rest = report.summary if report.coverage.tokens_compared else "No prefix came twice."
            report.verdict, report.summary = "within_noise", f"{scope} They agree. {rest}"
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
                described = [
                    replace(f, passes=[], events=[e for e in f.events if e.kind in _DESCRIPTION])
                    for f in earlier
                ]
                served = HeldRun(map(encode_frame, described + frames))
                comparison = Comparison(replay, served, false_alarm_rate=part.false_alarm_rate)
                for _ in comparison.advance():
                    pass
                report = comparison.report()
                result = self._result(report, replay, frames)
        self._client.rest.read("PUT", f"{self._path}/slices/{part.start}", result)
        return report

    def _frames(self, keys: list[tuple[str, int]]) -> list[Frame]:
        frames = []
        for stream, seq in keys:
            try:
                data = self._client.rest.read("GET", f"{self._path}/frames/{stream}/{seq}")
            except NotFoundError:  # retention got there first
                continue
            frames.append(decode_frame(data))
        return frames

    def _scripts(self, recording: Recording, frames: list[Frame]) -> list[Script]:
        """Only the slice's own tokens are recorded. One pass does for all of a request's steps."""
        own = {
            chunk
            for frame in frames
            for item in frame.passes
            for chunk in chunks_of(frame.stream.id, item)
        }
        plan = plan_replay([c for c in recording.chunks if c in own], known=recording.chunks)
        self._left_out += plan.skipped
        whole = (
            replace(script, steps=[sum(script.steps, ())]) if script.causal else script
            for script in plan.scripts
        )
        return [s for s in whole if is_sampled([*s.prefix, *s.steps[0]], self._args.sample)]

    def _replay(self, recording: Recording, scripts: list[Script]) -> HeldRun:
        if self._model is None:
            if not (source := self._args.reference or recording.source):
                raise ReplayError("The run names no single checkpoint. Give --reference MODEL.")
            notify(f"Loading the reference {source}.")
            self._model = load(
                source, recording, self._args, self._args.dtype, self._args.attention
            )
        check_vocabulary(self._model, scripts)
        name = self._run.name[: limits.NAME_LENGTH - len(_SUFFIX)] + _SUFFIX
        with tempfile.TemporaryDirectory(prefix="layerdiff-") as folder:
            own = {"LAYERDIFF_PROJECT": self._run.project, "LAYERDIFF_TAGS": ASIDE_TAG}
            with private_run(self._model, private_variables(Path(folder), name) | own):
                feed_scripts(self._model, scripts, lambda _: None)
            return HeldRun(path.read_bytes() for path in spool.spooled_frames(Path(folder)))

    def _result(self, report: Report, replay: HeldRun, frames: list[Frame]) -> api.SliceResult:
        """The replay is stored only if it shows something new."""
        if report.floor is None and not all(layer.identical for layer in report.layers):
            raise ReplayError(f"The reference cannot be compared with the run. {report.summary}")
        if not report.coverage.tokens_compared:
            warn_once("unmatched", f"A part of the run was not checked. {report.summary}")
        self._tokens += report.coverage.tokens_compared
        result = api.SliceResult(tokens=report.coverage.tokens_compared, culprits=report.culprits)
        if not report.culprits:
            return result
        self._found = carried(with_earlier(self._found, report) if self._found else report)
        stored = self._client.rest.items(api.Page[api.AuditFinding], f"{self._path}/findings")
        known = {role(each.culprit.module) for each in stored if each.source == "reference"}
        if not known.issuperset(role(culprit.module) for culprit in report.culprits):
            data = archive.write_archive(replay.info, map(replay.read_frame, replay.frame_keys()))
            result.reference = self._client.rest.call(api.Run, "POST", "/import", b"".join(data)).id
            if times := [item.time for frame in frames for item in frame.passes if item.time]:
                ends = min(times) - 1e-3, max(times) + 1e-3
                result.since, result.until = (datetime.fromtimestamp(t, timezone.utc) for t in ends)
        return result
