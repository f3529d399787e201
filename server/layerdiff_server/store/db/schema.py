"""The tables as they are today. migrations/ builds them. Times are Unix seconds."""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    ForeignKeyConstraint,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    UniqueConstraint,
    false,
)

metadata = MetaData()

# SQLite counts upwards by itself only in a column of type INTEGER.
_KEY = BigInteger().with_variant(Integer, "sqlite")


def _required(name: str, kind: Any, *, key: bool = False) -> Column[Any]:
    return Column(name, kind, nullable=False, primary_key=key)


def _counter(name: str, kind: Any = BigInteger) -> Column[Any]:
    return Column(name, kind, nullable=False, server_default="0")


def _owner(name: str, table: str, *, key: bool = False, nullable: bool = False) -> Column[Any]:
    owner = ForeignKey(f"{table}.pk", ondelete="CASCADE")
    return Column(name, _KEY, owner, primary_key=key, nullable=nullable)


runs = Table(
    "runs",
    metadata,
    _required("pk", _KEY, key=True),  # never reused, so that caches can rely on it
    _required("id", Text),
    _required("project", Text),
    _required("name", Text),
    _required("model", Text),
    _required("started_at", Double),
    _required("updated_at", Double),
    _required("frames", BigInteger),  # only grows, so it also serves as the run's revision
    _required("passes", BigInteger),
    _required("tokens", BigInteger),
    _required("bytes", BigInteger),
    _required("streams", BigInteger),
    _required("goodbyes", BigInteger),
    _required("failed_checks", BigInteger),
    _required("spooled", Boolean),
    Column("changed_at", Double),  # set until the scheduler has seen the change
    Column("control", Text),
    _counter("trimmed"),  # rises whenever retention removes some of its frames
    _counter("polled_at", Double),  # when an agent last asked for the control, to the minute
    Column("nonfinite", Text),  # JSON: modules that made NaN or Inf; null until it is known
    Column("git", Text),  # `GitState` as JSON
    UniqueConstraint("id", name="runs_id"),
    Index("runs_by_name", "project", "name", "started_at"),
    Index("runs_by_start", "project", "started_at", "pk"),
    Index("runs_by_change", "changed_at"),
    sqlite_autoincrement=True,
)

tags = Table(
    "tags",
    metadata,
    _owner("run_pk", "runs", key=True),
    _required("tag", Text, key=True),
    Index("tags_by_tag", "tag"),
)

frames = Table(
    "frames",
    metadata,
    _owner("run_pk", "runs", key=True),
    _required("stream", Text, key=True),
    _required("seq", Integer, key=True),
    _required("rank", Integer),
    _required("bytes", BigInteger),
    _required("checksum", BigInteger),
    _required("has_whole", Boolean),
    _required("event_kinds", Text),  # " check model ", for LIKE
    Column("object_key", Text),  # set instead of `data` when the frame is in S3
    # Large values come last: SQLite walks through a value to reach the columns after it.
    Column("events", LargeBinary),  # a copy as compressed JSON, read without decoding the frame
    Column("data", LargeBinary),
)

# What is needed to choose among a run's frames, apart from their large values.
arrivals = Table(
    "arrivals",
    metadata,
    _required("run_pk", _KEY, key=True),
    _required("place", BigInteger, key=True),  # the tokens and frames that arrived before it
    _required("stream", Text),
    _required("seq", Integer),
    _required("arrived_at", Double),
    _required("first_at", Double),  # the times of its passes
    _required("last_at", Double),
    Column("first_step", BigInteger),
    Column("last_step", BigInteger),
    _required("describes", Boolean),  # its events are needed to read the stream's later frames
    Column("evidence", Boolean, nullable=False, server_default=false()),  # never trimmed
    _counter("resumes_at"),  # as in `Frame`
    ForeignKeyConstraint(
        ["run_pk", "stream", "seq"],
        ["frames.run_pk", "frames.stream", "frames.seq"],
        ondelete="CASCADE",
    ),
    Index("arrivals_by_frame", "run_pk", "stream", "seq", unique=True),
    Index("arrivals_by_time", "run_pk", "last_at"),
    Index("arrivals_that_describe", "run_pk", "describes", "stream"),
    Index("arrivals_in_evidence", "run_pk", "evidence"),
)

failed_checks = Table(
    "failed_checks",
    metadata,
    _owner("run_pk", "runs", key=True),
    _required("digest", Text, key=True),  # of the next three, which may be too long to index
    _required("check_name", Text),
    _required("module", Text),
    _required("op", Text),
    _required("message", Text),
)

audit_findings = Table(
    "audit_findings",
    metadata,
    _owner("run_pk", "runs", key=True),
    _required("digest", Text, key=True),  # of its source and its module
    _required("found_at", Double),
    _required("finding", Text),  # `AuditFinding` as JSON
)

# The parts of a run that `audit --reference --follow` has taken on in the last day.
audit_slices = Table(
    "audit_slices",
    metadata,
    _owner("run_pk", "runs", key=True),
    _required("start", BigInteger, key=True),  # places, as in `arrivals`
    _required("stop", BigInteger),
    _required("claimed_at", Double),
    Column("lease_until", Double),  # null once it is done
)

slice_results = Table(
    "slice_results",
    metadata,
    _owner("run_pk", "runs", key=True),
    _required("start", BigInteger, key=True),
    _required("verdict", Text, key=True),
    _required("result", Text),  # `SliceResult` as JSON
)

# A row exists only once something has been set.
projects = Table(
    "projects",
    metadata,
    _required("name", Text, key=True),
    Column("baseline_pk", _KEY, ForeignKey("runs.pk")),
    Column("noise_pk", _KEY, ForeignKey("runs.pk")),
    Column("options", Text),
    Column("setup", Text),  # `Setup.key` of the three above; null with no baseline
    Column("webhook", Text),
)

# A comparison is its own job: it is queued while `due_at` is set.
comparisons = Table(
    "comparisons",
    metadata,
    _required("pk", _KEY, key=True),
    _required("setup", Text),
    _owner("candidate_pk", "runs"),
    _owner("baseline_pk", "runs"),
    _owner("noise_pk", "runs", nullable=True),
    _required("requested", BigInteger),  # the last ticket handed out
    _required("served", BigInteger),  # the last ticket that the result answers
    Column("due_at", Double),
    Column("lease", Text),
    _required("lease_until", Double),
    _required("attempts", Integer),
    _required("progress", Double),
    # The result, and what it was computed from.
    Column("verdict", Text),
    Column("analysis_version", Integer),
    Column("candidate_frames", BigInteger),
    Column("setup_frames", BigInteger),  # of the baseline and the noise run together
    Column("computed_at", Double),
    Column("generation", Text),  # the set of tiles in force
    _required("tile_count", Integer),
    _required("bytes", BigInteger),
    Column("error", Text),
    _required("options", Text),
    # Its last worker has kept it in memory, and can extend it without starting over.
    Column("warm", Boolean, nullable=False, server_default=false()),
    Column("since", Double),  # only the candidate's passes in this time
    Column("until", Double),
    _counter("stretch_start"),  # the place from which the tiles and the layers cover the run
    Column("earlier", Text),  # JSON: what was found before that place
    Column("running", Text),  # JSON: processes whose death, with no goodbye, would void the verdict
    UniqueConstraint("setup", "candidate_pk", name="comparisons_identity"),
    Index("comparisons_by_due", "due_at"),
    Index("comparisons_by_candidate", "candidate_pk"),
    Index("comparisons_by_baseline", "baseline_pk"),
    Index("comparisons_by_noise", "noise_pk"),
    sqlite_autoincrement=True,
)

reports = Table(
    "reports",
    metadata,
    _owner("comparison_pk", "comparisons", key=True),
    _required("headline", Text),  # the summary and the culprits as JSON, for lists
    _required("report", LargeBinary),  # compressed JSON
)

# Reports that a client made, such as a check's. The server cannot compute them again.
saved_reports = Table(
    "saved_reports",
    metadata,
    _required("id", Text, key=True),
    _owner("run_pk", "runs"),  # the candidate
    Column("setup", Text),  # of the comparison behind its heatmap, if the baseline is stored
    _required("request", Text),  # that comparison, as a `ComparisonRequest` in JSON
    _required("verdict", Text),
    _required("made_at", Double),
    _required("candidate_frames", BigInteger),
    _required("headline", Text),
    _required("report", LargeBinary),  # compressed JSON
    Index("saved_reports_by_run", "run_pk"),
)

culprits = Table(
    "culprits",
    metadata,
    _owner("comparison_pk", "comparisons", key=True),
    _required("place", Integer, key=True),
    _required("module", Text),
    _required("cls", Text),
)

tiles = Table(
    "tiles",
    metadata,
    _owner("comparison_pk", "comparisons", key=True),
    _required("generation", Text, key=True),
    _required("place", Integer, key=True),
    _required("part", Text, key=True),  # "head", "columns", "state" or a metric
    _required("data", LargeBinary),
)

tokens = Table(
    "tokens",
    metadata,
    _required("id", Text, key=True),
    _required("hash", Text),
    _required("name", Text),
    _required("scopes", Text),
    Column("project", Text),
    _required("created_at", Double),
    UniqueConstraint("hash", name="tokens_hash"),
)

sessions = Table(
    "sessions",
    metadata,
    _required("hash", Text, key=True),
    Column("token_id", Text, ForeignKey("tokens.id", ondelete="CASCADE")),  # null: the admin token
    _required("expires_at", Double),
)

# One for each run that regressed under a webhook. The row stays, so a run is announced once.
announcements = Table(
    "announcements",
    metadata,
    _owner("run_pk", "runs", key=True),
    Column("due_at", Double),
    _required("attempts", Integer),
    Index("announcements_by_due", "due_at"),
)

# Objects in S3 that no frame refers to: of deleted runs, or of an ingest that has not committed.
loose_objects = Table(
    "loose_objects",
    metadata,
    _required("object_key", Text, key=True),
    _required("due_at", Double),
)
