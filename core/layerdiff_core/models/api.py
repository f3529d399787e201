"""Bodies of the REST API, shared by the server and the client. See docs/rest-api.md."""

from datetime import datetime
from typing import Annotated, Generic, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from layerdiff_core.events import CheckName, CheckStatus
from layerdiff_core.format import limits
from layerdiff_core.format.frame import Name, RunInfo
from layerdiff_core.models.git_state import GitState
from layerdiff_core.models.report import (
    CompareOptions,
    Culprit,
    Finding,
    HealthFinding,
    OutputEffect,
    Report,
    ReportModel,
    RunRef,
    Verdict,
)
from layerdiff_core.models.verdict import Reason
from layerdiff_core.records import ContextValue

Scope = Literal["ingest", "read", "prompts", "admin"]
ReportKind = Literal["comparison", "isolation", "audit", "check"]

_Item = TypeVar("_Item")
_Setting = Annotated[str, Field(max_length=10_000, pattern=r"^[^\x00]*$")]


class RequestModel(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Problem(ReportModel):
    """The body of every error."""

    detail: str
    code: Literal["", "not_found"] = ""  # "not_found": the route exists, and its subject does not


class Page(ReportModel, Generic[_Item]):
    items: list[_Item]
    total: int
    limit: int
    offset: int


class Receipt(ReportModel):
    """The frame is committed."""

    run_id: str
    duplicate: bool  # it had arrived before


class Run(ReportModel):
    id: str
    name: str
    project: str
    tags: list[str]
    model: str  # the checkpoint, or the root's class
    started_at: datetime
    updated_at: datetime  # when its latest frame arrived
    state: Literal["live", "idle", "finished"]  # idle: silent, with no goodbye
    frames: int
    passes: int
    tokens: int
    bytes: int
    spooled: bool  # some of its frames were taken from the store's own spool
    is_baseline: bool
    verdict: Verdict | None  # against the project's baseline
    summary: str = ""  # the reasons for that verdict
    failed_gates: list[str] = Field(default_factory=list)  # as flags, such as --max-kl
    pending: bool  # that verdict is missing, or older than the latest frames
    failed_checks: int  # calls that failed an in-process check
    standing: Verdict | None = None  # from that verdict, its audits and its checks; lists show it
    regresses: bool = False  # by its verdict, an audit or a failed check, as /regressions lists it
    is_aside: bool = False  # it serves another run, and is not judged
    is_noise: bool = False  # it is the project's noise run
    nonfinite: list[str] = Field(default_factory=list)  # the first modules that made NaN or Inf
    trimmed: bool = False  # retention has removed old frames, which only `bytes` reflects
    git: GitState | None = None

    @property
    def info(self) -> RunInfo:
        return RunInfo.model_validate(dict(self) | {"started_at": self.started_at.timestamp()})


class RunChange(RequestModel):
    tags: list[Name] = Field(max_length=limits.TAGS)


class FrameEntry(ReportModel):
    stream: str
    seq: int
    rank: int
    bytes: int


class Project(ReportModel):
    name: str
    runs: int


class Baseline(ReportModel):
    project: str
    run: RunRef | None


class BaselineChange(RequestModel):
    run: Name


class ProjectSettings(ReportModel):
    noise: RunRef | None
    options: CompareOptions


class ProjectSettingsChange(RequestModel):
    """Only the keys that are present change."""

    noise: Name | None = None
    options: CompareOptions = CompareOptions()


class ComparisonRequest(RequestModel):
    """What is left out comes from the project. An empty `noise` means none."""

    candidate: Name
    baseline: Name | None = None
    noise: Name | Literal[""] | None = None
    options: CompareOptions | None = None
    since: datetime | None = None  # only the candidate's passes in this time
    until: datetime | None = None


class ComparisonJob(ReportModel):
    id: str
    state: Literal["queued", "running", "done", "failed"]
    progress: float  # from 0 to 1
    baseline: RunRef
    candidate: RunRef
    verdict: Verdict | None = None
    error: str | None = None


class ReportEntry(ReportModel):
    """A report as it is listed."""

    kind: ReportKind
    verdict: Verdict
    summary: str  # the reasons for the verdict
    findings: list[str]  # their titles
    failed_gates: list[str]  # as flags, such as --max-kl
    baseline: RunRef | None  # null for an audit
    candidate: RunRef
    made_at: datetime
    since: datetime | None
    until: datetime | None
    outdated: bool  # its runs have grown, or the analysis or the project's gates have changed
    address: str  # of its page, relative to the server's address


class ReportToSave(RequestModel):
    """A report that a client made, and the choices behind its heatmap."""

    kind: ReportKind
    report: Report
    options: CompareOptions | None = None
    since: datetime | None = None
    until: datetime | None = None


class Link(ReportModel):
    address: str  # of a page, relative to the server's address


class FailedCheck(ReportModel):
    check: CheckName
    module: str
    op: str
    message: str


class AuditFinding(ReportModel):
    """A fault that was found with no baseline. Layers that share it are one finding."""

    source: Literal["copies", "reference"]
    found_at: datetime
    culprit: Culprit
    reference: str | None = None  # the id of the replay that shows it
    since: datetime | None = None  # the passes that show it
    until: datetime | None = None


class SliceRequest(RequestModel):
    """With no `after`, the slice is leased, so that several auditors can share a run."""

    after: int | None = Field(None, ge=0, lt=1 << 62)
    since: datetime | None = None
    until: datetime | None = None


class Slice(ReportModel):
    """Some of a run's frames, for a reference to check."""

    start: int
    stop: int
    frames: list[tuple[str, int]]  # each as its stream and number
    earlier: list[tuple[str, int]]  # which describe the model, or began its requests
    false_alarm_rate: float  # its share of a day's
    skipped: int = 0  # about so many tokens were passed over, to keep up


class NextSlice(ReportModel):
    slice: Slice | None
    has_ended: bool  # no more will come


class SliceResult(RequestModel):
    tokens: int = Field(ge=0, lt=1 << 31)
    culprits: list[Culprit] = Field(default_factory=list, max_length=10_000)
    findings: list[Finding] = Field(default_factory=list, max_length=10_000)
    reasons: list[Reason] = Field(default_factory=list, max_length=100)
    output: OutputEffect | None = None  # for the project's gates
    reference: Name | None = None
    since: datetime | None = None
    until: datetime | None = None


class Regression(ReportModel):
    run: str
    run_id: str
    project: str
    tags: list[str]
    started_at: datetime
    summary: str
    culprits: list[Culprit]
    failed_checks: list[FailedCheck]  # the first 100
    pending: bool  # more frames have arrived since
    audit_findings: list[AuditFinding] = Field(default_factory=list)


class Regressions(Page[Regression]):
    """The counts cover every run that passes the time and tag filters, but the baseline."""

    baseline: RunRef | None
    pending: int
    inconclusive: int  # with no baseline, every run that is not listed
    passed: int


class Health(Page[HealthFinding]):
    """The verdict also covers failed checks, passes that raised, and data that was lost."""

    verdict: Verdict
    reasons: list[Reason]


class CheckResult(ReportModel):
    """All the calls of one module or operator that ended alike, on one rank."""

    check: CheckName
    module: str
    op: str
    status: CheckStatus
    rank: int
    calls: int
    step: int  # of the first such call, as are the message and the metrics
    message: str
    metrics: dict[str, float | None]


class CheckResults(Page[CheckResult]):
    calls: dict[CheckStatus, int]  # totals, before the status filter


class MetricValue(ReportModel):
    name: str
    module: str
    step: int
    rank: int
    value: float | None  # null for NaN or Inf


class Gradient(ReportModel):
    parameter: str
    step: int
    rank: int
    max: float | None
    min: float | None
    norm: float | None
    bounds: list[float | None]
    shares: list[float | None]
    # Against the baseline, where it has the same parameter, step and rank.
    baseline_norm: float | None = None
    identical: bool | None = None
    equal_signs: float | None = None  # the share, over `signs_compared` sampled places
    signs_compared: int = 0


class WholeTensor(ReportModel):
    id: str
    module: str
    direction: Literal["input", "output"]
    slot: str
    step: int
    rank: int
    dtype: str
    shape: list[int]  # as the model had it; the download is [rows, width]
    context: dict[str, ContextValue]


class Control(BaseModel):
    """Overrides for a live process. Null leaves the process's own setting."""

    enabled: bool | None = None
    include: _Setting | None = None
    exclude: _Setting | None = None
    steps: _Setting | None = None
    full: _Setting | None = None
    filter: _Setting | None = None
    sample: _Setting | None = None


class ControlChange(Control):
    """Only the keys that are present change."""

    model_config = ConfigDict(extra="forbid")


class TokenRequest(RequestModel):
    name: Name
    scopes: list[Scope] = Field(min_length=1, max_length=4)
    project: Name | None = None  # null for all projects


class Token(ReportModel):
    id: str
    name: str
    scopes: list[Scope]
    project: str | None
    created_at: datetime


class NewToken(Token):
    token: str  # shown once


class Webhook(RequestModel):
    url: Annotated[str, Field(max_length=2_000, pattern=r"^https?://[!-~]+$")] | None


class Retention(RequestModel):
    max_age_seconds: float | None = Field(None, ge=0, le=1e11)
    max_bytes: int | None = Field(None, ge=0, lt=1 << 53)
    project: Name | None = None  # null for all projects
    dry_run: bool = False


class Pruned(ReportModel):
    runs: list[RunRef]
    trimmed: list[RunRef] = Field(default_factory=list)  # only their old frames went
    bytes_freed: int
    bytes_kept: int
