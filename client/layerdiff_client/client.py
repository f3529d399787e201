"""The typed client."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from itertools import islice
from typing import IO, Any, TypeVar

from pydantic import BaseModel, ValidationError

from layerdiff_client.errors import RefusedError, ServerError
from layerdiff_client.files import replacing
from layerdiff_client.hiding import Chunks, hidden_archive, hidden_frames
from layerdiff_client.rest import PAGE_SIZE, Rest, run_path
from layerdiff_core.config import settings
from layerdiff_core.events import CheckStatus
from layerdiff_core.format.codec import decode_frame
from layerdiff_core.format.frame import Frame
from layerdiff_core.format.thinning import thinned_archive
from layerdiff_core.models import api
from layerdiff_core.models.report import CompareOptions, HealthFinding, Report, RunRef

_Model = TypeVar("_Model", bound=BaseModel)
_MANIFEST_BYTES = 1 << 16  # more than an exported run adds to its frames


class Client:
    """Talks to `server`, or LAYERDIFF_SERVER, or else the local store. Runs go by name or id.

    `rest` reaches the routes that have no method here.
    """

    def __init__(
        self,
        server: str | None = None,
        *,
        token: str | None = None,
        project: str | None = None,
        timeout: float = 300,
    ) -> None:
        self.rest = Rest(
            settings.text("SERVER") if server is None else server,
            token or settings.token(),
            project or settings.given("PROJECT"),
            timeout,
        )

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self.rest.close()

    def runs(
        self, *, search: str | None = None, tags: Sequence[str] = (), limit: int | None = None
    ) -> list[api.Run]:
        """Newest first."""
        found = self.rest.items(api.Page[api.Run], "/runs", search=search, tag=list(tags))
        return list(islice(found, limit))

    def run(self, run: str) -> api.Run:
        return self.rest.call(api.Run, "GET", run_path(run))

    def delete(self, run: str) -> None:
        self.rest.read("DELETE", run_path(run))

    def baseline(self) -> RunRef | None:
        return self.rest.call(api.Baseline, "GET", "/baseline").run

    def set_baseline(self, run: str | None) -> RunRef | None:
        """None leaves the project with no baseline."""
        if run is None:
            self.rest.read("DELETE", "/baseline")
            return None
        change = request_body(api.BaselineChange, run=run)
        return self.rest.call(api.Baseline, "PUT", "/baseline", change).run

    def project_options(self, project: str | None = None) -> CompareOptions:
        """The limits, classes, module map and gates that the project gives its comparisons."""
        project = project or self.rest.project
        return self.rest.call(api.ProjectSettings, "GET", "/settings", project=project).options

    def compare(
        self,
        baseline: str | None,
        candidate: str,
        *,
        noise: str | None = None,
        options: CompareOptions | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        progress: Callable[[float], None] | None = None,
    ) -> Report:
        """Waits for the report. What is None comes from the project; `noise=""` means none.

        `since` and `until` choose among the candidate's passes.
        """
        request = request_body(
            api.ComparisonRequest,
            baseline=baseline,
            candidate=candidate,
            noise=noise,
            options=options,
            **window_query(since, until),
        )
        job = self.rest.call(api.ComparisonJob, "POST", "/comparisons", request)
        pause = 0.02
        while job.state in ("queued", "running"):
            if progress:
                progress(job.progress)
            time.sleep(pause)
            pause = min(1.3 * pause, 0.5)
            job = self.rest.call(api.ComparisonJob, "GET", f"/comparisons/{job.id}")
        if job.state == "failed":
            raise ServerError(job.error or "The comparison failed. The server's log says why.")
        return self.rest.call(Report, "GET", f"/comparisons/{job.id}/report")

    def audit(
        self,
        run: str,
        *,
        bitwise: bool = False,
        since: datetime | None = None,
        until: datetime | None = None,
        progress: Callable[[float], None] | None = None,
    ) -> Report:
        """Copies of one prefix within the run must agree: to the last bit, with `bitwise`."""
        options = CompareOptions(audit="bitwise" if bitwise else "copies")
        return self.compare(None, run, options=options, since=since, until=until, progress=progress)

    def reports(self, run: str | None = None) -> list[api.ReportEntry]:
        """Comparisons, isolations, audits and checks, newest first."""
        return list(self.rest.items(api.Page[api.ReportEntry], "/reports", run=run))

    def save_report(
        self,
        report: Report,
        kind: api.ReportKind,
        *,
        options: CompareOptions | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> str:
        """List a report that was made here, and return its page's address within the server.

        Its candidate must be a stored run. If its baseline is one too, the page has a heatmap.
        """
        window = window_query(since, until)
        whole = report.model_validate_json(report.model_dump_json())  # so that every field is sent
        body = request_body(api.ReportToSave, kind=kind, report=whole, options=options, **window)
        return self.rest.call(api.Link, "POST", "/reports", body).address

    def regressions(
        self,
        *,
        since: datetime | None = None,
        until: datetime | None = None,
        tags: Sequence[str] = (),
        module: str | None = None,
    ) -> api.Regressions:
        """All pages as one. A pass needs some `passed`, and none `pending` or `inconclusive`."""

        query = {"tag": list(tags), "module": module, **window_query(since, until)}

        def page(offset: int) -> api.Regressions:
            place = {"limit": PAGE_SIZE, "offset": offset}
            return self.rest.call(api.Regressions, "GET", "/regressions", **query, **place)

        result = page(0)
        while len(result.items) < result.total and (more := page(len(result.items)).items):
            result.items += more
        return result

    def health(
        self, run: str, *, since: datetime | None = None, until: datetime | None = None
    ) -> list[HealthFinding]:
        path = f"{run_path(run)}/health"
        return list(self.rest.items(api.Page[HealthFinding], path, **window_query(since, until)))

    def checks(
        self,
        run: str,
        *,
        status: CheckStatus | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> list[api.CheckResult]:
        path, window = f"{run_path(run)}/checks", window_query(since, until)
        return list(self.rest.items(api.Page[api.CheckResult], path, status=status, **window))

    def metrics(self, run: str, *, name: str | None = None) -> list[api.MetricValue]:
        """What the run's analysis hooks returned."""
        path = f"{run_path(run)}/metrics"
        return list(self.rest.items(api.Page[api.MetricValue], path, name=name))

    def control(self, run: str, **changes: bool | str | None) -> api.Control:
        """Change a live run's overrides, and return them all. None removes an override."""
        path = f"{run_path(run)}/control"
        if not changes:
            return self.rest.call(api.Control, "GET", path)
        return self.rest.call(api.Control, "PUT", path, request_body(api.ControlChange, **changes))

    def tensors(self, run: str, *, module: str | None = None) -> list[api.WholeTensor]:
        path = f"{run_path(run)}/tensors"
        return list(self.rest.items(api.Page[api.WholeTensor], path, module=module))

    def download_tensor(self, run: str, tensor_id: str, path: str | os.PathLike[str]) -> None:
        """Write one of `tensors(run)` as a safetensors file."""
        self._download(f"{run_path(run)}/tensors/{tensor_id}", path)

    def export(
        self, run: str, path: str | os.PathLike[str], *, max_size: int | None = None
    ) -> tuple[int, int] | None:
        """If `max_size` bytes forced thinning, return the tokens kept and the tokens in all."""
        chosen = None if max_size is None else self.run(run)
        if chosen is None or max_size is None or chosen.bytes + _MANIFEST_BYTES <= max_size:
            self._download(f"{run_path(run)}/export", path, hidden_archive)
            return None
        info = chosen.info
        thinned = thinned_archive(info, lambda: hidden_frames(self.frames(chosen.id)), max_size)
        with replacing(path) as file:
            file.write(thinned.data)
        return thinned.kept, thinned.total

    def import_run(self, path: str | os.PathLike[str], *, name: str | None = None) -> api.Run:
        """Store a file that `export` wrote."""
        with open(path, "rb") as file:
            return self.import_file(file, name)

    def import_file(
        self,
        file: IO[bytes],
        name: str | None = None,
        progress: Callable[[float], None] = lambda _: None,
    ) -> api.Run:
        size = file.seek(0, os.SEEK_END)

        def chunks() -> Iterator[bytes]:
            file.seek(0)
            while chunk := file.read(1 << 20):
                yield chunk
                progress(0.99 * file.tell() / size)

        return self.rest.call(api.Run, "POST", "/import", chunks, name=name)

    def frames(self, run: str) -> Iterator[Frame]:
        """Everything that the run recorded, each stream in order."""
        run_id = self.run(run).id  # a name could move to a newer run meanwhile
        for key in sorted(self.rest.frame_keys(run_id)):
            yield decode_frame(self.rest.read_frame(run_id, key))

    def _download(
        self, route: str, path: str | os.PathLike[str], change: Callable[[Chunks], Chunks] = iter
    ) -> None:
        with self.rest.stream("GET", route) as response, replacing(path) as file:
            file.writelines(change(response.iter_bytes()))


def window_query(since: datetime | None, until: datetime | None) -> dict[str, Any]:
    """The query for a window. A time with no zone is local; the server would assume UTC."""
    times = {"since": since, "until": until}
    return {key: time.astimezone().isoformat() for key, time in times.items() if time}


def request_body(model: type[_Model], **values: Any) -> _Model:
    """Build a request's body. A bad value raises the same exception as from the server."""
    try:
        return model(**values)
    except ValidationError as error:
        first = error.errors()[0]
        place, value = first["loc"][0], repr(first["input"])[:100]
        raise RefusedError(f"{value} is not valid as {place}: {first['msg']}.", 422) from None
