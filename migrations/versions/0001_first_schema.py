"""The first schema. A migration's file name starts with its revision."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

_KEY = sa.BigInteger().with_variant(sa.Integer, "sqlite")


def _required(kind: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False) for name in names]


def _optional(kind: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind) for name in names]


def _owner(name: str, table: str, nullable: bool = False) -> sa.Column[Any]:
    owner = sa.ForeignKey(f"{table}.pk", ondelete="CASCADE")
    return sa.Column(name, _KEY, owner, nullable=nullable)


def upgrade() -> None:
    _create_runs()
    _create_comparisons()
    _create_access()
    if op.get_bind().dialect.name == "postgresql":
        # These values do not compress, and trying slows ingest.
        op.execute("ALTER TABLE frames ALTER COLUMN data SET STORAGE EXTERNAL")
        op.execute("ALTER TABLE tiles ALTER COLUMN data SET STORAGE EXTERNAL")


def downgrade() -> None:
    for table in (
        *("sessions", "tokens", "tiles", "culprits", "reports", "comparisons", "projects"),
        *("loose_objects", "announcements", "failed_checks", "frames", "tags", "runs"),
    ):
        op.drop_table(table)


def _create_runs() -> None:
    op.create_table(
        "runs",
        sa.Column("pk", _KEY, primary_key=True),
        *_required(sa.Text, "id", "project", "name", "model"),
        *_required(sa.Double, "started_at", "updated_at"),
        *_required(sa.BigInteger, "frames", "passes", "tokens", "bytes"),
        *_required(sa.BigInteger, "streams", "goodbyes", "failed_checks"),
        *_required(sa.Boolean, "spooled"),
        *_optional(sa.Double, "changed_at"),
        *_optional(sa.Text, "control"),
        sa.UniqueConstraint("id", name="runs_id"),
        sqlite_autoincrement=True,
    )
    op.create_index("runs_by_name", "runs", ["project", "name", "started_at"])
    op.create_index("runs_by_start", "runs", ["project", "started_at", "pk"])
    op.create_index("runs_by_change", "runs", ["changed_at"])
    op.create_table(
        "tags",
        _owner("run_pk", "runs"),
        *_required(sa.Text, "tag"),
        sa.PrimaryKeyConstraint("run_pk", "tag"),
    )
    op.create_index("tags_by_tag", "tags", ["tag"])
    op.create_table(
        "frames",
        _owner("run_pk", "runs"),
        *_required(sa.Text, "stream"),
        *_required(sa.Integer, "seq", "rank"),
        *_required(sa.BigInteger, "bytes", "checksum"),
        *_required(sa.Boolean, "has_whole"),
        *_required(sa.Text, "event_kinds"),
        *_optional(sa.Text, "object_key"),
        *_optional(sa.LargeBinary, "events", "data"),
        sa.PrimaryKeyConstraint("run_pk", "stream", "seq"),
    )
    op.create_table(
        "failed_checks",
        _owner("run_pk", "runs"),
        *_required(sa.Text, "digest", "check_name", "module", "op", "message"),
        sa.PrimaryKeyConstraint("run_pk", "digest"),
    )
    op.create_table(
        "announcements",
        _owner("run_pk", "runs"),
        *_optional(sa.Double, "due_at"),
        *_required(sa.Integer, "attempts"),
        sa.PrimaryKeyConstraint("run_pk"),
    )
    op.create_index("announcements_by_due", "announcements", ["due_at"])
    op.create_table(
        "loose_objects",
        sa.Column("object_key", sa.Text, primary_key=True),
        *_required(sa.Double, "due_at"),
    )


def _create_comparisons() -> None:
    op.create_table(
        "projects",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("baseline_pk", _KEY, sa.ForeignKey("runs.pk")),
        sa.Column("noise_pk", _KEY, sa.ForeignKey("runs.pk")),
        *_optional(sa.Text, "options", "setup", "webhook"),
    )
    op.create_table(
        "comparisons",
        sa.Column("pk", _KEY, primary_key=True),
        *_required(sa.Text, "setup"),
        _owner("candidate_pk", "runs"),
        _owner("baseline_pk", "runs"),
        _owner("noise_pk", "runs", nullable=True),
        *_required(sa.BigInteger, "requested", "served"),
        *_optional(sa.Double, "due_at"),
        *_optional(sa.Text, "lease"),
        *_required(sa.Double, "lease_until"),
        *_required(sa.Integer, "attempts"),
        *_required(sa.Double, "progress"),
        *_optional(sa.Text, "verdict"),
        *_optional(sa.Integer, "analysis_version"),
        *_optional(sa.BigInteger, "candidate_frames", "setup_frames"),
        *_optional(sa.Double, "computed_at"),
        *_optional(sa.Text, "generation"),
        *_required(sa.Integer, "tile_count"),
        *_required(sa.BigInteger, "bytes"),
        *_optional(sa.Text, "error"),
        *_required(sa.Text, "options"),
        sa.UniqueConstraint("setup", "candidate_pk", name="comparisons_identity"),
        sqlite_autoincrement=True,
    )
    op.create_index("comparisons_by_due", "comparisons", ["due_at"])
    for role in ("candidate", "baseline", "noise"):
        op.create_index(f"comparisons_by_{role}", "comparisons", [f"{role}_pk"])
    op.create_table(
        "reports",
        _owner("comparison_pk", "comparisons"),
        *_required(sa.Text, "headline"),
        *_required(sa.LargeBinary, "report"),
        sa.PrimaryKeyConstraint("comparison_pk"),
    )
    op.create_table(
        "culprits",
        _owner("comparison_pk", "comparisons"),
        *_required(sa.Integer, "place"),
        *_required(sa.Text, "module", "cls"),
        sa.PrimaryKeyConstraint("comparison_pk", "place"),
    )
    op.create_table(
        "tiles",
        _owner("comparison_pk", "comparisons"),
        *_required(sa.Text, "generation"),
        *_required(sa.Integer, "place"),
        *_required(sa.Text, "part"),
        *_required(sa.LargeBinary, "data"),
        sa.PrimaryKeyConstraint("comparison_pk", "generation", "place", "part"),
    )


def _create_access() -> None:
    op.create_table(
        "tokens",
        sa.Column("id", sa.Text, primary_key=True),
        *_required(sa.Text, "hash", "name", "scopes"),
        *_optional(sa.Text, "project"),
        *_required(sa.Double, "created_at"),
        sa.UniqueConstraint("hash", name="tokens_hash"),
    )
    op.create_table(
        "sessions",
        sa.Column("hash", sa.Text, primary_key=True),
        sa.Column("token_id", sa.Text, sa.ForeignKey("tokens.id", ondelete="CASCADE")),
        *_required(sa.Double, "expires_at"),
    )
